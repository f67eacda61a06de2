"""Runs a transformers module on our paged KV cache, through that library's attention interface.

The module gets a step's tokens as one flat row with their positions, and no cache or mask. Only attention mixes
tokens, so only attention needs to know where each sequence begins.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from worker.kernels.batch import Chunk, ForwardBatch
from worker.kernels.batch_buffers import BatchBuffers
from worker.kernels.interface import Kernels
from worker.kernels.operands import AttentionConfig
from worker.models.cache import CacheKind, LayerCache
from worker.models.interface import Capacity, Placement
from worker.models.transformers.tracing import attention_implementation

PAGED = "tokenmill_paged"  # no mask function has this name, so transformers builds no mask


def layer_caches(layers: Sequence[AttentionConfig], kernels: Kernels) -> list[LayerCache]:
    """Describe a page of each layer. Sliding-window layers keep all their pages too."""
    return [LayerCache(CacheKind.PAGES, kernels.page_shape(heads), kernels.cache_dtype) for heads in layers]


class PagedRunner:
    """Computes a whole step, with its prefills and its decodes, in one forward pass of the module."""

    runs_ahead = False
    sampled_ids: Tensor | None = None

    def __init__(
        self, module: Any, layers: Sequence[AttentionConfig], kernels: Kernels, vocab_size: int, capacity: Capacity
    ) -> None:
        self.module = module
        self.capacity = capacity
        self.vocab_size = vocab_size
        self.placement = Placement("transformers", kernels.device, kernels.name, dtype=kernels.dtype)
        self._kernels = kernels
        self._num_attention_calls = 0
        self.progress: Callable[[], object] = lambda: (self._num_attention_calls, kernels.progress())

        caches = [cache.allocate(capacity, kernels.device) for cache in layer_caches(layers, kernels)]
        self.layers = list(zip(layers, caches, strict=True))
        max_pages = capacity.pages_for(capacity.max_length)
        self._batch_buffers = BatchBuffers(capacity.max_step_tokens, capacity.max_sequences, max_pages, kernels.device)

    @torch.no_grad()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        device = self._kernels.device
        if device.type == "cuda":  # Triton launches on the calling thread's current device
            torch.cuda.set_device(device)
        batch = self._batch_buffers.fill(chunks)
        with attention_implementation(self.module, PAGED):
            output = self.module(
                input_ids=batch.tokens.long()[None],
                position_ids=batch.positions.long()[None],
                logits_to_keep=batch.logit_rows.long(),
                use_cache=False,
                return_dict=True,
                attend=partial(self._attend, batch, iter(self.layers)),
            )
        logits: Tensor = output.logits[0]
        return logits

    def _attend(
        self, batch: ForwardBatch, layers: Iterator[tuple[AttentionConfig, Tensor]], *query_key_value: Tensor
    ) -> Tensor:
        """Cache the next layer's keys and values, and attend.

        The inputs are `[1, heads, tokens, size]`, and the result is `[1, tokens, heads, size]`.
        """
        kernels = self._kernels
        heads, cache = next(layers)  # by the order of the calls, since a module may attend more than once
        num_tokens, _ = batch.shape
        by_token = torch.cat([part.transpose(1, 2) for part in query_key_value], dim=2)
        qkv = by_token.reshape(num_tokens, sum(heads.widths)).to(kernels.dtype).contiguous()
        attended = qkv.new_empty(num_tokens, heads.widths[0])

        def operations() -> None:
            kernels.rotate_and_cache(qkv, heads, None, batch, cache)  # the module has applied its own RoPE
            kernels.attend(qkv, heads, batch, cache, attended)

        kernels.run_once(operations)
        self._num_attention_calls += 1
        return attended.view(1, num_tokens, -1, heads.size).to(by_token.dtype)


def _paged_attention(
    _: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, attend: Any, **options: Any
) -> tuple[Tensor, None]:
    """Hand over to the runner, which has the `options` from the trace."""
    return attend(query, key, value), None


AttentionInterface.register(PAGED, _paged_attention)
