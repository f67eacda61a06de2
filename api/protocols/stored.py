"""Reads back the reply format that was stored with a job. Every protocol's is listed here."""

from typing import Literal

from msgspec.msgpack import Decoder
from msgspec.structs import asdict

from api.protocols.anthropic.reply import MessagesReplyFormat
from api.protocols.base import ReplyFormat
from api.protocols.cohere.rerank import CohereRerankReplyFormat
from api.protocols.openai.base_reply import OpenAiReplyFormat
from api.protocols.openai.chat_reply import ChatReplyFormat
from api.protocols.openai.completion_reply import CompletionReplyFormat
from api.protocols.openai.embeddings import EmbeddingsReplyFormat
from api.protocols.openai.responses.reply import ResponsesReplyFormat
from api.protocols.tei.reply import EmbedReplyFormat, PredictReplyFormat, RerankReplyFormat, SimilarityReplyFormat
from api.protocols.tgi.generate_reply import GenerateReplyFormat
from api.syntax.calls import NAME, CallSyntax
from api.syntax.turn import Start, ThinkingSyntax, TurnSyntax


class _FirstChatFormat(OpenAiReplyFormat, frozen=True, tag="chat"):
    """A chat's, as version 0.1 stored it."""

    thinking: Literal["never", "may_begin", "begun"]
    syntax: dict[str, str] | None

    def migrated(self) -> ChatReplyFormat:
        fields = asdict(self)
        del fields["thinking"], fields["syntax"]
        turn = TurnSyntax(
            start=Start.IN_THINKING if self.thinking == "begun" else Start.NEW,
            thinking=None if self.thinking == "never" else ThinkingSyntax("<think>", "</think>"),
            calls=_migrated_calls(self.syntax) if self.syntax else None,
        )
        return ChatReplyFormat(**fields, turn=turn)


def _migrated_calls(old: dict[str, str]) -> CallSyntax:
    from_name = NAME + old["before_arguments"]
    return CallSyntax(
        heads=(old["opener"] + old["lead"] + from_name,),
        next_heads=(old["after"] + old["separator"] + old["before_name"] + from_name,),
        ends=(old["after"] + old["closer"],),
        trigger=old["opener"],
    )


_decode = Decoder[ReplyFormat](
    GenerateReplyFormat
    | ChatReplyFormat
    | CompletionReplyFormat
    | ResponsesReplyFormat
    | MessagesReplyFormat
    | EmbeddingsReplyFormat
    | EmbedReplyFormat
    | SimilarityReplyFormat
    | RerankReplyFormat
    | PredictReplyFormat
    | CohereRerankReplyFormat
    | _FirstChatFormat
).decode


def decode_reply_format(stored: bytes) -> ReplyFormat:
    reply_format = _decode(stored)
    return reply_format.migrated() if isinstance(reply_format, _FirstChatFormat) else reply_format
