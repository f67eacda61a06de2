"""A checkpoint's config and tokenizer, as transformers reads them."""

import os
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.python_tokenizer import PythonTokenizer
from common.checkpoints.reading import reading
from common.checkpoints.tensor_names import is_embedding, is_head, unwrapped, without_peft
from common.checkpoints.tensor_shapes import read_shapes
from common.errors import StartupError

OLD_FALCONS = "RefinedWeb", "RefinedWebModel"
OLD_FALCON_NAMES = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads", "n_head_kv": "num_kv_heads"}
NOW_BUILT_IN = "RWForCausalLM", "MPTForCausalLM", "GPT2LMHeadCustomModel", "KimiK25ForConditionalGeneration"
SAME_ARCHITECTURES = {"kimi_k2": "deepseek_v3"}  # model types that transformers knows under another name
IMAGE_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
TEKKEN_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}  # which a tekken.json leaves unsaid


def load_config(checkpoint: Checkpoint, rope_scaling: str | None = None, rope_factor: float | None = None) -> Any:
    """Read the model's config, with the vocabulary of an adapter that has resized it, and with any rotary scaling."""
    config = _read_config(checkpoint.whole)
    if hasattr(config, "vision_config"):  # a fine-tune for text may have left these out
        config.has_image_processor = any((checkpoint.whole.folder / name).exists() for name in IMAGE_PROCESSOR_FILES)
    if checkpoint.is_adapter:
        _resize_vocabulary(config, checkpoint)
    if rope_scaling or rope_factor:
        _scale_rotary(config.get_text_config(), rope_scaling or "linear", rope_factor or 1.0)
    return config


def _read_config(checkpoint: Checkpoint) -> Any:
    stored = checkpoint.settings("config.json")
    model_type = stored.get("model_type")
    with reading(f"the config.json of {checkpoint.model_id}"):
        if config := translated_config(stored):
            return config
        runs_remote_code = checkpoint.trust_remote_code and needs_remote_code(checkpoint)
        if model_type in CONFIG_MAPPING or runs_remote_code:
            return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=runs_remote_code)
    advice = "read its code, and add --trust-remote-code" if "auto_map" in stored else "upgrade transformers"
    raise StartupError(f"transformers does not know the model type {model_type} of {checkpoint.model_id}: {advice}")


def translated_config(stored: dict[str, Any]) -> Any:
    """Build the config of a model type that transformers knows under another name. For any other, return None."""
    model_type = stored.get("model_type")
    if model_type in OLD_FALCONS:
        return _old_falcon_config(stored)
    if model_type in SAME_ARCHITECTURES:
        return AutoConfig.for_model(**stored | {"model_type": SAME_ARCHITECTURES[model_type]})
    return None


def _old_falcon_config(stored: dict[str, Any]) -> Any:
    """Translate the config of a Falcon that was published before transformers had the family."""
    fields = {OLD_FALCON_NAMES.get(name, name): value for name, value in stored.items()}
    model_type = fields.pop("model_type")
    fields.setdefault("multi_query", False)
    fields["new_decoder_architecture"] = model_type == "RefinedWeb"
    return AutoConfig.for_model("falcon", **fields)


def _resize_vocabulary(config: Any, adapter: Checkpoint) -> None:
    """Take the vocabulary's size from the head or the embedding that an adapter has saved, if it has."""
    (file,) = adapter.fetch_weights()
    with reading(f"the {file.name} of {adapter.model_id}"):
        shapes = {without_peft(unwrapped(name)): shape for name, shape in read_shapes(file).items()}
    sizes = [shape[0] for name, shape in shapes.items() if is_head(name)]
    if config.model_type != "mllama":  # its embedding has more rows than its vocabulary
        sizes += [shape[0] for name, shape in shapes.items() if is_embedding(name)]
    if sizes:
        config.get_text_config().vocab_size = sizes[0]


def needs_remote_code(checkpoint: Checkpoint) -> bool:
    """Say whether a model needs remote code. Many still carry code for what transformers has had for years."""
    stored = checkpoint.settings("config.json")
    classes = {auto: str(path) for auto, path in stored.get("auto_map", {}).items() if auto.startswith("AutoModel")}
    class_paths = [path for auto, path in classes.items() if auto.endswith("LM")] or list(classes.values())
    is_known_type = stored.get("model_type") in (*CONFIG_MAPPING, *OLD_FALCONS, *SAME_ARCHITECTURES)
    if not is_known_type:
        return bool(class_paths)
    return not all(map(_is_built_in, class_paths))


def _is_built_in(class_path: str) -> bool:
    _, _, class_name = class_path.rpartition(".")
    return class_name in NOW_BUILT_IN or class_name in dir(transformers)


def load_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    """Load the model's tokenizer, or an adapter's if it brings one. It always has a `backend_tokenizer`."""
    checkpoint = checkpoint.with_tokenizer
    with reading(f"the tokenizer of {checkpoint.model_id}"):
        tokenizer = _read_tokenizer(checkpoint, config)
        if not hasattr(tokenizer, "backend_tokenizer"):
            tokenizer.backend_tokenizer = PythonTokenizer(tokenizer)
        else:  # one that was saved after training may still cut and pad
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # given no files, transformers makes an empty one
        raise StartupError(f"{checkpoint.model_id} has no tokenizer: put its tokenizer.json beside the weights")
    return tokenizer


def _read_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    if checkpoint.gguf:  # a family's class would replace parts of the file's tokenizer with those that it expects
        return transformers.TokenizersBackend.from_pretrained(checkpoint.folder)
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # or it keeps a copy of each file by its path, and misses any change
    names = {path.name for path in checkpoint.describing_files()}
    stored = checkpoint.settings("tokenizer_config.json")
    if "tiktoken.model" in names and "auto_map" in stored and not checkpoint.trust_remote_code:
        # The file has no rule for splitting words. transformers would assume Llama 3's, and give wrong ids.
        raise StartupError(
            f"the tokenizer of {checkpoint.model_id} is defined by its own code: read that, and add --trust-remote-code"
        )
    defaults = TEKKEN_SETTINGS if "tekken.json" in names else {}
    return AutoTokenizer.from_pretrained(
        checkpoint.folder,
        config=config,
        trust_remote_code=checkpoint.trust_remote_code,
        mistral_format=False,  # mistral-common's tokenizer, if that is installed, has no Rust back end
        **{name: value for name, value in defaults.items() if name not in stored},
    )


def _scale_rotary(config: Any, scaling: str, factor: float) -> None:
    """Apply --rope-scaling and --rope-factor to a config, in place."""
    parameters = getattr(config, "rope_parameters", None)
    has_no_positions = getattr(config, "position_embedding_type", "rope") in (None, "nope")  # as most Granite 4 models
    if not parameters or has_no_positions or getattr(config, "alibi", False):
        raise StartupError(f"a {config.model_type} model has no rotary to scale: leave out --rope-scaling and -factor")
    parameters = parameters.get("full_attention", parameters)  # the layers with a window see no further than before
    rope_type = parameters["rope_type"]
    if rope_type not in ("default", "linear", "dynamic"):
        raise StartupError(
            f"the model has its own rotary scaling, {rope_type}: leave out --rope-scaling and --rope-factor"
        )
    parameters.update(rope_type=scaling, factor=float(factor))
    if scaling == "linear":
        config.max_position_embeddings = int(config.max_position_embeddings * factor)
