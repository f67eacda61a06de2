"""Converts pickled weights to safetensors, once. A pickle's code is never run, and its folder never written to."""

import hashlib
import logging
import os
import pickle
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from common.checkpoint import reading
from common.errors import StartupError, first_line
from worker.weights.reader import Weights

log = logging.getLogger(__name__)


def as_safetensors(files: Sequence[Path]) -> list[Path]:
    return [file if file.suffix == ".safetensors" else _converted(file) for file in files]


def _converted(source: Path) -> Path:
    status = source.stat()
    version = hashlib.sha256(f"{source.resolve()} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()[:16]
    name = f"{source.stem.removeprefix('pytorch_')}-{version}.safetensors"
    folders = Path(constants.HF_ASSETS_CACHE, "tokenmill"), Path(tempfile.gettempdir(), f"tokenmill-{os.getuid()}")
    for folder in folders:
        try:
            if not (folder / name).exists():
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(folder / f"{name}.lock"):
                    if not (folder / name).exists():
                        _convert(source, folder / name)
            return folder / name
        except (OSError, SafetensorError) as error:
            log.warning("Converted weights cannot be kept in %s (%s)", folder, first_line(error))
    raise StartupError(f"{source} must be converted, and there is nowhere to write: set HF_HOME to a folder with room")


def _convert(source: Path, target: Path) -> None:
    log.info("Converting %s to %s", source, target)
    tensors, unfinished = _unpickle(source), target.with_suffix(".unfinished")
    kept, aliases = _once_each(tensors)
    try:
        save_file(kept, unfinished, metadata=aliases | {"format": "pt"})
        written = Weights([unfinished])
        for name, tensor in tensors.items():
            if not torch.equal(_bytes(written.read_any(name)), _bytes(tensor)):
                raise StartupError(f"tensor {name} of {source} changed as it was converted: check the disk")
        with unfinished.open("rb") as file:
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def _unpickle(source: Path) -> dict[str, Tensor]:
    with reading(str(source)):
        try:
            stored = torch.load(source, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(source))
        except pickle.UnpicklingError as error:
            raise StartupError(f"{source} is damaged, or holds more than tensors: save it as safetensors") from error
        return {name: value for name, value in stored.get("state_dict", stored).items() if isinstance(value, Tensor)}


def _once_each(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Tied tensors are kept under their first name, which is the embedding's. Other views of a storage are copied."""
    kept, aliases = {}, {}
    first_names: dict[object, str] = {}
    storages: set[int] = set()
    for name, tensor in tensors.items():
        first = first_names.setdefault((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), name)
        if first != name:
            aliases[name] = first
            continue
        storage = tensor.untyped_storage()
        is_alone = storage.data_ptr() not in storages and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
        kept[name] = tensor.detach() if is_alone else tensor.detach().clone(memory_format=torch.contiguous_format)
        storages.add(storage.data_ptr())
    return kept, aliases


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().flatten().view(torch.uint8)
