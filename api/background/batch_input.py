"""Reads a batch job's input file a piece at a time, so that its size costs neither memory nor a pause.

All but long lines are read on the event loop, which is yielded often. A thread would hold the GIL, for which the loop
would wait at each I/O.
"""

import asyncio
import time
from collections.abc import AsyncIterator

from api.background import batch_lines
from api.background.batch_lines import LineParser
from api.background.surprises import surprises_as_api_errors
from api.errors import ApiError
from api.http.body import max_bytes_with_images
from api.jobs.batch_results import error_fields
from api.jobs.registry import ids_by_name
from api.jobs.services import Services
from common.queue.batches import BatchLine, BatchSpec
from common.queue.jsonl import FORMATS, BadItems, Line, LineReader

MAX_LINES = 50_000
PIECE_BYTES = 16 * 1024  # even if they are all brackets, splitting them takes only milliseconds
YIELD_INTERVAL_S = 0.002
MAX_LINE_ON_LOOP = 64 * 1024  # characters. A longer line takes many such intervals, so it is parsed on a thread


class BadFile(Exception):
    def __init__(self, code: str, message: str, line_number: int = 0) -> None:
        super().__init__(message)
        self.fields = error_fields(code, message, line_number)


class InputFile:
    def __init__(self, spec: BatchSpec, services: Services) -> None:
        self._spec = spec
        self._services = services
        self._yields_at = 0.0
        self._has_usable_line = False
        self._first_problem: BadFile | None = None

    async def lines(self) -> AsyncIterator[BatchLine]:
        """Yield every line, those that cannot be run with their problems. Raise BadFile if none can."""
        tenant = self._services.keyring.named(self._spec.tenant)
        served = ids_by_name(await self._services.models.current(tenant), tenant)
        ids_in_spec = {stand_in: id_ for id_, stand_in in self._services.models.stand_ins(self._spec).items()}
        names = {name: ids_in_spec[id_] for name, id_ in served.items() if id_ in ids_in_spec}
        parser = LineParser(self._spec, names, self._services.settings)
        num_lines = 0
        try:
            async for raw_line in self._split():
                num_lines += 1
                if num_lines > MAX_LINES:
                    break
                if len(raw_line.text or "") > MAX_LINE_ON_LOOP:
                    yield await asyncio.to_thread(self._parse, parser, raw_line)
                else:
                    yield self._parse(parser, raw_line)
                await self._yield_if_due()
        except BadItems as error:
            raise BadFile("invalid_json", f"The input file cannot be read: {error}") from error
        if not self._has_usable_line:
            raise self._first_problem or BadFile("empty_file", "The input file has no lines")
        if num_lines > MAX_LINES:
            raise BadFile("too_many_tasks", f"The input file has more than {MAX_LINES} lines: split it")

    async def _split(self) -> AsyncIterator[Line]:
        file = await self._services.files.get(self._spec.input_file_id)
        reader = LineReader(self._max_line_length())
        num_bytes = 0
        if file:
            async for chunk in self._services.files.chunks(file):
                num_bytes += len(chunk)
                for start in range(0, len(chunk), PIECE_BYTES):
                    for line in reader.feed(chunk[start : start + PIECE_BYTES]):
                        yield line
                    await self._yield_if_due()
        if file is None or num_bytes != file.bytes:
            raise BadFile("missing_file", "The input file was deleted before it could be read")
        for line in reader.close():
            yield line

    def _max_line_length(self) -> int:
        settings = self._services.settings
        if self._services.models.any_takes_images:
            return max_bytes_with_images(settings)
        return settings.payload_limit

    def _parse(self, parser: LineParser, raw_line: Line) -> BatchLine:
        line = parser.parse(raw_line)
        if not self._has_usable_line:
            self._try_out(line, raw_line)
        return line

    def _try_out(self, line: BatchLine, raw_line: Line) -> None:
        """Note that a line is a valid request, or else why it is not, if it is the first."""
        try:
            with surprises_as_api_errors("A line of a batch"):
                batch_lines.body_of(line, self._spec.endpoint, adapters=())
        except ApiError as error:
            if self._first_problem is None:
                self._first_problem = _no_usable_line(raw_line, error.message)
        else:
            self._has_usable_line = True

    async def _yield_if_due(self) -> None:
        """Let the event loop's other tasks run, if this one has run for YIELD_INTERVAL_S."""
        if time.monotonic() > self._yields_at:
            await asyncio.sleep(0)
            self._yields_at = time.monotonic() + YIELD_INTERVAL_S


def _no_usable_line(first: Line, problem: str) -> BadFile:
    message = f"The input file has no usable line. {batch_lines.noun_for(first)} {first.number}: {problem}"
    text = first.text or ""
    looks_like_an_object = text.startswith("{") and text.endswith("}")
    if not looks_like_an_object:
        message += f". {FORMATS}"
    return BadFile("no_usable_line", message, first.number)
