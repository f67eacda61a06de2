"""The installed command, and other programs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOKENMILL = str(Path(sys.executable).with_name("tokenmill"))


def fails(*arguments, **variables):
    result = subprocess.run(
        [TOKENMILL, *map(str, arguments)], capture_output=True, text=True, env=os.environ | variables
    )
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()


def program(*names):
    """The path of one of these, which scripts/get-test-programs installs. Without any, the test is skipped."""
    places = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(Path(sys.prefix, "tools", "bin"))])
    return next(filter(None, (shutil.which(name, path=places) for name in names)), None) or pytest.skip(
        f"needs {names[0]}"
    )
