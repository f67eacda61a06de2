"""Flags, variables and their reference page, all derived from the settings classes."""

import argparse
import json
import os
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, NoReturn, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from common.errors import StartupError
from common.settings import Settings

S = TypeVar("S", bound=Settings)

SECRETS = ("_secret", "_key", "token")
SWITCH: dict[str, Any] = {"nargs": "?", "const": "true"}
SHORT_FLAGS = {"port": ["-p"], "graceful_termination_timeout": ["-g"]}


class Parser(argparse.ArgumentParser):
    """Tells a mistake in one line."""

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}: see `{self.prog} --help`")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, settings: type[Settings], only: Collection[str] = ()) -> None:
    for title, fields in _groups(settings):
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            if only and name not in only:
                continue
            default = f" [{_default(field)}]" if _default(field) else ""
            choices = choices_of(field.annotation)
            group.add_argument(
                flag(name),
                *SHORT_FLAGS.get(name, []),
                action="append" if isinstance(field.default, tuple) else "store",
                default=argparse.SUPPRESS,
                metavar="false" if field.annotation is bool else name.rpartition("_")[2].upper(),
                **SWITCH if field.annotation is bool else {},
                help=f"{field.description}{default}" + f". One of {', '.join(choices)}" * bool(choices),
            )


def read_settings(settings: type[S], flags: Mapping[str, Any]) -> S:
    """A flag wins over its variable. pydantic-settings could read those, but its import slows `--help`."""
    variables = {name: value for name in settings.model_fields if (value := os.environ.get(name.upper()))}
    try:
        return settings.model_validate({**variables, **flags})
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not problem["loc"]:
            raise StartupError(message) from error
        name = str(problem["loc"][0])
        source = f"{flag(name)} " if name in flags else f"the variable {name.upper()}="
        shown = "..." if name.endswith(SECRETS) else problem["input"]
        raise StartupError(f"{source}{shown} is wrong: {message}") from error


def as_variables(settings: Settings) -> dict[str, str]:
    """For a child process: unlike flags, these do not show a password to every user of the machine."""
    values = settings.model_dump(mode="json", exclude_none=True).items()
    return {name.upper(): value if isinstance(value, str) else json.dumps(value) for name, value in values}


def reference_page(settings: type[Settings]) -> str:
    lines = [
        "# Settings",
        "",
        "Each flag is also a variable: `--model-id` is `MODEL_ID`. The flag wins. `tokenmill api` and",
        "`tokenmill worker` take the common flags and their own; `tokenmill serve` takes all. A flag that takes",
        "several values is repeated, and its variable has commas between them.",
        "",
        "<!-- Written by `make docs` from common/settings.py. -->",
        "",
    ]
    for title, fields in _groups(settings):
        lines += [f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for name, field in fields.items():
            choices = ", ".join(f"`{choice}`" for choice in choices_of(field.annotation))
            meaning = f"{choices}. {field.description}" if choices else field.description
            lines.append(f"| `{flag(name)}` | {_default(field)} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def _groups(settings: type[Settings]) -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    """Each class's own fields, under its docstring."""
    for cls in reversed(settings.__mro__):
        if issubclass(cls, Settings):
            names = [name for name in cls.__annotations__ if name in cls.model_fields]
            yield str(cls.__doc__), {name: cls.model_fields[name] for name in names}


def choices_of(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices_of(part)]


def _default(field: FieldInfo) -> str:
    if field.default is None or field.default_factory:
        return ""
    if isinstance(field.default, bool):
        return "on" if field.default else ""
    return ", ".join(field.default) if isinstance(field.default, tuple) else str(field.default)


def apply(settings: Settings) -> None:
    """What must be settled before a role's libraries are imported."""
    if settings.huggingface_hub_cache:
        os.environ["HF_HUB_CACHE"] = str(settings.huggingface_hub_cache)
    if settings.json_output:
        os.environ["TQDM_DISABLE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def number(kind: type[float], least: float, most: float = 1e9) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most:,.0f}")
        return kind(text)

    return parse
