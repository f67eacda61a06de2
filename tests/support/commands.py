"""The installed command."""

import os
import subprocess
import sys
from pathlib import Path

TOKENMILL = str(Path(sys.executable).with_name("tokenmill"))


def fails(*arguments, **variables):
    result = subprocess.run(
        [TOKENMILL, *map(str, arguments)], capture_output=True, text=True, env=os.environ | variables
    )
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()
