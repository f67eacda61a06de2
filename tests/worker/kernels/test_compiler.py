import os
import subprocess
import sys

COMPILE = "from worker.kernels.cpu.team import Team; Team(1)"


def test_only_the_first_start_compiles(tmp_path):
    def start():
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
        return subprocess.run([sys.executable, "-c", COMPILE], env=variables, capture_output=True, text=True).stdout

    assert f"data saved to '{tmp_path}" in start()
    second = start()
    assert "data loaded" in second
    assert "data saved" not in second
