"""What `gpu_check` measures. Each case loads one model with random weights, and yields a figure at a time."""

import gc
import random
import time
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

from benchmarks.against_transformers import THREADS, random_engine, random_module, transformers_rate
from cli.bench.cost import Cost, step_cost
from cli.bench.steps import Trial, measure
from common.generation import GenerationRequest, SamplingParams

PROMPT_TOKENS = 128
NEW_TOKENS = 24
NUM_STEPS = 12  # that are profiled, or timed with prompts among them
GREEDY = GenerationRequest([0] * PROMPT_TOKENS, NEW_TOKENS)
SAMPLED = replace(GREEDY, sampling=SamplingParams(temperature=0.8, top_p=0.9))


class Case(NamedTuple):
    shape: str
    batch_sizes: tuple[int, ...]
    quantize: str | None = None


CASES = {
    "dense": Case("llama-3.1-8b", (1, 64, 256)),
    "int4": Case("llama-3.1-8b", (1, 64), "int4"),
    "fp8": Case("llama-3.1-8b", (1, 64), "fp8"),
    "experts": Case("qwen3-30b-a3b-12-layers", (1, 64)),
    "recurrent": Case("qwen3.5-0.8b", (1, 64)),
    "small": Case("qwen3-0.6b", (1, 256)),  # its steps are so short that the host's time shows
}


def run_case(case, shapes, device, max_batch_size):
    config = AutoConfig.from_pretrained(shapes / f"{case.shape}.json")
    sizes = sorted({min(size, max_batch_size) for size in case.batch_sizes})
    yield from _measure_engine(case, config, device, sizes)
    if case.quantize:  # transformers would need other libraries for those
        return
    gc.collect()
    torch.cuda.empty_cache()
    module = random_module(config, device, torch.bfloat16)
    for size in sizes[:2]:
        rate = max(transformers_rate(module, size, PROMPT_TOKENS, NEW_TOKENS) for _ in range(2))
        yield {"step": "decode by transformers", "batch_size": size, "tokens_per_s": rate}


def _measure_engine(case, config, device, sizes):
    largest = sizes[-1]
    cache_tokens = 512 * (largest + 1)  # whole pages, even of 256
    graphs = [*sizes, largest + 1]
    options = {"quantize": case.quantize, "max_batch_total_tokens": cache_tokens, "cuda_graphs": graphs}
    engine = random_engine(config, device, largest + 1, **options)

    for name, request, batch_sizes in ("decode", GREEDY, sizes), ("decode with top-p", SAMPLED, [largest]):
        measurements, roofline = measure(engine, batch_sizes, Trial(request, num_runs=2, num_warmups=1), THREADS)
        for found in measurements:
            size = found["batch_size"]
            if request is GREEDY:
                yield _figure("prefill", size, found["prefill_tokens_per_s"], found["prefill_percent_of_limit"])
            with _Traffic(engine, request, size) as traffic:
                idle = _idle_percent(traffic.step, device)
            yield _figure(name, size, found["decode_tokens_per_s"], found["decode_percent_of_limit"], idle)
    yield _mixed_steps(engine, sizes[min(1, len(sizes) - 1)], roofline, device)


def _figure(step, batch_size, tokens_per_s, percent_of_limit, idle_percent=None):
    return {
        "step": step,
        "batch_size": batch_size,
        "tokens_per_s": tokens_per_s,
        "percent_of_limit": percent_of_limit,
        "idle_percent": idle_percent,
    }


class _Traffic:
    """Keeps a batch of sequences decoding."""

    def __init__(self, engine, request, batch_size):
        self._engine = engine
        self._request = request
        self._batch_size = batch_size
        self._ids = map(str, count())
        self._added = []

    def __enter__(self):
        prefilling = {self._add(new_tokens=300) for _ in range(self._batch_size)}
        while prefilling:
            prefilling -= {id_ for id_, _ in self._engine.step()}
        return self

    def __exit__(self, *_):
        for id_ in self._added:
            self._engine.remove(id_)

    def step(self, with_prompt=False):
        if with_prompt:
            self._add(new_tokens=1)
        self._engine.step()

    def _add(self, new_tokens):
        self._added.append(next(self._ids))
        prompt = random.choices(range(self._engine.model.vocab_size), k=PROMPT_TOKENS)
        self._engine.add(self._added[-1], replace(self._request, prompt=prompt, max_new_tokens=new_tokens))
        return self._added[-1]


def _mixed_steps(engine, batch_size, roofline, device):
    """Time steps that each read a new prompt beside the decodes."""
    with _Traffic(engine, GREEDY, batch_size) as traffic:
        step = partial(traffic.step, with_prompt=True)
        idle = _idle_percent(step, device)
        admissions_before = engine.scheduler.num_admissions
        began = time.perf_counter()
        for _ in range(NUM_STEPS):
            step()
        step_s = (time.perf_counter() - began) / NUM_STEPS
        prompts_per_step = (engine.scheduler.num_admissions - admissions_before) / NUM_STEPS

    decodes = step_cost(engine.model, batch_size, PROMPT_TOKENS, 1)
    prompt = step_cost(engine.model, 1, 0, PROMPT_TOKENS)
    # The weights are read once for both.
    float_ops = decodes.float_ops + prompts_per_step * prompt.float_ops
    cost = Cost(decodes.num_bytes, float_ops, decodes.integer_ops + prompts_per_step * prompt.integer_ops)
    rate = (batch_size + prompts_per_step * PROMPT_TOKENS) / step_s
    return _figure("decode beside a prompt", batch_size, rate, round(100 * roofline.least_time_s(cost) / step_s), idle)


def _idle_percent(step, device):
    """Return the share of some steps' time in which the GPU ran nothing, or None if there is no profile of one."""
    if device.type != "cuda":
        return None
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(NUM_STEPS):
            step()
        torch.cuda.synchronize()
    spans = [event.time_range for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    if not spans:
        return None
    whole = max(span.end for span in spans) - min(span.start for span in spans)
    return round(100 * (1 - sum(span.elapsed_us() for span in spans) / whole))
