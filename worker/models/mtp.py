"""Multi-token prediction (MTP): a checkpoint's own extra layer, as the source of drafts.

At each position, the layer takes the decoder's final state and the next token, and predicts the token after that. It
has its own keys and values, in the same pages as the decoder's. For further drafts, it is run on its own output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from worker.kernels.batch import Chunk
from worker.kernels.interface import Kernels
from worker.kernels.operands import Norm
from worker.kernels.transfers import send
from worker.models.decoder import Decoder
from worker.models.forward_pass import ForwardPass
from worker.models.interface import Capacity, DraftRequest, ModelRunner
from worker.models.layers.block import load_layer
from worker.models.loader import Precision, Projection, WeightLoader
from worker.models.parameters import Parameters
from worker.models.slices import replicated
from worker.models.spec.model import ModelSpec
from worker.weights.reader import Weights

PREVIOUS_STATES = "previous states"


@dataclass(frozen=True)
class MtpParameters:
    spec: ModelSpec  # of a decoder that has just the extra layer
    decoder: Parameters
    embedding_norm: Norm
    state_norm: Norm
    projection: Projection  # of the two norms, side by side


def has_mtp(spec: ModelSpec, weights: Weights) -> bool:
    """Tell whether a checkpoint has the layer. Fine-tunes and quantized copies often leave it out."""
    return spec.mtp is not None and f"{spec.mtp.embedding_norm}.weight" in weights


def load_mtp(
    spec: ModelSpec, weights: Weights, kernels: Kernels, precision: Precision, main: Parameters
) -> MtpParameters:
    """Load the extra layer. It shares the embedding and the head with the `main` parameters."""
    assert spec.mtp
    mtp = spec.mtp
    names = replace(spec.names, layers=mtp.layers, first_layer=mtp.index)
    spec = replace(spec, names=names, mixers=(spec.attention_layers[-1],), mlps=spec.mlps[-1:], num_deepstack_layers=0)
    loader = WeightLoader(spec, weights, kernels, precision)
    return MtpParameters(
        spec=spec,
        decoder=replace(main, layers=[load_layer(loader, 0)], final_norm=loader.norm(mtp.final_norm)),
        embedding_norm=loader.norm(mtp.embedding_norm),
        state_norm=loader.norm(mtp.state_norm),
        projection=loader.projection(replicated(mtp.projection, spec.hidden_size, 2 * spec.hidden_size)),
    )


class _Predictor(Decoder):
    def __init__(self, parameters: MtpParameters, kernels: Kernels, capacity: Capacity) -> None:
        super().__init__(parameters.spec, parameters.decoder, kernels, capacity)
        self._mtp = parameters

    def _embed(self, run: ForwardPass, has_input_embeddings: bool) -> None:
        super()._embed(run, has_input_embeddings)
        size = self.spec.hidden_size
        both = run.buffer("embedding and state", 2 * size)
        self.kernels.norm(run.hidden, self._mtp.embedding_norm, both[:, :size])
        self.kernels.norm(run.buffer(PREVIOUS_STATES, size), self._mtp.state_norm, both[:, size:])
        self.kernels.linear(both, self._mtp.projection.linear, run.hidden)


class DecoderWithMtp(Decoder):
    """A step whose chunks have `state_rows` runs on the extra layer, so that shards get both kinds alike."""

    def __init__(
        self, spec: ModelSpec, parameters: Parameters, mtp: MtpParameters, kernels: Kernels, capacity: Capacity
    ) -> None:
        super().__init__(spec, parameters, kernels, capacity, keeps_all_states=True)
        self.predictor = _Predictor(mtp, kernels, capacity)
        self._last_states = self._all_states

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        if not chunks[0].state_rows:
            self._last_states = self._all_states
            return super().forward(chunks)
        rows = [row for chunk in chunks for row in chunk.state_rows]
        states = self._last_states()[send(torch.tensor(rows), self.kernels.device)]
        self.predictor.memory.rows(PREVIOUS_STATES, self.spec.hidden_size)[: len(rows)] = states
        self._last_states = self.predictor.final_states
        return self.predictor.forward(chunks)

    def _all_states(self) -> Tensor:
        return self.memory.rows("normed", self.spec.hidden_size)


def propose_drafts(runner: ModelRunner, requests: list[DraftRequest]) -> list[list[int]]:
    """Bring the extra layer's cache up to date for every request, and draft for those that want it."""
    drafts: list[list[int]] = [[] for _ in requests]
    chunks = {}
    for index, (chunk, first_row, next_tokens, _, num_drafts) in enumerate(requests):
        rows = range(first_row, first_row + len(next_tokens))
        chunks[index] = Chunk(next_tokens, chunk.start, chunk.pages, num_logits=min(1, num_drafts), state_rows=rows)

    while chunks:
        tokens = runner.forward(list(chunks.values())).argmax(dim=1).tolist()
        drafting = {index: chunk for index, chunk in chunks.items() if chunk.num_logits}
        chunks = {}
        for row, (index, chunk) in enumerate(drafting.items()):
            drafts[index].append(tokens[row])
            has_page = chunk.end < len(chunk.pages) * runner.capacity.page_size
            if has_page and len(drafts[index]) < requests[index].num_drafts:
                chunks[index] = Chunk([tokens[row]], chunk.end, chunk.pages, state_rows=range(row, row + 1))
    return drafts
