"""Limits the JSON inside calls' `arguments`. They are strings, so the body's own limit misses that."""

from collections.abc import Iterable
from typing import Any

from api.http.json import BadJson, check_structure


def limit_arguments(arguments_by_call: Iterable[Any]) -> None:
    texts = [arguments.encode() for arguments in arguments_by_call if isinstance(arguments, str)]
    try:
        check_structure(texts)
    except BadJson as error:
        raise ValueError(f"{error} in the `arguments` of its calls") from error
