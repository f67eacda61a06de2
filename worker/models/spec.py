"""Everything that the decoder needs to know about a model."""

from dataclasses import dataclass

from torch import Tensor

from worker.kernels.interface import Activation, Heads


@dataclass(frozen=True)
class Names:
    """Where a family keeps its weights. `{}` is a layer's number; several projections are stacked in order."""

    embedding: str
    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]
    mlp_out: str
    final_norm: str
    head: str = "lm_head"
    position_embedding: str | None = None
    transposed: bool = False  # projections are stored as [inputs, outputs]


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor  # radians a position, for each pair of a head's numbers
    magnitude: float = 1.0


@dataclass(frozen=True)
class Spec:
    names: Names
    vocab_size: int
    max_positions: int
    num_layers: int
    hidden_size: int
    heads: Heads
    mlp_size: int
    activation: Activation
    norm_eps: float
    tied_head: bool
    rotary: Rotary | None = None
    layer_norm: bool = False  # with a bias; otherwise RMS norm
    gated_mlp: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
