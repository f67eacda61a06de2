"""The store's files. Workers share them with no lock: a file appears whole, by a rename, and never changes.

A file has its data and then a checksum, and its modification time is that of its last use. Nothing is synced, since the
checksum finds a file that a power cut has torn.
"""

import errno
import logging
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from common.errors import StartupError, first_line

CHECKSUM_BYTES = 16
# Other files are neither counted nor deleted.
OUR_NAMES = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.[a-z]+(\.\w+\.tmp)?")
ABANDONED_NS = 600 * 10**9  # a temporary file of this age has lost its writer
SCAN_SHARE = 1 / 32  # of its limit: what a worker writes between two scans of the folder
WARNING_INTERVAL_S = 60

log = logging.getLogger(__name__)


class _File(NamedTuple):
    used_at_ns: int
    size: int
    name: str


class ChunkFolder:
    """Only the constructor raises. Any thread may `touch` and `read`, but only one may `write` and `trim`."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path.expanduser()
        self.num_errors = 0
        self.num_written_bytes = 0
        self._max_bytes = max_bytes
        self._room = 0  # the bytes that may be written before the next scan
        self._warned_at = -float(WARNING_INTERVAL_S)
        try:
            self._create()
        except OSError as error:
            raise StartupError(f"--kv-store {path} cannot be made ({error.strerror}): give a folder") from error
        if not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
            raise StartupError(f"--kv-store {path} is not writable: give a folder that is")

    def touch(self, name: str, used_at_ns: int) -> bool:
        """Say whether a file exists, and note its use."""
        path = self.path / name
        try:
            if path.stat().st_mtime_ns < used_at_ns:
                os.utime(path, ns=(used_at_ns, used_at_ns))
        except FileNotFoundError:
            return False
        except OSError as error:
            self.report("mark a chunk as used", error)
            return False
        return True

    def read(self, name: str, out: memoryview) -> bool:
        """Fill `out` with a file's data, and say whether that is sound. A damaged file is deleted."""
        path = self.path / name
        try:
            with path.open("rb") as file:
                file.readinto(out)
                checksum = file.read(CHECKSUM_BYTES)
            if checksum == _checksum(name, out):
                return True
            self.report("use a chunk", ValueError(f"{name} is damaged, and is deleted"))
            path.unlink()
        except FileNotFoundError:  # another worker has just deleted it
            pass
        except OSError as error:
            self.report("read a chunk", error)
        return False

    def write(self, name: str, data: memoryview, used_at_ns: int) -> None:
        """Add a file, and delete the least recently used ones if there is no room for it."""
        size = data.nbytes + CHECKSUM_BYTES
        if size > self._max_bytes:
            self.report("write a chunk", ValueError(f"--kv-store-bytes is less than its {size} bytes"))
            return
        if size > self._room:
            self.trim(size)
        if size > self._room:
            return
        self._room -= size
        try:
            try:
                self._write_file(name, data, used_at_ns)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                # Or the store would keep its old chunks for ever, and never take a new one.
                self.report("grow", error)
                self._make_do_with_less(size)
                self._write_file(name, data, used_at_ns)
        except OSError as error:
            self.report("write a chunk", error)

    def trim(self, wanted_bytes: int = 0) -> None:
        """Make room within the limit for `wanted_bytes`, and for some more, so that scans are rare."""
        room = max(wanted_bytes, int(self._max_bytes * SCAN_SHARE))
        try:
            self._evict(self._scan(), self._max_bytes - room)
        except OSError as error:
            self.report("delete old chunks", error)
        else:
            self._room = room

    def report(self, action: str, error: Exception) -> None:
        self.num_errors += 1
        if time.monotonic() - self._warned_at >= WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("The KV store cannot %s, which costs only time: %s", action, first_line(error))

    def _create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _write_file(self, name: str, data: memoryview, used_at_ns: int) -> None:
        self._create()  # it may have been deleted, to erase the prompts
        descriptor, temporary_name = tempfile.mkstemp(prefix=f"{name}.", suffix=".tmp", dir=self.path)
        temporary = Path(temporary_name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.write(_checksum(name, data))
            os.utime(temporary, ns=(used_at_ns, used_at_ns))
            temporary.replace(self.path / name)
        except OSError:
            temporary.unlink(missing_ok=True)
            raise
        self.num_written_bytes += data.nbytes + CHECKSUM_BYTES

    def _make_do_with_less(self, wanted_bytes: int) -> None:
        """Free some space on a disk that has filled up before the store's limit."""
        files = self._scan()
        total = sum(file.size for file in files)
        self._evict(files, total - max(wanted_bytes, int(total * SCAN_SHARE)))

    def _scan(self) -> list[_File]:
        """List the chunks' files of all models and workers, and delete abandoned temporary ones."""
        self._create()
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if not OUR_NAMES.fullmatch(entry.name):
                    continue
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    if not entry.name.endswith(".tmp"):
                        files.append(_File(status.st_mtime_ns, status.st_size, entry.name))
                    elif time.time_ns() - status.st_mtime_ns > ABANDONED_NS:
                        Path(entry).unlink()
        return files

    def _evict(self, files: list[_File], max_bytes: int) -> None:
        total = sum(file.size for file in files)
        for file in sorted(files):
            if total <= max_bytes:
                return
            (self.path / file.name).unlink(missing_ok=True)
            total -= file.size


def _checksum(name: str, data: memoryview) -> bytes:
    """Hash a file's name too, so that sound data under a wrong name is not taken."""
    checksum = xxh3_128(name.encode())
    checksum.update(data)
    return checksum.digest()
