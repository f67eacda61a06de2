"""Finds a model's files, on the Hub or in a folder, at one fixed revision."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from common.errors import StartupError, first_line

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
DESCRIPTIONS = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "processor_config.json",
    WEIGHTS_INDEX,
]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    model_id: str
    commit: str | None  # None for a folder
    folder: Path  # holds all but the weights, which `fetch_weights` adds

    @classmethod
    def find(cls, model_id: str, revision: str | None = None) -> "Checkpoint":
        if (folder := Path(model_id).expanduser()).is_dir():
            checkpoint = cls(model_id, None, folder)
        elif model_id.startswith((".", "/", "~")):
            raise StartupError(f"there is no folder {model_id}: give --model-id a folder or a Hub id")
        else:
            folder = _download(model_id, revision, DESCRIPTIONS, show_progress=False)
            checkpoint = cls(model_id, folder.name, folder)
        if not (folder / "config.json").is_file():
            raise StartupError(f"{model_id} has no config.json: give --model-id a model saved by transformers")
        return checkpoint

    def identity(self) -> str:
        """The same wherever the same model is served. A folder is known by samples of its files, not its path."""
        if self.commit:
            return f"{self.model_id}@{self.commit}"
        digest = hashlib.sha256()
        for path in sorted(path for pattern in (*DESCRIPTIONS, "*.safetensors") for path in self.folder.glob(pattern)):
            if path.is_file():
                size = path.stat().st_size
                with path.open("rb") as file:
                    for offset in range(0, size, max(4096, size // 64)):
                        file.seek(offset)
                        digest.update(file.read(4096))
        return digest.hexdigest()

    def fetch_weights(self, override: Path | None = None) -> list[Path]:
        """`override` is a folder that already holds them."""
        names, folder = self._weight_names(), override or self.folder
        if self.commit and not override and not all((folder / name).exists() for name in names):
            log.info("Downloading the weights of %s", self.model_id)
            _download(self.model_id, self.commit, names, show_progress=True)
        for name in names:
            if not (folder / name).is_file():
                raise StartupError(
                    f"{override or self.model_id} has no {name}: use a complete checkpoint in safetensors format"
                )
        return [folder / name for name in names]

    def pipeline_tag(self) -> str | None:
        """What the Hub says that the model is for, if it can be asked."""
        try:
            return huggingface_hub.model_info(self.model_id, timeout=3).pipeline_tag if self.commit else None
        except Exception:  # the tag is a nicety, and the Hub's client has many ways to be offline
            return None

    def _weight_names(self) -> list[str]:
        if not (index := self.folder / WEIGHTS_INDEX).exists():
            return [WEIGHTS]
        with reading(f"the {WEIGHTS_INDEX} of {self.model_id}"):
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Libraries raise all manner of exceptions at a damaged file."""
    try:
        yield
    except Exception as error:
        raise StartupError(f"{what} cannot be read ({first_line(error)}): check the model's files") from error


def _download(model_id: str, revision: str | None, patterns: list[str], *, show_progress: bool) -> Path:
    try:
        with nullcontext() if show_progress else disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(model_id, revision=revision, allow_patterns=patterns))
    except RevisionNotFoundError as error:
        raise StartupError(f"{model_id} has no revision {revision}: check --revision") from error
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        refused = isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404)
        if refused or isinstance(error, HFValidationError):
            raise StartupError(
                f"the model {model_id} is neither a folder nor open to us on the Hub at {revision or 'main'}: "
                "check --model-id and --revision, and set HF_TOKEN if it is private or gated"
            ) from error
        raise StartupError(
            f"{model_id} cannot be downloaded ({first_line(error)}): check the network, or give --model-id a folder"
        ) from error
