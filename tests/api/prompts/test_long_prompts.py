"""A prompt that cannot fit costs little, and one that fits is never refused."""

from dataclasses import replace

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer

from api.errors import ApiError
from api.prompts import inputs, templates
from api.prompts.counting import PrefixCounter
from api.prompts.images.marks import Marked
from api.prompts.pieces import PAGE_TOKENS, Pieces
from api.prompts.served_model import ServedModel
from api.prompts.tokenizing import PromptEncoder
from api.protocols.openai.chat_request import ChatBody
from api.protocols.openai.completion_request import CompletionBody
from common.adapters import AdapterFiles
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.python_tokenizer import PythonTokenizer
from common.settings import ApiSettings
from tests.support.checkpoints import CORPUS, FLAN_T5, GPT2, SMOLLM, byte_fallback_tokenizer, byte_level_tokenizer
from tests.support.hostile import messages, prose
from tests.support.http import chat, completion

LONG = 100_000


class Recording:
    """A tokenizer that notes how much text it is given."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.num_characters = 0

    def encode_batch_fast(self, texts, **options):
        self.num_characters += sum(map(len, texts))
        return self._tokenizer.encode_batch_fast(texts, **options)


@pytest.fixture
def model(tiny):
    return ServedModel.load(Checkpoint.find(str(tiny)), ApiSettings())


@pytest.fixture
def recording(model):
    recording = Recording(model.tokenizer.backend_tokenizer)
    model.encoder._tokenizer = model.encoder._counter._tokenizer = recording
    return recording


def encode(body, model):
    fields = ChatBody if "messages" in body else CompletionBody
    return inputs.encode(fields.model_validate(body).translate(model), model, {})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (chat(prose()), "must have less than 8191 tokens. Given: 8192 or more"),
        (completion("7" * 1_950_000, max_tokens=None), "must have less than 8191 tokens. Given: 8192 or more"),
        (completion(["a", *["7" * 15_000] * 127]), "Given: 15001"),
        (completion(prose(), truncate_prompt_tokens=9000), "`truncate_prompt_tokens` must be <= 8191"),
    ],
    ids=["message", "word", "list", "truncation"],
)
def test_a_huge_text_is_refused_without_tokenizing_it_whole(model, recording, body, words):
    with pytest.raises(ApiError, match=words):
        encode(body, model)
    assert recording.num_characters < 60_000


def test_a_text_that_fits_is_tokenized_once(model, recording):
    encode(completion(prose(12_000)), model)
    assert recording.num_characters == len(prose(12_000))


@pytest.mark.parametrize(("side", "kept"), [("left", slice(-8, None)), ("right", slice(8))])
def test_a_huge_text_may_be_truncated(model, side, kept):
    text = prose(200_000)
    (request,) = encode(completion(text, truncate_prompt_tokens=8, truncation_side=side), model).requests
    assert request.prompt == model.tokenizer.encode(text)[kept]


def changed(added=(), **steps):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(list(added))
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    return tokenizer


SHRINKING = {
    "collapsed": (changed(normalizer=normalizers.Replace(Regex(" {2,}"), " ")), "a" + " " * LONG + "b"),
    "stripped": (changed(normalizer=normalizers.Strip()), "a" + " " * LONG),
    "accents": (changed(normalizer=normalizers.StripAccents()), "a" + "\N{COMBINING ACUTE ACCENT}" * LONG),
    "swallowed": (changed([AddedToken("<mask>", lstrip=True)]), " " * LONG + "<mask>"),
    "swallowed once normalized": (
        changed([AddedToken("<mask>", lstrip=True)], normalizer=normalizers.Replace("_", " ")),
        "_" * LONG + "<mask>",
    ),
    "replaced from afar": (
        changed(normalizer=normalizers.Sequence([normalizers.NFC(), normalizers.Replace(Regex("<.*>"), "")])),
        "a<" + "7" * LONG + ">",
    ),
    "split off from afar": (
        changed(pre_tokenizer=pre_tokenizers.Split(Regex("<.*>"), "removed")),
        "a<" + "7" * LONG + ">",
    ),
    "unknown": (changed(pre_tokenizer=pre_tokenizers.Whitespace()), "日" * LONG),
}


@pytest.mark.parametrize(("tokenizer", "text"), SHRINKING.values(), ids=SHRINKING)
def test_a_long_text_with_few_tokens_is_not_refused(tokenizer, text):
    num_tokens = len(tokenizer.encode(text, add_special_tokens=False))
    assert num_tokens < 10
    assert not PrefixCounter(tokenizer).surely_exceeds(text, num_tokens)


def test_a_tokenizer_that_splits_nothing_is_judged_by_a_prefix_too():
    assert PrefixCounter(byte_fallback_tokenizer()).surely_exceeds("日本" * LONG, 100)


@pytest.mark.parametrize("model_id", [SMOLLM, GPT2, FLAN_T5])
def test_real_tokenizers_refuse_only_what_does_not_fit(model_id):
    tokenizer = AutoTokenizer.from_pretrained(model_id).backend_tokenizer
    counter = PrefixCounter(tokenizer)
    assert counter.surely_exceeds(prose(), 1000)
    for unit in "-", "=-", " \n", " internationalization", "\N{ZERO WIDTH SPACE}", "日":
        text = CORPUS + unit * (LONG // len(unit))
        assert not counter.surely_exceeds(text, len(tokenizer.encode(text, add_special_tokens=False)))


def test_a_quadratic_template_is_stopped(model, monkeypatch):
    monkeypatch.setattr(templates, "MAX_STEPS", 100_000)
    source = "{% for a in messages %}{% for b in messages if b.role == 'x' %}{% endfor %}{{ a.content }}{% endfor %}"
    model = replace(model, templates=replace(model.templates, adapter_files=AdapterFiles(chat_template=source)))
    with pytest.raises(ApiError, match="takes more than 100000 steps: send fewer `messages`"):
        encode(chat(messages=messages(1000)), model)
    assert encode(chat(messages=messages(50)), model).num_characters == 50


@pytest.mark.parametrize("text", ["", CORPUS * 50], ids=["empty", "pages"])
def test_pieces_have_the_tokenizers_own_offsets_in_bytes(text):
    encoding = byte_level_tokenizer().encode(text)
    pages = list(Pieces(Marked(text, []), encoding).pages())
    assert max(map(len, pages)) <= PAGE_TOKENS
    assert [piece for page in pages for piece in page] == [
        {"id": id_, "text": text[start:stop], "start": len(text[:start].encode()), "stop": len(text[:stop].encode())}
        for id_, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
    ]


def test_a_python_tokenizer_gives_pieces_without_offsets():
    tokenizer = ByT5Tokenizer()
    tokenizer.backend_tokenizer = PythonTokenizer(tokenizer)
    encoder = PromptEncoder(tokenizer, None)
    (page,) = encoder.pieces(Marked("aé", []), add_special_tokens=True).pages()
    assert page == [{"id": id_, "text": "", "start": 0, "stop": 0} for id_ in tokenizer.encode("aé")]
    assert encoder.decode(tokenizer.encode("aé"), skip_special_tokens=True) == "aé"
