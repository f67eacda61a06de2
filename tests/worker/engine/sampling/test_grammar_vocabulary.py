"""To a grammar, an added token is text unless it is special or ends the output."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.checkpoints import byte_fallback_tokenizer, byte_level_tokenizer
from worker.engine.detokenizer import Vocabulary
from worker.engine.sampling.grammar import Grammars

TAGS = "<div>", "<a href>", "<｜User｜>"


def unigram_tokenizer():
    tokenizer = Tokenizer(models.Unigram([(word, -1.0) for word in ("<unk>", "▁", "a", "<div>")], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


@pytest.fixture(params=[byte_level_tokenizer, byte_fallback_tokenizer, unigram_tokenizer])
def tokenizer(request):
    tokenizer = request.param()
    tokenizer.add_tokens([*TAGS, "[plain]", "<end>"])
    tokenizer.add_special_tokens(["<control>"])
    return tokenizer


@pytest.fixture
def grammars(tokenizer):
    special_ids = frozenset(id_ for id_, token in tokenizer.get_added_tokens_decoder().items() if token.special)
    vocabulary = Vocabulary(tokenizer, special_ids, eos_ids=frozenset({tokenizer.token_to_id("<end>")}))
    return Grammars(vocabulary, tokenizer.get_vocab_size())


def test_text_takes_tags_but_no_control_tokens(tokenizer, grammars):
    allowed = grammars.compile("start: /.{20,}/", []).allowed()
    for word in *TAGS, "[plain]":
        assert allowed[tokenizer.token_to_id(word)], word
        assert grammars.tokenizer.decode_bytes([tokenizer.token_to_id(word)]) == word.encode()
    for word in "<control>", "<end>":
        assert not allowed[tokenizer.token_to_id(word)], word


def test_a_tag_is_held_to_the_grammar_like_any_text(tokenizer, grammars):
    assert not grammars.compile("start: /[^v]*/", []).allowed()[tokenizer.token_to_id("<div>")]


@pytest.mark.parametrize("before", ["", "/a*/", "/.*/"])
@pytest.mark.parametrize("word", [*TAGS, "<control>"])
def test_a_grammar_may_name_a_marker_by_its_id(tokenizer, grammars, before, word):
    marker_id, control_id = tokenizer.token_to_id(word), tokenizer.token_to_id("<control>")
    constraint = grammars.compile(f"start: {before} <[{marker_id}]> <[{control_id}]>", [])
    assert constraint.allowed()[marker_id]
    constraint.push(marker_id)
    assert constraint.allowed().nonzero()[0].tolist() == [control_id]
