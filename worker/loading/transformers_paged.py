"""Puts a transformers module on our paged attention and linear layers, once a probe shows that its logits stay."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from common.errors import StartupError, first_line
from common.images.families import vision_of
from worker.kernels.choice import choose_kernels
from worker.kernels.interface import Kernels
from worker.kernels.shard import UNSHARDED
from worker.kernels.workload import Workload
from worker.loading.cache_size import DecoderFactory, capacity_without_cache, fit_decoder
from worker.loading.options import Options
from worker.models.cache import CacheCost
from worker.models.interface import Capacity
from worker.models.transformers import probes
from worker.models.transformers.calls import CausalLMCaller
from worker.models.transformers.linears import move_weights
from worker.models.transformers.paged import PagedRunner, layer_caches
from worker.models.transformers.tracing import NotPageable, trace_attention

# The cpu kernels leave torch one thread. If they take less than this share of the weights, torch keeps its threads.
MIN_MOVED_SHARE = 0.9

log = logging.getLogger(__name__)


def build_paged_runner(calls: CausalLMCaller, context: int, options: Options) -> PagedRunner:
    """Build the runner and its KV cache, or raise NotPageable and leave the module as it was."""
    module = calls.module
    _check_is_plain(module)
    if options.device.type != "cpu":
        torch.accelerator.set_device_index(options.device)
    if calls.steady_length < context:
        raise NotPageable("it scales RoPE or attention by a sequence's length")
    layers = trace_attention(calls, context)
    expected = _own_logits(module)

    workload = Workload(heads=layers)
    kernels = choose_kernels(options.kernels, options.device, module.dtype, workload, options.threads, (), UNSHARDED)
    make_runner = partial(PagedRunner, module, layers, kernels, expected.shape[1])
    _probe_and_move_weights(make_runner, kernels, expected, options.threads)
    log.info("The model runs on paged attention, with the %s kernels", kernels.name)

    capacity = capacity_without_cache(replace(options, speculate=0), kernels.page_size, context)
    cost = CacheCost.of(layer_caches(layers, kernels))
    # Sizing the cache needs only `forward` of a decoder.
    return cast(PagedRunner, fit_decoder(cast(DecoderFactory, make_runner), kernels, cost, capacity, options))


def _check_is_plain(module: Any) -> None:
    if module.config.is_encoder_decoder or vision_of(module.config):
        raise NotPageable("it has an encoder")
    if getattr(module, "is_quantized", False):
        raise NotPageable("transformers runs its quantized weights")
    argument_names = inspect.signature(module.forward).parameters
    for name in "position_ids", "logits_to_keep":
        if name not in argument_names:
            raise NotPageable(f"it takes no `{name}`")


@torch.no_grad()
def _own_logits(module: Any) -> Tensor:
    """Return the last logits of the sequences of `probes.run_paged`, each from a plain call of the module."""
    rows = []
    for tokens in probes.probe_sequence(probes.LONG).tokens, probes.other_tokens(probes.SHORT):
        try:
            rows.append(module(input_ids=torch.tensor([tokens], device=module.device)).logits[0, -1])
        except Exception as error:  # the model may be anyone's code
            raise NotPageable(f"it fails on a short text ({first_line(error)})") from error
    return torch.stack(rows).float()


def _probe_and_move_weights(
    make_runner: Callable[[Capacity], PagedRunner], kernels: Kernels, expected: Tensor, num_threads: int
) -> None:
    """Probe paged attention, and only then move the weights, since that cannot be undone. Both warm the kernels up."""
    capacity = Capacity(
        num_pages=2,
        page_size=kernels.page_size,
        max_length=probes.LONG,
        max_sequences=2,
        max_prefill_tokens=probes.LONG,
        max_background_tokens=0,
    )
    runner = make_runner(capacity)
    dtype = runner.module.dtype
    probe = partial(probes.run_paged, runner.forward)
    if problem := probes.find_problem(probe, expected, dtype):
        raise NotPageable(f"it would give: {problem}")

    if kernels.name != "cpu":  # the other kernels leave a float GEMM to torch anyway
        return
    moved_share = move_weights(runner.module, kernels, probe)
    if moved_share < MIN_MOVED_SHARE:
        torch.set_num_threads(num_threads)
    if problem := probes.find_problem(probe, expected, dtype):
        raise StartupError(f"the model fails on the cpu kernels ({problem}): try --kernels reference")
