"""Memory, speed and perplexity of each format: python -m benchmarks.formats [NAME=MODEL ...]

It measures the default model as it is and under each --quantize, and then the checkpoints that are named.
"""

import sys
import time
from pydoc_data.topics import topics
from statistics import median

from common.generation import GenerationRequest
from tests.support.bare import run_all
from tests.support.checkpoints import SMOLLM
from tests.support.engines import load_engine
from worker.quantizing.texts import perplexity

ROUNDINGS = None, "int8", "int4", "fp8", "bitsandbytes", "bitsandbytes-nf4"
ROUNDS = 5
NEW_TOKENS = 32
WINDOW = 512
NUM_WINDOWS = 24


def windows(tokenizer):
    """Tokenize the starts of the longest topics of Python's language reference."""
    texts = sorted(topics.values(), key=len, reverse=True)[:NUM_WINDOWS]
    return [tokenizer.encode(" ".join(text.split())).ids[:WINDOW] for text in texts]


def tokens_per_second(engine):
    began = time.perf_counter()
    run_all(engine, {"a": GenerationRequest([5], NEW_TOKENS, ignore_eos=True)})
    return NEW_TOKENS / (time.perf_counter() - began)


def main(named):
    engines = {kind or "bfloat16": load_engine(SMOLLM, threads=None, quantize=kind) for kind in ROUNDINGS}
    for entry in named:
        name, _, model_id = entry.partition("=")
        engines[name] = load_engine(model_id, threads=None)
    rounds = [{name: tokens_per_second(engine) for name, engine in engines.items()} for _ in range(ROUNDS)]
    for name, engine in engines.items():
        size = sum(projection.linear.weight.nbytes for projection in engine.model.parameters.projections)
        rate = median(rates[name] for rates in rounds)
        ratio = median(rates[name] / rates["int4"] for rates in rounds)
        quality = perplexity(engine, windows(engine.vocabulary.tokenizer))
        print(f"{name}: {size / 1e6:.1f} MB, {rate:.0f} tokens/s, {ratio:.2f} of int4, perplexity {quality:.3f}")


if __name__ == "__main__":
    main(sys.argv[1:])
