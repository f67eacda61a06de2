"""Assembles the Lua scripts, and passes them named arguments. The other half of this is in lua/lib_arguments.lua.

A script reads each argument as `args.name`, and None as nil. Lua's numbers are doubles, so a number that a script
only hands on to Redis is best sent as text, and a limit, which a user may set beyond msgpack's 64 bits, as a float.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, TypeGuard

from redis.asyncio import Redis
from redis.commands.core import AsyncScript

from common.queue import messages
from common.queue.keys import Key
from common.redis.cluster import is_cluster
from common.tenants import DEFAULT_NAME

LIBRARIES = "lib_arguments", "lib_pool", "lib_tenants", "lib_storage", "lib_jobs"  # each may use those before it
FIRST_BLOB = 2  # its position in ARGV, after the header
# Read at once, since at a script's first use the process may have no descriptor left to open a file.
SOURCES = {file.name: file.read_text() for file in (files(__package__) / "lua").iterdir() if file.name.endswith(".lua")}


@cache
def load_script(redis: Redis, name: str, new_work: bool) -> AsyncScript:
    """Register a script, with the constants and the libraries put before it."""
    shebang = "#!lua" if new_work else "#!lua flags=allow-oom"
    sources = [SOURCES[f"{stem}.lua"] for stem in (*LIBRARIES, name)]
    return redis.register_script("\n".join([shebang, *_constants(redis), *sources]))


def pack_arguments(arguments: Mapping[str, object]) -> list[bytes]:
    """Encode a script's arguments as a msgpack header, followed by those that are bytes or lists of bytes.

    Redis's msgpack decoder has no binary type, so bytes cannot be nested any deeper than that.
    """
    values = {}
    positions = {}
    spans = {}
    blobs: list[bytes] = []
    for name, value in arguments.items():
        position = FIRST_BLOB + len(blobs)
        if isinstance(value, bytes):
            positions[name] = position
            blobs.append(value)
        elif _is_list_of_bytes(value):
            spans[name] = {"first": position, "count": len(value)}
            blobs.extend(value)
        else:
            values[name] = value
    header = messages.encode({"values": values, "blobs": positions, "blob_lists": spans})
    return [header, *blobs]


def by_name(reply: Sequence[Any]) -> dict[str, Any]:
    """Read a reply that has names and values in turn, as a script's `named` makes it. False comes as None."""
    names = map(bytes.decode, reply[::2])
    return dict(zip(names, reply[1::2], strict=True))


def _is_list_of_bytes(value: object) -> TypeGuard[list[bytes]]:
    """Judge a list by its first item. An empty one can go in the header."""
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], bytes)


def _constants(redis: Redis) -> list[str]:
    keys = ", ".join(f"{key.name} = KEYS[1] .. '{key}'" for key in Key)
    lanes = ", ".join(f"'{lane}'" for lane in messages.Lane)
    return [
        f"local KEY = {{{keys}}}",
        f"local LANES = {{{lanes}}}",
        f"local IS_CLUSTER = {'true' if is_cluster(redis) else 'false'}",
        f"local DEFAULT_TENANT = '{DEFAULT_NAME}'",
        f"local LEASE_MS = {messages.LEASE_S * 1000:.0f}",
        f"local WATCH_MS = {messages.WATCH_S * 1000:.0f}",
    ]
