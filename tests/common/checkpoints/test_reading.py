"""A failure that is not the files' fault is not blamed on them."""

import mmap
from importlib import import_module

import pytest
import torch

from common.checkpoints.derived import derived
from common.checkpoints.reading import reading
from common.errors import StartupError

TOO_MUCH = 1 << 60


@pytest.mark.parametrize(
    "allocate", [bytearray, torch.empty, lambda size: mmap.mmap(-1, size)], ids=["python", "torch", "mmap"]
)
def test_a_lack_of_memory_is_named(tmp_path, allocate):
    source = tmp_path / "model.gguf"
    source.write_bytes(b"weights")
    with pytest.raises(StartupError, match="memory ran out while the model was loaded"), reading("the model"):
        derived(source, lambda _: allocate(TOO_MUCH))


def test_a_missing_package_is_named():
    with pytest.raises(StartupError, match=r"the model needs a package .*abacus"), reading("the model"):
        import_module("abacus")
