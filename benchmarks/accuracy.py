"""How far the `cpu` kernels' logprobs are from those of transformers in float32, for each way of rounding.

python -m benchmarks.accuracy [MODEL]
"""

import argparse
from pydoc_data.topics import topics

import torch

from tests.support.checkpoints import SMOLLM, oracle
from tests.support.engines import load_engine
from tests.support.logits import logprob_errors

NUM_TOKENS = 384
TOPICS = "assignment", "exceptions", "import", "types"
SETTINGS = {
    "--exact-arithmetic": {"exact_arithmetic": True},
    "--exact-arithmetic --kv-cache-dtype int16": {"exact_arithmetic": True, "kv_cache_dtype": "int16"},
    "--kv-cache-dtype float32": {"kv_cache_dtype": "float32"},
    "the default": {},
    "--kv-cache-dtype int8": {"kv_cache_dtype": "int8"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    model_id = parser.parse_args().model
    reference = oracle(model_id)
    texts = []
    print("settings | mean | likeliest token, worst | 5 likeliest, worst | text's token, worst")
    for name, settings in SETTINGS.items():
        engine = load_engine(model_id, **settings)
        if not texts:
            encoded = [engine.vocabulary.tokenizer.encode(topics[topic]).ids[:NUM_TOKENS] for topic in TOPICS]
            texts = [(ids, reference(torch.tensor([ids])).logits[0, :-1].log_softmax(dim=1)) for ids in encoded]
        found = torch.cat([logprob_errors(engine, ids, expected) for ids, expected in texts])
        figures = found.mean(), found[:, 1].max(), found[:, 1:].max(), found[:, 0].max()
        print(name, *(f"{figure:.2g}" for figure in figures), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
