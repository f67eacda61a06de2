"""Runs an embedder or a classifier that has no spec on transformers' modules, as a padded batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.errors import first_line
from worker.kernels.batch import Chunk
from worker.models.interface import Capacity, ChunkFailed, Placement


class EncoderRunner:
    """A `ModelRunner` whose chunks are whole inputs. It gives their final states, or a classifier's row of logits."""

    runs_ahead = False
    sampled_ids: Tensor | None = None

    def __init__(self, module: Any, capacity: Capacity, is_classifier: bool) -> None:
        self.capacity = capacity
        self.vocab_size = module.config.get_text_config().vocab_size
        self.placement = Placement("transformers", module.device, "torch", dtype=module.dtype)
        self._module = module
        self._is_classifier = is_classifier
        self._padding_id = getattr(module.config, "pad_token_id", None)
        self._num_calls = 0
        self.progress: Callable[[], object] = lambda: self._num_calls
        for part in module.modules():
            part.register_forward_hook(self._count_call)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        # Without a padding token, a decoder's classifier could not find each input's end.
        batches = [[chunk] for chunk in chunks] if self._padding_id is None else [list(chunks)]
        try:
            return torch.cat([self._run(batch) for batch in batches])
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            if len(chunks) == 1:
                raise ChunkFailed(0, f"the model failed: {first_line(error)}") from error
        return torch.cat([self._run_alone(index, chunk) for index, chunk in enumerate(chunks)])

    def _run_alone(self, index: int, chunk: Chunk) -> Tensor:
        try:
            return self.forward([chunk])
        except ChunkFailed as error:
            raise ChunkFailed(index, str(error)) from error

    def _run(self, chunks: Sequence[Chunk]) -> Tensor:
        tokens = [torch.tensor(chunk.tokens) for chunk in chunks]
        ids = pad_sequence(tokens, batch_first=True, padding_value=self._padding_id or 0)
        positions = torch.arange(ids.shape[1])
        lengths = torch.tensor([[chunk.end] for chunk in chunks])
        inputs = {"input_ids": ids, "attention_mask": (positions < lengths).long()}
        if any(chunk.second_segment for chunk in chunks):
            starts = torch.tensor([[chunk.second_segment or chunk.end] for chunk in chunks])
            inputs["token_type_ids"] = (positions >= starts).long()

        output = self._module(**{name: value.to(self.placement.device) for name, value in inputs.items()})
        if self._is_classifier:
            logits: Tensor = output.logits
            return logits
        rows = zip(output.last_hidden_state, chunks, strict=True)
        return torch.cat([states[chunk.end - chunk.num_logits : chunk.end] for states, chunk in rows])

    def _count_call(self, *_: object) -> None:
        self._num_calls += 1
