"""BERT and its relatives, whose tokens attend both ways, and which normalize after each residual addition."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from worker.models.families.parts import attention_layers, dense_layers, heads, refuse, spec_of
from worker.models.spec.model import Bias, ModelSpec, NormKind
from worker.models.spec.names import MlpNames, WeightNames


def _names(prefix: str) -> WeightNames:
    return WeightNames(
        embedding=f"{prefix}.embeddings.word_embeddings",
        position_embedding=f"{prefix}.embeddings.position_embeddings",
        token_type_embedding=f"{prefix}.embeddings.token_type_embeddings",
        embedding_norm=f"{prefix}.embeddings.LayerNorm",
        final_norm=None,
        layers=f"{prefix}.encoder.layer",
        attention_norm=None,
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_out="attention.output.dense",
        mlp_norm=None,
        mlp=MlpNames(("intermediate.dense",), "output.dense"),
        post_norms=("attention.output.LayerNorm", "output.LayerNorm"),
    )


def bert(config: Any) -> ModelSpec:
    refuse(config.is_decoder, "a BERT that generates")
    refuse(getattr(config, "position_embedding_type", "absolute") != "absolute", "relative positions")
    return spec_of(
        config,
        _names("bert"),
        config.hidden_act,
        mixers=attention_layers(config, heads(config, num_kv_heads=config.num_attention_heads)),
        mlps=dense_layers(config, config.intermediate_size),
        norm_eps=config.layer_norm_eps,
        norm=NormKind.LAYER,
        biases=Bias.LAYERS,
        gated_mlp=False,
        is_causal=False,
        num_token_types=config.type_vocab_size,
        spare_tensors=(r"(pooler|cls|lm_head)\..*", "token_type_ids"),
    )


def roberta(config: Any) -> ModelSpec:
    offset = config.pad_token_id + 1
    names = replace(_names("roberta"), position_offset=offset)
    return replace(bert(config), names=names, max_positions=config.max_position_embeddings - offset)


# Apart from `FAMILIES`, since these cannot generate.
ENCODERS: dict[str, Callable[[Any], ModelSpec]] = {"bert": bert, "roberta": roberta, "xlm-roberta": roberta}
