"""A model's spec."""

from dataclasses import dataclass
from enum import Enum, Flag, auto

from worker.kernels.operands import Activation
from worker.models.spec.mixers import AttentionSpec, LatentAttentionSpec, MixerSpec, RopeConfig
from worker.models.spec.mlps import MlpSpec, MoeSpec
from worker.models.spec.names import MtpNames, WeightNames


class NotOnDecoder(Exception):
    """The model has a feature that a `ModelSpec` cannot describe. The message names the feature."""


class NormKind(Enum):
    RMS = auto()
    RMS_PLUS_ONE = auto()  # Gemma's, which multiplies by `1 + weight`
    LAYER = auto()


class Bias(Flag):
    """The parts of a model that have a bias."""

    NONE = 0
    QKV = auto()
    ATTENTION_OUT = auto()
    MLP = auto()
    NORM = auto()
    HEAD = auto()
    ROUTER = auto()
    RECURRENT = auto()  # the projections of a recurrent layer
    CONVOLUTION = auto()
    ATTENTION = QKV | ATTENTION_OUT
    LAYERS = ATTENTION | MLP | NORM

    def when(self, condition: object) -> "Bias":
        return self if condition else Bias.NONE


@dataclass(frozen=True)
class ModelSpec:
    """A model's sizes, options and weight names. The defaults are Llama's."""

    names: WeightNames
    vocab_size: int
    max_positions: int
    hidden_size: int
    mixers: tuple[MixerSpec | None, ...]  # for each layer, what looks back at earlier tokens
    mlps: tuple[MlpSpec | MoeSpec | None, ...]  # for each layer
    activation: Activation
    norm_eps: float
    tied_head: bool
    norm: NormKind = NormKind.RMS
    biases: Bias = Bias.NONE
    gated_mlp: bool = True
    activation_limit: float = 0.0  # of `Activation.CLAMPED_SWIGLU`
    parallel_residual: bool = False  # the MLP reads the layer's input, as attention does
    is_causal: bool = True  # or else each token attends to its whole sequence, which is computed in one step
    has_head: bool = True  # without one, the final states stand in for the logits
    num_token_types: int = 0
    per_layer_size: int = 0  # of the further embedding that each layer gets, in Gemma 4
    num_deepstack_layers: int = 0  # after each of the first so many layers, an image adds further embeddings
    mtp: MtpNames | None = None  # if the family's checkpoints may have such a layer
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each branch, before it is added to the residual stream
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    tower_tensors: frozenset[str] = frozenset()  # the checkpoint's tensors that the vision tower loads
    spare_tensors: tuple[str, ...] = ()  # patterns for tensors that published checkpoints have, and no answer needs

    @property
    def num_layers(self) -> int:
        return len(self.mixers)

    @property
    def attention_layers(self) -> list[AttentionSpec | LatentAttentionSpec]:
        return [mixer for mixer in self.mixers if isinstance(mixer, AttentionSpec | LatentAttentionSpec)]

    @property
    def rotaries(self) -> set[RopeConfig]:
        return {layer.rope for layer in self.attention_layers if layer.rope}

    @property
    def window(self) -> int:
        """The widest sliding window of any layer, or 0 if none has one."""
        return max((layer.heads.window for layer in self.attention_layers), default=0)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(mlp, MoeSpec) for mlp in self.mlps)
