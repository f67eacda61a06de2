import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from worker.engine.store.folder import CHECKSUM_BYTES, ChunkFolder

DATA_BYTES = 1000 - CHECKSUM_BYTES


def name_of(number):
    return f"{0:032x}-{number:032x}.pages"


def data_of(number):
    return bytes([number % 256]) * DATA_BYTES


def write(folder, number, used_at_ns=None):
    folder.write(name_of(number), memoryview(data_of(number)), used_at_ns or time.time_ns())


def read(folder, number):
    out = bytearray(DATA_BYTES)
    return bytes(out) if folder.read(name_of(number), memoryview(out)) else None


def kept(folder):
    return sorted(int(path.stem[33:], 16) for path in folder.path.glob("*.pages"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, _: content[:-1],
        lambda content, _: b"",
        lambda content, _: content[:500] + b"x" + content[501:],
        lambda content, _: bytes(len(content)),  # as after a power cut
        lambda _, other: other,
    ],
)
def test_a_damaged_file_is_a_miss_and_is_deleted(tmp_path, damage, caplog):
    folder = ChunkFolder(tmp_path, 10**6)
    write(folder, 1)
    write(folder, 2)
    assert read(folder, 1) == data_of(1)
    path = tmp_path / name_of(1)
    path.write_bytes(damage(path.read_bytes(), (tmp_path / name_of(2)).read_bytes()))
    assert read(folder, 1) is None
    assert kept(folder) == [2]
    assert "is damaged" in caplog.text


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(10_000))
    abandoned, fresh = (tmp_path / f"{name_of(9)}.{infix}.tmp" for infix in ("a_1", "b"))
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    fresh.touch()
    folder = ChunkFolder(tmp_path, 3500)
    for number in 1, 2, 3:
        write(folder, number, used_at_ns=number * 10**9)
    assert folder.touch(name_of(1), 4 * 10**9)
    assert folder.touch(name_of(1), 1)  # an earlier use, by a sequence that has run for long
    write(folder, 5)
    assert kept(folder) == [1, 3, 5]
    assert [path.exists() for path in (tmp_path / "notes.txt", abandoned, fresh)] == [True, False, True]


def test_workers_share_the_files_and_the_limit(tmp_path):
    def work(first):
        folder = ChunkFolder(tmp_path, 64_000)
        for number in range(first, first + 200):
            write(folder, number)
            assert read(folder, number - 5) in (None, data_of(number - 5))
        return folder.num_errors

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(work, [10, 10, 100])) == [0, 0, 0]
    assert 50_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 64_000 + 2 * 2000


def test_a_full_disk_keeps_the_newest_and_leaves_no_torn_file(tmp_path, monkeypatch, caplog):
    room = 2
    replace = Path.replace

    def replace_if_there_is_room(path, target):
        if len(kept(folder)) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_if_there_is_room)
    folder = ChunkFolder(tmp_path, 10**6)
    for number in range(5):
        write(folder, number)
    assert kept(folder) == [3, 4]
    room = 0
    write(folder, 5)
    assert [path.name for path in tmp_path.iterdir()] == [name_of(4)]
    assert caplog.text.count("No space left") == 1


def test_the_folder_is_private_and_may_be_deleted_at_any_time(tmp_path):
    folder = ChunkFolder(tmp_path / "store", 10**6)
    write(folder, 1)
    shutil.rmtree(folder.path)
    assert read(folder, 1) is None
    write(folder, 2)
    assert (kept(folder), folder.num_errors) == ([2], 0)
    assert [path.stat().st_mode & 0o077 for path in (folder.path, folder.path / name_of(2))] == [0, 0]


def test_a_limit_that_holds_no_chunk_is_named(tmp_path, caplog):
    folder = ChunkFolder(tmp_path, 999)
    write(folder, 1)
    assert not kept(folder)
    assert "--kv-store-bytes is less than" in caplog.text
