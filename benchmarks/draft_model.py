"""What a draft model gains on greedy prose, in the engine: python -m benchmarks.draft_model [ROUNDS] [NEW_TOKENS]

SmolLM2-360M writes alone, with an int4 SmolLM2-135M as its draft model, and with its own int4 copy. The time runs from
the request to its last token, so it includes both models' prefills.
"""

import sys
import time
from statistics import median

from common.generation import GenerationRequest
from common.system.resources import settle_memory
from tests.support.bare import run_all
from tests.support.checkpoints import SMOLLM
from tests.support.engines import load_engine

SERVED = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFT_MODELS = {"135M in int4": SMOLLM, "its own int4 copy": SERVED}
TASKS = (
    "Write a story about a miller's daughter who becomes an engineer.",
    "Explain to a child why the sky is blue, and why sunsets are red.",
    "Write a letter to a friend about your first winter in a new city.",
    "Describe how the printing press changed Europe.",
)


def load(**settings):
    return load_engine(SERVED, threads=None, prefix_caching=False, disable_grammar_support=True, **settings)


def write(engine, task, new_tokens):
    """Return the ids that an engine writes, the seconds that it takes, and its accepted drafts."""
    text = f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n"
    request = GenerationRequest(engine.vocabulary.tokenizer.encode(text).ids, new_tokens)
    began = time.perf_counter()
    tokens = run_all(engine, {"a": request})["a"]
    return [token.id for token in tokens], time.perf_counter() - began, tokens[-1].finish.accepted_drafts


def main(rounds=3, new_tokens=200):
    engines = {"no drafts": load()}
    engines |= {name: load(draft_model_id=model, draft_quantize="int4") for name, model in DRAFT_MODELS.items()}
    for engine in engines.values():
        write(engine, "Say something about rivers.", min(new_tokens, 64))  # warms up
    settle_memory()

    speeds = {name: [] for name in engines}
    drafted_shares = {}
    for _ in range(rounds):
        by_task = [{name: write(engine, task, new_tokens) for name, engine in engines.items()} for task in TASKS]
        for name in engines:
            texts, times_s, accepted = zip(*(results[name] for results in by_task), strict=True)
            assert list(texts) == [results["no drafts"][0] for results in by_task], f"{name} changed the text"
            num_tokens = sum(map(len, texts))
            speeds[name].append(num_tokens / sum(times_s))
            drafted_shares[name] = sum(accepted) / num_tokens
    for name, own in speeds.items():
        ratio = median(ours / plain for ours, plain in zip(own, speeds["no drafts"], strict=True))
        print(f"{name}: {median(own):.1f} tokens/s, {ratio:.2f}×, {drafted_shares[name]:.0%} of the tokens drafted")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
