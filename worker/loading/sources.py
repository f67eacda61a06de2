"""Opens a checkpoint's tensors, whatever their format."""

from pathlib import Path
from typing import Any

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.gguf import TABLE
from common.checkpoints.pretrained import load_config
from common.settings import WorkerSettings
from worker.loading.vision import describe_language_model, is_wrapper, with_stored_prefix
from worker.models.families import describe
from worker.models.spec.model import ModelSpec, NotOnDecoder
from worker.weights.formats.detection import detect_format
from worker.weights.lora import Adapter
from worker.weights.merged import MergedWeights
from worker.weights.pickles import as_safetensors
from worker.weights.reader import Weights


def open_weights(checkpoint: Checkpoint, cache_override: Path | None = None) -> Weights:
    """Open a checkpoint's tensors as they are stored. They are fetched, and pickles converted, if need be."""
    return Weights(as_safetensors(checkpoint.fetch_weights(cache_override)))


def open_adapter(name: str, checkpoint: Checkpoint) -> Adapter:
    return Adapter(name, checkpoint.settings("adapter_config.json"), open_weights(checkpoint))


def open_model(checkpoint: Checkpoint, settings: WorkerSettings, *, read_quantized: bool = True) -> Weights:
    """Open a model's weights. If the checkpoint is an adapter, they are its base's with the adapter merged in.

    Without `read_quantized`, the quantization format of safetensors is neither detected nor checked.
    """
    weights = _open_base(checkpoint.whole, settings, read_quantized)
    if not checkpoint.is_adapter:
        return weights
    adapter = open_adapter(checkpoint.model_id, checkpoint)
    return MergedWeights(weights, adapter, load_config(checkpoint.whole))


def spec_of(config: Any, weights: Weights) -> ModelSpec:
    """Describe a model, or a vision model's language model, for our decoder. Raise NotOnDecoder if it does not fit."""
    if is_wrapper(config):
        spec = describe_language_model(config, weights)
    else:
        spec = with_stored_prefix(describe(config), weights)
    if _has_renamed_experts(spec, weights):
        raise NotOnDecoder("the names under which its experts are stored")
    return spec


def _has_renamed_experts(spec: ModelSpec, weights: Weights) -> bool:
    """Tell whether transformers has saved stacked experts under its own names, and not under the published ones."""
    names = spec.names.moe
    has_stacks = any(name.endswith(".experts.down_proj") for name in weights)
    expected = f".{names.stacks.down}", f".{names.router}.weight"
    return has_stacks and not all(any(name.endswith(ending) for name in weights) for ending in expected)


def _open_base(base: Checkpoint, settings: WorkerSettings, read_quantized: bool) -> Weights:
    if base.gguf:
        from worker.weights.formats.gguf import GgufWeights

        return GgufWeights(base.gguf, base.settings(TABLE))
    weights = open_weights(base, settings.weights_cache_override)
    if read_quantized:
        weights.format = detect_format(weights, base.settings, settings.gptq_bits, settings.gptq_groupsize)
    return weights
