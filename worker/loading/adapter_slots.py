"""Puts LoRA adapters into a running engine, and takes them out."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from common.adapters import LiveAdapter
from common.checkpoints.live_adapters import find_live_adapter
from common.errors import StartupError
from common.queue.keys import digest
from worker.engine.engine import Engine
from worker.loading.sources import open_adapter
from worker.models.decoder import Decoder
from worker.parallel.runner import TensorParallelRunner
from worker.weights.lora import Adapter


class AdapterSlots:
    """`open` may run beside a step. `add` and `remove` run between two, on the engine's thread."""

    def __init__(self, engine: Engine, runner: Decoder | TensorParallelRunner, adapter_dir: Path | None) -> None:
        self._numbers = engine.adapter_numbers
        self._runner = runner
        self._adapter_dir = adapter_dir

    def open(self, record: LiveAdapter) -> Adapter:
        """Fetch an adapter, and check that it is the one that was listed, and that it fits the model."""
        checkpoint, _ = find_live_adapter(record.source, self._adapter_dir)
        if digest(checkpoint.identity()) != record.digest:
            raise StartupError(f"the files of {record.source} are not those that were added as {record.name}")
        adapter = open_adapter(record.name, checkpoint)
        decoder = self._runner.decoder if isinstance(self._runner, TensorParallelRunner) else self._runner
        decoder.check_adapter(adapter)
        return adapter

    def add(self, key: str, adapter: Adapter) -> None:
        number = next(number for number in count(1) if number not in self._numbers.values())
        self._runner.set_adapter(number, adapter)
        self._numbers[key] = number

    def remove(self, key: str) -> None:
        with suppress(StartupError):  # its weights then stay, unused, until the next adapter takes their number
            self._runner.set_adapter(self._numbers.pop(key), None)
