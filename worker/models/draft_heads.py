"""Draft heads for speculative decoding: Medusa, and the MLP speculator.

They are small networks that draft the tokens after the next one from the decoder's final hidden state.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from common.errors import StartupError
from worker.kernels.operands import Activation, Linear
from worker.models.decoder import Decoder
from worker.models.interface import DraftRequest
from worker.models.spec.model import ModelSpec
from worker.weights.reader import Weights

Projection = Callable[[Tensor], Tensor]
# From final hidden states `[rows, hidden size]` and the tokens sampled from them `[rows]`, to drafts `[rows, heads]`.
DraftHeads = Callable[[Tensor, Tensor], Tensor]


def count_draft_heads(config: dict[str, Any]) -> int:
    count = config.get("medusa_num_heads") or config.get("n_predict")
    if not count:
        raise StartupError("the draft heads' config.json has neither medusa_num_heads nor n_predict")
    return int(count)


def load_draft_heads(config: dict[str, Any], weights: Weights, decoder: Decoder, count: int) -> DraftHeads:
    """Load the first `count` heads of a checkpoint, or all of them if it has fewer."""
    loader = _HeadLoader(weights, decoder)
    num_heads = min(count, count_draft_heads(config))
    if "medusa_num_heads" in config:
        return Medusa(config, loader, decoder.spec, num_heads)
    return MlpSpeculator(config, loader, decoder.spec, num_heads)


def draft_with_heads(heads: DraftHeads, decoder: Decoder, requests: list[DraftRequest]) -> list[list[int]]:
    """Draft from the final state at which each request's last token was sampled."""
    wanting = [request for request in requests if request.num_drafts]
    if not wanting:
        return [[] for _ in requests]
    states = decoder.final_states()[[request.logit_row for request in wanting]]
    last_tokens = torch.tensor([request.next_tokens[-1] for request in wanting], device=states.device)
    drafts = iter(heads(states, last_tokens).tolist())
    return [next(drafts) if request.num_drafts else [] for request in requests]


class _HeadLoader:
    """Loads the draft heads' weights onto the decoder's kernels. A weight that heads share is loaded once."""

    def __init__(self, weights: Weights, decoder: Decoder) -> None:
        self.weights = weights
        self._decoder = decoder
        self._kernels = decoder.kernels
        self._projections: dict[str, Projection] = {}

    def base_model_head(self) -> Projection:
        if self._kernels.shard.count > 1:
            raise StartupError("these draft heads use the model's own head, which shards divide: leave out --num-shard")
        assert self._decoder.parameters.head
        return partial(self._kernels.product, layer=self._decoder.parameters.head, width=self._decoder.vocab_size)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self._kernels.device, copy=True)

    def projection(
        self, name: str, num_outputs: int, num_inputs: int, activation: Activation = Activation.NONE
    ) -> Projection:
        if name not in self._projections:
            bias = self.weights.read(f"{name}.bias", num_outputs) if f"{name}.bias" in self.weights else None
            weight = self.weights.read(f"{name}.weight", num_outputs, num_inputs)
            linear = self._kernels.prepare(Linear(weight, bias, activation))
            self._projections[name] = partial(self._kernels.product, layer=linear, width=num_outputs)
        return self._projections[name]


class _MedusaHead(NamedTuple):
    residual_blocks: list[Projection]
    lm_head: Projection


class Medusa:
    """Each head drafts one position from the decoder's state alone, independently of the other heads."""

    def __init__(self, config: dict[str, Any], loader: _HeadLoader, spec: ModelSpec, num_heads: int) -> None:
        size = spec.hidden_size
        num_blocks = config.get("medusa_num_layers", 1)
        self._heads: list[_MedusaHead] = []
        for index in range(num_heads):
            prefix = f"medusa_head.{index}"
            blocks = [
                loader.projection(f"{prefix}.{block}.linear", size, size, Activation.SILU)
                for block in range(num_blocks)
            ]
            if f"{prefix}.{num_blocks}.weight" in loader.weights:
                lm_head = loader.projection(f"{prefix}.{num_blocks}", spec.vocab_size, size)
            else:  # Medusa's second version has no output layers
                lm_head = loader.base_model_head()
            self._heads.append(_MedusaHead(blocks, lm_head))

    def __call__(self, states: Tensor, tokens: Tensor) -> Tensor:
        drafts = []
        for head in self._heads:
            x = states
            for block in head.residual_blocks:
                x = x + block(x)
            drafts.append(head.lm_head(x).argmax(dim=1))
        return torch.stack(drafts, dim=1)


class _SpeculatorStage(NamedTuple):
    embedding: Tensor
    projection: Projection
    norm_weight: Tensor
    norm_bias: Tensor
    lm_head: Projection


class MlpSpeculator:
    """Each stage drafts one token from the state and the token of the stage before it."""

    def __init__(self, config: dict[str, Any], loader: _HeadLoader, spec: ModelSpec, num_stages: int) -> None:
        width = config.get("inner_dim") or spec.hidden_size
        is_tied = config.get("tie_weights") or config.get("tie_wts")
        # Each stage keeps this much of its input state, so that the decoder's state is half of the last stage's.
        state_weight = 0.5 ** (0.5 / config["n_predict"])
        self._embedding_scale = math.sqrt((1 - state_weight**2) * width / 2) / state_weight
        self._scales_input = bool(config.get("scale_input"))

        read_tensor = cache(loader.tensor)
        self._stages: list[_SpeculatorStage] = []
        for index in range(num_stages):
            # Tied stages share their weights, except for the first projection, whose input is the decoder's state.
            stored_index = 0 if is_tied else index
            projection_index = min(index, 1) if is_tied else index
            num_inputs = spec.hidden_size if index == 0 else width
            stage = _SpeculatorStage(
                embedding=read_tensor(f"speculator.emb.{stored_index}.weight", spec.vocab_size, width),
                projection=loader.projection(f"speculator.proj.{projection_index}", width, num_inputs),
                norm_weight=read_tensor(f"speculator.ln.{stored_index}.weight", width),
                norm_bias=read_tensor(f"speculator.ln.{stored_index}.bias", width),
                lm_head=loader.projection(f"speculator.head.{stored_index}", spec.vocab_size, width),
            )
            self._stages.append(stage)

    def __call__(self, states: Tensor, tokens: Tensor) -> Tensor:
        x = states
        if self._scales_input:
            x = _rms_norm(x) / math.sqrt(2)
        drafts = []
        for stage in self._stages:
            embedded = stage.embedding[tokens].float() * self._embedding_scale
            x = stage.projection(x.to(states.dtype)) + embedded
            x = functional.gelu(_rms_norm(x) * stage.norm_weight + stage.norm_bias)
            tokens = stage.lm_head(x.to(states.dtype)).argmax(dim=1)
            drafts.append(tokens)
        return torch.stack(drafts, dim=1)


def _rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), [x.shape[1]], eps=1e-6)
