"""Flags, variables and their reference page, all derived from the settings classes."""

import argparse
import json
import os
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from pydantic import Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from cli.config import read_config
from common.errors import StartupError
from common.settings import Settings

S = TypeVar("S", bound=Settings)

SECRET_SUFFIXES = ("_secret", "_key", "token")
SWITCH: dict[str, Any] = {"nargs": "?", "const": "true"}  # a flag that means true alone, but also takes a value
SHORT_FLAGS = {"port": ["-p"], "graceful_termination_timeout": ["-g"]}


class Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line."""

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}: see `{self.prog} --help`")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, settings: type[Settings], only: Collection[str] = ()) -> None:
    """Add a flag for each setting, or for those in `only`. A flag that is not given stays out of the namespace."""
    for title, fields in _groups(settings):
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            if not only or name in only:
                group.add_argument(flag(name), *SHORT_FLAGS.get(name, []), **_flag_options(name, field))


def _flag_options(name: str, field: FieldInfo) -> dict[str, Any]:
    options = {
        "action": "append" if isinstance(field.default, tuple) else "store",
        "default": argparse.SUPPRESS,
        "help": _help(field),
    }
    if field.annotation is bool:
        return options | SWITCH | {"metavar": "false"}
    last_word = name.rpartition("_")[2]
    return options | {"metavar": last_word.upper()}


def _help(field: FieldInfo) -> str:
    text = str(field.description)
    if default := _default(field):
        text += f" [{default}]"
    if choices := choices_of(field.annotation):
        text += f". One of {', '.join(choices)}"
    return text


def read_settings(settings: type[S], flags: Mapping[str, Any], config: Path | None = None) -> S:
    """Build the settings. A flag wins over its variable, and that over the file of --config."""
    variables = _read_variables(settings)
    values = {**variables, **flags}
    if config:
        values = read_config(config, settings, values)
    try:
        read = settings.model_validate(values)
    except ValidationError as error:
        sources = {name: f"the variable {name.upper()}=" for name in variables}
        sources |= {name: f"{flag(name)} " for name in flags}
        raise StartupError(_describe_mistake(error, sources, "--config")) from error
    for model_id, _ in read.models:
        try:
            read.for_model(model_id)
        except ValidationError as error:
            raise StartupError(_describe_mistake(error, {}, f"the settings of {model_id}")) from error
    return read


def _read_variables(settings: type[Settings]) -> dict[str, str]:
    """Return the text of each setting whose upper-case variable is set. The settings class parses that text."""
    from pydantic_settings import BaseSettings  # its import would slow `--help`

    fields: dict[str, Any] = {name: (str, Field("", alias=name.upper())) for name in settings.model_fields}
    variables_class = create_model("Variables", __base__=BaseSettings, **fields)
    variables = variables_class(_case_sensitive=True, _env_ignore_empty=True)
    return variables.model_dump(exclude_unset=True)


def _describe_mistake(error: ValidationError, sources: Mapping[str, str], elsewhere: str) -> str:
    """Word the first problem, naming where its setting came from."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not problem["loc"]:  # a check of several settings, whose message names them
        return message
    name = str(problem["loc"][0])
    source = sources.get(name, f"in {elsewhere}, {name} = ")
    shown = "..." if name.endswith(SECRET_SUFFIXES) else problem["input"]
    return f"{source}{shown} is wrong: {message}"


def as_variables(settings: Settings) -> dict[str, str]:
    """Write settings as variables for a child process. Unlike flags, they do not show a password to other users."""
    values = settings.model_dump(mode="json", exclude_none=True).items()
    return {name.upper(): value if isinstance(value, str) else json.dumps(value) for name, value in values}


def reference_page(settings: type[Settings]) -> str:
    """Write docs/settings.md."""
    lines = [
        "# Settings",
        "",
        "Each flag is also a variable: `--model-id` is `MODEL_ID`. The flag wins. `tokenmill api` and",
        "`tokenmill worker` take the common flags and their own; `tokenmill serve` takes all. A flag that takes",
        "several values is repeated, and its variable has commas between them. `API_KEY` is one key, or a JSON list.",
        "[`--config FILE`](deployment.md#a-config-file) holds any of them, also for single models.",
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
    """Yield each settings class's title, which is its docstring, and the fields that it declares."""
    for cls in reversed(settings.__mro__):
        if issubclass(cls, Settings):
            names = [name for name in cls.__annotations__ if name in cls.model_fields]
            yield str(cls.__doc__), {name: cls.model_fields[name] for name in names}


def choices_of(annotation: Any) -> list[str]:
    """List the values of the `Literal`s in a type."""
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices_of(part)]


def _default(field: FieldInfo) -> str:
    if field.default is None or field.default_factory:
        return ""
    if isinstance(field.default, bool):
        return "on" if field.default else ""
    if isinstance(field.default, tuple):
        return ", ".join(field.default)
    return str(field.default)


def configure_libraries(settings: Settings) -> None:
    """Set the variables that libraries read on import. Call it before they are imported."""
    if settings.huggingface_hub_cache:
        os.environ["HF_HUB_CACHE"] = str(settings.huggingface_hub_cache)
    if settings.json_output:
        os.environ["TQDM_DISABLE"] = "1"
    if settings.json_output or not sys.stderr.isatty():  # the Hub's client would draw its bars into a log
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def number(kind: type[float], least: float, most: float = 1e9) -> Callable[[str], float]:
    """Make an argparse type for an int or a float within a range."""

    def parse(text: str) -> float:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most:,.0f}")
        return kind(text)

    return parse
