"""GGUF files that the gguf package wrote."""

import json
import subprocess
import sys

import gguf
import pytest
import torch

from api.model import Model
from common.checkpoint import Checkpoint
from common.errors import StartupError
from common.settings import ApiSettings
from tests.support.checkpoints import CORPUS, TEMPLATE, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import LLAMA3
from tests.support.logits import worst_error
from tests.support.quantizers import WIDE

KINDS = gguf.GGMLQuantizationType


def write_gguf(base, path, family, kinds):
    """Gives transformers' model, with the weights that the package reads back. Matrices take `kinds` in turn."""
    model, writer = oracle(base), gguf.GGUFWriter(path, family)
    config, words = model.config, json.loads((base / "tokenizer.json").read_text())["model"]
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (len(words["vocab"]) - 2))
    writer.add_token_merges([" ".join(merge) for merge in words["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(True)
    writer.add_chat_template(TEMPLATE)
    if config.rope_parameters["rope_type"] == "llama3":
        plain = 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, 32, 2) / 32)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    if family == "qwen3moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    names = gguf.get_tensor_name_map(next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == family), 2)
    tensors = {}
    for name, tensor in model.named_parameters():
        stem = name.removesuffix("gate_up_proj")
        halves = (
            {f"{stem}{part}_proj.weight": half for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True)}
            if stem != name
            else None
        )
        tensors |= halves or {name + ".weight" * (tensor.dim() == 3): tensor}
    for index, (name, tensor) in enumerate(tensors.items()):
        kind = kinds[index % len(kinds)] if tensor.dim() > 1 and "mlp.gate." not in name else KINDS.F32
        data = gguf.quantize(tensor.contiguous().numpy(), kind)
        tensor.copy_(torch.from_numpy(gguf.dequantize(data, kind).copy()))
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            data = data.reshape(-1, 2, 16, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


@pytest.mark.parametrize(
    ("family", "shape", "kinds", "bound"),
    [
        ("llama", {"rope_parameters": LLAMA3}, [KINDS.F32, KINDS.F16, KINDS.BF16], 1e-3),
        ("llama", {"tie_word_embeddings": True}, [KINDS.Q4_0], 0.05),
        ("qwen2", {"family": "qwen2"}, [KINDS.Q8_0, KINDS.Q4_0], 0.05),
        ("qwen3", {"family": "qwen3", "head_dim": 48}, [KINDS.Q5_1, KINDS.Q8_0, KINDS.Q4_1], 0.3),
        (
            "qwen3moe",
            {"family": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
            [KINDS.Q8_0],
            0.05,
        ),
    ],
)
def test_logits(tmp_path, family, shape, kinds, bound):
    reference = write_gguf(save_tiny(tmp_path / "base", **WIDE, **shape), tmp_path / "model.gguf", family, kinds)
    assert worst_error(load_engine(tmp_path / "model.gguf", dtype="float32").model, reference, [*range(186)]) < bound


def test_a_file_of_floats_can_be_rounded(tmp_path):
    write_gguf(save_tiny(tmp_path / "base", **WIDE), tmp_path / "model.gguf", "llama", [KINDS.F16])
    assert load_engine(tmp_path / "model.gguf", quantize="int4").model.parameters.layers[0].qkv.weight.group_size == 64


def test_its_tokenizer_and_template_need_no_torch(tmp_path):
    write_gguf(base := save_tiny(tmp_path / "base", **WIDE), tmp_path / "model.gguf", "llama", [KINDS.Q8_0])
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    find = f"import sys; sys.modules['torch'] = None; import common.checkpoint as c; c.Checkpoint.find('{tmp_path}')"
    subprocess.run([sys.executable, "-c", find], check=True)
    ours, theirs = (Model.load(Checkpoint.find(str(path)), ApiSettings()) for path in (tmp_path, base))
    assert ours.encode_raw(f"{CORPUS}</s><|endoftext|>", {}) == theirs.encode_raw(f"{CORPUS}</s><|endoftext|>", {})
    assert ours.render_chat([{"role": "user", "content": "Hi"}], [], {}) == "<s>user: Hi</s>assistant: "


def test_a_cut_file_and_a_choice_of_files_are_named(tmp_path):
    write_gguf(save_tiny(tmp_path / "base", **WIDE), whole := tmp_path / "a.gguf", "llama", [KINDS.Q8_0])
    (tmp_path / "b.gguf").write_bytes(whole.read_bytes()[:-999])
    with pytest.raises(StartupError, match=r"b\.gguf cannot be read"):
        load_engine(tmp_path / "b.gguf")
    with pytest.raises(StartupError, match="several GGUF files: name one"):
        load_engine(tmp_path)
