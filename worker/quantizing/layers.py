"""Takes the calibration text through a model one layer at a time, and quantizes each on the way."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from common.errors import StartupError
from worker.kernels.batch import Chunk
from worker.kernels.operands import Blocks, Linear
from worker.kernels.reference.backend import ReferenceKernels
from worker.models.decoder import Decoder
from worker.models.inventory import Inventory
from worker.models.layers.block import Layer, load_layer
from worker.models.loader import Precision, Projection, WeightLoader
from worker.models.parameters import load_without_layers
from worker.models.slices import WeightSlice
from worker.models.spec.mixers import AttentionSpec
from worker.models.spec.model import ModelSpec
from worker.quantizing.gptq import GptqConfig, Rounded, round_matrix
from worker.quantizing.importance import capacity_for_one_text
from worker.weights.matrices import TensorSlice, as_floats
from worker.weights.quantized import Quantized
from worker.weights.reader import Weights


class _HessianKernels(ReferenceKernels):
    """Kernels that also sum the outer products of some linear layers' inputs, apart for each expert."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.float32)
        self.observed: set[int] = set()  # the `id`s of linear layers
        self.hessians: dict[tuple[int, int], Tensor] = {}  # by that `id` and the expert; a dense layer is expert 0

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False, blocks: Blocks | None = None) -> None:
        if id(layer) in self.observed:
            row_blocks = blocks.table.tolist() if blocks else [(0, 0, len(x))]
            for expert, first_row, num_rows in row_blocks:
                self._accumulate((id(layer), expert), x[first_row : first_row + num_rows])
        super().linear(x, layer, out, add=add, blocks=blocks)

    def _accumulate(self, key: tuple[int, int], inputs: Tensor) -> None:
        if key not in self.hessians:
            num_inputs = inputs.shape[1]
            self.hessians[key] = inputs.new_zeros(num_inputs, num_inputs)
        self.hessians[key].addmm_(inputs.T, inputs)


def check_quantizable(spec: ModelSpec, weights: Weights) -> None:
    """Refuse a model that cannot be taken a layer at a time, or whose experts GPTQ's format cannot hold."""
    shares_kv = any(isinstance(mixer, AttentionSpec) and mixer.kv_source is not None for mixer in spec.mixers)
    advice = "serve it with --quantize int4"
    if shares_kv or spec.per_layer_size:
        raise StartupError(
            f"this model's layers share keys or embeddings, so they cannot be calibrated apart: {advice}"
        )
    if any(projection.pieces[0].member for projection in Inventory(spec, weights).all_projections):
        raise StartupError(f"GPTQ's format has no place for experts that are stored in one tensor: {advice}")


class Calibration:
    """Holds the calibration texts' hidden states, and advances them through each layer as it is quantized."""

    def __init__(self, spec: ModelSpec, weights: Weights, texts: Sequence[list[int]], device: torch.device) -> None:
        self._spec = spec
        self._weights = weights
        self._kernels = _HessianKernels(device)
        self._loader = WeightLoader(spec, weights, self._kernels, Precision(torch.float32))
        self._texts = texts
        one_row_head = Linear(torch.zeros(1, spec.hidden_size, device=device))  # logits are not wanted
        self._outer_parameters = replace(load_without_layers(self._loader), head=one_row_head)
        self._hidden_states = self._embed()
        # From here on the hidden states stand in for the embeddings, and have these two applied already.
        self._outer_parameters = replace(self._outer_parameters, position_embedding=None, embedding_norm=None)

    def round_layer(self, index: int, recipe: GptqConfig) -> dict[str, Rounded]:
        """Quantize a layer, and return its projections by name.

        Layers must be asked for in order: each is fed by the quantized ones before it.
        """
        layer = load_layer(self._loader, index)
        projections = [projection for projection in layer.projections if not projection.is_exact]
        self._kernels.observed = {id(projection.linear) for projection in projections}
        self._run_layer(layer)
        self._kernels.observed = set()

        rounded: dict[str, Rounded] = {}
        for projection in projections:
            rounded |= self._round_projection(projection, recipe)
            floats = [piece.part.take(_dequantize(rounded[piece.name], recipe)) for piece in projection.pieces]
            projection.linear = replace(projection.linear, weight=torch.cat(floats).to(self._kernels.device))
        self._hidden_states = self._run_layer(layer)
        return rounded

    def _round_projection(self, projection: Projection, recipe: GptqConfig) -> dict[str, Rounded]:
        """Quantize the stored weights of a projection. Those of one expert share their inputs, so they go as one."""
        pieces = projection.pieces
        num_experts = projection.linear.num_members
        num_inputs = pieces[0].num_inputs
        device = self._kernels.device
        hessians = [self._kernels.hessians.pop((id(projection.linear), expert), None) for expert in range(num_experts)]
        order = _column_order(hessians, pieces[0].name, recipe)

        rounded: dict[str, Rounded] = {}
        pieces_per_expert = len(pieces) // num_experts
        for expert, hessian in enumerate(hessians):
            if hessian is None:  # the text never reached this expert
                hessian = torch.zeros(num_inputs, num_inputs, device=device)
            expert_pieces = pieces[expert * pieces_per_expert : (expert + 1) * pieces_per_expert]
            weight = torch.cat([self._read_projection(piece) for piece in expert_pieces]).to(device)
            rounded |= _split_rows(round_matrix(weight, hessian, order, recipe), expert_pieces)
        return rounded

    def _read_projection(self, piece: WeightSlice) -> Tensor:
        """Read all of the projection that a piece is part of, with its rows in their stored order."""
        all_rows = TensorSlice(torch.arange(piece.num_outputs))
        transposed = self._spec.names.transposed
        matrix = self._weights.matrix(piece.name, piece.num_outputs, piece.num_inputs, all_rows, transposed=transposed)
        return as_floats(matrix)

    def _embed(self) -> list[Tensor]:
        decoder = self._make_decoder([])
        return [_run_text(decoder, ids, input_embeddings=[]) for ids in self._texts]

    def _run_layer(self, layer: Layer) -> list[Tensor]:
        """Return each text's hidden states after this layer."""
        decoder = self._make_decoder([layer])
        texts_and_states = zip(self._texts, self._hidden_states, strict=True)
        return [_run_text(decoder, ids, input_embeddings=[(0, states)]) for ids, states in texts_and_states]

    def _make_decoder(self, layers: list[Layer]) -> Decoder:
        """Make a decoder that has only these layers, and takes one whole text in a step."""
        spec = replace(self._spec, vocab_size=1, logit_softcap=None, num_deepstack_layers=0)
        max_length = max(len(ids) for ids in self._texts)
        capacity = capacity_for_one_text(max_length, self._kernels.page_size, num_logits=max_length)
        return Decoder(spec, replace(self._outer_parameters, layers=layers), self._kernels, capacity)


def _run_text(decoder: Decoder, ids: list[int], input_embeddings: list[tuple[int, Tensor]]) -> Tensor:
    """Prefill one text, with `input_embeddings` in the place of its embeddings, and return its residual stream."""
    pages = range(decoder.capacity.num_pages)
    decoder.forward([Chunk(ids, 0, pages, num_logits=len(ids), input_embeddings=input_embeddings)])
    return decoder.residual().to("cpu", copy=True)


def _column_order(hessians: list[Tensor | None], name: str, recipe: GptqConfig) -> Tensor:
    """Choose the order in which columns are rounded. Experts share it, or they could not run as one layer."""
    diagonals = [hessian.diagonal() for hessian in hessians if hessian is not None]
    activity = torch.stack(diagonals).sum(dim=0)
    if not activity.isfinite().all():
        raise StartupError(f"the inputs of {name} are not finite: check the model's weights")
    if recipe.act_order:
        return activity.argsort(descending=True, stable=True)
    return torch.arange(len(activity), device=activity.device)


def _split_rows(stacked: Rounded, pieces: list[WeightSlice]) -> dict[str, Rounded]:
    """Cut projections that were rounded as one matrix apart again, on the CPU."""
    codes, scales, zeros, groups = (tensor.cpu() for tensor in stacked)
    rounded = {}
    first_row = 0
    for piece in pieces:
        rows = slice(first_row, first_row + piece.num_outputs)
        rounded[piece.name] = Rounded(codes[rows], scales[rows], zeros[rows], groups)
        first_row = rows.stop
    return rounded


def _dequantize(rounded: Rounded, recipe: GptqConfig) -> Tensor:
    codes, scales, zeros, groups = rounded
    return Quantized.from_groups(codes, scales, zeros, recipe.bits, groups).dequantize()
