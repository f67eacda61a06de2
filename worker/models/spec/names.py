"""Where a family keeps its weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MlpNames:
    gate_and_up: tuple[str, ...]  # two names, or one for a fused weight or for an MLP with no gate
    down: str

    @classmethod
    def under(cls, prefix: str, *names: str) -> "MlpNames":
        """Name an MLP's projections, of which the last is the down projection. The default is Llama's three."""
        *gate_and_up, down = (f"{prefix}.{name}" for name in names or ("gate_proj", "up_proj", "down_proj"))
        return cls(tuple(gate_and_up), down)


LLAMA_MLP = MlpNames.under("mlp")
EXPERTS = MlpNames.under("mlp.experts.{}")
EXPERT_STACKS = MlpNames.under("mlp.experts", "gate_up_proj", "down_proj")
SHARED_EXPERTS = MlpNames.under("mlp.shared_experts")


@dataclass(frozen=True)
class MoeNames:
    router: str = "mlp.gate"
    router_bias: str | None = None  # the tensor that is added to the scores for the choice of experts
    experts: MlpNames = EXPERTS
    stacks: MlpNames = EXPERT_STACKS  # the tensors that hold all experts, if they are not stored one by one
    stacks_are_interleaved: bool = False  # the rows of the gate and of the up projection alternate
    shared: MlpNames = SHARED_EXPERTS
    shared_gate: str | None = None  # the projection whose sigmoid weighs the shared expert
    latent_projections: tuple[str, str] = ("mixer.fc1_latent_proj", "mixer.fc2_latent_proj")


@dataclass(frozen=True)
class WeightNames:
    """The defaults are Llama's. None means that the family lacks that part."""

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None
    token_type_embedding: str | None = None
    embedding_norm: str | None = None
    final_norm: str | None = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"  # a layer's number follows, and then one of the names below

    attention_norm: str | None = "input_layernorm"  # of any mixer
    # With fewer names than projections, the last name is a fused weight that holds the remaining ones.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    recurrent: str = "linear_attn"  # the module of a recurrent layer
    after_attention_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    mlp: MlpNames = LLAMA_MLP
    moe: MoeNames = MoeNames()
    after_mlp_norm: str | None = None
    post_norms: tuple[str | None, str | None] = (None, None)  # of the residual stream, after the mixer and the MLP
    layer_scale: str | None = None  # the number by which the residual stream is multiplied after the layer

    transposed: bool = False  # projections are stored as [inputs, outputs]
    grouped_qkv: bool = False  # each KV head's queries, key and value are stored together
    first_layer: int = 0  # its number in the names
    position_offset: int = 0  # unused rows at the start of the position embedding


@dataclass(frozen=True)
class MtpNames:
    """A layer for multi-token prediction. It is like the model's last one with attention, and is `layers.index`."""

    layers: str
    index: int
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str
