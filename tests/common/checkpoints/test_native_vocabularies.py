"""Checkpoints whose only vocabulary is a tiktoken.model or a tekken.json."""

import json
import shutil
from base64 import b64encode

import pytest
import tiktoken

from api.prompts.served_model import ServedModel
from common.checkpoints.checkpoint import Checkpoint
from common.errors import StartupError
from common.generation import GenerationRequest
from common.settings import ApiSettings
from tests.support.bare import run_all
from tests.support.checkpoints import CORPUS, byte_level_tokenizer, edit_json, save_tiny
from tests.support.engines import load_all
from tests.support.hub import Hub, serving_hub
from worker.engine.detokenizer import BYTE_OF

PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
TRAINED = byte_level_tokenizer()
WORDS = [bytes(BYTE_OF[letter] for letter in TRAINED.id_to_token(id_)) for id_ in range(2, 400)]
TIKTOKEN = tiktoken.Encoding(
    "tiny", pat_str=PATTERN, mergeable_ranks={word: rank for rank, word in enumerate(WORDS)}, special_tokens={}
)
OWN_TOKENIZER = """
from tiktoken import Encoding
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **options):
        ranks = load_tiktoken_bpe(vocab_file)
        self.encoding = Encoding("own", pat_str=".", mergeable_ranks=ranks, special_tokens={})
        self.ids = {word.hex(): rank for word, rank in ranks.items()}
        super().__init__(**options)

    vocab_size = property(lambda self: len(self.ids))

    def get_vocab(self):
        return self.ids | self.added_tokens_encoder

    def _tokenize(self, text):
        return [word.hex() for word in self.encoding.decode_tokens_bytes(self.encoding.encode(text))]

    def _convert_token_to_id(self, token):
        return self.ids[token]

    def _convert_id_to_token(self, index):
        return self.encoding.decode_single_token_bytes(index).hex()
"""


def write_tiktoken(folder, words=WORDS):
    """Write the files, and return the ids that CORPUS and an end token should have."""
    lines = [f"{b64encode(word).decode()} {rank}\n" for rank, word in enumerate(words)]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {len(words) + index: {"content": word, "special": True} for index, word in enumerate(["<s>", "</s>"])}
    settings = {"added_tokens_decoder": added, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return [*TIKTOKEN.encode(CORPUS), len(words) + 1]


def write_tekken(folder):
    """Write the file, and return the ids that CORPUS and an end token should have."""
    special = "<unk>", "<s>", "</s>"
    tekken = {
        "config": {"pattern": PATTERN, "default_vocab_size": len(WORDS) + 5, "default_num_special_tokens": 5},
        "vocab": [{"rank": rank, "token_bytes": b64encode(word).decode()} for rank, word in enumerate(WORDS)],
        "special_tokens": [{"rank": rank, "token_str": word} for rank, word in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return [1, *(rank + 5 for rank in TIKTOKEN.encode(CORPUS)), 2]


def without_tokenizer(folder, family="llama"):
    for path in save_tiny(folder, family).glob("tokenizer*"):
        path.unlink()
    return folder


def served(model_id, **options):
    return ServedModel.load(Checkpoint.find(str(model_id), **options), ApiSettings())


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize("write", [write_tiktoken, write_tekken])
def test_a_model_from_the_hub_is_served(tmp_path, monkeypatch, write, family):
    folder = without_tokenizer(tmp_path / "model", family)
    ids = write(folder)
    with serving_hub(Hub(folder), tmp_path / "cache", monkeypatch):
        model = served("mill/tiny")
        loaded = load_all("mill/tiny")
    assert model.encode_raw(f"{CORPUS}</s>", {}).ids == ids
    chat = model.templates.choose(with_tools=False).render([{"role": "user", "content": "Hi"}], [], {})
    assert chat == "<s>user: Hi</s>assistant: "

    assert ids[-1] in loaded.engine.vocabulary.eos_ids
    assert loaded.grammars.compile("start: /[a-z]+/", []).allowed()[model.tokenizer.convert_tokens_to_ids("a")]
    outputs = run_all(loaded.engine, {"job": GenerationRequest(ids[:-1], 5, ignore_eos=True)})
    assert len(outputs["job"]) == 5


def test_a_changed_file_is_read_anew_and_makes_another_model(tmp_path):
    write_tiktoken(without_tokenizer(tmp_path))
    identity = Checkpoint.find(str(tmp_path)).identity()
    assert len(served(tmp_path).tokenizer) == len(WORDS) + 2
    write_tiktoken(tmp_path, WORDS[:300])
    assert len(served(tmp_path).tokenizer) == 302
    assert Checkpoint.find(str(tmp_path)).identity() != identity


def test_beside_a_tokenizer_json_they_change_nothing(tmp_path, tiny):
    folder = shutil.copytree(tiny, tmp_path / "model")
    write_tekken(folder)
    assert served(folder).encode_raw(CORPUS, {}) == served(tiny).encode_raw(CORPUS, {})
    assert Checkpoint.find(str(folder)).identity() == Checkpoint.find(str(tiny)).identity()


def test_a_tiktoken_model_is_read_only_by_the_code_that_splits_its_words(tmp_path):
    write_tiktoken(without_tokenizer(tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization.Own", None]})
    with pytest.raises(StartupError, match="add --trust-remote-code"):
        served(tmp_path)
    (tmp_path / "tokenization.py").write_text(OWN_TOKENIZER)
    by_letter = [WORDS.index(letter.encode()) for letter in "mill"]
    assert served(tmp_path, trust_remote_code=True).encode_raw("mill", {}).ids == by_letter
