"""Groups a turn's events into blocks, for the protocols that announce each thought, text and call, and its end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from api.outputs.parser import Kind
from api.outputs.turn import TurnEvent, TurnReader
from common.generation import Token


class BlockKind(Enum):
    THINKING = auto()
    TEXT = auto()
    CALL = auto()


KINDS = {Kind.THINKING: BlockKind.THINKING, Kind.TEXT: BlockKind.TEXT, Kind.ARGUMENTS: BlockKind.CALL}


@dataclass
class Block:
    kind: BlockKind
    index: int
    name: str = ""  # of a call's tool
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """All of it so far. A call's text is its arguments."""
        return "".join(self.pieces)


class Begun(NamedTuple):
    block: Block


class Delta(NamedTuple):
    block: Block
    text: str
    tokens: Sequence[Token]


class Ended(NamedTuple):
    block: Block


BlockEvent = Begun | Delta | Ended


class BlockReader:
    def __init__(self, turn: TurnReader) -> None:
        self.turn = turn
        self.blocks: list[Block] = []
        self._unfinished: list[Token] = []  # the first tokens of a character

    def push(self, token: Token) -> Iterator[BlockEvent]:
        for event in self.turn.push(token):
            self._unfinished += event.tokens
            if event.text:
                yield from self._add(event)
        if token.finish and self.blocks:
            yield Ended(self.blocks[-1])

    def _add(self, event: TurnEvent) -> Iterator[BlockEvent]:
        tokens, self._unfinished = self._unfinished, []
        if event.kind is Kind.CALL_BEGUN:
            yield from self._begin(BlockKind.CALL, name=event.text)
            return
        if not self.blocks or self.blocks[-1].kind is not KINDS[event.kind]:
            yield from self._begin(KINDS[event.kind])
        self.blocks[-1].pieces.append(event.text)
        yield Delta(self.blocks[-1], event.text, tokens)

    def _begin(self, kind: BlockKind, name: str = "") -> Iterator[BlockEvent]:
        if self.blocks:
            yield Ended(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), name))
        yield Begun(self.blocks[-1])
