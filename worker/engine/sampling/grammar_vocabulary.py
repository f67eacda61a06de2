"""Describes a tokenizer to llguidance, so that it sees in each token the text that the detokenizer gives."""

import json
from typing import Any

from worker.engine.detokenizer import BYTE_OF, Vocabulary

Json = dict[str, Any]

LETTER_OF = {byte: letter for letter, byte in BYTE_OF.items()}


def tokenizer_json(vocabulary: Vocabulary) -> str:
    description = json.loads(vocabulary.tokenizer.to_str())
    _replace_metaspace(description)
    _make_tags_text(description, control_ids=vocabulary.special_ids | vocabulary.eos_ids)
    return json.dumps(description)


def _replace_metaspace(description: Json) -> None:
    """Declare SentencePiece's space in the only one of its two ways that llguidance knows."""
    decoder = description["decoder"] or {}
    if decoder.get("type") == "Metaspace":
        space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        description["decoder"] = {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}, {"type": "Fuse"}]}


def _make_tags_text(description: Json, control_ids: frozenset[int]) -> None:
    """Turn added tokens such as `<div>` into ordinary ones, since llguidance takes every added `<…>` for special.

    A grammar can still name one by its id, as it does with a marker such as `<tool_call>`.
    """
    is_byte_level = (description["decoder"] or {}).get("type") == "ByteLevel"
    still_added = []
    words = {}
    for token in description["added_tokens"]:
        word = token["content"]
        is_tag = word.startswith("<") and word.endswith(">")
        if not is_tag or token["id"] in control_ids:
            still_added.append(token)
        elif is_byte_level:
            word = _in_byte_alphabet(word)
        words[token["id"]] = word
    description["added_tokens"] = still_added
    # All go into the model's vocabulary: the added tokens outside it are numbered anew when they are loaded.
    _set_words(description["model"], words)


def _in_byte_alphabet(word: str) -> str:
    if set(word) <= BYTE_OF.keys():  # the decoder takes it to be in that alphabet already
        return word
    return "".join(LETTER_OF[byte] for byte in word.encode())


def _set_words(model: Json, words: dict[int, str]) -> None:
    """Put words into a tokenizer model's vocabulary, each at its id."""
    vocab = model["vocab"]
    if model["type"] == "Unigram":  # a list of words and their scores
        vocab += [[word, 0.0] for id_, word in sorted(words.items()) if id_ >= len(vocab)]
    else:
        others = {word: id_ for word, id_ in vocab.items() if id_ not in words}
        model["vocab"] = {word: id_ for id_, word in words.items()} | others
