"""Resolves a model's name, be it a folder, a GGUF file or a Hub id, to a folder that describes the model."""

import glob
import logging
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from common.checkpoints import gguf, hub
from common.checkpoints.derived import derived
from common.checkpoints.reading import reading
from common.checkpoints.weight_files import USUAL_WEIGHTS, all_shards, refuse_lfs_pointers
from common.errors import StartupError

NATIVE_VOCABULARIES = "tekken.json", "tiktoken.model"  # transformers converts these if there is no tokenizer.json
DESCRIPTIONS = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*piece*.model",
    "*.spm",
    "*.tiktoken",
    *NATIVE_VOCABULARIES,
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    # The modules of sentence-transformers, by name: another folder, such as 4_bit, may hold a whole model.
    "[0-9]_Pooling/config.json",
    "[0-9]_LogitScore/config.json",
    *(f"[0-9]_Dense/{name}" for name in ("config.json", *USUAL_WEIGHTS)),
    "adapter_config.json",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    *(f"{name}.index.json" for name in USUAL_WEIGHTS),
]
GGUF_ON_HUB = re.compile(r"(?P<repository>[^/]+/[^/]+)/(?P<file>.+\.gguf)")

log = logging.getLogger(__name__)


class Location(NamedTuple):
    commit: str | None  # None if it is not from the Hub
    folder: Path
    gguf: Path | None = None  # the file that `folder` was made from, or the first of its parts


def locate(model_id: str, revision: str | None, flag: str, trust_remote_code: bool) -> Location:
    """Find a model's files, and download those that describe it. `flag` is the option by which the user named it."""
    path = Path(model_id).expanduser()
    if path.is_dir():
        return _locate_folder(model_id, None, path)
    if path.is_file() and path.suffix == ".gguf":
        return locate_gguf(model_id, None, path)
    if model_id.startswith((".", "/", "~")):
        raise StartupError(f"there is no folder or GGUF file {model_id}: give {flag} one of those, or a Hub id")

    if match := GGUF_ON_HUB.fullmatch(model_id):
        patterns = [glob.escape(name) for name in all_shards(match["file"])]
        folder = hub.download(match["repository"], revision, patterns, show_progress=True)
        _warn_if_unpinned(model_id, revision, commit=folder.name)
        return locate_gguf(model_id, folder.name, folder / match["file"])

    patterns = [*DESCRIPTIONS, "*.py"] if trust_remote_code else DESCRIPTIONS
    folder = hub.download(model_id, revision, patterns, show_progress=False)
    _warn_if_unpinned(model_id, revision, commit=folder.name)
    return _locate_folder(model_id, folder.name, folder)


def locate_gguf(model_id: str, commit: str | None, file: Path) -> Location:
    """Describe a GGUF model in a folder of our own, given any one of its parts."""
    parts = gguf.parts_of(file)
    if missing := [part.name for part in parts if not part.is_file()]:
        raise StartupError(f"{model_id} lacks the file {missing[0]}: a GGUF model needs all its parts together")
    with reading(f"the GGUF file {model_id}"):
        refuse_lfs_pointers(parts)
        folder = derived(parts[0], partial(gguf.describe, parts), other_sources=parts[1:])
    return Location(commit, folder, gguf=parts[0])


def describing_files(folder: Path) -> list[Path]:
    """List a folder's configs, tokenizer files, templates and indexes."""
    paths = {path for pattern in DESCRIPTIONS for path in folder.glob(pattern)}
    if folder / "tokenizer.json" in paths:
        paths -= {folder / name for name in NATIVE_VOCABULARIES}
    return sorted(path for path in paths if path.is_file())


def _locate_folder(model_id: str, commit: str | None, folder: Path) -> Location:
    """Accept a folder, unless a file that describes its model is only a git-lfs pointer."""
    needed = describing_files(folder)
    if folder / "tokenizer.json" in needed:  # transformers then leaves a SentencePiece model unread
        needed = [path for path in needed if ".model" not in path.suffixes]
    with reading(f"the folder {model_id}"):
        refuse_lfs_pointers(needed)
    return Location(commit, folder)


def _warn_if_unpinned(model_id: str, revision: str | None, commit: str) -> None:
    if not revision:
        log.warning("%s has no pinned revision, and may change: write %s@%s", model_id, model_id, commit)
