import subprocess
import sys
from pathlib import Path


def test_no_request_that_schemathesis_thinks_of_gets_a_5xx_or_an_undocumented_reply(cluster, tmp_path):
    cluster.worker()
    api = cluster.api(max_total_tokens=96, max_client_batch_size=4)
    checks = "not_a_server_error,response_schema_conformance,status_code_conformance"
    options = "--seed", "1", "--max-examples", "15", "--phases", "examples,fuzzing", "--checks", checks
    options += "--generation-database", "none", "--suppress-health-check", "all"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/api-doc/openapi.json", *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-6000:]
    assert "Traceback" not in api.log
