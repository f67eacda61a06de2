"""Real agents finish a task with the scripted checkpoint, each set up by the manual's own lines."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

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


def run(command, home, **variables):
    """Run a program with an empty home and a clean environment."""
    variables |= {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 240}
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


def test_claude_code(agent_api, tmp_path):
    (exports,) = examples("sh", agent_api)
    variables = dict(re.findall(r"export (\w+)=(.*)", exports)) | CLAUDE_STAYS_LOCAL
    claude = program("@anthropic-ai/claude-code-*/claude")
    command = [claude, "-p", "Go", "--allowedTools", "Bash", "--output-format", "stream-json", "--verbose"]
    *steps, last = map(json.loads, run(command, tmp_path, **variables).splitlines())
    (result,) = [step["message"]["content"][0] for step in steps if step["type"] == "user"]
    assert (result["content"], last["result"]) == ("mill-42", ANSWER)
    assert last["usage"]["cache_read_input_tokens"] > 5000
