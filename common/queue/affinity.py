"""Names for prefixes, by which a conversation's next turn finds the worker that has its last one in cache."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import blake2b

STEP = 16


def prefix_hashes(tokens: Sequence[int]) -> list[str]:
    """Longest first. The lengths are the same for every prompt, and thin out as they grow."""
    data, running, hashes, start = memoryview(array("I", tokens)), blake2b(digest_size=12), [], 0
    for end in _lengths(len(tokens)):
        running.update(data[start:end])
        hashes.append(running.hexdigest())
        start = end
    return hashes[::-1]


def hints(prompt: Sequence[int], output: Sequence[int]) -> list[str]:
    """What a finished sequence leaves behind. Its output may come back as other tokens, so its prompt counts too."""
    return list({*prefix_hashes(prompt)[:1], *prefix_hashes([*prompt, *output])[:1]})


def _lengths(limit: int) -> Iterator[int]:
    length = STEP
    while length <= limit:
        yield length
        length += max(STEP, 2 ** (length.bit_length() - 1) // STEP)
