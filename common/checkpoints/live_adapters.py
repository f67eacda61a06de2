"""Finds an adapter that was named over HTTP. Such a name reaches only --adapter-dir and the Hub."""

import os
import re
from pathlib import Path

from common.checkpoints.checkpoint import Checkpoint
from common.errors import StartupError

HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)


def find_live_adapter(source: str, adapter_dir: Path | None) -> tuple[Checkpoint, str]:
    """Return the adapter, and a source by which other machines find the very same."""
    if adapter_dir:
        root = Path(os.path.abspath(adapter_dir.expanduser()))  # noqa: PTH100 - the operator's own links are followed
        folder = Path(os.path.normpath(root / source))
        if folder.is_relative_to(root) and os.path.isdir(folder):  # noqa: PTH112 - it takes any text for a path
            return Checkpoint.find_adapter(str(folder), None, "`source`"), f"./{folder.relative_to(root)}"

    match = HUB_ID.fullmatch(source)
    if not match or ".." in source or os.path.exists(match["id"]):  # noqa: PTH110
        where = "a folder in --adapter-dir" if adapter_dir else "a folder, since there is no --adapter-dir,"
        raise StartupError(f"`source` is neither {where} nor a Hub id such as owner/name@revision")
    adapter = Checkpoint.find_adapter(match["id"], match["revision"], "`source`")
    return adapter, f"{adapter.model_id}@{adapter.commit}"
