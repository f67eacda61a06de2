"""Tokenizing a chat a turn at a time gives the tokens of the whole, and only new turns are tokenized."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from api.prompts import segments
from api.prompts.segments import SegmentCache
from tests.support.checkpoints import CORPUS, FLAN_T5, SMOLLM, byte_fallback_tokenizer, byte_level_tokenizer

WORDS = [*CORPUS.split(), " ", "  ", "\n", "<", "<s>", "</s>", "<t>", "<<t>", "[T]", "<|im_end|>"]


def with_tokens(tokenizer, *tokens, **parts):
    tokenizer.add_tokens(list(tokens))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def real(model_id):
    return Tokenizer.from_str(AutoTokenizer.from_pretrained(model_id).backend_tokenizer.to_str())


FIRST_SPACE = pre_tokenizers.Metaspace(prepend_scheme="first")
TOKENIZERS = {
    "plain": byte_level_tokenizer,
    "stripping": lambda: with_tokens(
        byte_level_tokenizer(),
        AddedToken("[T]", lstrip=True, normalized=False),
        AddedToken("<t>", rstrip=True, normalized=False),
    ),
    "nested": lambda: with_tokens(byte_level_tokenizer(), *(AddedToken(t, normalized=False) for t in ("<t>", "<<t>"))),
    "first space": lambda: with_tokens(
        byte_fallback_tokenizer(), AddedToken("<t>", normalized=False), pre_tokenizer=FIRST_SPACE
    ),
    "normalized": lambda: with_tokens(
        byte_fallback_tokenizer(), "<t>", AddedToken("<s>", normalized=False), normalizer=normalizers.Prepend("▁")
    ),
    "SmolLM": lambda: real(SMOLLM),
    "T5": lambda: real(FLAN_T5),
}


class Counting:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.cache = SegmentCache(list(tokenizer.get_added_tokens_decoder().values()))
        self.num_characters = 0

    def encode(self, text, salt=""):
        return self.cache.encode(text, salt, self._encode)

    def _encode(self, text):
        self.num_characters += len(text)
        return self.tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_tokens_are_those_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(segments, "MIN_CHARACTERS", 1)
    counting = Counting(TOKENIZERS[name]())
    chance = random.Random(0)
    for _ in range(200):
        text = "".join(chance.choices(WORDS[-14:] if chance.random() < 0.5 else WORDS, k=12))
        assert counting.encode(text) == counting.tokenizer.encode(text, add_special_tokens=False).ids, text


def test_only_new_turns_are_tokenized_and_only_for_the_same_salt(monkeypatch):
    counting = Counting(byte_level_tokenizer())
    turns = [f"<s>{number} {CORPUS}" for number in range(10)]
    counting.encode("".join(turns[:9]))
    for salt, expected in ("", turns[9:]), ("other", turns):
        counting.num_characters = 0
        counting.encode("".join(turns), salt)
        assert counting.num_characters == len("".join(expected))

    monkeypatch.setattr(segments, "MAX_TOKENS", 0)
    counting.encode("new")
    counting.num_characters = 0
    counting.encode(turns[0])
    assert counting.num_characters == len(turns[0])
