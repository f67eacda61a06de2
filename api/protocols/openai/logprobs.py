"""A token's logprobs, as chat completions and responses list them."""

from msgspec import Raw

from api.http.json import Json, to_json
from common.generation import Alternative, Token


def with_alternatives(token: Token) -> Raw:
    """Encode a token's entry at once. A long reply's would be a million objects, whose collection pauses the API."""
    alternatives = [_logprob(alternative) for alternative in token.alternatives]
    return Raw(to_json(_logprob(token) | {"top_logprobs": alternatives}))


def _logprob(token: Token | Alternative) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.raw or token.text.encode())}
