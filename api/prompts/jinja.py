"""Runs chat templates in Jinja's sandbox, with the names and settings that transformers gives them.

It differs from transformers' in two ways. The usual lookups skip the sandbox's checks, which take most of a long
chat's time. And they are counted, since some templates take time with the square of the number of messages.
"""

import json
import re
import threading
from collections.abc import Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

DICT_ATTRIBUTES = frozenset(dir(dict))
HARMLESS_ATTRIBUTES = {
    dict: {"get", "items", "keys", "values"},
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace", "lower", "upper"},
    LoopContext: {"index", "index0", "first", "last", "previtem", "nextitem"},
}
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")  # it only marks text, for training


class OutOfSteps(BaseException):
    """Not an `Exception`, which some of Jinja's tests and filters swallow."""


class _Namespace(Namespace):
    """A template's `namespace()`. Only the sandbox's lookups read it, so its names are no real attributes."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.values = dict(*args, **kwargs)

    def __setitem__(self, name: str, value: Any) -> None:
        self.values[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.values!r}>"


class _Dict:
    """A template's `dict`. The real class would let it call methods that change its arguments."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_raise, strftime_now=_now, namespace=_Namespace, dict=_Dict())
        self.thread = threading.local()

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._step()
        kind = type(obj)
        if kind is _Namespace:
            return self._entry(obj.values, attribute)
        if kind is dict and attribute not in DICT_ATTRIBUTES:
            return self._entry(obj, attribute)
        if attribute in HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._step()
        kind = type(obj)
        if kind is _Namespace:
            return self._entry(obj.values, argument)
        if kind is dict and type(argument) is str and argument not in DICT_ATTRIBUTES:
            return self._entry(obj, argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step()
        if type(function) is not BuiltinMethodType:
            return super().call(context, function, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return function(*args, **kwargs)

    def _entry(self, values: dict[str, Any], name: str) -> Any:
        return values[name] if name in values else self.undefined(obj=values, name=name)

    def _step(self) -> None:
        thread = self.thread
        thread.steps_left -= 1
        if thread.steps_left < 0:
            raise OutOfSteps


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


_SANDBOX = _Sandbox()


def compile_template(source: str) -> Template:
    _SANDBOX.thread.steps_left = len(source)  # Jinja works out constant lookups as it compiles
    return _SANDBOX.from_string(GENERATION_TAG.sub(r"\1with\2", source))


def run(template: Template, variables: Mapping[str, Any], max_steps: int) -> str:
    """Render a template, or raise OutOfSteps. Unlike a timeout, a count gives the same answer under any load."""
    _SANDBOX.thread.steps_left = max_steps
    return template.render(variables)
