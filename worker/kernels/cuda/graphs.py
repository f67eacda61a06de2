"""CUDA graphs: a step's launches are captured once and replayed, so the GPU does not wait for Python.

A step that only decodes is one graph. Any other is captured in pieces, for a padded number of tokens: what depends on
how those are divided among sequences, such as attention, is launched between the pieces.
"""

import gc
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from worker.kernels.batch import ForwardBatch

Forward = Callable[[ForwardBatch], None]


class CudaGraphs:
    """A recording for each forward function and each size. `sizes` are those of the steps that only decode."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self._sizes = sizes
        self._device = device
        self._recordings: dict[tuple[Forward, int, bool], list[Forward]] = {}
        self._recording: list[Forward] = []  # the one that is being captured
        self._graph: Any = None  # its current piece
        # One stream captures all graphs, and one pool has their temporaries, since only one runs at a time.
        self._stream: Any = None
        self._pool: Any = None

    def run(self, forward: Forward, batch: ForwardBatch) -> None:
        """Replay the recording for this input. If it has none, run eagerly, and capture one if graphs can hold it."""
        if not self._can_capture(batch):
            forward(batch)
            return
        key = (forward, len(batch.tokens), batch.is_padded)
        if key in self._recordings:
            for part in self._recordings[key]:
                part(batch)
        else:
            forward(batch)  # also compiles and allocates, which must not happen during a capture
            self._recordings[key] = self._capture(forward, batch)

    def between_pieces(self, operations: Forward, batch: ForwardBatch) -> None:
        if not (self._graph and batch.is_padded):
            operations(batch)
            return
        self._end_piece()
        self._recording.append(operations)
        self._begin_piece()

    def forget(self, forwards: Collection[Forward]) -> None:
        if stale := [key for key in self._recordings if key[0] in forwards]:
            torch.cuda.synchronize(self._device)  # one of them may still be running
            for key in stale:
                del self._recordings[key]
            self._recording = []

    def clear(self) -> None:
        self._recordings.clear()
        self._recording = []

    def _can_capture(self, batch: ForwardBatch) -> bool:
        size = len(batch.chunks)
        only_decodes = batch.shape == (size, size) and size in self._sizes
        has_embeddings = any(chunk.input_embeddings for chunk in batch.chunks)
        return self._device.type == "cuda" and (batch.is_padded or only_decodes) and not has_embeddings

    def _capture(self, forward: Forward, batch: ForwardBatch) -> list[Forward]:
        self._recording = []
        with self._on_capturing_stream():
            self._begin_piece()
            try:
                forward(batch)
            finally:
                self._end_piece()
        return self._recording

    @contextmanager
    def _on_capturing_stream(self) -> Iterator[None]:
        if self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
            self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # graphs cannot use what torch keeps for reuse, and it is not freed during a capture
        gc.disable()  # an old graph that is freed meanwhile would spoil the capture
        try:
            with torch.cuda.stream(self._stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as the piece after the head is
                yield
        finally:
            gc.enable()

    def _begin_piece(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # In a stricter mode, NCCL's own thread would spoil the capture, since it goes on asking about earlier work.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._graph = graph

    def _end_piece(self) -> None:
        graph, self._graph = self._graph, None
        if graph:
            graph.capture_end()
            self._recording.append(lambda _batch: graph.replay())
