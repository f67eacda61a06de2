"""Real agents finish a task with the scripted checkpoint, each set up by the manual's own lines."""

import base64
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support.commands import ROOT
from tests.support.reciting import ANSWER

INSTALLED = Path(sys.prefix) / "agents/node_modules"
CODEX_STAYS_LOCAL = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
"""
CLAUDE_STAYS_LOCAL = dict.fromkeys(["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"], "1")


def examples(language, api):
    manual = (ROOT / "docs/agents.md").read_text().replace("http://localhost:3000", api.url)
    return re.findall(rf"```{language}\n(.*?)```", manual, re.DOTALL)


def program(pattern):
    found = list(INSTALLED.glob(pattern))
    if not found:
        pytest.skip("scripts/get-test-programs has not installed this agent")
    return found[0]


def run(command, home, stdin="", **variables):
    """Run a program with an empty home and a clean environment."""
    variables |= {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    options = {"input": stdin, "capture_output": True, "text": True, "timeout": 240}
    done = subprocess.run(command, cwd=home, env=variables, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("number", range(3))
def test_the_sdks(agent_api, tmp_path, number):
    assert run([sys.executable, "-c", examples("python", agent_api)[number]], tmp_path) == f"{ANSWER}\n"


def test_codex(agent_api, tmp_path):
    (config,) = examples("toml", agent_api)
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_STAYS_LOCAL + config)
    codex = program("@openai/codex-*/vendor/*/*/codex")
    # Its sandbox does not start in a container. The script only echoes.
    output = run([codex, "exec", "--json", "--skip-git-repo-check", "--sandbox", "danger-full-access", "Go"], tmp_path)
    items = [event["item"] for event in map(json.loads, output.splitlines()) if event["type"] == "item.completed"]
    (executed,) = [item for item in items if item["type"] == "command_execution"]
    assert "mill-42" in executed["aggregated_output"]
    assert items[-1]["text"] == ANSWER


def claude_code(api, home, content, *options):
    """Run one turn of Claude Code, and return its steps."""
    (exports,) = examples("sh", api)
    variables = dict(re.findall(r"export (\w+)=(.*)", exports)) | CLAUDE_STAYS_LOCAL
    claude = program("@anthropic-ai/claude-code-*/claude")
    as_json = "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"
    turn = json.dumps({"type": "user", "message": {"role": "user", "content": content}})
    output = run([claude, "-p", *options, *as_json, "--allowedTools", "Bash"], home, f"{turn}\n", **variables)
    return list(map(json.loads, output.splitlines()))


def test_claude_code(agent_api, tmp_path):
    *steps, last = claude_code(agent_api, tmp_path, "Go")
    (result,) = [step["message"]["content"][0] for step in steps if step["type"] == "user"]
    assert (result["content"], last["result"]) == ("mill-42", ANSWER)
    assert last["usage"]["cache_read_input_tokens"] > 5000


def test_claude_code_compacts_when_its_history_overflows(agent_cluster, agent_api, tmp_path):
    claude_code(agent_api, tmp_path, "Go. " * 2500)
    usage = claude_code(agent_api, tmp_path, "Again", "--continue")[-1]["usage"]
    narrow = agent_cluster.api(max_total_tokens=usage["input_tokens"] + usage["cache_read_input_tokens"] + 100)
    *steps, last = claude_code(narrow, tmp_path, "More. " * 100, "--continue")
    assert "compact_boundary" in [step.get("subtype") for step in steps]
    assert last["result"] == ANSWER


@pytest.mark.parametrize(("type_", "media_type"), [("image", "image/png"), ("document", "application/pdf")])
def test_claude_code_goes_on_without_a_file_that_the_model_cannot_read(agent_api, tmp_path, type_, media_type):
    file = io.BytesIO()
    Image.new("RGB", (9, 9)).save(file, format=media_type.partition("/")[2])
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(file.getvalue()).decode()}
    content = [{"type": "text", "text": "Look"}, {"type": type_, "source": source}]
    *steps, last = claude_code(agent_api, tmp_path, content)
    assert "was removed" in json.dumps(steps)
    assert last["result"] == ANSWER
