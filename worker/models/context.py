"""What a model may need to know of a sequence, beyond a chunk's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worker.kernels.batch import Chunk


class CrossAttentionInputs(NamedTuple):
    """The images of a model that reads them through cross-attention, as Mllama does."""

    states: Tensor  # [tiles, patches, hidden size]
    mask: Tensor  # [prompt tokens, images, tiles] which tiles each token attends to


@dataclass(frozen=True)
class MultimodalInputs:
    """A prompt's images, as the text model takes them."""

    embeddings: Sequence[tuple[int, Tensor]] = ()  # a position, and the embeddings that replace the tokens from there
    salts: Sequence[tuple[int, bytes]] = ()  # a position, and what else the prefix cache must match from there
    spans: Sequence[range] = ()  # positions that attend to each other both ways
    mrope_positions: Tensor | None = None  # [prompt tokens, 3] time, row and column
    filler_id: int | None = None  # stands in for the tokens that have embeddings, in a model that looks them up again
    cross_attention: CrossAttentionInputs | None = None

    def input_embeddings(self, start: int, end: int) -> list[tuple[int, Tensor]]:
        """Return the embeddings for the positions from `start` to `end`, each run with its offset from `start`."""
        input_embeddings = []
        for position, rows in self.embeddings:
            overlaps = position < end and start < position + len(rows)
            if overlaps:
                first = max(start, position)
                input_embeddings.append((first - start, rows[first - position : end - position]))
        return input_embeddings

    def add_to(self, chunk: Chunk) -> Chunk:
        """Return the chunk with its part of these inputs."""
        start = chunk.start
        end = chunk.end
        spans = [range(max(start, span.start), span.stop) for span in self.spans if start < span.stop <= end]
        input_embeddings = self.input_embeddings(start, end)
        tokens = list(chunk.tokens)
        if self.filler_id is not None:
            for first, rows in input_embeddings:
                tokens[first : first + len(rows)] = [self.filler_id] * len(rows)
        return chunk._replace(
            tokens=tokens,
            input_embeddings=input_embeddings,
            spans=spans,
            mrope_positions=self._mrope_between(start, end),
        )

    def _mrope_between(self, start: int, end: int) -> Tensor | None:
        """Return M-RoPE's positions for some tokens. Generated tokens count on from the prompt's last token."""
        if self.mrope_positions is None:
            return None
        prompt_length = len(self.mrope_positions)
        first_generated = self.mrope_positions[-1].max() + 1
        generated = first_generated + torch.arange(max(0, start - prompt_length), max(0, end - prompt_length))
        return torch.cat([self.mrope_positions[start:end], generated[:, None].expand(-1, 3)])


class SequenceContext(NamedTuple):
    """A chunk's whole sequence, for the transformers back end."""

    tokens: Sequence[int]  # all so far
    prompt_length: int
    state: dict[str, Any]  # for the model to use. It is emptied when the sequence gives up its pages
    mm_inputs: MultimodalInputs | None = None
