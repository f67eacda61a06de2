"""The installed command, and other programs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ACL = re.search(r"^ACL SETUSER [^`]*", (ROOT / "docs/deployment.md").read_text(), re.MULTILINE)[0].split()
TOKENMILL = str(Path(sys.executable).with_name("tokenmill"))


def fails(*arguments, **variables):
    """Run the command, check that it is refused without a traceback, and return the lines of its error."""
    result = subprocess.run(
        [TOKENMILL, *map(str, arguments)], capture_output=True, text=True, env=os.environ | variables
    )
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()


def program(*names):
    """Return the path of the first of these that is installed, or skip the test. See scripts/get-test-programs."""
    places = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(Path(sys.prefix, "tools", "bin"))])
    for name in names:
        if path := shutil.which(name, path=places):
            return path
    return pytest.skip(f"needs {names[0]}")
