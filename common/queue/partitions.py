"""Spreads one pool over several hash slots, and so over a cluster's masters.

Each partition is a whole queue with an id of its own, which its jobs' ids start with. The first has the pool's id.
"""

from functools import cache
from itertools import count

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from common.queue.keys import digest

MIN_OWN_PARTITIONS = 3  # of a worker. Since neighbours overlap, none gets much more work than another


def partition_ids(pool: str, num_partitions: int) -> list[str]:
    """List a pool's partitions. A larger number only adds to the list."""
    return [pool, *(_partition_id(pool, number) for number in range(1, num_partitions))]


def own_partitions(rank: int, num_workers: int, num_partitions: int) -> set[int]:
    """Choose the partitions that a worker serves first. Each one that it writes to costs Redis a call a step."""
    first = rank * num_partitions // num_workers
    num_own = max(MIN_OWN_PARTITIONS, -(-num_partitions // num_workers))
    return {(first + offset) % num_partitions for offset in range(num_own)}


@cache
def _partition_id(pool: str, number: int) -> str:
    """Search for an id that falls in the partition's slot."""
    offset = round(_share_of_slots(number) * REDIS_CLUSTER_HASH_SLOTS)
    slot = (key_slot(pool.encode()) + offset) % REDIS_CLUSTER_HASH_SLOTS
    stem = digest(f"{pool} partition {number}")[:7]
    candidates = (f"{stem}{ending:05x}" for ending in count())
    return next(candidate for candidate in candidates if key_slot(candidate.encode()) == slot)


def _share_of_slots(number: int) -> float:
    """Place a partition on the ring of slots, from the first. 3, 6, 12, ... partitions lie evenly around it."""
    lap, third = divmod(number, 3)
    within_third = sum(int(bit) / 2**place for place, bit in enumerate(reversed(f"{lap:b}"), start=1))
    return (third + within_third) / 3
