"""Sizes the KV cache. On an accelerator, a profiling run of the largest step shows how much memory is left for it."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from common.errors import StartupError
from common.generation import SamplingParams
from worker.engine.sampling.logits_processors import SamplingRow
from worker.engine.sampling.sampler import sample
from worker.kernels.batch import Chunk
from worker.kernels.interface import Kernels
from worker.loading.options import Options
from worker.models.cache import CacheCost
from worker.models.decoder import Decoder
from worker.models.interface import Capacity

DecoderFactory = Callable[[Capacity], Decoder]

COSTLIEST_SAMPLING = SamplingParams(temperature=1.0, top_p=0.9, typical_p=0.9)
MIN_PREFILL_TOKENS = 64  # below this, it is the number of sequences that should give way
MIN_CACHE_TOKENS = 2
LARGE_GPU_BYTES = 40 * 2**30
UNLIMITED_BYTES = 2**62
UNLIMITED_PAGES = 2**30
# The most of the cache's memory that recurrent states and window pages take, beside layers with full attention.
STATES_SHARE = 1 / 2
WINDOW_SHARE = 2 / 3
SPARE_STATES = 8

log = logging.getLogger(__name__)


def default_batch_size(device: torch.device) -> int:
    """Choose how many sequences run at once. Each takes memory for its logits and for sampling from them."""
    if device.type != "cuda":
        return 128
    _, total_bytes = torch.cuda.mem_get_info(device)
    return 512 if total_bytes > LARGE_GPU_BYTES else 256


def capacity_without_cache(options: Options, page_size: int, context: int) -> Capacity:
    """Settle the limits of a step. The result has no pages yet: `with_cache` adds them."""
    on_cpu = options.device.type == "cpu"
    default_prefill_tokens = 192 if on_cpu else 4096
    default_background_tokens = 2 if on_cpu else 32
    max_drafting_step = 0
    if options.speculate:
        max_drafting_step = max(options.speculate + 1, 12 if on_cpu else 128)
    return Capacity(
        num_pages=0,
        page_size=page_size,
        max_length=context,
        max_sequences=options.max_batch_size,
        max_prefill_tokens=options.max_batch_prefill_tokens or default_prefill_tokens,
        max_background_tokens=options.max_batch_background_tokens or default_background_tokens,
        max_drafts=options.speculate,
        max_drafting_step=max_drafting_step,
    )


def with_cache(capacity: Capacity, free_pages: int, options: Options) -> Capacity:
    """Give `capacity` its share of `free_pages`, and limit a sequence to what those hold."""
    cache_tokens = _cache_tokens(free_pages, capacity, options)
    max_length = min(capacity.max_length, cache_tokens)
    return replace(capacity, num_pages=capacity.pages_for(cache_tokens), max_length=max_length)


def fit_decoder(
    make_decoder: DecoderFactory, kernels: Kernels, cost: CacheCost, capacity: Capacity, options: Options
) -> Decoder:
    """Make a decoder whose KV cache fits in the memory that is free on every shard."""
    if needs_profiling(kernels):
        available_bytes = _profile(make_decoder, kernels, capacity, options)
    else:
        available_bytes = free_bytes(options)
    available_bytes = kernels.shard.all_reduce_min(max(0, available_bytes))
    return make_decoder(divide_memory(capacity, available_bytes, cost, options))


def divide_memory(capacity: Capacity, available_bytes: int, cost: CacheCost, options: Options) -> Capacity:
    """Divide the cache's share of the memory between recurrent states, window pages and the other pages."""
    fraction = 1.0 if options.max_batch_total_tokens else options.cache_memory_fraction
    budget = available_bytes * fraction
    if cost.state:
        capacity = _with_states(capacity, affordable=int(budget * STATES_SHARE / cost.state))
        budget -= capacity.num_states * cost.state

    def with_pages(capacity: Capacity, budget: float, page_bytes: int) -> Capacity:
        free_pages = int(budget / fraction / page_bytes) if page_bytes else UNLIMITED_PAGES  # all layers have windows
        return with_cache(capacity, free_pages, options)

    # Window pages pay only if a sequence can outgrow its window, and fewer of them are needed than of the others.
    if cost.window_page and capacity.window < capacity.max_length:
        share = WINDOW_SHARE if cost.page else 1
        num_window_pages = _num_window_pages(capacity, affordable=int(budget * share / cost.window_page))
        rest = budget - num_window_pages * cost.window_page
        with suppress(StartupError):  # one window leaves too little for the other pages
            divided = with_pages(replace(capacity, num_window_pages=num_window_pages), rest, cost.page)
            if rest >= 0 and num_window_pages < divided.num_pages:
                return divided
    return with_pages(capacity, budget, cost.page + cost.window_page)


def _with_states(capacity: Capacity, affordable: int) -> Capacity:
    """Give each sequence the two slots that a step may need, and one for snapshots. Shrink the batch if need be."""
    num_states = min(affordable, 3 * capacity.max_sequences + capacity.max_drafting_step + SPARE_STATES)
    max_sequences = min(capacity.max_sequences, num_states // 2)
    if not max_sequences:
        raise StartupError("there is no memory for a recurrent state: free some, or raise --cache-memory-fraction")
    if max_sequences < capacity.max_sequences:
        log.warning("The memory for recurrent states limits a batch to %d sequences", max_sequences)
    return replace(capacity, num_states=num_states, max_sequences=max_sequences)


def _num_window_pages(capacity: Capacity, affordable: int) -> int:
    """Ask for a full batch's windows and as many for the prefix cache, but take at least one sequence's."""
    per_sequence = capacity.window_pages_per_sequence
    wanted = 2 * capacity.max_sequences * per_sequence + capacity.window_pages_per_step
    return max(per_sequence + capacity.window_pages_per_step, min(wanted, affordable))


def needs_profiling(kernels: Kernels) -> bool:
    """Tell whether to run the largest step first. On a CPU that would take long, and its temporaries hardly count."""
    return kernels.device.type != "cpu"


def free_bytes(options: Options) -> int:
    """Measure the memory that one shard may still take.

    What torch keeps for reuse counts as taken, so after a step this leaves out that step's temporaries.
    """
    if options.device.type in ("cuda", "xpu"):
        free, total = torch.get_device_module(options.device).mem_get_info(options.device)
        reserved_for_others = (1 - options.cuda_memory_fraction) * total
        return int(free - reserved_for_others) - options.reserved_bytes
    if options.free_host_bytes is None:
        return UNLIMITED_BYTES
    return options.free_host_bytes() // options.num_shard - options.reserved_bytes


def _cache_tokens(free_pages: int, capacity: Capacity, options: Options) -> int:
    """Decide how many tokens the cache holds: as many as were asked for, or else its share of the free memory."""
    free_tokens = free_pages * capacity.page_size
    if requested := options.max_batch_total_tokens:
        if requested > free_tokens:
            raise StartupError(
                f"--max-batch-total-tokens {requested} needs more memory than is free: use {free_tokens} or less"
            )
        return requested

    affordable = int(free_pages * options.cache_memory_fraction) * capacity.page_size
    if affordable < (options.max_total_tokens or MIN_CACHE_TOKENS):
        advice = f"use --max-total-tokens {affordable}" if affordable else "free some memory"
        raise StartupError(
            f"the KV cache has memory for only {affordable} tokens: {advice}, or raise --cache-memory-fraction"
        )
    full_batch_pages = capacity.max_sequences * capacity.pages_for(capacity.max_length)
    return min(affordable, full_batch_pages * capacity.page_size)


def _profile(make_decoder: DecoderFactory, kernels: Kernels, capacity: Capacity, options: Options) -> int:
    """Return the bytes that the largest step leaves free. If it does not fit, the error names flags that do."""
    available_bytes = _try_largest_step(make_decoder, kernels, capacity, options)
    if available_bytes is None:
        advice = _find_flags_that_fit(make_decoder, kernels, capacity, options)
        raise StartupError(f"the largest step does not fit on {kernels.device}: {advice}")
    gc.collect()  # frees the decoder that was tried
    return available_bytes


def _try_largest_step(
    make_decoder: DecoderFactory, kernels: Kernels, capacity: Capacity, options: Options
) -> int | None:
    """Run and sample the largest step. Return the bytes left free, or None if any shard ran out of memory."""
    gc.collect()
    if options.device.type == "cuda":
        torch.cuda.empty_cache()
    shard = kernels.shard

    decoder = None
    with suppress(torch.OutOfMemoryError):
        decoder = make_decoder(capacity)
    if not shard.all_reduce_min(decoder is not None):
        return None
    assert decoder is not None

    logits = None
    available_bytes = None
    with suppress(torch.OutOfMemoryError):
        logits = decoder.forward(_largest_step(capacity))[: capacity.max_sequences]
        sample(logits, [SamplingRow(COSTLIEST_SAMPLING, history=[0])] * len(logits))
        available_bytes = free_bytes(options)
    if logits is None and shard.count > 1:
        # The other shards are left in the middle of the step, so nothing more can be tried.
        half = max(1, capacity.max_prefill_tokens // 2)
        raise StartupError(f"the largest step does not fit on {kernels.device}: try --max-batch-prefill-tokens {half}")
    fits_on_all_shards = shard.all_reduce_min(available_bytes is not None)
    return available_bytes if fits_on_all_shards else None


def _largest_step(capacity: Capacity) -> list[Chunk]:
    """Make a step with the most sequences and the most tokens. With no cache yet, they all use the padding page."""
    chunks = []
    tokens_left = capacity.max_step_tokens
    for sequences_left in reversed(range(capacity.max_sequences)):
        num_tokens = min(tokens_left - sequences_left, capacity.max_length)  # each of the others needs a token
        chunks.append(Chunk([0] * num_tokens, start=0, pages=[0] * capacity.pages_for(num_tokens)))
        tokens_left -= num_tokens
    return chunks[::-1]


def _find_flags_that_fit(make_decoder: DecoderFactory, kernels: Kernels, capacity: Capacity, options: Options) -> str:
    """Halve the prefill, and then the batch, until a step fits. Return that as advice for an error message."""
    smaller = capacity
    while smaller.max_prefill_tokens > MIN_PREFILL_TOKENS or smaller.max_sequences > 1:
        if smaller.max_prefill_tokens > MIN_PREFILL_TOKENS:
            smaller = replace(smaller, max_prefill_tokens=smaller.max_prefill_tokens // 2)
        else:
            smaller = replace(smaller, max_sequences=smaller.max_sequences // 2)
        if _try_largest_step(make_decoder, kernels, smaller, options) is None:
            continue
        advice = f"use --max-batch-prefill-tokens {smaller.max_prefill_tokens}"
        if smaller.max_sequences < capacity.max_sequences:
            advice += f" --max-batch-size {smaller.max_sequences}"
        return advice
    return "nor does a small one, so use more GPUs, with --num-shard"
