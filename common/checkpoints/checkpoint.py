"""A model's files at one fixed revision: a whole model, or an adapter or draft heads with their base model."""

import glob
import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub

from common.checkpoints import gguf, hub
from common.checkpoints.digests import digest_files
from common.checkpoints.locations import NATIVE_VOCABULARIES, describing_files, locate, locate_gguf
from common.checkpoints.reading import reading
from common.checkpoints.weight_files import (
    ADAPTER_WEIGHTS,
    USUAL_WEIGHTS,
    all_shards,
    choose_weights,
    refuse_lfs_pointers,
)
from common.errors import StartupError
from common.names import split_revision

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    model_id: str
    commit: str | None  # None for a folder
    folder: Path  # holds all but the weights, which `fetch_weights` adds
    trust_remote_code: bool = False
    gguf: Path | None = None  # the file that `folder` was made from, or the first of its parts
    base: "Checkpoint | None" = None  # of an adapter, or of draft heads
    is_adapter: bool = False

    @classmethod
    def find(cls, model_id: str, revision: str | None = None, trust_remote_code: bool = False) -> "Checkpoint":
        """Find what --model-id names. An adapter or draft heads come with their base."""
        found = cls._locate(model_id, revision, trust_remote_code=trust_remote_code)
        config = found.settings("config.json")
        adapter_config = found.settings("adapter_config.json")
        has_draft_heads = "medusa_num_heads" in config or config.get("model_type") == "mlp_speculator"
        if has_draft_heads:
            return replace(found, base=found._find_base())
        if adapter_config:
            return found._as_adapter()
        return found._as_whole_model()

    @classmethod
    def find_adapter(cls, model_id: str, revision: str | None, flag: str = "--lora-adapters") -> "Checkpoint":
        """Find an adapter, without its base. `flag` is the option by which the user named it."""
        found = cls._locate(model_id, revision, flag)
        if not found.settings("adapter_config.json"):
            raise StartupError(f"{model_id} has no adapter_config.json: give {flag} one that peft has saved")
        return replace(found, is_adapter=True)

    @classmethod
    def _locate(
        cls, model_id: str, revision: str | None, flag: str = "--model-id", trust_remote_code: bool = False
    ) -> "Checkpoint":
        location = locate(model_id, revision, flag, trust_remote_code)
        if location.gguf:
            return cls(model_id, location.commit, location.folder, gguf=location.gguf)
        return cls(model_id, location.commit, location.folder, trust_remote_code)

    def _as_whole_model(self) -> "Checkpoint":
        """Return the model that transformers saved here, or else the only GGUF model that is here."""
        if self._holds_whole_model():
            return self
        if gguf_model := self._only_gguf():
            return gguf_model
        if not self.settings("config.json"):
            raise StartupError(f"{self.model_id} has no config.json: give --model-id a model saved by transformers")
        return self

    def _as_adapter(self) -> "Checkpoint":
        """Return this folder's adapter, with its base."""
        # As in transformers: weights beside an adapter are its base, but on the Hub the base that it names comes first.
        prefers_named_base = bool(self.commit and self._base_id())
        if prefers_named_base or not self._holds_whole_model():
            return replace(self, base=self._find_base(), is_adapter=True)

        adapter = replace(self, base=self, is_adapter=True)
        if not self.commit and not adapter.present_weights():
            raise StartupError(
                f"{self.model_id} has an adapter_config.json but no {ADAPTER_WEIGHTS[0]}: "
                "add that to serve the adapter, or remove the config to serve the model alone"
            )
        log.info("%s holds both a model and an adapter, so the adapter is merged into that model", self.model_id)
        return adapter

    def _base_id(self) -> str | None:
        """Return the other model that this one names as its base, if it does."""
        config = self.settings("adapter_config.json") or self.settings("config.json")
        base_id = config.get("base_model_name_or_path")
        if not base_id or base_id == self.model_id:
            return None
        return str(base_id)

    def _find_base(self) -> "Checkpoint":
        """Find the base that this names. A refusal says whose base it is, since the user never gave that name."""
        base_id = self._base_id()
        if not base_id:
            raise StartupError(
                f"{self.model_id} does not name its base: give that as --model-id, and this by its own flag"
            )
        try:
            return self.find(base_id, self.base_revision, self.trust_remote_code)
        except StartupError as error:
            message = f"{self.model_id} names {base_id} as its base, but {error}"
            if self.settings("adapter_config.json") and self._holds_whole_model():
                message += ". To serve its own weights, download it to a folder without its adapter_config.json"
            raise StartupError(message) from error

    def _holds_whole_model(self) -> bool:
        """Say whether there are both a config and weights. GGUF files often come with a copy of the config alone."""
        if not self.settings("config.json"):
            return False
        if self._weight_names(_file_names(self.folder)):
            return True
        if not self.commit:
            return False
        # The cache cannot tell, but the Hub is asked only if there is reason to doubt.
        looks_usual = self._has_tokenizer() and not self.settings("adapter_config.json")
        return looks_usual or bool(self._weight_names(self._all_files()))

    def _has_tokenizer(self) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in ("tokenizer*", *NATIVE_VOCABULARIES))

    def _all_files(self) -> list[str]:
        """List the files' names, also of those that have not been downloaded if the Hub can be asked."""
        if not self.commit or huggingface_hub.is_offline_mode():
            return _file_names(self.folder)
        return hub.list_files(self.model_id, self.commit)

    def _only_gguf(self) -> "Checkpoint | None":
        """Find the GGUF model among these files, if there is one. Refuse to choose among several."""
        first_parts = {all_shards(name)[0] for name in self._all_files() if name.endswith(".gguf")}
        if not first_parts:
            return None
        name = min(first_parts)
        if len(first_parts) > 1:
            raise StartupError(f"{self.model_id} has several GGUF files: name one, such as {self.model_id}/{name}")
        if self.commit:
            found = self._locate(f"{self.model_id}/{name}", self.commit)
            return replace(found, model_id=self.model_id)
        location = locate_gguf(self.model_id, None, self.folder / name)
        return Checkpoint(self.model_id, None, location.folder, gguf=location.gguf)

    @property
    def whole(self) -> "Checkpoint":
        """The checkpoint that has the model's config and weights: this one, or its base."""
        if self.base and self.base.base:
            raise StartupError(f"the base of {self.model_id} is not a whole model: merge that first")
        return self.base or self

    @property
    def base_revision(self) -> str | None:
        """The revision of its base that an adapter was trained on, if it says."""
        revision = self.settings("adapter_config.json").get("revision")
        return None if revision == "unsloth" else revision  # Unsloth wrote its own name there

    @property
    def with_tokenizer(self) -> "Checkpoint":
        """The checkpoint whose tokenizer is used. An adapter may bring one."""
        return self if self.is_adapter and self._has_tokenizer() else self.whole

    def draft_heads(self, named: str | None) -> "Checkpoint | None":
        """Find the draft heads that --draft-heads names, or else return this checkpoint if it is some."""
        if named:
            model_id, revision = split_revision(named)
            return self._locate(model_id, revision, "--draft-heads")
        return self if self.base and not self.is_adapter else None

    def identity(self) -> str:
        """Name the model alike wherever it is served: by its commit, or by all the bytes of its folder's files."""
        base = f" on {self.base.identity()}" if self.base else ""
        if self.commit:
            return f"{self.model_id}@{self.commit}{base}"
        with reading(f"the model {self.model_id}"):
            if self.gguf:
                return digest_files(self.present_weights())
            described = [*self.describing_files(), *self._remote_code()]
            names = " ".join(str(path.relative_to(self.folder)) for path in described)  # a template's name is its use
            return digest_files([*described, *self.present_weights()], label=names) + base

    def describing_files(self) -> list[Path]:
        return describing_files(self.folder)

    def present_weights(self) -> list[Path]:
        """Return the weight files that are on this machine, without fetching any."""
        if self.gguf:
            return gguf.parts_of(self.gguf)
        paths = [self.folder / name for name in self._weight_names(_file_names(self.folder))]
        return [path for path in paths if path.is_file()]

    def _remote_code(self) -> list[Path]:
        """Return the Python files that may be run. Without an `auto_map`, any that are there are only scripts."""
        configs = "config.json", "tokenizer_config.json", "processor_config.json", "preprocessor_config.json"
        may_run = self.trust_remote_code and any("auto_map" in self.settings(name) for name in configs)
        return sorted(self.folder.glob("*.py")) if may_run else []

    def settings(self, name: str) -> dict[str, Any]:
        """Read one of the JSON files. The result is empty if there is no such file."""
        path = self.folder / name
        with reading(f"the {name} of {self.model_id}"):
            if not path.exists():
                return {}
            return {**json.loads(path.read_bytes())}  # unpacking refuses anything but an object

    def fetch_weights(self, override: Path | None = None) -> list[Path]:
        """Return the weight files, downloaded if need be. They may be pickles. `override` is a folder that has them."""
        if self.gguf:
            return gguf.parts_of(self.gguf)
        folder = override or self.folder
        indexes = [name for name in _file_names(self.folder) if name.endswith(".index.json")]
        names = self._weight_names({*_file_names(folder), *indexes})
        if self.commit and not override:
            is_cached = bool(names) and all((folder / name).exists() for name in names)
            if not is_cached:
                names = self._download_weights(self.commit)
            elif f"{names[0]}.index.json" in indexes:  # the Hub may have shards too, which the cache does not show
                names = self._weight_names(self._all_files())

        usual_names = ADAPTER_WEIGHTS if self.is_adapter else USUAL_WEIGHTS
        wanted = names or usual_names
        if missing := [name for name in wanted if not (folder / name).is_file()]:
            raise StartupError(f"{override or self.model_id} has no {missing[0]}: use a complete checkpoint")
        paths = [folder / name for name in names]
        with reading(f"the weights of {self.model_id}"):
            refuse_lfs_pointers(paths)
        return paths

    def _download_weights(self, commit: str) -> list[str]:
        """Download the weight files, and return their names."""
        log.info("Downloading the weights of %s", self.model_id)
        names = self._weight_names(hub.list_files(self.model_id, commit))
        if names:
            hub.download(self.model_id, commit, [glob.escape(name) for name in names], show_progress=True)
        return names

    def _weight_names(self, files: Collection[str]) -> list[str]:
        """Pick the weights out of some files' names."""
        if self.is_adapter:
            return [name for name in ADAPTER_WEIGHTS if name in files][:1]
        return choose_weights(self.model_id, files, self._read_index)

    def _read_index(self, index: str) -> list[str]:
        """Return the files that an index lists."""
        with reading(f"the {index} of {self.model_id}"):
            weight_map = self.settings(index).get("weight_map", {})
            return sorted({str(name) for name in weight_map.values()})


def _file_names(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("[!.]*") if path.is_file()]
