"""Which tests are slow, and so left out of `make test-quick`.

The rules go by where a test is and what it uses, so that they cover new tests too. A test that is slow for a reason of
its own has `@pytest.mark.slow`.
"""

import inspect
from pathlib import Path

from tests.support.checkpoints import FLAN_T5, GPT2, MINILM, MPNET, MULTILINGUAL, RERANKER, SMOLLM, SMOLVLM

TESTS = Path(__file__).parents[1]
SLOW_FOLDERS = "compat", "deployment", "faults", "gpu"
# These build many models or generate many tokens, so only the first test of each file that is not slow counts as quick.
SAMPLED_PATHS = [
    "cli/bench",
    "cli/commands",
    "common/checkpoints",
    "e2e/test_request_fields.py",
    "worker/engine/test_speculation.py",
    "worker/kernels",
    "worker/loading",
    "worker/models",
    "worker/weights",
]
# A test is slow if it, or a helper or fixture in its file, uses one of these.
SLOW_NAMES = {
    *("cluster", "Cluster"),  # servers of its own
    *("subprocess", "fails", "chromium"),  # another program
    *("FLAN_T5", "GPT2", "SMOLLM", "SMOLVLM", "MINILM", "RERANKER"),  # a real model
}
REAL_MODELS = FLAN_T5, GPT2, SMOLLM, SMOLVLM, MINILM, MPNET, MULTILINGUAL, RERANKER


def slow_tests(items):
    """Yield the slow ones of pytest's items."""
    sampled_files = set()
    for item in items:
        if _is_slow(item) or item.path in sampled_files:
            yield item
        elif _is_in(SAMPLED_PATHS, item):
            sampled_files.add(item.path)


def _is_slow(item):
    return _is_in(SLOW_FOLDERS, item) or _has_a_real_model(item) or not SLOW_NAMES.isdisjoint(_names_used(item))


def _is_in(paths, item):
    return any(item.path.is_relative_to(TESTS / path) for path in paths)


def _has_a_real_model(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, str) and value in REAL_MODELS for value in parameters)


def _names_used(item):
    """Return the fixtures and global names that a test uses, itself or through other functions in its file."""
    names = set()
    pending = [item.originalname, *item.fixturenames]
    while pending:
        name = pending.pop()
        if name in names:
            continue
        names.add(name)
        value = vars(item.module).get(name)
        if getattr(value, "__module__", None) == item.module.__name__:
            function = inspect.unwrap(value)
            if inspect.isfunction(function):
                pending += _names_in(function.__code__)
    return names


def _names_in(code):
    yield from code.co_names
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _names_in(nested)
