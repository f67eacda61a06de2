"""GGUF files that the gguf package wrote."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from api.prompts.served_model import ServedModel
from common.checkpoints.checkpoint import Checkpoint
from common.errors import StartupError
from common.settings import ApiSettings
from tests.support.checkpoints import CORPUS, TEMPLATE, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import LLAMA3
from tests.support.hub import Hub, serving_hub
from tests.support.logits import worst_error
from tests.support.quantizers import WIDE

KINDS = gguf.GGMLQuantizationType
FIND_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from common.checkpoints.checkpoint import Checkpoint
Checkpoint.find(sys.argv[1])
"""


def write_settings(writer, model, base, family):
    config = model.config
    words = json.loads((base / "tokenizer.json").read_text())["model"]
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_dimension_count(model.model.layers[0].self_attn.head_dim)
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


def write_tensors(writer, model, family, kinds):
    """Write the model's tensors, and round its own to what the gguf package reads back."""
    architecture = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, 2)
    for index, (name, tensor) in enumerate(stored_tensors(model).items()):
        kind = kinds[index % len(kinds)] if is_quantized(name, tensor) else KINDS.F32
        data = gguf.quantize(tensor.contiguous().numpy(), kind)
        tensor.copy_(torch.from_numpy(gguf.dequantize(data, kind).copy()))
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            data = data.reshape(-1, 2, 16, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data.copy(), raw_dtype=kind)


def stored_tensors(model):
    """Name the parameters as the gguf package expects, with the experts' gate and up projections apart."""
    tensors = {}
    for name, tensor in model.named_parameters():
        if name.endswith("gate_up_proj"):
            stem = name.removesuffix("gate_up_proj")
            tensors[f"{stem}gate_proj.weight"], tensors[f"{stem}up_proj.weight"] = tensor.chunk(2, 1)
        elif tensor.dim() == 3:
            tensors[f"{name}.weight"] = tensor
        else:
            tensors[name] = tensor
    return tensors


def is_quantized(name, tensor):
    is_router = "mlp.gate." in name
    return tensor.dim() > 1 and not is_router


def write_gguf(base, path, family, kinds, extend=None, **splitting):
    """Write `base` as GGUF, and return transformers' model with the same weights. Matrices take `kinds` in turn."""
    model = oracle(base)
    writer = gguf.GGUFWriter(path, family, **splitting)
    write_settings(writer, model, base, family)
    write_tensors(writer, model, family, kinds)
    if extend:
        extend(writer)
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
    assert (
        worst_error(
            load_engine(tmp_path / "model.gguf", dtype="float32", exact_arithmetic=True).model, reference, [*range(186)]
        )
        < bound
    )


def test_a_file_of_floats_can_be_rounded(tmp_path):
    write_gguf(save_tiny(tmp_path / "base", **WIDE), tmp_path / "model.gguf", "llama", [KINDS.F16])
    projections = load_engine(tmp_path / "model.gguf", quantize="int4").model.parameters.projections
    assert projections[0].linear.weight.group_size == 64


def test_its_tokenizer_and_template_need_no_torch(tmp_path):
    base = save_tiny(tmp_path / "base", **WIDE)
    write_gguf(base, tmp_path / "model.gguf", "llama", [KINDS.Q8_0])
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    subprocess.run([sys.executable, "-c", FIND_WITHOUT_TORCH, tmp_path], check=True)
    from_gguf = ServedModel.load(Checkpoint.find(str(tmp_path)), ApiSettings())
    original = ServedModel.load(Checkpoint.find(str(base)), ApiSettings())
    text = f"{CORPUS}</s><|endoftext|>"
    assert from_gguf.encode_raw(text, {}) == original.encode_raw(text, {})
    assert (
        from_gguf.templates.choose(with_tools=False).render([{"role": "user", "content": "Hi"}], [], {})
        == "<s>user: Hi</s>assistant: "
    )


def test_a_cut_file_and_a_choice_of_files_are_named(tmp_path):
    whole = tmp_path / "a.gguf"
    write_gguf(save_tiny(tmp_path / "base", **WIDE), whole, "llama", [KINDS.Q8_0])
    (tmp_path / "b.gguf").write_bytes(whole.read_bytes()[:-999])
    with pytest.raises(StartupError, match=r"b\.gguf cannot be read"):
        load_engine(tmp_path / "b.gguf")
    with pytest.raises(StartupError, match="several GGUF files: name one"):
        load_engine(tmp_path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), **WIDE)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_model_in_several_parts(tmp_path, base, monkeypatch, small_first_shard):
    folder = tmp_path / "parts"
    folder.mkdir()
    splitting = {"split_max_tensors": 8, "small_first_shard": small_first_shard}
    reference = write_gguf(base, folder / "model.gguf", "llama", [KINDS.F32], **splitting)
    parts = sorted(folder.iterdir())
    first, second, *_, last = parts
    assert worst_error(load_engine(folder).model, reference, [*range(186)]) < 1e-3
    assert len({Checkpoint.find(str(path)).identity() for path in (folder, first, last)}) == 1

    with serving_hub(Hub(folder), tmp_path / "cache", monkeypatch):
        for model_id in f"mill/tiny/{first.name}", "mill/tiny":
            fetched = Checkpoint.find(model_id).fetch_weights()
            assert [path.read_bytes() for path in fetched] == [part.read_bytes() for part in parts]

    second.replace(last)
    with pytest.raises(StartupError, match=f"lacks the file {second.name}"):
        Checkpoint.find(str(folder))
    with pytest.raises(StartupError, match=rf"model\.gguf is part 1 of {len(parts)}"):
        Checkpoint.find(str(first.rename(tmp_path / "model.gguf")))


@pytest.mark.parametrize(
    "name",
    ["rope_factors_long.weight", "blk.0.attn_q.bias", "blk.0.attn_q_norm.weight", "blk.2.attn_norm.weight"],
)
def test_a_tensor_that_would_be_dropped_is_named(tmp_path, base, name):
    def extend(writer):
        writer.add_tensor(name, np.ones(32, np.float32))

    write_gguf(base, tmp_path / "model.gguf", "llama", [KINDS.F32], extend)
    with pytest.raises(StartupError, match=f"tensor {name} is not supported"):
        Checkpoint.find(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rope.scaling.type", "longrope"),
        ("rope.scaling.yarn_beta_fast", 16.0),
        ("rope.scaling.yarn_log_multiplier", 0.5),
        ("rope.dimension_count", 16),
        ("attention.sliding_window", 64),
        ("expert_group_count", 4),
        ("expert_gating_func", 2),
    ],
)
def test_a_setting_that_would_be_dropped_is_named(tmp_path, base, name, value):
    def extend(writer):
        writer.add_key_value(f"llama.{name}", value, gguf.GGUFValueType.get_type(value))

    write_gguf(base, tmp_path / "model.gguf", "llama", [KINDS.F32], extend)
    with pytest.raises(StartupError, match=f"llama.{name} = {value} is not supported"):
        Checkpoint.find(str(tmp_path))


@pytest.mark.parametrize("window", [0, 2**20])
def test_settings_that_converters_write_and_that_change_nothing_are_taken(tmp_path, base, window):
    def extend(writer):
        writer.add_parallel_residual(True)
        writer.add_layer_norm_eps(0.5)
        writer.add_sliding_window(window)
        writer.add_expert_count(0)
        writer.add_expert_used_count(0)
        writer.add_expert_group_count(1)
        writer.add_expert_group_used_count(1)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)
        writer.add_rope_scaling_type(gguf.RopeScalingType.NONE)
        writer.add_rope_scaling_yarn_ext_factor(1.0)

    reference = write_gguf(base, tmp_path / "model.gguf", "llama", [KINDS.F32], extend)
    assert worst_error(load_engine(tmp_path).model, reference, [*range(186)]) < 1e-3


def test_a_rope_factor_with_no_type_is_linear(tmp_path):
    base = save_tiny(tmp_path / "base", **WIDE, rope_parameters={"rope_type": "linear", "factor": 4.0})
    path = tmp_path / "model.gguf"
    reference = write_gguf(base, path, "llama", [KINDS.F32], lambda writer: writer.add_rope_scaling_factor(4.0))
    assert worst_error(load_engine(path).model, reference, [*range(186)]) < 1e-3
