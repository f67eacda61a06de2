"""`tokenmill quantize`."""

import logging
import re
from pathlib import Path

import pytest
import torch

from cli.main import parse
from common.checkpoints.checkpoint import Checkpoint
from common.errors import StartupError
from common.settings import WorkerSettings
from tests.support.bare import source_of
from tests.support.checkpoints import CORPUS, oracle, save_tiny
from tests.support.engines import load_engine
from tests.support.families import VARIANTS
from tests.support.logits import worst_error
from tests.support.quantizers import WIDE, oracle_with, read_gptq
from tests.support.shards import in_shards
from tests.support.vision import save_seeing
from worker.loading.sources import open_model
from worker.quantizing.gptq import GptqConfig, round_matrix


@pytest.fixture(autouse=True)
def _keep_logging(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])


def quantize(base, out, *flags):
    run, arguments = parse(["quantize", str(base), str(out), "--samples", "8", "--length", "40", *map(str, flags)])
    run(arguments)
    return out


@pytest.mark.parametrize("act_order", [False, True])
def test_later_columns_make_up_for_the_error_of_earlier_ones(act_order):
    torch.manual_seed(0)
    x = torch.randn(4000, 300) * torch.rand(300) ** 4 @ torch.randn(300, 300)
    weight = torch.randn(50, 300)
    order = x.square().sum(0).argsort(descending=True) if act_order else torch.arange(300)

    def error(hessian):
        codes, scales, zeros, groups = round_matrix(weight, hessian, order, GptqConfig(group_size=160))
        return (x[2000:] @ ((codes - zeros[:, groups]) * scales[:, groups] - weight).T).square().mean()

    assert error(x[:2000].T @ x[:2000]) < 0.4 * error(torch.eye(300))


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("llama", "--groupsize 48 --act-order"),
        ("falcon-40b", "--groupsize 32 --sym"),
        ("gpt2", "--bits 8 --groupsize -1"),
    ],
)
def test_another_loader_reads_the_same_model(tmp_path, capsys, variant, flags):
    base = save_tiny(tmp_path / "base", **VARIANTS[variant] | ({"n_embd": 96} if variant == "gpt2" else WIDE))
    out = quantize(base, tmp_path / "out", *flags.split())
    assert re.search(r"Perplexity on 40 other tokens: [\d.]+ before, [\d.]+ after", capsys.readouterr().out)
    reference = oracle_with(base, read_gptq(out))
    ids = [*range(186)]
    assert worst_error(load_engine(out, dtype="float32", exact_arithmetic=True).model, reference, ids) < 0.05
    source = source_of(out)._replace(weights=open_model(Checkpoint.find(str(out)), WorkerSettings()))
    assert worst_error(in_shards(source, 3 if variant == "gpt2" else 2, exact_arithmetic=True), reference, ids) < 0.05


@pytest.mark.parametrize("variant", ["qwen3_moe-partly-dense", "gemma3_text", "olmo2", "bloom", "gptj", "opt"])
def test_other_families_from_a_file(tmp_path, variant):
    (tmp_path / "text").write_text(CORPUS * 3, encoding="utf-16")
    base = save_tiny(tmp_path / "base", **VARIANTS[variant])
    out = quantize(
        base, tmp_path / "out", "--bits", 8, "--groupsize", 16, "--act-order", "--calibration", tmp_path / "text"
    )
    assert 1e-3 < worst_error(load_engine(out).model, oracle(base), [*range(186)]) < 0.5


def test_a_model_whose_layers_take_further_image_embeddings(tmp_path):
    base = save_seeing(tmp_path / "base", "qwen3_vl")
    out = quantize(base, tmp_path / "out", "--bits", 8, "--groupsize", 16)
    assert 1e-3 < worst_error(load_engine(out).model, oracle(base), [*range(186)]) < 0.5


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "empty"), (b"\xff\xd8", "not text"), (b"A word", "only . tokens")]
)
def test_a_calibration_file_that_is_of_no_use(tiny, tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        quantize(tiny, tmp_path / "out", "--calibration", tmp_path / "text")
    assert not (tmp_path / "out").exists()


def test_an_empty_folder_is_filled_and_nothing_is_overwritten(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".unfinished").mkdir()  # as a run that was killed leaves it
    quantize(tiny, ".")
    assert [Path(name).exists() for name in ("quantize_config.json", ".unfinished")] == [True, False]
    with pytest.raises(StartupError, match="already there"):
        quantize(tiny, tiny)
