"""Measures how large each input of each projection is, which llama.cpp calls an importance matrix.

One short text goes through the unquantized model. That may not fit in memory, so each weight is read when the pass
reaches it, and dropped afterwards.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from worker.kernels.batch import Chunk
from worker.kernels.operands import Blocks, Linear
from worker.kernels.reference.backend import ReferenceKernels
from worker.kernels.reference.linear import write
from worker.kernels.shard import UNSHARDED, Shard
from worker.models.decoder import Decoder
from worker.models.interface import Capacity
from worker.models.layers.block import Layer, load_layer
from worker.models.loader import Precision, Projection, WeightLoader
from worker.models.parameters import load_without_layers
from worker.models.spec.model import ModelSpec
from worker.quantizing.calibration_text import CALIBRATION_TEXT
from worker.weights.reader import Weights

MAX_TOKENS = 1024
IMPORTANCE_FLOOR = 0.1  # of the median. An input that this text leaves idle may matter in another
MAX_IMPORTANCE = 2.0**12  # or the huge activations of a text's first token would coarsen their groups' other columns


def calibration_ids(tokenizer: Tokenizer | None, vocab_size: int, context: int) -> list[int]:
    """Tokenize the calibration text. Dummy weights have no tokenizer, and any tokens will do for them."""
    ids = tokenizer.encode_batch([CALIBRATION_TEXT])[0].ids if tokenizer else range(MAX_TOKENS)
    return [id_ for id_ in ids if id_ < vocab_size][: min(MAX_TOKENS, context)]


def measure_importance(
    spec: ModelSpec, weights: Weights, ids: list[int], device: torch.device, shard: Shard = UNSHARDED
) -> dict[str, Tensor]:
    """Return the importance of this shard's inputs, by the name of each projection and of the head.

    All shards must call this together. A stack of experts has one importance, since it has one set of column scales.
    """
    kernels = _MeasuringKernels(device, shard)
    _run_text(spec, weights, kernels, ids)
    gc.collect()  # a decoder refers to itself, and its buffers must go before the weights come
    return {name: _as_importance(sums.cpu()) for name, sums in kernels.sums_of_squares.items()}


def capacity_for_one_text(length: int, page_size: int, num_logits: int) -> Capacity:
    """Size a decoder that takes one whole text in a step."""
    return Capacity(
        num_pages=math.ceil(length / page_size),
        page_size=page_size,
        max_length=length,
        max_sequences=1,
        max_prefill_tokens=length,
        max_background_tokens=0,
        max_scored_tokens=num_logits,
    )


def _as_importance(sums_of_squares: Tensor) -> Tensor:
    """Round to powers of two, so that the last bits of the pass, which vary with the machine, hardly ever count."""
    median = sums_of_squares.where(sums_of_squares > 0, torch.nan).nanmedian()
    relative = (sums_of_squares / median).nan_to_num(nan=1.0, posinf=1.0)  # if there was no input, or no finite one
    return (relative + IMPORTANCE_FLOOR).clamp(max=MAX_IMPORTANCE).log2().round().exp2()


class _UnreadWeight(NamedTuple):
    name: str
    read: Callable[[], Linear]


class _LazyLoader(WeightLoader):
    """Leaves projections unread, and other matrices as views of the checkpoint's files."""

    def prepare(self, linear: Linear, rounding: str | None = None, importance: Tensor | None = None) -> Linear:
        return linear

    def _read_projection(self, projection: Projection, has_bias: bool) -> None:
        weight = _UnreadWeight(projection.name, partial(self._read_now, replace(projection), has_bias))
        projection.linear = replace(projection.linear, weight=weight)

    def _read_now(self, projection: Projection, has_bias: bool) -> Linear:
        loaded = replace(projection)  # a copy, or the weight would stay in memory
        super()._read_projection(loaded, has_bias)
        return loaded.linear


class _MeasuringKernels(ReferenceKernels):
    """Kernels for the layers of a `_LazyLoader`, which also sum the squares of each projection's inputs."""

    def __init__(self, device: torch.device, shard: Shard) -> None:
        super().__init__(device, torch.float32, shard)
        self.sums_of_squares: dict[str, Tensor] = {}

    def observe(self, name: str, inputs: Tensor) -> None:
        self.sums_of_squares[name] = self.sums_of_squares.get(name, 0) + inputs.square().sum(dim=0)

    def embed(self, ids: Tensor, table: Linear, out: Tensor, *, add: bool = False) -> None:
        write(table.weight[ids.to(table.weight.device)].to(out), out, add)

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False, blocks: Blocks | None = None) -> None:
        weight: _UnreadWeight = layer.weight
        row_blocks = blocks.table.tolist() if blocks else [(0, 0, len(x))]
        for _, first_row, num_rows in row_blocks:
            self.observe(weight.name, x[first_row : first_row + num_rows])
        super().linear(x, self.prepare(weight.read()), out, add=add, blocks=blocks)

    def linear_by_head(self, x: Tensor, layer: Linear, out: Tensor) -> None:
        super().linear_by_head(x, self.prepare(layer), out)


def _run_text(spec: ModelSpec, weights: Weights, kernels: _MeasuringKernels, ids: list[int]) -> None:
    """Prefill the text. The head's input is observed, but no logits are computed."""
    loader = _LazyLoader(spec, weights, kernels, Precision(torch.float32))
    layers: list[Layer] = []
    for index in range(spec.num_layers):
        layers.append(load_layer(loader, index, layers))
    parameters = replace(load_without_layers(loader), layers=layers)

    capacity = capacity_for_one_text(len(ids), kernels.page_size, num_logits=0)
    decoder = Decoder(spec, parameters, kernels, capacity, keeps_all_states=True)
    spans = [] if spec.is_causal else [range(len(ids))]
    decoder.forward([Chunk(ids, 0, range(capacity.num_pages), num_logits=0, spans=spans)])
    kernels.observe(spec.names.head, decoder.memory.rows("normed", spec.hidden_size)[: len(ids)])
