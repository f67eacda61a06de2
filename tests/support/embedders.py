"""Tiny models that embed and score, and a way to run any such model in the test's own process."""

import json

import numpy as np
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from api.prompts.inputs import encode_texts
from api.prompts.pooling import Texts
from api.prompts.served_model import ServedModel
from common.checkpoints.checkpoint import Checkpoint
from common.settings import ApiSettings
from tests.support.checkpoints import CORPUS, USUAL, VOCAB_SIZE, byte_level_tokenizer, disturbed
from tests.support.engines import load_engine

TEXTS = ["a", "  The Mill\n", CORPUS[:100], CORPUS[-90:], "Where does the farmer take his grain?", CORPUS * 9]
MAX_LENGTH = 300
PAD_ID = VOCAB_SIZE


def save_embedder(folder, family="bert", auto=AutoModel, template=None, **overrides):
    """Save a tiny model with no files of sentence-transformers."""
    torch.manual_seed(0)
    settings = {"vocab_size": VOCAB_SIZE + 3, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": PAD_ID}
    config = AutoConfig.for_model(family, **settings | USUAL | overrides)
    disturbed(auto.from_config(config)).save_pretrained(folder)

    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        model_max_length=MAX_LENGTH,
        model_input_names=["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])],
        chat_template=template,
    ).save_pretrained(folder)
    return folder


def add_modules(folder, **configs):
    """List modules after the transformer in the layout that most published models have, each with its config."""
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(configs.items(), start=1):
        path = f"{index}_{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        (folder / path).mkdir()
        if config:
            (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


class Pooling:
    """The API's tokenizing and the worker's engine, with no queue between them."""

    def __init__(self, model_id, **settings):
        self.model = ServedModel.load(Checkpoint.find(str(model_id)), ApiSettings())
        self.engine = load_engine(model_id, **settings)

    def requests(self, items, **options):
        return encode_texts(Texts(items, str, **{"truncates": True} | options), self.model).requests

    def __call__(self, items, **options):
        requests = self.requests(items, **options)
        for index, request in enumerate(requests):
            assert self.engine.add(str(index), request) is None
        outcomes = {}
        while len(self.engine):
            outcomes |= dict(self.engine.step())
        data = b"".join(outcomes[str(index)].raw for index in range(len(requests)))
        return np.frombuffer(data, np.float32).reshape(len(items), -1)
