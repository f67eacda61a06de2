"""The types of the settings that need parsing of their own, or a long list of choices."""

import json
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt

LEVEL_ALIASES = {"warn": "warning", "trace": "debug"}


def _parse_level(text: str) -> str:
    """Read a log level. TGI's may have Rust's names, and be a list such as `info,text_generation_router=debug`."""
    first_entry, _, _ = text.lower().partition(",")
    _, _, level = first_entry.rpartition("=")
    return LEVEL_ALIASES.get(level, level)


def _parse_list(value: object) -> object:
    """Split a variable that holds several values, as a JSON list or with commas between them."""
    if not isinstance(value, str):
        return value
    if value.startswith("["):
        return json.loads(value)
    return [part.strip() for part in value.split(",")]


def _parse_keys(value: object) -> object:
    """Read one key, which may have commas, or a JSON list of them. An empty one is no key."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith(('["', "[]")) else [value]
    if isinstance(value, list | tuple):
        return [key for key in value if key != ""]
    return value


def _parse_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


ApiKeys = Annotated[tuple[str, ...], BeforeValidator(_parse_keys)]
SettingsByModel = Annotated[dict[str, dict[str, Any]], BeforeValidator(_parse_json)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_parse_level)]
Several = Annotated[tuple[str, ...], BeforeValidator(_parse_list)]
Networks = Annotated[tuple[IPv4Network | IPv6Network, ...], BeforeValidator(_parse_list)]
BatchSizes = Annotated[tuple[NonNegativeInt, ...] | None, BeforeValidator(_parse_list)]
ToolCallFormat = Literal[
    "hermes",
    "llama3_json",
    "mistral",
    "qwen3_coder",
    "openai",
    "glm47",
    "gemma4",
    "deepseek_v31",
    "kimi_k2",
    "minimax_m2",
    "lfm2",
]
Quantization = Literal[
    "int8",
    "int4",
    "fp8",
    "bitsandbytes",
    "bitsandbytes-nf4",
    "bitsandbytes-fp4",
    "eetq",
    "gptq",
    "awq",
    "compressed-tensors",
    "exl2",
    "marlin",
]
