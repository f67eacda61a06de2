"""Reads back the dialect that was stored with a job."""

from msgspec.msgpack import Decoder

from api.dialects.base import Dialect
from api.dialects.chat import Chat
from api.dialects.completions import Completion
from api.dialects.native import Native

decode_dialect = Decoder[Dialect](Native | Chat | Completion).decode
