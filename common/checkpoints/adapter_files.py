"""What an adapter's folder says about prompting it and ending its text, apart from what its base says."""

from typing import Any

import msgspec

from common.adapters import AdapterFiles, ChatTemplate
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.locations import NATIVE_VOCABULARIES
from common.checkpoints.pretrained import load_config, load_tokenizer
from common.checkpoints.reading import reading
from common.errors import StartupError

VOCABULARY_FILES = "tokenizer.json", "tokenizer*.model", "vocab.*", "*.tiktoken", *NATIVE_VOCABULARIES


def read_adapter_files(adapter: Checkpoint, base: Checkpoint) -> AdapterFiles:
    """Read an adapter's own files. Refuse it if its token ids are not those of `base`, the model that is served."""
    if adapter.folder.samefile(base.folder):
        raise StartupError(
            f"the adapter {adapter.model_id} is already merged into the model: "
            "leave it out, or give --model-id a folder that has only its base"
        )
    with reading(f"the adapter {adapter.model_id}"):
        special_tokens, tokenizer_eos_ids = _read_tokens(adapter, base)
        generation_config = adapter.settings("generation_config.json")
        eos_ids = [*tokenizer_eos_ids, *_as_ids(generation_config.get("eos_token_id"))]
        return AdapterFiles(
            chat_template=read_chat_template(adapter),
            special_tokens=special_tokens,
            eos_ids=tuple(dict.fromkeys(eos_ids)),
            generation_config=generation_config,
        )


def read_chat_template(adapter: Checkpoint) -> ChatTemplate | None:
    """Look where transformers looks: in Jinja files first, and then in the JSON files of older versions."""
    paths = {path.stem: path for path in adapter.folder.glob("additional_chat_templates/*.jinja")}
    default = adapter.folder / "chat_template.jinja"
    if default.exists():
        paths["default"] = default
    templates = {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    if templates:
        return templates["default"] if templates.keys() == {"default"} else templates

    for name in "chat_template.json", "tokenizer_config.json", "processor_config.json":
        stored = adapter.settings(name).get("chat_template")
        if not stored:
            continue
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        template: ChatTemplate = msgspec.convert(stored, ChatTemplate)
        return template
    return None


def _read_tokens(adapter: Checkpoint, base: Checkpoint) -> tuple[dict[str, str], list[int]]:
    """Return the adapter's special tokens by name, and the id of its end token if it names one."""
    has_vocabulary = any(any(adapter.folder.glob(pattern)) for pattern in VOCABULARY_FILES)
    stored = adapter.settings("special_tokens_map.json") | adapter.settings("tokenizer_config.json")
    if not has_vocabulary and not stored:
        return {}, []

    config = load_config(base)
    base_tokenizer = load_tokenizer(base, config)
    base_vocabulary = base_tokenizer.get_vocab()
    if has_vocabulary:
        tokenizer = load_tokenizer(adapter, config)
        named = tokenizer.special_tokens_map
        vocabulary = tokenizer.get_vocab()
        base_padding = _only_padding(base_tokenizer.special_tokens_map)
        lacking = base_vocabulary.keys() - vocabulary.keys() - {base_padding}
        # A GGUF file pads its vocabulary to the size of its embeddings.
        lacks_tokens = bool(lacking) and not base.whole.gguf
    else:
        named = stored
        vocabulary = {token["content"]: int(id_) for id_, token in stored.get("added_tokens_decoder", {}).items()}
        lacks_tokens = False

    special_tokens = _special_tokens(named)
    padding = _only_padding(named)
    if padding and padding not in base_vocabulary:
        del special_tokens["pad_token"]
        vocabulary.pop(padding, None)
    has_same_ids = vocabulary.items() <= base_vocabulary.items()
    has_new_tokens = any(token not in base_vocabulary for token in special_tokens.values())
    if lacks_tokens or has_new_tokens or not has_same_ids:
        raise StartupError(
            f"the adapter {adapter.model_id} has another vocabulary than {base.model_id}: "
            "take it out of --lora-adapters, and give it as --model-id"
        )
    eos_token = special_tokens.get("eos_token")
    eos_ids = [base_vocabulary[eos_token]] if eos_token else []
    return special_tokens, eos_ids


def _only_padding(settings: dict[str, Any]) -> str | None:
    """Return the token that pads, unless it has another use. Trainers often add one, which the model never reads."""
    tokens = _special_tokens(settings)
    padding = tokens.pop("pad_token", None)
    return None if padding in tokens.values() else padding


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Pick the tokens out of a tokenizer's settings, where each is its text or a record with a `content`."""
    tokens = {}
    for name, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str) and text:
            tokens[name] = text
    return tokens


def _as_ids(stored: object) -> list[int]:
    if stored is None:
        return []
    return msgspec.convert(stored if isinstance(stored, list) else [stored], list[int])
