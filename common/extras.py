"""Libraries that only some users need."""

import importlib
from typing import Any

from common.errors import StartupError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        mend = f"run `pip install '.[{extra}]'` in tokenmill's folder"
        raise StartupError(f"this needs {module}, from the `{extra}` extra: {mend}") from error
