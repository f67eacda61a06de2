"""Finds a model's files, on the Hub or in a folder, at one fixed revision."""

import glob
import hashlib
import json
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import hub
from common.errors import StartupError, first_line

USUAL_WEIGHTS = "model.safetensors", "pytorch_model.bin"
NOT_WEIGHTS = re.compile(
    "arguments|args|training|trainer|optimizer|scheduler|scaler|rng_state|consolidated|adapter|openvino"
)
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
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    *(f"{name}.index.json" for name in USUAL_WEIGHTS),
]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    model_id: str
    commit: str | None  # None for a folder
    folder: Path  # holds all but the weights, which `fetch_weights` adds
    trusts_code: bool = False

    @classmethod
    def find(cls, model_id: str, revision: str | None = None, trusts_code: bool = False) -> "Checkpoint":
        if (folder := Path(model_id).expanduser()).is_dir():
            checkpoint = cls(model_id, None, folder, trusts_code)
        elif model_id.startswith((".", "/", "~")):
            raise StartupError(f"there is no folder {model_id}: give --model-id a folder or a Hub id")
        else:
            folder = hub.download(model_id, revision, DESCRIPTIONS + ["*.py"] * trusts_code, show_progress=False)
            checkpoint = cls(model_id, folder.name, folder, trusts_code)
            if not revision:
                log.warning("%s has no pinned revision, and may change: add --revision %s", model_id, folder.name)
        if not (folder / "config.json").is_file():
            raise StartupError(f"{model_id} has no config.json: give --model-id a model saved by transformers")
        return checkpoint

    def identity(self) -> str:
        """The same wherever the same model is served. A folder is known by samples of its files, not its path."""
        if self.commit:
            return f"{self.model_id}@{self.commit}"
        described = {path for pattern in DESCRIPTIONS for path in self.folder.glob(pattern)}
        digest = hashlib.sha256()
        for path in sorted(described | {self.folder / name for name in self._weight_names(_listed(self.folder))}):
            if path.is_file():
                size = path.stat().st_size
                with path.open("rb") as file:
                    for offset in range(0, size, max(4096, size // 64)):
                        file.seek(offset)
                        digest.update(file.read(4096))
        return digest.hexdigest()

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if there is no such file."""
        with reading(f"the {name} of {self.model_id}"):
            return {**json.loads(path.read_bytes())} if (path := self.folder / name).exists() else {}

    def fetch_weights(self, override: Path | None = None) -> list[Path]:
        """They may be pickles. `override` is a folder that already holds them."""
        folder = override or self.folder
        names = self._weight_names(
            {*_listed(folder), *filter(lambda name: name.endswith(".json"), _listed(self.folder))}
        )
        if self.commit and not override and not (names and all((folder / name).exists() for name in names)):
            log.info("Downloading the weights of %s", self.model_id)
            if names := self._weight_names(hub.list_files(self.model_id, self.commit)):
                hub.download(self.model_id, self.commit, [*map(glob.escape, names)], show_progress=True)
        for name in names or USUAL_WEIGHTS:
            if not (folder / name).is_file():
                raise StartupError(f"{override or self.model_id} has no {name}: use a complete checkpoint")
        return [folder / name for name in names]

    def _weight_names(self, files: Collection[str]) -> list[str]:
        """Those of one format, safetensors if there are any, and nothing that training left beside them."""
        for usual in USUAL_WEIGHTS:
            if usual in files:
                return [usual]
            if (index := f"{usual}.index.json") in files:
                with reading(f"the {index} of {self.model_id}"):
                    names = sorted({str(name) for name in self.settings(index)["weight_map"].values()})
                if any(name in files for name in names):  # an index may be left over from another format
                    return names
        others = [name for name in files if "/" not in name and not NOT_WEIGHTS.search(name)]
        by_format = ([name for name in others if name.endswith(suffix)] for suffix in (".safetensors", ".bin", ".pt"))
        return _all_shards(next(filter(None, by_format), []))


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Libraries raise all manner of exceptions at a damaged file."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{what} cannot be read ({first_line(error)}): check the model's files") from error


def _listed(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("[!.]*") if path.is_file()]


def _all_shards(names: list[str]) -> list[str]:
    """Where there is no index, a name such as `model-00001-of-00003` tells which others there must be."""
    implied = set(names)
    for match in filter(None, (re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,5})\.\w+)", name) for name in names)):
        implied |= {f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(1, int(match[4]) + 1)}
    return sorted(implied)
