import os
import subprocess
import sys

COMPILE = "from worker.kernels.cpu.team import Team; Team(1)"


def test_of_two_that_start_together_one_compiles_and_the_other_loads(tmp_path):
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-c", COMPILE]
    starts = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [start.communicate()[0] for start in starts]
    assert {(f"data saved to '{tmp_path}" in output, "data loaded" in output) for output in outputs} == {
        (True, False),
        (False, True),
    }
