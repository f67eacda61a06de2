"""One reader's view of a job's log. Pub/sub is the fast way, and the log is the truth."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator

from redis.exceptions import RedisError

from api.errors import ApiError, redis_unavailable
from api.jobs.pacing import PACER, take_catch_up_turn
from common.errors import ErrorType
from common.generation import Finish
from common.queue.jobs import JobQueue, JobState
from common.queue.keys import Key
from common.queue.logs import decode_event, read_message
from common.queue.messages import WATCH_S, Aborted, Event, Status
from common.redis.connection import RETRY_S

MAILBOX_EVENTS = 1024  # a reader that falls further behind catches up from the log
MAILBOX_BYTES = 256 << 10
SILENCE_S = 5.0


class Feed:
    """Gives each of a job's events once and in order, whatever the subscription drops or repeats.

    A new job has no log to catch up on. A job that no worker holds for `queue_timeout_s` is failed.
    """

    def __init__(
        self, pool: JobQueue, job_id: str, num_sequences: int, *, is_new: bool, queue_timeout_s: float | None
    ) -> None:
        self.pool = pool
        self.job_id = job_id
        self.channel = pool.key(Key.EVENTS, job_id)
        self.subscribed = asyncio.Event()
        self.ended = False
        self.failure: ApiError | None = None  # why the job, or this reading of it, ended badly
        self.num_accepted_drafts = 0
        self.first_event_at: float | None = None  # by `perf_counter`
        self._queue_timeout_s = queue_timeout_s
        self._mailbox: deque[tuple[int, bytes]] = deque()  # each record, after its place in the log
        self._mailbox_bytes = 0
        self._wakeup = asyncio.Event()
        self._num_read = 0  # of the log's events
        self._next_positions = [0] * num_sequences
        self._num_unfinished = num_sequences
        self._is_behind = not is_new  # the log has events that the mailbox lacks
        self._must_rewind = False  # the log must be read again from its start
        self._is_silent = False
        self._heard_at = time.monotonic()  # from Redis
        self._held_at = self._heard_at  # by a worker

    @property
    def num_tokens(self) -> int:
        return sum(self._next_positions)

    def on_subscribed(self) -> None:
        if self.subscribed.is_set():
            # Redis may have restarted without the end of its log, which will be written again.
            self._is_behind = True
            self._must_rewind = True
        self.subscribed.set()
        self._wakeup.set()

    def on_message(self, data: bytes) -> None:
        first_place, records = read_message(data)
        has_room = len(self._mailbox) + len(records) <= MAILBOX_EVENTS and self._mailbox_bytes < MAILBOX_BYTES
        if records and has_room:
            self._mailbox.extend(enumerate(records, first_place))
            self._mailbox_bytes += len(data)
        else:
            self._is_behind = True
        self._wakeup.set()

    def interrupt(self, why: ApiError) -> None:
        """Make `updates` raise, unless the job has ended."""
        if not self.ended:
            self.failure = why
        self._wakeup.set()

    async def updates(self) -> AsyncIterator[list[Event]]:
        """Yield lists of new events, up to the job's last. An empty list says that all has been quiet for a while.

        Raises an ApiError for what stops this reader but is not in the log.
        """
        self._watch_silence()
        try:
            while not self.ended:
                await self._wait_for_slot()
                was_silent = self._is_silent
                self._is_silent = False
                events = self._read_mailbox()
                may_have_missed_events = self._is_behind or (was_silent and not events)
                if may_have_missed_events:
                    events += await self._read_log()
                new_events = self._accept_new(events)
                if new_events or was_silent:
                    yield new_events
        except ApiError as error:
            self.failure = error
            raise
        finally:
            self._timer.cancel()

    async def _wait_for_slot(self) -> None:
        """Wait until there is something to do and the pacer allows it. Raise if the feed was interrupted."""
        has_work = self._is_behind or self._mailbox or self._is_silent or self.failure
        if not has_work:
            self._wakeup.clear()
            await self._wakeup.wait()
        wait_s = PACER.take_slot()
        if wait_s > 0:
            await asyncio.sleep(wait_s)
        if self.failure:
            raise self.failure

    def _watch_silence(self) -> None:
        """Wake the reader after a silence. One slow timer does it, since one for each wait costs more than a token."""
        interval_s = min(SILENCE_S, self._queue_timeout_s or SILENCE_S)
        left_s = self._heard_at + interval_s - time.monotonic()
        if left_s <= 0:
            self._is_silent = True
            self._wakeup.set()
            left_s = interval_s
        self._timer = asyncio.get_running_loop().call_later(left_s, self._watch_silence)

    def _read_mailbox(self) -> list[Event]:
        """Take the published events that follow those already read, and note any gap."""
        events = []
        self._mailbox_bytes = 0
        while self._mailbox:
            place, record = self._mailbox.popleft()
            if place == self._num_read + 1 and not self._must_rewind:
                self._num_read += 1
                events.append(decode_event(record))
            elif place > self._num_read:
                self._is_behind = True
        return events

    async def _read_log(self) -> list[Event]:
        """Read the next page of the log, so that a long one goes at the reader's pace. A short outage gives none."""
        if self._must_rewind:
            self._num_read = 0
        self._must_rewind = False
        self._is_behind = False
        try:
            page = await self.pool.read_page(self.job_id, self._num_read)
            if page and not page.records and self._queue_timeout_s:
                await self._fail_if_unclaimed(self._queue_timeout_s)
        except RedisError as error:
            if time.monotonic() - self._heard_at > WATCH_S:
                raise redis_unavailable() from error
            await asyncio.sleep(RETRY_S)
            self._is_behind = True
            return []
        self._heard_at = time.monotonic()
        if page is None:
            raise ApiError(ErrorType.INCOMPLETE, "The job is no longer in Redis: it was erased, or Redis lost its data")
        self._num_read += len(page.records)
        if self._num_read < page.log_length:
            self._is_behind = True
            await take_catch_up_turn()
        return [decode_event(record) for record in page.records]

    async def _fail_if_unclaimed(self, timeout_s: float) -> None:
        state = await self.pool.read_state(self.job_id)
        if state and await self._is_held(state):
            self._held_at = time.monotonic()
        elif time.monotonic() - self._held_at >= timeout_s:
            why = Aborted(ErrorType.UNAVAILABLE, f"No worker took the request within {timeout_s:g} s")
            await self.pool.abort(self.job_id, Status.FAILED, why)

    async def _is_held(self, state: JobState) -> bool:
        """Say whether a worker that is alive runs the job."""
        if state.status is not Status.RUNNING or not state.worker:
            return False
        return any(worker.id == state.worker for worker in await self.pool.workers())

    def _accept_new(self, events: list[Event]) -> list[Event]:
        """Return the events that the reader has not had yet, and count them as given."""
        new_events: list[Event] = []
        for event in events:
            if self.ended:
                break
            if isinstance(event, Aborted):
                self.ended = True
                self.failure = ApiError(event.error_type, event.message)
                new_events.append(event)
            elif event.token.position == self._next_positions[event.sequence]:
                self._next_positions[event.sequence] += 1
                if event.token.finish:
                    self._finish_sequence(event.token.finish)
                new_events.append(event)
        if new_events:
            self.first_event_at = self.first_event_at or time.perf_counter()
            self._heard_at = time.monotonic()
            self._held_at = self._heard_at
        return new_events

    def _finish_sequence(self, finish: Finish) -> None:
        self.num_accepted_drafts += finish.accepted_drafts
        self._num_unfinished -= 1
        self.ended = self._num_unfinished == 0
