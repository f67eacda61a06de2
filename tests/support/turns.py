"""Takes a chat through all of the API, with a given text in place of a model: its prompt, its grammar and its reply."""

import json
import random
import re

from llguidance import LLMatcher

from api.http.json import to_json
from api.prompts import inputs
from api.prompts.constraints.constrainer import Constrainer
from api.protocols.openai.chat_request import ChatBody
from api.protocols.stored import decode_reply_format
from common.grammars import LIMITS
from common.queue.messages import encode
from tests.support.templates import end_ids
from worker.engine.detokenizer import Vocabulary
from worker.engine.output import Output
from worker.engine.sampling.grammar import Grammars
from worker.engine.sampling.sampler import SampledToken

ASK = [{"role": "user", "content": "Go on."}]


async def at_once(work):
    return work()


def new_constrainer():
    return Constrainer(at_once)


class Chat:
    def __init__(self, model, encoded, reply_format):
        self.tokenizer = model.tokenizer
        self.request = encoded.requests[0]
        self.prompt = self.tokenizer.decode(self.request.prompt)
        self.reply_format = decode_reply_format(encode(reply_format))

    @classmethod
    async def prepare(cls, model, constrainer=None, messages=ASK, **fields):
        body = ChatBody.model_validate({"messages": messages, **fields})
        conversation = body.translate(model)
        encoded = inputs.encode(conversation, model, {})
        if encoded.needs_grammar:
            encoded = await (constrainer or new_constrainer()).constrain(encoded, conversation, model)
        return cls(model, encoded, body.reply_format(model, encoded))

    def vocabulary(self):
        special = {id_ for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return Vocabulary(self.tokenizer.backend_tokenizer, special, set(end_ids(self.tokenizer)))

    def grammar_tokenizer(self):
        return Grammars(self.vocabulary(), len(self.tokenizer)).tokenizer

    def ids_of(self, text, seed=0):
        """Tokenize a turn, cut at random between its markers, and up to its end token."""
        chance = random.Random(seed)
        markers = "|".join(map(re.escape, self.tokenizer.get_added_vocab()))
        pieces = re.findall(f"{markers}|(?s:.)", text)
        words = [""]
        for piece in pieces:
            if chance.random() < 0.3:
                words.append("")
            words[-1] += piece
        ids = [id_ for word in words for id_ in self.tokenizer.encode(word, add_special_tokens=False)]
        ids.append(self.tokenizer.eos_token_id)
        ends = end_ids(self.tokenizer)
        return ids[: next(index for index, id_ in enumerate(ids) if id_ in ends) + 1]

    def refusal(self, text, seed=0):
        """Return the text up to the first token that the grammar forbids, or None if it takes all."""
        vocabulary = self.grammar_tokenizer()
        matcher = LLMatcher(vocabulary, self.request.grammar, log_level=0, limits=LIMITS)
        assert matcher.consume_tokens(vocabulary.tokenize_str(self.request.grammar_prefix))
        ids = self.ids_of(text, seed)
        for index, id_ in enumerate(ids):
            mask = matcher.compute_bitmask()
            assert not matcher.is_error(), matcher.get_error()
            if not mask[id_ // 8] >> id_ % 8 & 1:
                return self.tokenizer.decode(ids[: index + 1])
            matcher.consume_token(id_)
        return None

    def takes(self, text):
        return self.refusal(text) is None

    def tokens(self, text, seed=0):
        output = Output(self.request, self.vocabulary(), ())
        tokens = []
        for id_ in self.ids_of(text, seed):
            tokens.append(output.push(SampledToken(id_, 0.0, [])))
            if tokens[-1].finish:
                break
        return tokens

    def reply(self, text, seed=0):
        return json.loads(to_json(self.reply_format.result("job", [self.tokens(text, seed)])))

    def message(self, text, seed=0):
        return self.reply(text, seed)["choices"][0]["message"]

    def deltas(self, text, seed=0):
        stream = self.reply_format.stream("job")
        chunks = [chunk for token in self.tokens(text, seed) for chunk in stream.push(0, token)]
        return [chunk["choices"][0]["delta"] for chunk in chunks if isinstance(chunk, dict) and chunk["choices"]]


def calls_in(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def joined(deltas):
    """Join a stream's deltas as a client does."""
    message = {}
    for delta in deltas:
        for key in "content", "reasoning_content":
            if delta.get(key):
                message[key] = message.get(key, "") + delta[key]
        for piece in delta.get("tool_calls", []):
            calls = message.setdefault("tool_calls", [])
            if piece["index"] == len(calls):
                calls.append({"id": piece["id"], "type": "function", "function": dict(piece["function"])})
            else:
                calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
    return message
