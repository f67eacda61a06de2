"""How a rendered chat ends."""

from enum import Enum, auto


class Ending(Enum):
    NEW_TURN = auto()
    CONTINUED = auto()  # inside its last message
    CLOSED = auto()  # after its last message
