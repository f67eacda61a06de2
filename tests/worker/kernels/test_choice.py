import pytest
import torch

from common.errors import StartupError
from worker.kernels.choice import choose_device

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"


def fail_to_start_cuda(monkeypatch, message):
    def fail():
        raise RuntimeError(message)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)


def test_an_old_driver_is_named_with_the_one_that_is_needed(monkeypatch, caplog):
    fail_to_start_cuda(monkeypatch, TOO_OLD)
    assert choose_device(None).type == "cpu"
    assert "THE GPU IS NOT USED" in caplog.text
    assert "driver 580 or later" in caplog.text
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.cuda.init())
    with pytest.raises(StartupError, match=r"too old.*driver 580 or later"):
        choose_device("cuda")


@pytest.mark.parametrize("message", ["Found no NVIDIA driver on your system.", "No CUDA GPUs are available"])
def test_a_machine_without_a_gpu_gets_no_warning(monkeypatch, caplog, message):
    fail_to_start_cuda(monkeypatch, message)
    assert choose_device(None).type == "cpu"
    assert not caplog.records
