"""`tokenmill quantize`: writes a GPTQ checkpoint, and reports what it costs in perplexity."""

import argparse
import codecs
import gc
import json
import logging
import math
import shutil
from functools import partial
from pathlib import Path
from typing import Any, cast

from huggingface_hub import save_torch_state_dict
from torch import Tensor

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.context_length import context_length
from common.checkpoints.derived import check_free, write_whole
from common.checkpoints.locations import DESCRIPTIONS
from common.checkpoints.pooling import load_pooling_config
from common.checkpoints.pretrained import load_config
from common.errors import StartupError
from common.settings import WorkerSettings
from worker.engine.engine import Engine
from worker.kernels.choice import torch_threads
from worker.loading.engine import load, options_of
from worker.loading.sources import open_model, spec_of
from worker.models.inventory import has_own_head
from worker.models.spec.model import ModelSpec, NotOnDecoder
from worker.quantizing import texts
from worker.quantizing.gptq import GptqConfig
from worker.quantizing.layers import Calibration, check_quantizable
from worker.weights.formats.gptq import Gptq
from worker.weights.reader import Weights

HELD_OUT = 9  # one sample in so many is kept for the perplexity

log = logging.getLogger(__name__)


def run_quantize(arguments: argparse.Namespace, settings: WorkerSettings) -> None:
    recipe = GptqConfig(arguments.bits, arguments.groupsize, arguments.percdamp, arguments.act_order, arguments.sym)
    output = arguments.output.resolve()
    check_free(output)
    text = _read_calibration(arguments.calibration) if arguments.calibration else None
    checkpoint = Checkpoint.find(*settings.models[0])
    config = load_config(checkpoint)
    if load_pooling_config(checkpoint, config):
        raise StartupError(f"{checkpoint.model_id} does not generate text: serve it with --quantize int8 instead")
    weights = open_model(checkpoint, settings)
    if weights.format:
        raise StartupError(f"{checkpoint.model_id} is already quantized: give its 16- or 32-bit weights")
    try:
        spec = spec_of(config, weights)
    except NotOnDecoder as obstacle:
        raise StartupError(f"quantizing needs our decoder, which lacks {obstacle}") from obstacle
    check_quantizable(spec, weights)
    length = min(arguments.length, context_length(config, None).total - 1)
    settings = settings.model_copy(
        update={"max_total_tokens": length + 1, "disable_grammar_support": True, "speculate": 0}
    )

    engine = cast(Engine, load(checkpoint, settings).engine)
    calibration_samples, held_out_samples = _samples(engine, text, arguments.samples, length)
    before = texts.perplexity(engine, held_out_samples)
    del engine
    gc.collect()

    options = options_of(settings)
    with torch_threads(options.threads):
        tensors = _quantize(Calibration(spec, weights, calibration_samples, options.device), spec, weights, recipe)
    write_whole(output, partial(_save, checkpoint, _stored_config(checkpoint, spec, weights), tensors, recipe))
    quantized_engine = cast(Engine, load(Checkpoint.find(str(output)), settings).engine)
    after = texts.perplexity(quantized_engine, held_out_samples)
    print(f"Wrote {arguments.output}, calibrated on {sum(map(len, calibration_samples))} tokens")
    change = f"{before:.3f} before, {after:.3f} after ({after / before - 1:+.1%})"
    print(f"Perplexity on {sum(map(len, held_out_samples))} other tokens: {change}")


def _read_calibration(path: Path) -> str:
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError:
        text = ""
    except OSError as error:
        raise StartupError(f"--calibration {path} cannot be read ({error.strerror})") from error
    if not text.strip() or "\0" in text:
        raise StartupError(f"--calibration {path} is empty or not text: give plain text, in UTF-8")
    return text.replace("\r\n", "\n")


def _samples(engine: Engine, text: str | None, count: int, length: int) -> tuple[list[list[int]], list[list[int]]]:
    """Return `count` samples of tokens to calibrate on, and some more to measure perplexity on."""
    count += math.ceil(count / (HELD_OUT - 1))
    if text is None:
        pieces = texts.sample(engine, count, length)
    else:
        ids = engine.vocabulary.tokenizer.encode_batch([text], add_special_tokens=False)[0].ids
        pieces = texts.cut(ids, count, length, texts.opening(engine))
        if len(pieces) < 2:
            raise StartupError(
                f"--calibration has only {len(ids)} tokens: give {2 * length} or more, or a lower --length"
            )
    calibration_samples = [piece for index, piece in enumerate(pieces) if index % HELD_OUT != 0]
    return calibration_samples, pieces[::HELD_OUT]


def _quantize(calibration: Calibration, spec: ModelSpec, weights: Weights, recipe: GptqConfig) -> dict[str, Tensor]:
    """Return all of the new checkpoint's tensors: the layers' in GPTQ's format, and the others as they were."""
    tensors: dict[str, Tensor] = {}
    replaced = set()
    gptq = Gptq(recipe.bits, recipe.group_size)
    for index in range(spec.num_layers):
        for name, rounded in calibration.round_layer(index, recipe).items():
            stored = weights.stored_name(f"{name}.weight")
            replaced.add(stored)
            for part, tensor in gptq.write(*rounded).items():
                tensors[stored.removesuffix("weight") + part] = tensor
        log.info("Layer %d of %d is quantized", index + 1, spec.num_layers)
    unchanged = {name: weights.read_any(name).contiguous() for name in weights if name not in replaced}
    return unchanged | tensors


def _stored_config(checkpoint: Checkpoint, spec: ModelSpec, weights: Weights) -> dict[str, Any]:
    """Give the base's config.json, corrected where training has resized the vocabulary or untied the head."""
    config = checkpoint.whole.settings("config.json")
    text_config = config.get("text_config") or config
    text_config["vocab_size"] = spec.vocab_size
    if has_own_head(spec, weights):
        config["tie_word_embeddings"] = False
        text_config["tie_word_embeddings"] = False
    return config


def _save(
    checkpoint: Checkpoint, config: dict[str, Any], tensors: dict[str, Tensor], recipe: GptqConfig, folder: Path
) -> None:
    for source in dict.fromkeys([checkpoint.whole.folder, checkpoint.with_tokenizer.folder]):
        _copy_descriptions(source, folder)
    save_torch_state_dict(tensors, folder)
    method = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": recipe.bits,
        "group_size": recipe.group_size,
        "desc_act": recipe.act_order,
        "sym": recipe.symmetric,
        "damp_percent": recipe.damping,
        "true_sequential": False,
    }
    (folder / "quantize_config.json").write_text(json.dumps(method, indent=2))
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}, indent=2))


def _copy_descriptions(source: Path, folder: Path) -> None:
    """Copy the tokenizer, the templates and the configuration, but nothing that describes the old weights."""
    for pattern in DESCRIPTIONS:
        for path in source.glob(pattern):
            describes_weights = path.name.endswith((".index.json", "adapter_config.json"))
            if path.is_file() and not describes_weights:
                target = folder / path.relative_to(source)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
