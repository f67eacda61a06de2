"""Loads transformers' modules from our checkpoint reader, a tensor at a time."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from common.checkpoints.reading import reading
from common.checkpoints.tensor_names import unwrapped
from common.errors import StartupError
from common.images.families import vision_of
from worker.kernels.choice import is_before_ampere
from worker.weights.bnb import import_bitsandbytes
from worker.weights.reader import Weights, check_shape, missing_tensor
from worker.weights.unused import TOWERS, refuse_unused

OVERFLOWING = "t5", "mt5", "umt5", "longt5", "switch_transformers"  # trained in bfloat16, past float16's range

log = logging.getLogger(__name__)


class _LazyTensor:
    """Stands in for a slice of a safetensors file, so that a tensor is read only when transformers indexes it."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._weights = weights
        self._name = name

    def __getitem__(self, index: Any) -> Tensor:
        return self._weights.read_any(self._name)[index].clone()


def choose_dtype(config: Any, device: torch.device, wanted: str | None) -> torch.dtype:
    """Choose the type that a module computes in: `wanted` if it is given and safe, or else the device's default."""
    on_cpu = device.type == "cpu"
    dtype: torch.dtype
    if wanted:
        dtype = getattr(torch, wanted)
    elif on_cpu:  # most CPUs multiply 16-bit floats slowly
        dtype = torch.float32
    elif config.dtype == torch.float16 or is_before_ampere(device):
        dtype = torch.float16
    else:
        dtype = torch.bfloat16

    if dtype == torch.float16 and config.model_type in OVERFLOWING:
        dtype = torch.float32 if on_cpu or is_before_ampere(device) else torch.bfloat16
        log.warning("A %s model overflows in float16, so it runs in %s", config.model_type, dtype)
    return dtype


def load_module(
    auto: Any,
    config: Any,
    weights: Weights,
    device: torch.device,
    dtype: torch.dtype,
    *,
    trust_remote_code: bool = False,
    quantization: dict[str, Any] | None = None,
    is_wanted: Callable[[str], bool] = bool,
) -> Any:
    """Build the module that the class `auto` has for this config, and load its weights onto the device.

    `is_wanted` selects the tensors to load. It is given both the checkpoint's names and the module's.
    """
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")  # its threads would each hold a tensor twice
    if type(config) not in auto._model_mapping and not trust_remote_code:
        raise StartupError(f"a {config.model_type} model does not generate text: give --model-id one that does")

    is_quantized = bool(quantization or getattr(config, "quantization_config", None))
    with reading(f"the {config.model_type} model"):
        with torch.device("meta"):
            meta_module = auto.from_config(config, trust_remote_code=trust_remote_code)
        state_dict = _lazy_state_dict(meta_module, weights, is_wanted)
        options = _loading_options(device, dtype, quantization)
        if is_quantized:
            options["device_map"] = str(device)
        model_class = type(meta_module)
        module, report = model_class.from_pretrained(None, config=meta_module.config, state_dict=state_dict, **options)
    _check_report(report, config, weights, is_wanted)

    try:
        if not is_quantized:
            module = module.to(device)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the weights do not fit on {device}: use a larger GPU, or a smaller model") from error
    return module.eval().requires_grad_(False)


def _lazy_state_dict(module: Any, weights: Weights, is_wanted: Callable[[str], bool]) -> dict[str, _LazyTensor]:
    # The reader drops the names of torch's wrappers, but a model may itself have a part that is named like one.
    module_names = {unwrapped(name): name for name in module.state_dict()}
    return {module_names.get(name, name): _LazyTensor(weights, name) for name in weights if is_wanted(name)}


def _loading_options(device: torch.device, dtype: torch.dtype, quantization: dict[str, Any] | None) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
    if device.type == "cpu":  # there, the grouped GEMM takes only some sizes
        options["experts_implementation"] = "eager"
    if quantization:
        import_bitsandbytes()  # refuses if bitsandbytes is missing
        options["quantization_config"] = transformers.BitsAndBytesConfig(**quantization, bnb_4bit_compute_dtype=dtype)
    return options


def _check_report(report: dict[str, Any], config: Any, weights: Weights, is_wanted: Callable[[str], bool]) -> None:
    """Refuse a checkpoint in which transformers found a tensor of the wrong shape, a missing one or an unused one."""
    for name, stored_shape, wanted_shape in sorted(report["mismatched_keys"]):
        check_shape(name, stored_shape, wanted_shape)
    missing = [name for name in report["missing_keys"] if is_wanted(name)]
    if missing:
        raise missing_tensor(min(missing))
    refuse_unused(report["unexpected_keys"], weights, _left_out_on_purpose(config))


def _left_out_on_purpose(config: Any) -> list[str]:
    """Return patterns for the parts of this model that we do not run."""
    patterns = [] if vision_of(config) else [*TOWERS]
    text_config = config.get_text_config()
    # Multi-token prediction's layers are numbered on from the model's own.
    for offset in range(getattr(text_config, "num_nextn_predict_layers", None) or 0):
        patterns.append(rf"layers\.{text_config.num_hidden_layers + offset}\..*")
    return patterns
