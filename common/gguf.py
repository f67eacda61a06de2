"""Describes a GGUF file as transformers would a model, so that only its tensors need a reader of their own."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.errors import StartupError

Json = dict[str, Any]

TABLE = "gguf_tensors.json"
MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
TURN_ENDS = "<|eot_id|>", "<|eom_id|>", "<|im_end|>"  # files often leave these to be known by name
SIZES = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
}
MIXTRAL_NAMES = NAMES | {"ffn_gate_inp": "block_sparse_moe.gate"}
MIXTRAL_NAMES |= {
    f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.w{n}" for n, part in enumerate(("gate", "down", "up"), 1)
}


def describe(file: Path, folder: Path) -> None:
    """Writes its config, its tokenizer and the table of its tensors."""
    from gguf import GGUFReader

    reader = GGUFReader(file)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    if (family := fields["general.architecture"]) not in MODEL_TYPES:
        raise StartupError(
            f"GGUF files of {family} are not supported, only of {', '.join(MODEL_TYPES)}: use safetensors"
        )
    if fields.get("split.count", 1) > 1:
        raise StartupError(f"{file.name} is one of several parts: join them with `llama-gguf-split --merge`")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    config = _config(family, {name.removeprefix(f"{family}."): value for name, value in fields.items()}, tensors)
    table = {name: entry for tensor in reader.tensors for name, entry in _entries(tensor, family, config)}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / TABLE).write_text(json.dumps(table))
    _tokenizer(family, {name.removeprefix("tokenizer."): value for name, value in fields.items()}).save_pretrained(
        folder
    )


def _config(family: str, fields: Json, tensors: Json) -> Json:
    config = {ours: fields[theirs] for theirs, ours in SIZES.items() if fields.get(theirs)}
    rotary, context = (
        {"rope_type": "default", "rope_theta": fields.get("rope.freq_base", 1e4)},
        fields["context_length"],
    )
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, worked out: a divisor for each frequency
        factors = dict.fromkeys(("short_factor", "long_factor"), tensors["rope_freqs.weight"].data.tolist())
        rotary |= factors | {"rope_type": "longrope", "factor": 1.0, "original_max_position_embeddings": context}
    elif (scaling := fields.get("rope.scaling.type", "none")) != "none":
        rotary |= {"rope_type": scaling, "factor": fields["rope.scaling.factor"]}
        if original := fields.get("rope.scaling.original_context_length"):
            rotary["original_max_position_embeddings"] = original
    elif (factor := fields.get("rope.scale_linear", 1)) > 1:
        rotary |= {"rope_type": "linear", "factor": factor}
    ends = [fields.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    ends += [id_ for id_, token in enumerate(fields["tokenizer.ggml.tokens"]) if token in TURN_ENDS]
    return (
        {"num_key_value_heads": config["num_attention_heads"]}
        | config
        | {
            "model_type": "mixtral" if family == "llama" and "num_local_experts" in config else MODEL_TYPES[family],
            "vocab_size": int(tensors["token_embd.weight"].shape[1]),
            "head_dim": int(tensors["blk.0.attn_q.weight"].shape[1]) // config["num_attention_heads"],
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "tie_word_embeddings": "output.weight" not in tensors,
            "norm_topk_prob": True,
            "rope_parameters": rotary,
            "bos_token_id": fields.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": [id_ for id_ in ends if id_ is not None],
        }
    )


def _entries(tensor: Any, family: str, config: Json) -> Iterator[tuple[str, Json]]:
    """One for each expert, if it holds several."""
    match, names = (
        re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(\w+)", tensor.name),
        MIXTRAL_NAMES if family == "llama" else NAMES,
    )
    if not match or match[2] not in names:
        return
    name = f"model.layers.{match[1]}." * bool(match[1]) + f"{names[match[2]]}.{match[3]}"
    shape = tensor.shape.tolist()[::-1]
    count = shape.pop(0) if "{}" in name else 1
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}.get(match[2])
    size = int(tensor.n_bytes) // count
    entry = {
        "type": tensor.tensor_type.name,
        "shape": shape,
        "bytes": size,
        "paired_heads": family == "llama" and heads,
    }
    for index in range(count):
        yield name.format(index), entry | {"offset": int(tensor.data_offset) + index * size}


def _tokenizer(family: str, fields: Json) -> Any:
    from tokenizers import Tokenizer
    from transformers import TokenizersBackend
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer

    vocabulary, settings = (
        {ours: fields[theirs] for theirs, ours in GGUF_TOKENIZER_MAPPING[part].items() if theirs in fields}
        for part in ("tokenizer", "tokenizer_config")
    )
    named = {
        f"{kind}_token": vocabulary["tokens"][id_]
        for kind in ("bos", "eos")
        if (id_ := vocabulary.get(f"{kind}_token_id")) is not None
    }
    usual = {
        "add_bos_token": vocabulary["tokenizer_type"] == "llama" or vocabulary.get("pre_tokenizer_type") == "llama-bpe"
    }
    described = json.loads(convert_gguf_tokenizer(family, vocabulary)[0].to_str())
    # transformers adds tokens that the file lacks, and merges where Llama 3 takes a whole word.
    described["added_tokens"] = [
        token for token in described["added_tokens"] if token["id"] < len(vocabulary["tokens"])
    ]
    described["model"] |= {"ignore_merges": True} if vocabulary.get("pre_tokenizer_type") == "llama-bpe" else {}
    return TokenizersBackend(tokenizer_object=Tokenizer.from_str(json.dumps(described)), **named | usual | settings)
