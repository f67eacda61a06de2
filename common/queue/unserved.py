"""Looks after a pool that has jobs but no worker, as after a restart with another model."""

from typing import NamedTuple

from common.queue.keyspace import Keyspace
from common.queue.scripts import by_name


class WaitingJobs(NamedTuple):
    model_id: str | None
    num_sequences: int
    num_workers: int
    fails_at: float | None  # the first of them, if there is no worker and none starts


class UnservedPool(Keyspace):
    async def sweep(self, model_id: str | None) -> bool:
        """Fail some of the jobs that have waited too long. A caller that serves the pool names its model.

        Return whether the pool is spent: no API serves it, and nothing is left in it.
        """
        return bool(await self._run("sweep", model_id=model_id))

    async def waiting_jobs(self) -> WaitingJobs | None:
        """Describe the unfinished jobs here. Return None if there are none."""
        reply = await self._run("unserved")
        if not reply:
            return None
        fields = by_name(reply)
        model_id = fields["model_id"].decode() if fields["model_id"] else None
        fails_at = fields["fails_at_ms"] and fields["fails_at_ms"] / 1000
        return WaitingJobs(model_id, fields["num_sequences"], fields["num_workers"], fails_at)
