"""The memory that the KV cache leaves for draft heads and for images."""

import io
import json

import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoConfig

from common.generation import GenerationRequest
from tests.support.checkpoints import USUAL, VOCAB_SIZE
from tests.support.engines import load_all, load_engine
from tests.support.vision import drawing, file_of, save_seeing
from worker.loading import engine, reserves, transformers_backend
from worker.models.transformers.cache import size_in_bytes
from worker.models.transformers.probes import chunk_of, probe_sequence

FREE_BYTES = 2**20


def cache_pages(monkeypatch, free_bytes, folder, **settings):
    monkeypatch.setattr(engine, "free_memory_bytes", lambda: free_bytes)
    return load_engine(folder, kernels="reference", max_batch_total_tokens=None, **settings).model.capacity.num_pages


def test_the_cache_leaves_room_for_draft_heads(tiny, tmp_path, monkeypatch):
    size = USUAL["hidden_size"]
    heads = {
        "medusa_head.0.0.linear.weight": torch.ones(size, size),
        "medusa_head.0.1.weight": torch.ones(VOCAB_SIZE, size),
    }
    save_file(heads, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"medusa_num_heads": 1}))
    left_bytes = FREE_BYTES - sum(tensor.nbytes for tensor in heads.values())
    with_heads = cache_pages(monkeypatch, FREE_BYTES, tiny, draft_heads=str(tmp_path))
    assert with_heads == cache_pages(monkeypatch, left_bytes, tiny) < cache_pages(monkeypatch, FREE_BYTES, tiny)


def test_the_cache_leaves_room_for_a_vision_tower_s_work(tmp_path, monkeypatch):
    save_seeing(tmp_path, "qwen2_vl")
    expected = cache_pages(monkeypatch, FREE_BYTES // 2, tmp_path)

    def measure(encode, _device):
        assert len(encode(file_of(drawing())).embeddings)
        return FREE_BYTES // 2

    monkeypatch.setattr(engine, "vision_tower_bytes", measure)
    assert cache_pages(monkeypatch, FREE_BYTES, tmp_path) == expected


def test_a_tower_is_measured_on_the_largest_image_that_fits(monkeypatch, caplog):
    peaks = []
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: peaks.clear())
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: max(peaks))

    def encode(data):
        side = Image.open(io.BytesIO(data)).width
        peaks.append(100 + side)
        if side > 2048:
            raise torch.OutOfMemoryError("CUDA out of memory")

    assert reserves.vision_tower_bytes(encode, torch.device("cuda")) == 2048
    assert "An image of 4096 by 4096 pixels cannot be encoded: CUDA out of memory" in caplog.text


def test_mllama_s_batch_has_room_for_an_image_in_each_sequence(tmp_path, monkeypatch):
    save_seeing(tmp_path, "mllama")
    config = AutoConfig.from_pretrained(tmp_path)
    image_bytes = reserves.cross_attention_bytes(config, torch.float32)
    monkeypatch.setattr(engine, "free_memory_bytes", lambda: 16 * transformers_backend.CACHE_OVERHEAD * image_bytes)
    loaded = load_all(tmp_path, cache_memory_fraction=0.5, max_batch_total_tokens=None)
    runner = loaded.engine.model
    assert 1 < runner.capacity.max_sequences <= 4

    blind = probe_sequence(4)
    request = GenerationRequest([config.image_token_index, 5, 6, 7], 1, images=[file_of(drawing())])
    seeing = probe_sequence(4)._replace(mm_inputs=loaded.encode_images(request))
    for sequence in seeing, blind:
        runner.forward([chunk_of(sequence, 0, 4)])
    assert size_in_bytes(seeing.state) - size_in_bytes(blind.state) == image_bytes
