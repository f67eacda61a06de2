"""Copies whole pages and states out of a model's cache, and back in. The layout within a page does not matter."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from worker.kernels.memory import reserve
from worker.kernels.transfers import send
from worker.models.cache import CacheKind
from worker.models.decoder import Decoder
from worker.models.mtp import DecoderWithMtp

WORD = torch.int32  # pages are copied as these, whatever they hold. Single bytes would be slower


class CachePools(Protocol):
    """A model's cache, by the pool that numbers its pages. A state counts as a page here.

    Copies are queued on the device like a forward pass, so they see all earlier steps and wait for none.
    """

    device: torch.device
    layout: list[str]  # describes each layer's page

    def page_words(self, kind: CacheKind) -> int:
        """Return the size of one page over all layers of a pool. It is 0 if the model has no such layers."""

    def gather(self, kind: CacheKind, pages: Sequence[int]) -> Tensor:
        """Return a flat copy of some pages, on the device."""

    def scatter(self, kind: CacheKind, pages: Sequence[int], words: Tensor) -> None:
        """Write what `gather` gave to some pages. If it has more than those, its first pages are left out."""


class LocalPools:
    """The `CachePools` of one process."""

    def __init__(self, caches: Iterable[tuple[CacheKind, Tensor]], device: torch.device) -> None:
        self.device = device
        self.layout: list[str] = []
        self._layers: dict[CacheKind, list[Tensor]] = {kind: [] for kind in CacheKind}
        for kind, cache in caches:
            self.layout.append(f"{kind.name} {cache.dtype} {tuple(cache.shape[1:])}")
            self._layers[kind].append(cache.flatten(1).view(WORD))

    def page_words(self, kind: CacheKind) -> int:
        return sum(layer.shape[1] for layer in self._layers[kind])

    def gather(self, kind: CacheKind, pages: Sequence[int]) -> Tensor:
        rows = send(torch.tensor(pages), self.device)
        # In huge pages: on a CPU, faulting small ones in takes longer than the copy.
        words = reserve((len(pages) * self.page_words(kind),), WORD, self.device)
        for layer, copy in self._by_layer(kind, words):
            torch.index_select(layer, 0, rows, out=copy)
        return words

    def scatter(self, kind: CacheKind, pages: Sequence[int], words: Tensor) -> None:
        rows = send(torch.tensor(pages), self.device)
        for layer, copy in self._by_layer(kind, words):
            layer.index_copy_(0, rows, copy[-len(pages) :])

    def _by_layer(self, kind: CacheKind, words: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair each layer with its part of a flat copy, as `[pages, words]`."""
        layers = self._layers[kind]
        num_pages = len(words) // self.page_words(kind)
        copies = words.split([num_pages * layer.shape[1] for layer in layers])
        return [(layer, copy.view(num_pages, -1)) for layer, copy in zip(layers, copies, strict=True)]


def pools_of(decoder: Decoder) -> LocalPools:
    """Return the pools of one shard. The layer for multi-token prediction has its pages in them too."""
    decoders = [decoder, decoder.predictor] if isinstance(decoder, DecoderWithMtp) else [decoder]
    caches = []
    for each in decoders:
        for layer_cache, tensor in each.memory.caches.items():
            is_in_main_pool = layer_cache.kind is CacheKind.WINDOW and not decoder.capacity.num_window_pages
            caches.append((CacheKind.PAGES if is_in_main_pool else layer_cache.kind, tensor))
    return LocalPools(caches, decoder.kernels.device)
