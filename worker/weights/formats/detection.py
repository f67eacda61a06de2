"""Tells which format a quantized checkpoint has, and refuses those that we do not read."""

from collections.abc import Callable
from typing import Any, NamedTuple

from common.errors import StartupError
from worker.weights.formats.bitsandbytes import BitsAndBytes
from worker.weights.formats.gptq import Awq, Gptq
from worker.weights.formats.mxfp4 import Mxfp4
from worker.weights.formats.scaled import Scaled
from worker.weights.reader import Format, Weights

Json = dict[str, Any]

ADVICE = "use its GPTQ or AWQ version, or make one with `tokenmill quantize`"
# The packings of compressed-tensors that we read.
COMPRESSIONS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"
MODELOPT_ALGORITHMS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN"  # those that we read


class _Declaration(NamedTuple):
    """What a checkpoint says of its quantization."""

    config: Json
    method: str  # empty if it is not quantized
    packing: str
    tensor_endings: set[str]  # the last parts of its tensors' names


def detect_format(
    weights: Weights, read_json: Callable[[str], Json], bits: int | None, group_size: int | None
) -> Format | None:
    """Return the reader for a checkpoint's quantized layers, or None if it has only floats.

    `bits` and `group_size` count only if the checkpoint does not give them.
    """
    declared = _read_declaration(weights, read_json)
    unsupported = _unsupported_variant(declared)
    if unsupported is not None:
        raise StartupError(f"{unsupported} checkpoints are not supported: {ADVICE}")

    method = declared.method
    if method in ("gptq", "awq", "auto-round"):
        return _gptq_or_awq(weights, declared, bits, group_size)
    if method in ("compressed-tensors", "fp8", "fbgemm_fp8"):
        return Scaled.from_config(declared.config)
    if method == "modelopt":
        return Scaled("fp8", block_sizes=(), has_fp8_activations=True)
    if method == "mxfp4":
        return Mxfp4()
    if method == "bitsandbytes" or "load_in_4bit" in declared.config or "load_in_8bit" in declared.config:
        return BitsAndBytes()
    if method:
        raise StartupError(f"the quantization method {method} is not supported: {ADVICE}")
    return None


def _read_declaration(weights: Weights, read_json: Callable[[str], Json]) -> _Declaration:
    """Find the quantization config, wherever the tool that wrote the checkpoint keeps it."""
    model_config = read_json("config.json")
    text_config = model_config.get("text_config") or {}
    config = (
        model_config.get("quantization_config")
        or text_config.get("quantization_config")
        or model_config.get("compression_config")
        or read_json("quantize_config.json")
        or read_json("quant_config.json")  # AutoAWQ's
        or read_json("hf_quant_config.json").get("quantization", {})  # ModelOpt's
    )
    tensor_endings = {name.rpartition(".")[2] for name in weights}
    if config.get("quant_method"):
        method = config["quant_method"]
    elif config.get("quant_algo"):
        method = "modelopt"
    elif "w_bit" in config:
        method = "awq"
    elif "qweight" in tensor_endings:
        method = "gptq"
    else:
        method = ""
    packing = config.get("checkpoint_format") or config.get("format") or config.get("packing_format") or ""
    return _Declaration(config, method, str(packing), tensor_endings)


def _unsupported_variant(declared: _Declaration) -> str | None:
    """Name the checkpoint's variant, if it is one that we know and do not read."""
    config, method, packing, tensor_endings = declared
    sparsity_config = config.get("sparsity_config") or {}
    is_sparse = sparsity_config.get("format", "dense") != "dense"
    if method == "exl2" or "q_weight" in tensor_endings:
        return "EXL2"
    if is_sparse or "24" in packing or "B_24" in tensor_endings:
        return "2:4 sparse"
    if "marlin" in (method, packing) or config.get("is_marlin_format") or "B" in tensor_endings:
        return "Marlin-packed"
    if method == "awq" and str(config.get("version", "gemm")).lower() != "gemm":
        return f"AWQ-{config['version']}"
    if method == "compressed-tensors" and packing not in COMPRESSIONS:
        return packing
    if method == "modelopt" and config.get("quant_algo") not in MODELOPT_ALGORITHMS:
        return f"ModelOpt {config.get('quant_algo')}"
    if config.get("transform_config"):
        return "rotated"
    return None


def _gptq_or_awq(
    weights: Weights, declared: _Declaration, default_bits: int | None, default_group_size: int | None
) -> Gptq | Awq:
    config, method, packing, _ = declared
    bits = _read_number(weights, "gptq_bits") or config.get("bits") or config.get("w_bit") or default_bits
    group_size = (
        _read_number(weights, "gptq_groupsize")
        or config.get("group_size")
        or config.get("q_group_size")
        or default_group_size
    )
    if not bits or not group_size:
        raise StartupError("the checkpoint gives no bits or group size: set GPTQ_BITS and GPTQ_GROUPSIZE")
    if bits not in (4, 8):
        raise StartupError(f"{method} with {bits} bits is not supported: use a checkpoint with 4 or 8")

    is_packed_as_awq = packing.rpartition("_")[2] == "awq"
    if method == "awq" or is_packed_as_awq:
        return Awq(bits, group_size)
    is_packed_as_auto_round = method == "auto-round" and "auto_gptq" not in packing
    if packing == "gptq_v2" or is_packed_as_auto_round:
        return Gptq(bits, group_size, zero_offset=0)
    return Gptq(bits, group_size, zero_offset=1)


def _read_number(weights: Weights, name: str) -> int | None:
    """Read a setting that is stored as a tensor, as TGI's quantizer does."""
    return int(weights.read_any(name)) if name in weights else None
