"""Tenants: the teams that share a pool, and the file that names them."""

import hashlib
import re
import tomllib
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

DEFAULT_NAME = "default"  # owns what is stored with --api-key, with no key, or by a release that had no tenants
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")  # it goes into Redis's keys, logs and labels as it is
HASH_PREFIX = "sha256:"

Limit = Annotated[int, Meta(ge=1, le=2**50)] | None


class BadKeysFile(Exception):
    """The message names the mistake, and never a key."""


class _Terms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    admin: bool = False
    requests_per_minute: Limit = None
    tokens_per_minute: Limit = None
    max_concurrent_sequences: Limit = None
    max_stored_bytes: Limit = None
    models: frozenset[str] | None = None  # the names of those that it may use, adapters included. None for all


class _Section(_Terms, frozen=True, kw_only=True):
    keys: list[str]


class Tenant(_Terms, frozen=True, kw_only=True):
    name: str
    is_alone: bool = False  # there is no --keys-file, and so nobody to take turns with or to be kept apart from

    @property
    def owners(self) -> tuple[str, ...]:
        """The tenants whose jobs, files and batches it may read and delete."""
        if self.admin and self.name != DEFAULT_NAME:
            return self.name, DEFAULT_NAME
        return (self.name,)

    def may_use(self, *names: str) -> bool:
        """Say whether it may use the model or adapter that has these names."""
        return self.models is None or not self.models.isdisjoint(names)


SOLE_TENANT = Tenant(name=DEFAULT_NAME, admin=True, is_alone=True)


class Keys(NamedTuple):
    tenants: dict[str, Tenant]  # by name
    by_key_hash: dict[str, Tenant]


def hash_key(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def without_file(api_keys: Iterable[str], *, is_alone: bool) -> Keys:
    """Give the values of --api-key to the default tenant."""
    default = msgspec.structs.replace(SOLE_TENANT, is_alone=is_alone)
    return Keys({DEFAULT_NAME: default}, {hash_key(key.encode()): default for key in api_keys})


def parse_keys_file(data: bytes, api_keys: Iterable[str]) -> Keys:
    """Read the tenants of a --keys-file, and put them beside the default one."""
    keys = without_file(api_keys, is_alone=False)
    for name, fields in _sections(data).items():
        section = _parse_section(name, fields)
        terms = {field: getattr(section, field) for field in _Terms.__struct_fields__}
        tenant = keys.tenants[name] = Tenant(name=name, **terms)
        for key in section.keys:
            holder = keys.by_key_hash.setdefault(_hash_of(key, name), tenant)
            if holder is not tenant:
                other = "--api-key" if holder.name == DEFAULT_NAME else f"the tenant {holder.name}"
                raise BadKeysFile(f"the tenant {name} has a key that {other} has too")
    return keys


def _sections(data: bytes) -> dict[str, Any]:
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise BadKeysFile(f"it is not TOML in UTF-8: {error}") from error
    sections = document.pop("tenants", None)
    if document or not sections or not isinstance(sections, dict):  # it is also empty while an editor saves it
        raise BadKeysFile("it should have one or more sections [tenants.NAME], and nothing else")
    return sections


def _parse_section(name: str, fields: Any) -> _Section:
    if name == DEFAULT_NAME:
        raise BadKeysFile(f"the name {DEFAULT_NAME} stands for --api-key: give the tenant another")
    if not NAME.fullmatch(name):
        raise BadKeysFile(f"the tenant {name!r} needs a name of up to 64 ASCII letters, digits, `_`, `.` and `-`")
    try:
        return msgspec.convert(fields, _Section)
    except msgspec.ValidationError as error:
        raise BadKeysFile(f"the tenant {name} is wrong: {error}") from error


def _hash_of(key: str, tenant_name: str) -> str:
    if key.lower().startswith(HASH_PREFIX):
        key_hash = key.lower().removeprefix(HASH_PREFIX)
        if not re.fullmatch("[0-9a-f]{64}", key_hash):
            raise BadKeysFile(f"the tenant {tenant_name} has a key that is not {HASH_PREFIX} and 64 hex digits")
        return key_hash
    if not key or key != key.strip():
        raise BadKeysFile(f"the tenant {tenant_name} has a key that is empty, or has spaces around it")
    return hash_key(key.encode())
