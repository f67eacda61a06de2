"""Pages through several sorted sets of ids as if they were one. An id's score is its time."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from common.queue.keyspace import ITEMS_PER_CALL, Keyspace


class Index(NamedTuple):
    keyspace: Keyspace
    key: str


class _Place(NamedTuple):
    score: float
    id: str


async def walk(indexes: Sequence[Index], after: str | None, *, newest_first: bool) -> AsyncIterator[list[str]]:
    """Yield the ids in pages: from the one that follows `after`, or from the first if that is not there."""
    start = await _place_of(after, indexes) if after else None
    while True:
        places = []
        for index in indexes:
            places += await _places_after(start, index, newest_first)
        page = sorted(places, reverse=newest_first)[:ITEMS_PER_CALL]
        if not page:
            return
        yield [place.id for place in page]
        start = page[-1]


async def _place_of(id_: str, indexes: Sequence[Index]) -> _Place | None:
    for keyspace, key in indexes:
        score = await keyspace.redis.zscore(key, id_)
        if score is not None:
            return _Place(score, id_)
    return None


async def _places_after(start: _Place | None, index: Index, newest_first: bool) -> list[_Place]:
    """Read at least a page of one set, if it has that many."""
    redis = index.keyspace.redis
    first_score, last_score = ("+inf", "-inf") if newest_first else ("-inf", "+inf")
    num_ties = await redis.zcount(index.key, start.score, start.score) if start else 0
    rows = await redis.zrange(
        index.key,
        start.score if start else first_score,
        last_score,
        desc=newest_first,
        byscore=True,
        withscores=True,
        offset=0,
        num=num_ties + ITEMS_PER_CALL,
    )
    places = [_Place(score, id_.decode()) for id_, score in rows]
    if not start:
        return places
    return [place for place in places if (place < start if newest_first else place > start)]
