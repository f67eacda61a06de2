"""Checkpoints that other tools write. Each function also gives that tool's own idea of the weights, by module."""

import json

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests.support.checkpoints import oracle

WIDE = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 192, "dtype": torch.float16}


def by_auto_round(base, out, kind="auto_gptq", bits=4, sym=False, group_size=32):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    options = {"group_size": group_size, "sym": sym, "iters": 0, "disable_opt_rtn": True, "disable_model_free": True}
    options["amp"] = False  # or, on a CPU with bfloat16, it also rounds the tensors that it does not quantize
    model = AutoModelForCausalLM.from_pretrained(base)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.__class__ = torch.nn.Linear  # it passes over Falcon's own subclass
    AutoRound(
        model, AutoTokenizer.from_pretrained(base), scheme=f"W{bits}A16", device_map="cpu", **options
    ).quantize_and_save(str(out), format=kind)
    folder = next(out.rglob("config.json")).parent
    if kind != "auto_awq":
        return folder, read_gptq(folder)
    stored = load_file(folder / "model.safetensors")
    names = [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]
    parts = {
        name: (stored[f"{name}.qweight"], stored[f"{name}.qzeros"], stored[f"{name}.scales"].float()) for name in names
    }
    return folder, {name: dequantize_gemm(*own, bits, group_size).T for name, own in parts.items()}


def read_gptq(folder):
    """With auto-round's layer."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    stored = load_file(folder / "model.safetensors")
    weights = {}
    for name in (name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")):
        (size,) = stored[f"{name}.g_idx"].shape
        bits = config["bits"]
        rows = []
        layer = QuantLinear(bits, config["group_size"], size, 32, bias=False, g_idx=True).float()
        parts = (
            stored[f"{name}.qweight"].split(32, 1),
            stored[f"{name}.qzeros"].split(bits, 1),
            stored[f"{name}.scales"].split(32, 1),
        )
        for qweight, qzeros, scales in zip(*parts, strict=True):  # with g_idx, it takes no more outputs than inputs
            layer.load_state_dict(
                {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": stored[f"{name}.g_idx"]}
            )
            rows.append(layer(torch.eye(size)).T)
        weights[name] = torch.cat(rows)
    return weights


def by_compressed_tensors(base, out, activations=None, **scheme):
    from compressed_tensors import ModelCompressor, QuantizationConfig, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    weights = {}
    group = {"targets": ["Linear"], "weights": scheme, "input_activations": activations}
    quantization.apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if own := getattr(getattr(module, "quantization_scheme", None), "weights", None):
            rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
            tiles = module.weight.unflatten(0, (rows, -1)).unflatten(2, (columns, -1))
            scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), own)
            module.weight_scale.copy_(scale.view_as(module.weight_scale))
            zero = zero.view_as(module.weight_scale)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.copy_(zero)
            weights[name] = quantization.fake_quantize(module.weight, module.weight_scale, zero, own).float()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    return _with_tokenizer(base, out), weights


def by_bitsandbytes(base, out, auto=AutoModelForCausalLM, **options):
    from bitsandbytes import functional

    model = auto.from_pretrained(base, quantization_config=BitsAndBytesConfig(**options), device_map="cpu")
    model.save_pretrained(out)
    weights = {}
    for name, module in model.named_modules():
        if state := getattr(weight := getattr(module, "weight", None), "quant_state", None):
            weights[name] = functional.dequantize_4bit(weight.data, state).float()
        elif getattr(weight, "SCB", None) is not None:
            weights[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return _with_tokenizer(base, out), weights


def oracle_with(base, weights):
    model = oracle(base)
    for name, weight in weights.items():
        module = model.get_submodule(name)
        module.weight.copy_(weight.T if type(module).__name__ == "Conv1D" else weight)
    return model


def _with_tokenizer(base, out):
    for path in base.glob("tokenizer*"):
        (out / path.name).write_bytes(path.read_bytes())
    return out
