"""What is installed."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest

from common.errors import StartupError
from common.system.extras import import_extra
from tests.support.commands import ROOT, TOKENMILL

PACKAGES = "api", "cli", "common", "worker"
# Libraries look for these by themselves.
USED_BY_OTHERS = {"httptools", "python-multipart", "sentencepiece", "tiktoken"}


def test_the_wheel_has_every_file(tmp_path):
    for name in *PACKAGES, "pyproject.toml", "README.md":
        (shutil.copytree if name in PACKAGES else shutil.copy)(ROOT / name, tmp_path / name)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    files = (
        path for name in PACKAGES for path in (ROOT / name).rglob("[!.]*") if path.is_file() and path.suffix != ".pyc"
    )
    assert {str(path.relative_to(ROOT)) for path in files} <= {
        *zipfile.ZipFile(next(tmp_path.glob("dist/*"))).namelist()
    }


def top_level_imports(path):
    modules = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            modules.append(node.module)
        elif isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
    return {module.partition(".")[0] for module in modules}


def test_each_dependency_is_used():
    imported = set()
    for name in PACKAGES:
        for path in (ROOT / name).rglob("*.py"):
            imported |= top_level_imports(path)
    owners = metadata.packages_distributions()
    used = {owner.lower().replace("_", "-") for module in imported for owner in owners.get(module, ())}
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", line)[0].replace("_", "-") for line in declared} - used == USED_BY_OTHERS


def test_a_missing_extra_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(StartupError, match=re.escape("pip install 'tokenmill[peft]'")):
        import_extra("peft", "peft")


def test_bash_completes_commands_flags_choices_and_files():
    script = f"""eval "$({TOKENMILL} completion bash)"
    COMP_WORDS=(tokenmill sta); COMP_CWORD=1; _shtab_tokenmill; echo $COMPREPLY
    COMP_WORDS=(tokenmill serve --lora); COMP_CWORD=2; _shtab_tokenmill; echo $COMPREPLY
    COMP_WORDS=(tokenmill serve --dtype bf); COMP_CWORD=3; _shtab_tokenmill; echo $COMPREPLY
    COMP_WORDS=(tokenmill batch READ); COMP_CWORD=2; _shtab_tokenmill; echo $COMPREPLY"""
    words = subprocess.check_output(["bash", "-c", script], text=True, cwd=ROOT).split()
    assert words == ["status", "--lora-adapters", "bfloat16", "README.md"]


def test_help_imports_nothing_that_is_slow():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", TOKENMILL, "serve", "--help"], capture_output=True, text=True
    )
    assert "Worker:" in result.stdout
    assert not re.findall(
        r"\| +(?:torch|transformers|fastapi|redis|numpy|huggingface_hub|pydantic_settings)$",
        result.stderr,
        re.MULTILINE,
    )


def test_the_manual_s_links_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\((?!http|URL)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ], (page.name, anchor)
