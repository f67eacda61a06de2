"""The transformer that every family runs on. An encoder is one whose tokens attend both ways, and that has no head.

Start at `Decoder._forward`. Families differ only in their spec and their parameters.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from common.errors import StartupError, first_line
from worker.kernels.batch import Chunk, ForwardBatch
from worker.kernels.batch_buffers import BatchBuffers
from worker.kernels.interface import Kernels
from worker.kernels.memory import reserve
from worker.kernels.operands import Norm
from worker.kernels.transfers import send
from worker.models.adapters import LoraBatch, StackedLora, check_adapters, check_shapes, with_adapter
from worker.models.forward_pass import DecoderMemory, ForwardPass
from worker.models.interface import Capacity, Placement
from worker.models.layers.block import Block
from worker.models.parameters import Parameters
from worker.models.spec.model import ModelSpec
from worker.models.split import VocabSplit
from worker.weights.lora import Adapter


class Decoder:
    """One shard of a model, which is usually all of it. All shards must be given the same steps."""

    def __init__(
        self,
        spec: ModelSpec,
        parameters: Parameters,
        kernels: Kernels,
        capacity: Capacity,
        keeps_all_states: bool = False,
    ) -> None:
        """With `keeps_all_states`, every token gets a final state, and not only those that want logits."""
        device = kernels.device
        self.spec = spec
        self.parameters = parameters
        self.kernels = kernels
        self.capacity = capacity
        self.vocab_size = spec.vocab_size
        self.runs_ahead = device.type != "cpu"
        self.placement = Placement("decoder", device, kernels.name, kernels.shard.count, kernels.dtype)
        self.progress = kernels.progress
        self.graph_sizes = [size for size in kernels.graph_sizes if size <= capacity.max_sequences]
        # One that has no pages yet is only there to measure memory, and must leave no graphs behind.
        max_tokens = min(capacity.max_step_tokens, capacity.max_sequences * capacity.max_length)
        self.padded_sizes = [size for size in kernels.padded_sizes if size <= max_tokens and capacity.num_pages]
        self.sampled_ids: Tensor | None = reserve((capacity.max_sequences,), torch.int32, device)
        self.memory = DecoderMemory(spec, parameters.caches, parameters.projections, kernels, capacity)

        self._blocks = [block for layer in parameters.layers for block in layer.blocks]
        mixers = [block for block in self._blocks if block.is_mixer]
        self._last_mixer = mixers[-1] if mixers and not keeps_all_states else None
        deepstack_layers = parameters.layers[: spec.num_deepstack_layers]
        self._deepstack_levels = {layer.blocks[-1]: level for level, layer in enumerate(deepstack_layers, start=1)}
        self._vocab = VocabSplit(spec.vocab_size, kernels.shard)
        if spec.has_head:
            self._logits = reserve((capacity.max_logits, self._vocab.padded_size), kernels.dtype, device)
        else:  # any token's final state may be wanted
            self._logits = reserve((capacity.max_step_tokens, spec.hidden_size), kernels.dtype, device)

        window_pages = [capacity.num_window_pages] if capacity.num_window_pages else []
        self._padding = Chunk([0], start=0, pages=[capacity.num_pages], window_pages=window_pages)
        max_pages = capacity.pages_for(capacity.max_length)
        self._batch_buffers = BatchBuffers(
            capacity.max_step_tokens, capacity.max_sequences, max_pages, device, [capacity.num_pages, *window_pages]
        )

        # The kernels know a recorded pass by its function, so the same options must give the same function.
        self._passes: dict[tuple[bool, int], Callable[[ForwardBatch], None]] = {}

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Write the step's inputs to their buffers, run or replay `_forward`, and return the logits."""
        kernels = self.kernels
        lora_batch = self.memory.lora_batch
        is_sharded = kernels.shard.count > 1
        num_logits = sum(chunk.num_logits for chunk in chunks)
        has_input_embeddings = any(chunk.input_embeddings for chunk in chunks)
        num_padded_tokens = 0
        if self.graph_sizes and not has_input_embeddings:
            chunks, num_padded_tokens = self._pad_for_cuda_graphs(chunks, num_logits)
        if is_sharded:
            chunks = self._vocab.with_local_token_ids(chunks)

        self._batch = self._batch_buffers.fill(chunks, num_padded_tokens)
        if len(self._batch.fed_rows):
            self._feed_sampled_tokens(self._batch)
        self.memory.positions.fill(self._batch)
        num_lora_blocks = lora_batch.fill(chunks) if lora_batch else 0
        options = has_input_embeddings, num_lora_blocks
        if options not in self._passes:
            self._passes[options] = partial(self._forward, *options)
        kernels.run(self._passes[options], self._batch)

        logits = self._logits[:num_logits]
        if not self.spec.has_head:
            return logits
        if is_sharded:
            logits = self._vocab.gather_logits(logits)
        if self.spec.logit_scale != 1:
            logits.mul_(self.spec.logit_scale)
        if softcap := self.spec.logit_softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        return logits

    def _forward(self, has_input_embeddings: bool, num_lora_blocks: int, batch: ForwardBatch) -> None:
        """Compute the logits of a batch. For most families, that is:

            hidden = embed(tokens)
            for each layer:
                hidden += attention(norm(hidden))
                hidden += mlp(norm(hidden))
            logits = head(norm(hidden))

        Each line in the loop is a block. Kernels may fuse a residual addition with the norm after it, so `_add` also
        applies the next block's norm, and returns that block's input `x`.
        """
        _, num_logits = batch.shape
        run = ForwardPass(self.kernels, batch, self.memory, self.spec.hidden_size, num_lora_blocks)
        first_norm, *next_norms = [block.norm for block in self._blocks] + [self.parameters.final_norm]

        self._embed(run, has_input_embeddings)
        x = run.norm(run.hidden, first_norm, "normed")
        for block, next_norm in zip(self._blocks, next_norms, strict=True):
            y = block.branch.forward(run, x)

            # After the last mixer the caches are complete, and only the tokens that want logits go on.
            if block is self._last_mixer and not batch.is_padded:
                if num_logits == 0:
                    return
                y = run.keep_only_logit_rows(y)

            if block.is_mixer and self.spec.parallel_residual:
                x = run.norm(run.hidden, next_norm, "normed")
                self._add(run, block, y, next_norm=None)
            else:
                x = self._add(run, block, y, next_norm)

            if has_input_embeddings and (level := self._deepstack_levels.get(block)):
                self.kernels.call(partial(self._insert_embeddings, run.hidden, level))
                x = run.norm(run.hidden, next_norm, "normed")

        if self._keeps_all_rows(batch):
            run.with_sequences(partial(self._select_and_apply_head, x))
        else:
            self._apply_head(x)

    def _keeps_all_rows(self, batch: ForwardBatch) -> bool:
        return batch.is_padded or not self._last_mixer

    def _select_and_apply_head(self, states: Tensor, batch: ForwardBatch) -> None:
        if num_logits := len(batch.logit_rows):
            selected = self.memory.rows("selected", self.spec.hidden_size)[:num_logits]
            self.kernels.select(states, batch.logit_rows, selected)
            self._apply_head(selected)

    def _apply_head(self, states: Tensor) -> None:
        logits = self._logits[: len(states)]
        if head := self.parameters.head:
            self.kernels.linear(states, head, logits)
        else:
            self.kernels.scale(states, 1.0, logits)

    def _feed_sampled_tokens(self, batch: ForwardBatch) -> None:
        """Put in the tokens that were sampled on the device, and that the host has not read yet."""
        assert self.sampled_ids is not None
        ids = self.sampled_ids.index_select(0, batch.sampled_rows)
        batch.tokens[batch.fed_rows] = self._vocab.share_as_local_ids(ids) if self.kernels.shard.count > 1 else ids

    def _embed(self, run: ForwardPass, has_input_embeddings: bool) -> None:
        """Write the tokens' embeddings to `hidden`."""
        kernels = self.kernels
        parameters = self.parameters
        hidden = run.hidden
        kernels.embed(run.batch.tokens, parameters.embedding, hidden)
        kernels.all_reduce(hidden)  # a shard has zeros for the tokens of the other shards
        if self.spec.embedding_scale != 1:
            kernels.scale(hidden, self.spec.embedding_scale, hidden)
        if has_input_embeddings:
            kernels.call(partial(self._insert_embeddings, hidden))
        if parameters.position_embedding:
            kernels.embed(run.batch.positions, parameters.position_embedding, hidden, add=True)
        if parameters.token_type_embedding:
            token_types = self.memory.positions.token_types[: len(hidden)]
            kernels.embed(token_types, parameters.token_type_embedding, hidden, add=True)
        if parameters.embedding_norm:
            kernels.norm(hidden, parameters.embedding_norm, hidden)
        if parameters.per_layer_embedding:
            parameters.per_layer_embedding.forward(run)

    def _insert_embeddings(self, hidden: Tensor, level: int = 0) -> None:
        """Write the embeddings that chunks bring, such as an image's. Deepstack's later levels lie beside the first."""
        chunks = self._batch.chunks  # of this step, and not of the one that was recorded
        rows_by_chunk = hidden.split([len(chunk.tokens) for chunk in chunks])
        for chunk, rows in zip(chunks, rows_by_chunk, strict=True):
            for first, embeddings in chunk.input_embeddings:
                of_level = send(embeddings.split(self.spec.hidden_size, dim=1)[level], hidden.device)
                image_rows = rows[first : first + len(embeddings)]
                image_rows.copy_(image_rows + of_level if level else of_level)

    def _add(self, run: ForwardPass, block: Block, y: Tensor, next_norm: Norm | None) -> Tensor:
        """Finish a block's branch from `y`, and add it to the residual stream. Return the next norm of the stream."""
        kernels = self.kernels
        hidden = run.hidden
        if projection := block.branch.out_projection:
            is_plain_addition = not block.after_norm and self.spec.residual_scale == 1 and block.output_scale == 1
            if is_plain_addition and next_norm:
                normed = run.buffer("normed", self.spec.hidden_size)
                kernels.finish_residual_branch(y, run.with_lora(y, projection), hidden, next_norm, normed)
                return normed
            y = run.linear(y, projection, "branch")
            kernels.all_reduce(y)

        if block.after_norm:
            kernels.norm(y, block.after_norm, hidden, add=True)
        else:
            kernels.scale(y, self.spec.residual_scale, hidden, add=True)
        if block.output_scale != 1:
            kernels.scale(hidden, block.output_scale, hidden)
        if block.post_norm:
            kernels.norm(hidden, block.post_norm, hidden)
        return run.norm(hidden, next_norm, "normed")

    def _pad_for_cuda_graphs(self, chunks: Sequence[Chunk], num_logits: int) -> tuple[Sequence[Chunk], int]:
        """Add chunks to a step that only decodes. For any other, return the number of tokens to pad it to, or 0."""
        num_tokens = sum(len(chunk.tokens) for chunk in chunks)
        if num_tokens == num_logits == len(chunks) <= self.graph_sizes[-1]:
            size = next(size for size in self.graph_sizes if size >= num_tokens)
            return [*chunks] + [self._padding] * (size - num_tokens), 0
        if any(chunk.adapter for chunk in chunks):  # each number of their blocks would need graphs of its own
            return chunks, 0
        return chunks, next((size for size in self.padded_sizes if size >= num_tokens), 0)

    def check_adapter(self, adapter: Adapter) -> None:
        """Refuse an adapter that `set_adapter` could not take. This changes nothing, so any thread may call it."""
        pieces = [piece for projection in self.parameters.adaptable for piece in projection.pieces]
        check_adapters([adapter], [piece.name for piece in pieces])
        check_shapes(adapter, pieces)

    def set_adapter(self, number: int, adapter: Adapter | None) -> None:
        """Give a number to an adapter, or with None, free it. If any shard cannot, none changes, and all raise."""
        kernels = self.kernels
        projections = self.parameters.adaptable
        cause = None
        try:
            loras, lora_batch = self._stack_with(number, adapter)
        except (RuntimeError, MemoryError, StartupError) as error:
            cause = first_line(error)
        if not kernels.shard.all_reduce_min(int(cause is None)):
            raise StartupError(f"its weights cannot be put on the device: {cause or 'another shard has failed'}")

        # The recordings of passes with LoRA point at the old weights.
        stale = [(has_embeddings, lora_blocks) for has_embeddings, lora_blocks in self._passes if lora_blocks]
        kernels.forget([self._passes.pop(options) for options in stale])
        self.memory.lora_batch = lora_batch
        for projection, lora in zip(projections, loras, strict=True):
            projection.lora = lora

    def _stack_with(self, number: int, adapter: Adapter | None) -> tuple[list[StackedLora | None], LoraBatch | None]:
        projections = self.parameters.adaptable
        num_slots = max([number, *(max(each.lora.members) for each in projections if each.lora)])
        loras = [with_adapter(each.lora, number, adapter, each.pieces, num_slots, self.kernels) for each in projections]
        used = [lora for lora in loras if lora]
        if not used:
            return loras, None
        lora_batch = LoraBatch(used, self.kernels, self.capacity)
        lora_batch.warm_up(used)
        return loras, lora_batch

    def final_states(self) -> Tensor:
        """Return the head's input in the last pass, a row for each row of logits."""
        return self.memory.rows("selected" if self._keeps_all_rows(self._batch) else "normed", self.spec.hidden_size)

    def residual(self) -> Tensor:
        """Return the residual stream before the final norm. The last pass must have wanted every token's logits."""
        num_tokens, _ = self._batch.shape
        return self.memory.rows("hidden", self.spec.hidden_size)[:num_tokens]
