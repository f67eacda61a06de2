"""The host's Python time for a decode step, as it is beside a GPU: python -m benchmarks.host_time

The forward pass is left out, and the vocabulary is tiny, so that what remains is planning, building the batch, reading
the tokens and detokenizing. Launching the sampler and publishing are not counted.
"""

import time
from statistics import median

import torch
from transformers import AutoConfig

from benchmarks.against_transformers import random_engine
from common.generation import GenerationRequest
from common.system.resources import settle_memory

BATCH_SIZES = 1, 64, 256, 512
PROMPT_TOKENS = 1000
NUM_STEPS = 100
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
}


def step_time_s(batch_size):
    options = {"kernels": "reference", "max_batch_prefill_tokens": 4096, "max_batch_total_tokens": 2048 * batch_size}
    engine = random_engine(AutoConfig.for_model("llama", **SHAPE), torch.device("cpu"), batch_size, **options)
    torch.set_num_threads(1)  # or this thread would spin while others compute
    engine.model.runs_ahead = True
    engine.model.kernels.run = lambda forward, batch: None
    for index in range(batch_size):
        engine.add(str(index), GenerationRequest(torch.randint(256, (PROMPT_TOKENS,)).tolist(), 1000))
    while any(sequence.is_prefilling for sequence in engine.scheduler.waiting + engine.scheduler.running):
        engine.step()

    settle_memory()
    times_s = []
    for _ in range(NUM_STEPS):
        began = time.thread_time()
        engine.step()
        times_s.append(time.thread_time() - began)
    return median(times_s)


if __name__ == "__main__":
    for size in BATCH_SIZES:
        print(f"{size} sequences: {1000 * step_time_s(size):.2f} ms")
