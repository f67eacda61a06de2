"""A decoder layer, as a list of residual blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor

from worker.kernels.operands import Norm
from worker.models.cache import LayerCache
from worker.models.forward_pass import ForwardPass
from worker.models.layers.attention import Attention
from worker.models.layers.experts import MixtureOfExperts, MoeBesideMlp
from worker.models.layers.latent_attention import LatentAttention
from worker.models.layers.mlp import Mlp
from worker.models.layers.per_layer_embedding import PerLayerInput
from worker.models.layers.recurrent import GatedDeltaNet, Mamba2, ShortConv
from worker.models.loader import Projection, WeightLoader
from worker.models.spec.mixers import (
    AttentionSpec,
    GatedDeltaNetSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    MixerSpec,
    ShortConvSpec,
)
from worker.models.spec.mlps import MlpSpec, MoeBesideMlpSpec, MoeSpec


class Branch(Protocol):
    @property
    def out_projection(self) -> Projection | None:
        """The last, row-parallel projection. The decoder applies it, so that kernels can fuse it with what follows."""

    def forward(self, run: ForwardPass, x: Tensor) -> Tensor:
        """Return the input of `out_projection`. Without one, return the branch's result, summed over the shards."""


@dataclass(frozen=True, eq=False)
class Block:
    """A step of the residual stream: `hidden = (hidden + after_norm(branch(norm(hidden)))) * output_scale`.

    A post-norm block, such as BERT's, then normalizes `hidden` itself.
    """

    norm: Norm | None
    branch: Branch
    after_norm: Norm | None
    is_mixer: bool = False
    output_scale: float = 1.0
    post_norm: Norm | None = None


class Layer(NamedTuple):
    blocks: list[Block]
    projections: list[Projection]  # all that the blocks have
    caches: list[LayerCache]


def load_layer(loader: WeightLoader, index: int, earlier: Sequence[Layer] = ()) -> Layer:
    """Load one layer. It may share the keys and values of an `earlier` one."""
    spec = loader.spec
    names = spec.names
    loader = loader.under(f"{names.layers}.{names.first_layer + index}")

    def norm(name: str | None) -> Norm | None:
        return loader.norm(name) if name else None

    blocks = []
    after_mixer, after_mlp = map(norm, names.post_norms)
    if mixer := spec.mixers[index]:
        branch = _load_mixer(mixer, loader, earlier)
        after_norm = norm(names.after_attention_norm)
        blocks.append(Block(norm(names.attention_norm), branch, after_norm, is_mixer=True, post_norm=after_mixer))
    if mlp := spec.mlps[index]:
        branch = _load_mlp(mlp, loader)
        blocks.append(Block(norm(names.mlp_norm), branch, norm(names.after_mlp_norm), post_norm=after_mlp))
    if spec.per_layer_size:
        blocks.append(Block(None, PerLayerInput(index, loader), norm(PerLayerInput.AFTER_NORM)))
    if names.layer_scale:
        blocks[-1] = replace(blocks[-1], output_scale=float(loader.tensor(names.layer_scale, 1)))
    return Layer(blocks, loader.projections, loader.caches)


def _load_mixer(spec: MixerSpec, loader: WeightLoader, earlier: Sequence[Layer]) -> Branch:
    match spec:
        case AttentionSpec():
            shared_cache = None if spec.kv_source is None else earlier[spec.kv_source].caches[0]
            return Attention(spec, loader, shared_cache)
        case LatentAttentionSpec():
            return LatentAttention(spec, loader)
        case GatedDeltaNetSpec():
            return GatedDeltaNet(spec, loader)
        case Mamba2Spec():
            return Mamba2(spec, loader)
        case ShortConvSpec():
            return ShortConv(spec, loader)


def _load_mlp(spec: MlpSpec | MoeSpec, loader: WeightLoader) -> Branch:
    match spec:
        case MlpSpec():
            return Mlp(spec.size, loader.spec.names.mlp, loader)
        case MoeBesideMlpSpec():
            return MoeBesideMlp(spec, loader)
        case MoeSpec():
            return MixtureOfExperts(spec, loader)
