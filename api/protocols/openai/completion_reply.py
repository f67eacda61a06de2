"""OpenAI's completions: the reply."""

from collections.abc import Iterator, Sequence

from api.http.json import Json
from api.protocols.openai.base_reply import OpenAiReplyFormat, finish_reason
from common.generation import Alternative, PromptToken, Token

MAX_DROPPED_CHARACTERS = 8  # between two tokens


class CompletionReplyFormat(OpenAiReplyFormat, frozen=True, tag="completion"):
    id_prefix = "cmpl"
    object_name = "text_completion"
    chunk_name = "text_completion"

    echoes: list[str]  # empty, or one for each prompt
    mute: bool  # no output was wanted: its one token only carries the prompt's scores

    def writer(self, job_id: str, index: int) -> "CompletionWriter":
        return CompletionWriter(self, index)

    @property
    def has_output(self) -> bool:
        return not self.mute

    def text(self, tokens: Sequence[Token]) -> str:
        if self.mute:
            return ""
        return "".join(map(self.hold_back().push, tokens))


class CompletionWriter:
    def __init__(self, reply_format: CompletionReplyFormat, index: int) -> None:
        self._reply_format = reply_format
        self._index = index
        self._hold_back = reply_format.hold_back()
        self._text_offset = 0

    def write(self, tokens: Sequence[Token], *, streamed: bool) -> Json:
        reply_format = self._reply_format
        first = tokens[0]
        echo = ""
        if reply_format.echoes and first.position == 0:
            echo = reply_format.echoes[self._index // reply_format.choices_per_prompt]
        shown = () if reply_format.mute else tokens
        self._text_offset += len(echo)
        return {
            "index": self._index,
            "text": echo + "".join(map(self._hold_back.push, shown)),
            "logprobs": self._logprobs(echo, first.prompt, shown) if reply_format.logprobs else None,
            "finish_reason": "length" if reply_format.mute else finish_reason(tokens[-1].finish),
        }

    def _logprobs(self, echo: str, prompt: Sequence[PromptToken], generated: Sequence[Token]) -> Json:
        tokens: list[Token | PromptToken] = [*prompt, *generated]
        offsets = list(_offsets_in(echo, prompt))
        for token in generated:
            offsets.append(self._text_offset)
            if not self._hold_back.hides(token):
                self._text_offset += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_top_logprobs(token) for token in tokens],
            "text_offset": offsets,
        }


def _offsets_in(echo: str, prompt: Sequence[PromptToken]) -> Iterator[int]:
    """Find each of a prompt's tokens in its text. A tokenizer may have added it, or changed the spaces before it."""
    offset = 0
    for token in prompt:
        text = token.text if echo.startswith(token.text, offset) else token.text.lstrip()
        start = echo.find(text, offset, offset + MAX_DROPPED_CHARACTERS + len(text))
        if token.special and (start < 0 or echo[offset:start].strip()):
            yield offset
        elif start < 0:  # it was normalized
            yield offset
            offset = min(offset + len(token.text), len(echo))
        else:
            yield start
            offset = start + len(text)


def _top_logprobs(token: Token | PromptToken) -> Json | None:
    """Return the logprobs of a token's alternatives by name. The token itself is always among them."""
    if token.logprob is None:
        return None
    top: Json = {}
    for alternative in token.alternatives:
        name = token.text if alternative.id == token.id else _name(alternative)
        top.setdefault(name, alternative.logprob)
    if token.text in top:
        return top
    return {token.text: token.logprob} | top


def _name(alternative: Alternative) -> str:
    """Name a token by its text, or by its bytes if it is part of a character, as OpenAI does."""
    if alternative.raw:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in alternative.raw)
    return alternative.text
