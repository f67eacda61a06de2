"""Makes a transformers tokenizer from a GGUF file's metadata."""

import json
from typing import Any

from tokenizers import Tokenizer, decoders, normalizers

Json = dict[str, Any]

SPACE = "▁"  # as SentencePiece spells it


def make_tokenizer(family: str, metadata: Json) -> Any:
    """Convert the file's vocabulary as transformers does, and correct where that departs from the model's own."""
    from transformers import TokenizersBackend
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer

    fields = {name.removeprefix("tokenizer."): value for name, value in metadata.items()}
    vocabulary = _renamed(fields, GGUF_TOKENIZER_MAPPING["tokenizer"])
    is_llama_3 = vocabulary.get("pre_tokenizer_type") == "llama-bpe"
    is_sentencepiece = vocabulary["tokenizer_type"] == "llama"
    if is_sentencepiece:
        vocabulary.pop("merges", None)  # llama.cpp goes by the scores alone

    options = _special_tokens(vocabulary)
    options["add_bos_token"] = is_sentencepiece or is_llama_3  # unless the file says
    options |= _renamed(fields, GGUF_TOKENIZER_MAPPING["tokenizer_config"])

    converted = convert_gguf_tokenizer(family, vocabulary)[0]
    description = json.loads(converted.to_str())
    # transformers adds tokens that the file lacks, and merges where Llama 3 takes a whole word.
    num_tokens = len(vocabulary["tokens"])
    description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < num_tokens]
    if is_llama_3:
        description["model"]["ignore_merges"] = True
    tokenizer = Tokenizer.from_str(json.dumps(description))
    if is_sentencepiece:
        _set_spaces(tokenizer, add_prefix_space=vocabulary.get("add_prefix_space", True))
    return TokenizersBackend(tokenizer_object=tokenizer, **options)


def _set_spaces(tokenizer: Tokenizer, *, add_prefix_space: bool) -> None:
    """Treat spaces as llama.cpp does: the prefix goes before a text and after each added token, even before a space."""
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_prefix_space:
        encoding.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)


def _renamed(fields: Json, new_names: dict[str, str]) -> Json:
    """Return the fields that have a new name, under that name."""
    return {new_name: fields[name] for name, new_name in new_names.items() if name in fields}


def _special_tokens(vocabulary: Json) -> Json:
    tokens = {}
    for name in "bos_token", "eos_token":
        token_id = vocabulary.get(f"{name}_id")
        if token_id is not None:
            tokens[name] = vocabulary["tokens"][token_id]
    return tokens
