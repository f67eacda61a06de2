"""The engine's decoding beside transformers' own generation, on random weights, in alternating runs.

python -m benchmarks.against_transformers benchmarks/shapes/qwen3.5-0.8b.json -b 16
"""

import argparse
import time
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cli.bench.steps import Trial, bare_engine, measure
from common.generation import GenerationRequest
from worker.kernels.choice import choose_device, torch_threads
from worker.loading.decoder import DecoderSource, build_decoder
from worker.loading.options import Options
from worker.models.families import describe
from worker.weights.random import RandomWeights

THREADS = 2
CONTEXT = 2048


def random_engine(config, device, max_batch_size, **options):
    source = DecoderSource(config.model_type, describe(config), RandomWeights(torch.bfloat16, device), CONTEXT)
    return bare_engine(build_decoder(source, Options(device, THREADS, max_batch_size, 0.5, **options)))


def random_module(config, device, dtype):
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def transformers_rate(module, batch_size, prompt_tokens, new_tokens):
    """Return the tokens a second that `generate` decodes, from its first token to its last."""
    times = []

    def note_time(input_ids, scores):
        input_ids.cpu()  # waits for the device
        times.append(time.perf_counter())
        return scores

    prompts = torch.randint(module.config.vocab_size, (batch_size, prompt_tokens), device=module.device)
    options = {"max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0, "logits_processor": [note_time]}
    with torch_threads(THREADS):
        module.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    return batch_size * (len(times) - 1) / (times[-1] - times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("-b", "--batch-size", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=9)
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()
    config = AutoConfig.from_pretrained(arguments.config)
    device = choose_device(None)
    size = arguments.batch_size

    engine = random_engine(config, device, size)
    trial = Trial(GenerationRequest([0] * arguments.prompt_tokens, arguments.new_tokens), num_runs=1, num_warmups=1)
    # Which of the two is faster on a CPU depends on its instructions.
    for dtype in [torch.bfloat16, torch.float32] if device.type == "cpu" else [torch.bfloat16]:
        module = random_module(config, device, dtype)
        pairs = []
        for _ in range(arguments.pairs):
            (ours,), _ = measure(engine, [size], trial, THREADS)
            theirs = transformers_rate(module, size, arguments.prompt_tokens, arguments.new_tokens)
            pairs.append((ours["decode_tokens_per_s"], theirs, ours["decode_tokens_per_s"] / theirs))
        ours, theirs, ratio = map(median, zip(*pairs, strict=True))
        print(f"Tokens a second: ours {ours:.1f}, transformers in {dtype} {theirs:.1f}, ratio {ratio:.2f}")
        del module


if __name__ == "__main__":
    main()
