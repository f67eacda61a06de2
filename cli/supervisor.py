"""Starts children, notices when one dies, and stops them in order."""

import logging
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from cli.processes import Family, cause_of_death
from common.errors import STARTUP_FAILED, StartupError

POLL_S = 0.1
EXIT_S = 5.0  # what a child gets beyond the grace period

log = logging.getLogger(__name__)


class _Stopped(Exception):
    pass


@dataclass
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log_file: Path | None


class Supervisor:
    """SIGTERM or SIGINT ends the `with` block. A second one hurries the children."""

    def __init__(self, family: Family, grace_s: float) -> None:
        self._family = family
        self._grace_s = grace_s
        self._children: list[Child] = []
        self._num_signals = 0

    def __enter__(self) -> Self:
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, self._on_signal)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        if kind is _Stopped:
            log.info("Stopping once the running requests have finished; Ctrl-C again hurries")
        # The first child may be Redis, which the others need to the end.
        self._stop([child for child in self._children if not child.log_file])
        self._stop(self._children)
        return kind is _Stopped

    def start(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        log_file: Path | None = None,
    ) -> Child:
        self._children.append(Child(name, self._family.start(command, variables), log_file))
        return self._children[-1]

    def watch_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._check()
            time.sleep(POLL_S)

    def watch(self) -> NoReturn:
        while True:
            self._check()
            time.sleep(POLL_S)

    def _check(self) -> None:
        if self._num_signals:
            raise _Stopped
        for child in self._children:
            if (code := child.process.poll()) == STARTUP_FAILED:
                raise SystemExit(code)
            if code is not None:
                raise StartupError(f"{child.name} {cause_of_death(code)}: see {child.log_file or 'its log above'}")

    def _on_signal(self, *_: object) -> None:
        self._num_signals += 1

    def _stop(self, children: list[Child]) -> None:
        deadline, passed_on = time.monotonic() + self._grace_s + EXIT_S, -1
        while (alive := [child for child in children if child.process.poll() is None]) and time.monotonic() < deadline:
            if passed_on < self._num_signals:
                for child in alive:
                    child.process.send_signal(signal.SIGTERM if passed_on < 0 else signal.SIGINT)
                passed_on = self._num_signals
            time.sleep(POLL_S / 5)
