"""Finds a model's files, on the Hub or in a folder, at one fixed revision."""

import glob
import hashlib
import json
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from common import gguf, hub
from common.derived import derived
from common.errors import StartupError, first_line
from common.names import split_revision

USUAL_WEIGHTS = "model.safetensors", "pytorch_model.bin"
ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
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
    "adapter_config.json",
    "quantize_config.json",
    "quant_config.json",
    *(f"{name}.index.json" for name in USUAL_WEIGHTS),
]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    model_id: str
    commit: str | None  # None for a folder
    folder: Path  # holds all but the weights, which `fetch_weights` adds
    trusts_code: bool = False
    gguf: Path | None = None  # the file that `folder` was made from
    base: "Checkpoint | None" = None  # of an adapter, or of draft heads
    is_adapter: bool = False

    @classmethod
    def find(cls, model_id: str, revision: str | None = None, trusts_code: bool = False) -> "Checkpoint":
        found = cls._locate(model_id, revision, trusts_code=trusts_code)
        config, adapter = found.settings("config.json"), found.settings("adapter_config.json")
        has_heads = "medusa_num_heads" in config or config.get("model_type") == "mlp_speculator"
        # Adapters and GGUF files often come with a copy of their model's config.
        if config and not has_heads and found._has_own_weights():
            return found
        if not (has_heads or adapter):
            return found._only_gguf() or found._checked()
        if not (base := (adapter or config).get("base_model_name_or_path")) or base == model_id:
            raise StartupError(f"{model_id} does not name its base: give that as --model-id, and this by its own flag")
        return replace(found, base=cls.find(base, None, trusts_code), is_adapter=not has_heads)

    @classmethod
    def find_adapter(cls, model_id: str, revision: str | None) -> "Checkpoint":
        if not (found := cls._locate(model_id, revision, "--lora-adapters")).settings("adapter_config.json"):
            raise StartupError(f"{model_id} has no adapter_config.json: give --lora-adapters one that peft has saved")
        return replace(found, is_adapter=True)

    @classmethod
    def _locate(
        cls, model_id: str, revision: str | None, flag: str = "--model-id", trusts_code: bool = False
    ) -> "Checkpoint":
        path = Path(model_id).expanduser()
        if path.is_dir() or (path.is_file() and path.suffix == ".gguf"):
            return cls(model_id, None, path, trusts_code) if path.is_dir() else cls._of_gguf(model_id, None, path)
        if model_id.startswith((".", "/", "~")):
            raise StartupError(f"there is no folder or GGUF file {model_id}: give {flag} one of those, or a Hub id")
        if in_repository := re.fullmatch(r"([^/]+/[^/]+)/(.+\.gguf)", model_id):
            repository, file = in_repository.groups()
            folder = hub.download(repository, revision, [glob.escape(file)], show_progress=True)
        else:
            folder = hub.download(model_id, revision, DESCRIPTIONS + ["*.py"] * trusts_code, show_progress=False)
        if not revision:
            log.warning("%s has no pinned revision, and may change: write %s@%s", model_id, model_id, folder.name)
        return (
            cls._of_gguf(model_id, folder.name, folder / file)
            if in_repository
            else cls(model_id, folder.name, folder, trusts_code)
        )

    @classmethod
    def _of_gguf(cls, model_id: str, commit: str | None, file: Path) -> "Checkpoint":
        with reading(f"the GGUF file {model_id}"):
            return cls(model_id, commit, derived(file, partial(gguf.describe, file)), gguf=file)

    def _has_own_weights(self) -> bool:
        """The Hub is asked only if the cache cannot tell, and there is reason to doubt."""
        if self._weight_names(_listed(self.folder)):
            return True
        is_usual = any(self.folder.glob("tokenizer*")) and not self.settings("adapter_config.json")
        return bool(self.commit) and (is_usual or bool(self._weight_names(self._files())))

    def _files(self) -> list[str]:
        is_local = not self.commit or huggingface_hub.is_offline_mode()
        return _listed(self.folder) if is_local else hub.list_files(self.model_id, str(self.commit))

    def _only_gguf(self) -> "Checkpoint | None":
        names = sorted(name for name in self._files() if name.endswith(".gguf"))
        if len(names) > 1:
            raise StartupError(f"{self.model_id} has several GGUF files: name one, such as {self.model_id}/{names[0]}")
        return (
            replace(self._locate(f"{self.model_id}/{names[0]}", self.commit), model_id=self.model_id) if names else None
        )

    def _checked(self) -> "Checkpoint":
        if not self.settings("config.json"):
            raise StartupError(f"{self.model_id} has no config.json: give --model-id a model saved by transformers")
        return self

    @property
    def whole(self) -> "Checkpoint":
        """The one that has the model's config and weights."""
        if self.base and self.base.base:
            raise StartupError(f"the base of {self.model_id} is not a whole model: merge that first")
        return self.base or self

    @property
    def with_tokenizer(self) -> "Checkpoint":
        return self if self.is_adapter and any(self.folder.glob("tokenizer*")) else self.whole

    def draft_heads(self, named: str | None) -> "Checkpoint | None":
        if named:
            return self._locate(*split_revision(named), "--draft-heads")
        return self if self.base and not self.is_adapter else None

    def identity(self) -> str:
        """The same wherever the same model is served. A folder is known by samples of its files, not its path."""
        base = f" on {self.base.identity()}" if self.base else ""
        if self.commit:
            return f"{self.model_id}@{self.commit}{base}"
        described = {path for pattern in DESCRIPTIONS for path in self.folder.glob(pattern)}
        digest, names = hashlib.sha256(), self._weight_names(_listed(self.folder))
        for path in sorted(described) + ([self.gguf] if self.gguf else [self.folder / name for name in names]):
            if path.is_file():
                size = path.stat().st_size
                with path.open("rb") as file:
                    for offset in range(0, size, max(4096, size // 64)):
                        file.seek(offset)
                        digest.update(file.read(4096))
        return digest.hexdigest() + base

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if there is no such file."""
        with reading(f"the {name} of {self.model_id}"):
            return {**json.loads(path.read_bytes())} if (path := self.folder / name).exists() else {}

    def fetch_weights(self, override: Path | None = None) -> list[Path]:
        """They may be pickles. `override` is a folder that already holds them."""
        if self.gguf:
            return [self.gguf]
        folder = override or self.folder
        names = self._weight_names(
            {*_listed(folder), *filter(lambda name: name.endswith(".json"), _listed(self.folder))}
        )
        if self.commit and not override and not (names and all((folder / name).exists() for name in names)):
            log.info("Downloading the weights of %s", self.model_id)
            if names := self._weight_names(hub.list_files(self.model_id, self.commit)):
                hub.download(self.model_id, self.commit, [*map(glob.escape, names)], show_progress=True)
        for name in names or (ADAPTER_WEIGHTS if self.is_adapter else USUAL_WEIGHTS):
            if not (folder / name).is_file():
                raise StartupError(f"{override or self.model_id} has no {name}: use a complete checkpoint")
        return [folder / name for name in names]

    def _weight_names(self, files: Collection[str]) -> list[str]:
        """Those of one format, safetensors if there are any, and nothing that training left beside them."""
        if self.is_adapter:
            return [name for name in ADAPTER_WEIGHTS if name in files][:1]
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
