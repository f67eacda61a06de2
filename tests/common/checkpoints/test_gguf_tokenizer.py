"""A GGUF file's SentencePiece vocabulary gives the ids of llama.cpp, which are those of the sentencepiece package."""

import io
import random

import pytest
from gguf import TokenType
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import TokenizersBackend

from common.checkpoints.gguf_tokenizer import make_tokenizer
from tests.support.checkpoints import CORPUS

TEXTS = "", " ", "  ", "   ", "\t", "\n", " \n ", "the mill", " the mill", "    the\n    mill ", " (", "🦙 ǅ", CORPUS


def train(add_prefix_space):
    """Train a model with Llama 2's settings."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([CORPUS, "    the        mill  "] * 3),
        model_writer=model,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=add_prefix_space,
        minloglevel=2,
    )
    return SentencePieceProcessor(model_proto=model.getvalue())


def token_type(reference, id_):
    if reference.is_unknown(id_):
        return TokenType.UNKNOWN
    if reference.is_control(id_):
        return TokenType.CONTROL
    return TokenType.BYTE if reference.is_byte(id_) else TokenType.NORMAL


def convert(reference, folder, **fields):
    ids = range(len(reference))
    fields |= {
        "model": "llama",
        "tokens": [reference.id_to_piece(id_) for id_ in ids],
        "scores": [reference.get_score(id_) for id_ in ids],
        "token_type": [token_type(reference, id_) for id_ in ids],
        "bos_token_id": reference.bos_id(),
        "eos_token_id": reference.eos_id(),
    }
    make_tokenizer("llama", {f"tokenizer.ggml.{name}": value for name, value in fields.items()}).save_pretrained(folder)
    return TokenizersBackend.from_pretrained(folder).backend_tokenizer


@pytest.mark.parametrize("fields", [{}, {"add_space_prefix": False}, {"merges": ["t h"]}])
def test_ids_and_text_are_sentencepiece_s(tmp_path, fields):
    reference = train(fields.get("add_space_prefix", True))
    tokenizer = convert(reference, tmp_path, **fields)
    chance = random.Random(0)
    mixed = ["".join(chance.choices([*CORPUS.split(), *[" "] * 90, "\n"], k=12)) for _ in range(300)]
    for text in *TEXTS, *mixed:
        ids = reference.encode(text, add_bos=True)
        assert tokenizer.encode(text).ids == ids, text
        assert tokenizer.decode(ids) == text


def test_text_after_a_control_token_starts_anew(tmp_path):
    reference = train(add_prefix_space=True)
    ids = [*reference.encode("the", add_bos=True, add_eos=True), *reference.encode(" mill", add_bos=True)]
    assert convert(reference, tmp_path).encode("<s>the</s><s> mill", add_special_tokens=False).ids == ids
