"""Takes a batch job from its input file to its output files.

All state is in Redis, and each step is safe to repeat, so any API can go on from wherever another one died.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import msgspec

from api.background import batch_lines
from api.background.batch_input import BadFile, InputFile
from api.background.surprises import surprises_as_api_errors
from api.errors import ApiError
from api.http.json import parse_json
from api.jobs.batch_results import error_fields
from api.jobs.results import describe_job
from api.jobs.retention import BATCH_JOB_TTL_S
from api.jobs.services import Services
from api.jobs.text_limit import check_text
from api.jobs.threads import classify_request
from common.errors import ErrorType
from common.queue import files, keys
from common.queue.batches import Answer, BatchDataMissing, BatchJob, BatchLine, BatchStatus, Outcome
from common.queue.files import File
from common.queue.jobs import NewJob
from common.queue.messages import Lane, Status
from common.tenants import SOLE_TENANT

LINES_PER_WORKER = 256  # in the window: enough to keep a worker's batch full between two passes
PASS_INTERVAL_S = 0.2
MAX_FAULTS = 3  # in a row, before a batch job is failed
FILE_KINDS = {Outcome.COMPLETED: "output", Outcome.FAILED: "error"}

log = logging.getLogger(__name__)


class BatchRunner:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.batch_jobs
        self._faults: Counter[str] = Counter()  # by batch id

    async def may_work_on(self, batch_job: BatchJob) -> bool:
        """Say whether this API may advance a batch job. Any may end one, even if its models are served no more."""
        if not batch_job.status.is_running or time.time() > batch_job.spec.expires_at:
            return True
        models = self._services.models
        pools = {model_id: models.pool_ids[stand_in] for model_id, stand_in in models.stand_ins(batch_job.spec).items()}
        return await self._store.may_work_on(batch_job, pools)

    async def advance(self, batch_id: str, duration_s: float) -> None:
        """Work on a batch job for about `duration_s`, or until it ends. Only Redis's errors are raised."""
        try:
            with surprises_as_api_errors(f"{batch_id:.13}"):
                try:
                    await self._advance(batch_id, time.monotonic() + duration_s)
                except BatchDataMissing:
                    await self._fail_unless_ended(batch_id)
        except ApiError as error:
            self._faults[batch_id] += 1
            if self._faults[batch_id] < MAX_FAULTS:
                return
            await self._fail(batch_id, error.message)
        del self._faults[batch_id]

    async def _advance(self, batch_id: str, deadline: float) -> None:
        while time.monotonic() < deadline:
            batch_job = await self._store.get(batch_id)
            if batch_job is None or batch_job.status.is_final or not await self.may_work_on(batch_job):
                return
            if batch_job.status is BatchStatus.FINALIZING:
                await self._finalize(batch_job)
            elif batch_job.status is BatchStatus.CANCELLING:
                await self._give_up(batch_job, BatchStatus.CANCELLED)
            elif time.time() > batch_job.spec.expires_at:
                await self._give_up(batch_job, BatchStatus.EXPIRED)
            elif batch_job.status is BatchStatus.VALIDATING:
                await self._validate(batch_job)
            else:
                await self._run_window(batch_job, deadline)

    async def _validate(self, batch_job: BatchJob) -> None:
        try:
            await self._store.begin(batch_job.id, InputFile(batch_job.spec, self._services).lines())
        except BadFile as error:
            await self._store.move(batch_job.id, [BatchStatus.VALIDATING], BatchStatus.FAILED, error.fields)

    async def _run_window(self, batch_job: BatchJob, deadline: float) -> None:
        """Collect the answers of the lines in the window, and start those that have no job."""
        num_workers = 0
        for pool in self._services.models.pools.values():
            num_workers += len(await pool.workers())
        window = await self._store.window(batch_job.id, LINES_PER_WORKER * max(1, num_workers))
        if not window:
            await self._store.move(batch_job.id, [BatchStatus.IN_PROGRESS], BatchStatus.FINALIZING, {})
            return
        ended, unstarted = await self._classify(window)
        await self._collect(batch_job, ended)
        await self._start_all(batch_job, unstarted, deadline)
        await asyncio.sleep(PASS_INTERVAL_S)

    async def _classify(self, window: dict[int, str | None]) -> tuple[dict[int, str], list[int]]:
        """Find the lines whose jobs have ended, and those that have no job, or one that Redis has lost."""
        statuses = await self._statuses([job_id for job_id in window.values() if job_id])
        ended = {}
        unstarted = []
        for number, job_id in window.items():
            if job_id is None or job_id not in statuses:
                unstarted.append(number)
            elif statuses[job_id].is_final:
                ended[number] = job_id
        return ended, unstarted

    async def _statuses(self, job_ids: list[str]) -> dict[str, Status]:
        """Read the statuses of those jobs that Redis has, with one call to each pool."""
        statuses = {}
        for pool, in_pool in self._services.queue.by_pool(job_ids).items():
            for job_id, status in zip(in_pool, await pool.statuses(in_pool), strict=True):
                if status is not None:
                    statuses[job_id] = status
        return statuses

    async def _start_all(self, batch_job: BatchJob, numbers: list[int], deadline: float) -> None:
        async for lines in self._store.lines(batch_job.id, numbers):
            for line in lines:
                queue_takes_more = await self._start(batch_job, await self._store.with_text(batch_job.id, line))
                if not queue_takes_more or time.monotonic() > deadline:  # a window of photos outlasts a slice
                    return

    async def _start(self, batch_job: BatchJob, line: BatchLine) -> bool:
        """Queue a line's job, or answer the line with its error. Return whether the queue can take more."""
        try:
            with surprises_as_api_errors(f"Line {line.number} of {batch_job.id:.13}"):
                job = await self._prepare(batch_job, line)
                if await self._store.assign(batch_job.id, line.number, job.id):
                    await self._services.limiter.enqueue(job)
        except ApiError as error:
            if error.error_type in (ErrorType.OVERLOADED, ErrorType.UNAVAILABLE):
                return False
            answer = batch_lines.failed(batch_job.id, line, error.error_type, error.message)
            await self._store.answer(batch_job.id, [answer])
        return True

    async def _prepare(self, batch_job: BatchJob, line: BatchLine) -> NewJob:
        """Make a line's job. Its id is the same at every API, so that the line runs once."""
        models = self._services.models
        tenant = self._services.keyring.named(batch_job.spec.tenant)
        line = msgspec.structs.replace(line, model_id=models.stand_ins(batch_job.spec)[line.model_id])
        await self._check_text(line)
        model = await models.find(line.model_id, SOLE_TENANT)  # `prepare` checks that the tenant may use it
        endpoint = batch_job.spec.endpoint
        body = await self._services.preparer.off_loop(lambda: batch_lines.body_of(line, endpoint, model.adapters))
        prepared = await self._services.preparer.prepare(body, tenant, Lane.BACKGROUND)
        partition_ids = models.siblings(self._services.queue.pool_of(prepared.job.id).id)
        partition_id = partition_ids[line.number % len(partition_ids)]
        job_id = keys.new_job_id(partition_id, f"{batch_job.spec.secret} {line.number}")
        return replace(prepared.job, id=job_id, batch_id=batch_job.id)

    async def _check_text(self, line: BatchLine) -> None:
        """Give a line its size class, and refuse it if it is over --payload-limit apart from its model's images."""
        data = line.text.encode()
        classify_request(data)
        if len(data) > self._services.settings.payload_limit:
            parsed = await self._services.preparer.off_loop(lambda: parse_json(data))
            request = parsed.get("body", parsed) | {"model": line.model_id}
            await check_text(parsed, [request], self._services, SOLE_TENANT)

    async def _collect(self, batch_job: BatchJob, ended: dict[int, str]) -> None:
        """Store the answers of ended jobs, and erase the jobs. A line that gets no answer is then started again."""
        async for lines in self._store.lines(batch_job.id, ended):
            for line in lines:
                job_id = ended[line.number]
                if answer := await self._answer_of(batch_job, line, job_id):
                    await self._store.answer(batch_job.id, [answer])
                await self._services.queue.pool_of(job_id).erase(job_id)

    async def _answer_of(self, batch_job: BatchJob, line: BatchLine, job_id: str) -> Answer | None:
        """Word the answer of a line whose job has ended. Return None if the job was lost, or expired unserved."""
        try:
            with surprises_as_api_errors(f"Line {line.number} of {batch_job.id:.13}"):
                job = await describe_job(self._services.queue.pool_of(job_id), job_id)
                if job is None:
                    return None
                failure = job["error"]
                if failure is None:
                    return batch_lines.succeeded(batch_job.id, line, job_id, job["result"])
                if failure["error_type"] == ErrorType.UNAVAILABLE:  # a line waits for as long as its batch job does
                    return None
                return batch_lines.failed(batch_job.id, line, failure["error_type"], failure["error"])
        except ApiError as error:
            return batch_lines.failed(batch_job.id, line, error.error_type, error.message)

    async def _give_up(self, batch_job: BatchJob, ending: BatchStatus) -> None:
        """Fail a window's worth of lines, or finish if none is left. What has been generated is kept."""
        window = await self._store.window(batch_job.id, LINES_PER_WORKER)
        if not window:
            await self._store.move(batch_job.id, [batch_job.status], ending, await self._write_files(batch_job.id))
            return
        ended, _ = await self._classify(window)
        await self._collect(batch_job, ended)
        async for lines in self._store.lines(batch_job.id, window):
            for line in lines:
                if job_id := window[line.number]:
                    await self._services.queue.cancel(job_id)
                    await self._services.queue.pool_of(job_id).erase(job_id)
            await self._store.answer(batch_job.id, [batch_lines.not_run(batch_job.id, line, ending) for line in lines])

    async def _finalize(self, batch_job: BatchJob) -> None:
        """Write the files of a batch job that has run all its lines, and end it. It fails if every line did."""
        num_answered = sum(map(batch_job.count, Outcome))
        if num_answered < batch_job.count("total"):
            raise BatchDataMissing
        fields = await self._write_files(batch_job.id)
        ending = BatchStatus.COMPLETED
        if not batch_job.count(Outcome.COMPLETED):
            ending = BatchStatus.FAILED
            number, cause = batch_lines.cause_of(await self._store.first_answer(batch_job, Outcome.FAILED))
            fields |= error_fields("all_lines_failed", f"Every line failed. {cause}", number)
        await self._store.move(batch_job.id, [BatchStatus.FINALIZING], ending, fields)

    async def _fail_unless_ended(self, batch_id: str) -> None:
        """Fail a batch job whose data is missing, unless another API has ended it, which deletes that data."""
        batch_job = await self._store.get(batch_id)
        if batch_job and not batch_job.status.is_final:
            log.error("Redis has lost lines or answers of %.13s, so it fails", batch_id)
            await self._fail(batch_id, "Redis has lost some of its lines or answers")

    async def _fail(self, batch_id: str, cause: str) -> None:
        """End a batch job that cannot go on. Its answers so far are kept, unless writing them is what fails."""
        fields = error_fields("server_error", f"The batch could not go on: {cause}")
        with suppress(ApiError), surprises_as_api_errors(f"{batch_id:.13}"), suppress(BatchDataMissing):
            fields |= await self._write_files(batch_id)
        unfinished = [status for status in BatchStatus if not status.is_final]
        await self._store.move(batch_id, unfinished, BatchStatus.FAILED, fields)

    async def _write_files(self, batch_id: str) -> dict[str, str]:
        """Write the output and error files, and return the fields that name them."""
        batch_job = await self._store.get(batch_id)  # afresh, since another API may have answered more
        if batch_job is None:
            raise BatchDataMissing
        fields = {}
        now = int(time.time())
        for outcome, kind in FILE_KINDS.items():
            if batch_job.count(outcome):
                content = await self._services.files.stage(self._store.answers(batch_job, outcome), new_work=False)
                file_id = files.ID_PREFIX + keys.digest(f"{batch_job.spec.secret} {kind}")
                name = f"{batch_id}_{kind}.jsonl"
                file = File(
                    file_id, name, "batch_output", content.num_bytes, now, now + BATCH_JOB_TTL_S, batch_job.spec.tenant
                )
                await self._services.files.add(file, content)
                fields[f"{kind}_file_id"] = file_id
        return fields
