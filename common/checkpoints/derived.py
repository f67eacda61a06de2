"""Files that are made from a checkpoint's, once. They are never put beside it, so its folder may be read-only."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from common.checkpoints.digests import digest_files
from common.errors import StartupError, first_line, is_out_of_memory

UNFINISHED = ".unfinished"

log = logging.getLogger(__name__)


def derived(source: Path, fill: Callable[[Path], None], other_sources: Sequence[Path] = ()) -> Path:
    """Return a cached folder that `fill` writes the first time. It appears whole, also if several processes ask."""
    version = digest_files([source, *other_sources])[:32]
    cache_home = Path(constants.HF_ASSETS_CACHE, "tokenmill")
    temporary_home = Path(tempfile.gettempdir(), f"tokenmill-{os.getuid()}")
    for home in cache_home, temporary_home:
        folder = home / f"{source.stem}-{version}"
        try:
            _write_once(folder, fill)
            return folder
        except OSError as error:
            if is_out_of_memory(error):  # another folder would not help
                raise
            log.warning("What is made from %s cannot be kept in %s (%s)", source.name, home, first_line(error))
    raise StartupError(f"{source} must be converted, and there is nowhere to write: set HF_HOME to a folder with room")


def _write_once(folder: Path, fill: Callable[[Path], None]) -> None:
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():  # another process may have written it while we waited
            write_whole(folder, fill)


def write_whole(folder: Path, fill: Callable[[Path], None]) -> None:
    """Have `fill` write into a temporary folder, and move its files to `folder` once they are all on disk.

    A folder that is there is filled and not replaced: it may be a mounted volume, or someone's current folder.
    """
    folder = folder.resolve()
    unfinished = folder / UNFINISHED if folder.exists() else folder.with_name(f".{folder.name}{UNFINISHED}")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    try:
        fill(unfinished)
        for path in filter(Path.is_file, unfinished.iterdir()):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        check_free(folder)
        if unfinished.parent == folder:
            for path in sorted(unfinished.iterdir()):
                path.replace(folder / path.name)
        else:
            unfinished.replace(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def check_free(folder: Path) -> None:
    """Check that a folder is new or empty, and can be written. A command also asks this before its long work."""
    if folder.exists() and not _is_empty_folder(folder):
        raise StartupError(f"{folder} is already there: name a new or empty folder")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not os.access(nearest, os.W_OK) or not nearest.is_dir():
        raise StartupError(f"{folder} cannot be written: name a writable folder, or a new one in a writable one")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and all(child.name in (UNFINISHED, "lost+found") for child in path.iterdir())
