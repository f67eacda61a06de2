"""Bits a weight, and perplexity by kind of text: python -m benchmarks.perplexity [--model MODEL] [QUANTIZE ...]

Each value of --quantize is compared with the unquantized model. Nothing is calibrated on these texts. The prose and the
chats in texts/ were written for this benchmark by a language model, and the code is a frozen sample of tokenmill's.
"""

import argparse
import json
import math
import time
from itertools import cycle
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.formats import WINDOW, windows
from tests.support.checkpoints import SMOLLM
from tests.support.engines import load_engine
from worker.quantizing.texts import perplexity

TEXTS = Path(__file__).parent / "texts"
NUM_REFERENCE_WINDOWS = 4


def texts_by_kind(model_id):
    tokenizer = AutoTokenizer.from_pretrained(model_id)

    def encode(texts):
        return [tokenizer.encode(text)[:WINDOW] for text in texts]

    def as_chat(turns):
        roles = cycle(["user", "assistant"])
        messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
        return tokenizer.apply_chat_template(messages, return_dict=False)[:WINDOW]

    return {
        "prose": encode((TEXTS / "prose.txt").read_text().split("\n\n")),
        "chat": [as_chat(turns) for turns in json.loads((TEXTS / "chat.json").read_text())],
        "code": encode(file.read_text() for file in sorted((TEXTS / "code").iterdir())),
        "reference": windows(tokenizer.backend_tokenizer)[:NUM_REFERENCE_WINDOWS],
    }


def bits_a_weight(model):
    """Count the matrices that every step reads, which are the layers' and the head, with their scales and zeros."""
    projections = model.parameters.projections
    num_weights = sum(math.prod(piece.shape) for projection in projections for piece in projection.pieces)
    num_weights += model.spec.vocab_size * model.spec.hidden_size
    linears = [model.parameters.head, *(projection.linear for projection in projections)]
    return 8 * sum(linear.weight.nbytes for linear in linears) / num_weights


def main(model_id, quantizations):
    texts = texts_by_kind(model_id)
    unquantized = None
    for quantize in None, *quantizations:
        began = time.perf_counter()
        engine = load_engine(model_id, threads=None, quantize=quantize)
        load_s = time.perf_counter() - began
        scores = {kind: perplexity(engine, of_kind) for kind, of_kind in texts.items()}
        unquantized = unquantized or scores
        report = ", ".join(f"{kind} {score:.2f} ({score / unquantized[kind]:.3f}×)" for kind, score in scores.items())
        print(f"{quantize or 'unquantized'}: {bits_a_weight(engine.model):.2f} bits, load {load_s:.0f} s, {report}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("quantize", nargs="*", default=["int8", "int4"])
    arguments = parser.parse_args()
    main(arguments.model, arguments.quantize)
