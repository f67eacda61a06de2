"""What quantizing costs in perplexity, beside llama.cpp's Q4_0 scheme: python -m benchmarks.perplexity [MODEL]"""

import math
import sys
from pydoc_data.topics import topics
from statistics import mean

import torch

from common.generation import Request
from tests.support.bare import run_all
from tests.support.checkpoints import SMOLLM, oracle
from tests.support.engines import load_engine

WINDOW, NUM_WINDOWS = 512, 24


def windows(tokenizer):
    """The starts of the longest topics of Python's language reference."""
    texts = sorted(topics.values(), key=len, reverse=True)[:NUM_WINDOWS]
    return [tokenizer.encode(" ".join(text.split())).ids[:WINDOW] for text in texts]


def ours(engine):
    prompts = windows(engine.vocabulary.tokenizer)
    outputs = run_all(engine, {str(index): Request(ids, 1, score_prompt=True) for index, ids in enumerate(prompts)})
    return math.exp(-mean(token.logprob for (first,) in outputs.values() for token in first.prompt[1:]))


def as_gguf(weight, bits):
    """Blocks of 32 with a float16 scale. Q4_0 takes the weight furthest from 0 to -8, and Q8_0 to 127."""
    blocks = weight.unflatten(1, (-1, 32))
    scale = blocks.gather(2, blocks.abs().argmax(2, keepdim=True)) / (-8 if bits == 4 else 127)
    codes = (blocks / scale).nan_to_num().add(0.5).floor().clamp(max=2 ** (bits - 1) - 1)
    return (codes * scale.half()).flatten(1)


def q4_0(model_id, prompts):
    """In transformers, with exact activations. Embedding and head are Q8_0, as llama-quantize leaves SmolLM2's."""
    model = oracle(model_id)
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            weight = weight.T if ".c_" in name else weight
            weight.copy_(as_gguf(weight, bits=4 if ".layers." in name or ".h." in name else 8))
    losses = [model(ids, labels=ids).loss.item() for ids in torch.tensor(prompts)[:, None]]
    return math.exp(mean(losses))


def main(model_id=SMOLLM):
    engine = load_engine(model_id, threads=None)
    exact = ours(engine)
    print(f"unquantized: {exact:.3f}")
    results = {name: ours(load_engine(model_id, threads=None, quantize=name)) for name in ("int8", "int4")}
    torch.set_num_threads(2)
    for name, perplexity in (results | {"Q4_0": q4_0(model_id, windows(engine.vocabulary.tokenizer))}).items():
        print(f"{name}: {perplexity:.3f} ({perplexity / exact - 1:+.2%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
