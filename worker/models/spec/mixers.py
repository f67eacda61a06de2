"""The kinds of layer that look back at earlier tokens: attention, and those with a recurrent state."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from worker.kernels.operands import AttentionConfig


class RopeFrequencies(NamedTuple):
    frequencies: Tensor  # in radians per position, for each rotated pair of a head's dimensions
    magnitude: float = 1.0  # scales the cosines and sines: YaRN's and LongRoPE's attention factor


@dataclass(frozen=True, eq=False)
class RopeConfig:
    """A layer's rotary position embeddings. Layers that have the same object share one table."""

    frequencies_for: Callable[[int], RopeFrequencies]  # takes the length of a sequence
    steady_length: int = 0  # the frequencies depend on the length only past this; 0 if they never do
    recomputes_when_long: bool = False  # they change once, at `steady_length`, and all keys are recomputed (LongRoPE)
    interleaved: bool = False  # a pair is two neighbours (GPT-J style), not one from each half (NeoX style)
    mrope_axes: tuple[int, ...] = ()  # M-RoPE: whether each pair follows an image's time (0), rows (1) or columns (2)

    @property
    def num_pairs(self) -> int:
        return len(self.frequencies_for(1).frequencies)


class QueryScaling(NamedTuple):
    """Llama 4's attention temperature: queries grow by `1 + beta * log(1 + (position + offset) // period)`."""

    beta: float
    period: float
    offset: int = 0


class QkNorm(Enum):
    """How queries and keys are normalized before RoPE."""

    SHARED = auto()  # each head separately, all with the same weights
    PER_HEAD = auto()  # each head separately, with weights for each head
    UNWEIGHTED = auto()  # each head separately, with no weights
    WHOLE = auto()  # all query heads together, and all key heads together


@dataclass(frozen=True)
class AttentionSpec:
    heads: AttentionConfig
    rope: RopeConfig | None = None
    qk_norm: QkNorm | None = None
    norms_values: bool = False  # each head separately, with no weights
    keys_are_values: bool = False  # one projection gives both
    is_always_causal: bool = False  # even within an image
    has_sinks: bool = False
    has_output_gate: bool = False  # the query projection also gives each head a sigmoid gate for its result
    query_scaling: QueryScaling | None = None
    clip_qkv: float | None = None  # queries, keys and values are clamped to plus or minus this
    kv_source: int | None = None  # the earlier layer whose keys and values it reads, if it has none of its own

    @property
    def num_heads(self) -> int:
        return self.heads.num_query_heads


@dataclass(frozen=True)
class LatentAttentionSpec:
    """DeepSeek's multi-head latent attention (MLA). Each head's keys and values are expanded from one latent."""

    num_heads: int
    query_rank: int | None  # queries go through a bottleneck of this size, if there is one
    latent_size: int
    unrotated_size: int  # of a head's query and key, as the next two are of a head
    rotated_size: int
    value_size: int
    scale: float
    rope: RopeConfig
    norm_eps: float = 1e-6

    @property
    def heads(self) -> AttentionConfig:
        """The attention as it runs: all heads read one key, which is the latent and then the rotated part."""
        key_size = self.latent_size + self.rotated_size
        return AttentionConfig(self.num_heads, 1, key_size, self.scale, latent_size=self.latent_size)


@dataclass(frozen=True)
class LinearAttentionSpec:
    """A short convolution, and then a `Recurrence`. Mamba-2's groups are key heads, and its state size a key's."""

    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    num_taps: int


@dataclass(frozen=True)
class GatedDeltaNetSpec(LinearAttentionSpec):
    is_grouped: bool = False  # the projections are fused, and stored by key head


@dataclass(frozen=True)
class Mamba2Spec(LinearAttentionSpec):
    pass


@dataclass(frozen=True)
class ShortConvSpec:
    """LFM2's short convolution between two gates."""

    num_taps: int
    num_heads = 0  # shards may divide its channels anywhere


MixerSpec = AttentionSpec | LatentAttentionSpec | GatedDeltaNetSpec | Mamba2Spec | ShortConvSpec
