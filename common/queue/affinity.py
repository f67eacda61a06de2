"""Prefix-aware routing: hashes by which a conversation's next turn finds the worker that has its last one in cache."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import blake2b

STEP = 16


def prefix_hashes(tokens: Sequence[int], cache_salt: str | None = None) -> list[str]:
    """Hash the prefixes of some tokens, longest first. As in the prefix cache, only equal salts match."""
    data = memoryview(array("I", tokens))
    hasher = blake2b((cache_salt or "").encode(), digest_size=12)
    hashes = []
    start = 0
    for end in _prefix_lengths(len(tokens)):
        hasher.update(data[start:end])
        hashes.append(hasher.hexdigest())
        start = end
    return hashes[::-1]


def hints(prompt: Sequence[int], output: Sequence[int], cache_salt: str | None = None) -> list[str]:
    """Return the hashes by which a finished sequence's cache can be found.

    Its output may be tokenized differently when it comes back, so its prompt alone gets a hash too.
    """
    of_prompt = prefix_hashes(prompt, cache_salt)[:1]
    of_whole = prefix_hashes([*prompt, *output], cache_salt)[:1]
    return list({*of_prompt, *of_whole})


def _prefix_lengths(limit: int) -> Iterator[int]:
    """Yield the lengths that are hashed. They are the same for every prompt, with at most STEP in each doubling."""
    length = STEP
    while length <= limit:
        yield length
        power_of_two = 2 ** (length.bit_length() - 1)
        length += max(STEP, power_of_two // STEP)
