"""What operations take beside activations: layers, and the options of attention, routing and recurrence."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

SWIGLU_ALPHA = 1.702  # with this, `x * sigmoid(alpha * x)` is close to GELU
NO_ROW = -1
# Sampling multiplies a random draw by a sum of probabilities, both as integers, and that must fit in 63 bits.
DRAW_BITS = 24
WEIGHT_BITS = 38
UNDECIDED = -1  # in place of a token that a sampling kernel leaves to the plain sampler
NUM_CANDIDATES = 64  # filters usually keep fewer tokens than this, and then no more are sorted


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SILU = 2
    GELU = 3
    GELU_TANH = 4
    RELU_SQUARED = 5
    SIGMOID = 6
    CLAMPED_SWIGLU = 7  # gpt-oss's: `gate * sigmoid(alpha * gate) * (up + 1)`, with both inputs clamped


@dataclass(frozen=True)
class Linear:
    """A layer that computes `activation(x @ weight.T + bias)`.

    A gated layer stacks its gate's rows on those of its up projection, and computes `activation(gate) * up`.
    """

    weight: Any  # a Matrix, until `Kernels.prepare` gives it the kernels' layout
    bias: Tensor | None = None
    activation: Activation = Activation.NONE
    gated: bool = False
    limit: float = 0.0  # of `CLAMPED_SWIGLU`
    num_members: int = 1  # layers of one shape that are stacked in `weight` and `bias`, as experts are
    by_head: bool = False  # it is for `linear_by_head`
    in_float32: bool = False  # its float weights and its result are float32, whatever the kernels' dtype
    row_bias: Tensor | None = None  # [tokens, outputs] a further bias, from LoRA. It is set after `prepare`

    @property
    def num_parts(self) -> int:
        """The number of projections that are stacked in each member: gate and up, or just one."""
        return 2 if self.gated else 1


class Blocks(NamedTuple):
    """Assigns blocks of rows to the members of a stacked layer, for the grouped GEMM of experts and LoRA adapters.

    A row that is in no block is left alone, unless there are `ends`.
    """

    table: Tensor  # [blocks, 3] a member, a first row, and a count of rows from 0 to `Kernels.block_rows`
    most_rows: int  # the most that any one block can have
    ends: Tensor | None = None  # [members] int32: where each one's rows end, if they are sorted. Not on `cpu` kernels


@dataclass(frozen=True)
class Norm:
    """LayerNorm or RMSNorm."""

    weight: Tensor  # float32, as `bias` is
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm subtracts the mean; RMSNorm does not
    num_groups: int = 1  # equal parts of a row that are normalized separately, as heads are in QK-norm


@dataclass(frozen=True)
class AttentionConfig:
    """The numbers of query heads and KV heads, the size of a head, and how scores are computed."""

    num_query_heads: int
    num_kv_heads: int
    size: int
    scale: float
    window: int = 0  # sliding window: how many positions a token attends to, its own included; 0 for all
    softcap: float = 0.0  # scores become `softcap * tanh(score / softcap)`
    slopes: Tensor | None = None  # ALiBi: what each query head's score loses by a position of distance, in float32
    is_chunked: bool = False  # the window does not slide: it starts at the last multiple of its size
    sinks: Tensor | None = None  # for each query head, a score that joins the softmax and has no value, in float32
    latent_size: int = 0  # with latent attention, only keys are cached, and a value is this much of its key's start

    def to(self, device: torch.device) -> "AttentionConfig":
        slopes = None if self.slopes is None else self.slopes.to(device, torch.float32)
        sinks = None if self.sinks is None else self.sinks.to(device, torch.float32)
        return replace(self, slopes=slopes, sinks=sinks)

    @property
    def group_size(self) -> int:
        """The number of query heads that share each KV head."""
        return self.num_query_heads // self.num_kv_heads

    @property
    def value_size(self) -> int:
        return self.latent_size or self.size

    @property
    def num_cached_parts(self) -> int:
        """What a KV head caches: a key and a value, or only a key."""
        return 1 if self.latent_size else 2

    @property
    def widths(self) -> list[int]:
        """The widths of the queries, the keys and any values, which lie side by side in a row of `qkv`."""
        return [self.num_query_heads * self.size] + [self.num_kv_heads * self.size] * self.num_cached_parts


class Scoring(IntEnum):
    """How a router's logits become the experts' weights."""

    SOFTMAX = 0
    SIGMOID = 1
    SPARSE_MIXER = 2  # Phi-MoE's: an expert's softmax among the experts that are just below it


@dataclass(frozen=True)
class Routing:
    """How a mixture of experts chooses a token's experts, and weighs them."""

    top_k: int
    scoring: Scoring = Scoring.SOFTMAX
    renormalize: bool = True  # the chosen experts' weights are made to sum to 1
    num_groups: int = 1  # the experts are in equal groups, and only those of the best `top_groups` can be chosen
    top_groups: int = 1
    group_top_k: int = 2  # a group is as good as the sum of this many of its best experts
    jitter: float = 0.0  # of `SPARSE_MIXER`: half the relative gap that counts as just below
    bias: Tensor | None = None  # [experts] float32, added to the scores for the choice, but not for the weights
    scales: Tensor | None = None  # [experts] float32, by which the weights are finally multiplied


class ExpertRows(NamedTuple):
    """Tokens sorted by expert. A row is one token at one of its experts."""

    rows: Tensor  # [tokens * top_k, width]
    row_indices: Tensor  # [tokens, top_k] int32: each choice's row, or `NO_ROW` if its expert is on another shard
    blocks: Blocks


@dataclass(frozen=True)
class Convolution:
    """A short causal convolution of each channel over time. Its state is the inputs before a chunk."""

    weight: Tensor  # [taps, channels] float32. The last tap takes the token's own input
    bias: Tensor  # [channels] float32
    activation: Activation


@dataclass(frozen=True)
class Recurrence:
    """Linear attention, whose state is a matrix `[key size, value size]` for each head. For each token:

        step = softplus(step + step_bias)
        state *= exp(-rate * step)
        state += outer(key, update)
        out = query @ state + skip * value

    In Mamba-2, `update` is `step * value`. In a gated delta network it is `sigmoid(beta) * (value - key @ state)`.
    """

    num_heads: int
    num_key_heads: int  # each has a query and a key, which neighbouring heads share
    key_size: int
    value_size: int
    rates: Tensor  # [heads] float32, as the next two are
    step_biases: Tensor
    skips: Tensor


class ScanInputs(NamedTuple):
    """A recurrence's inputs, with a row for each token. Mamba-2 calls the first four C, B, x and dt."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    steps: Tensor  # [tokens, heads]
    betas: Tensor | None = None  # [tokens, heads] only for the delta rule
