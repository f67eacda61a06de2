"""Calls a transformers model on a batch that is padded on the left. There is a class for each kind of model."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.models.context import CrossAttentionInputs, SequenceContext
from worker.models.transformers.cache import BatchCache, has_keys

CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"  # what models call their cache


class CausalLMCaller:
    """Calls a decoder-only model. The other kinds of model override how a cache starts and what the arguments are."""

    cross_attention_layers: Sequence[int] = ()

    def __init__(self, module: Any) -> None:
        self.module = module
        self.device: torch.device = module.device
        self.steady_length = _steady_length(module.config.get_text_config(decoder=True))
        self._argument_names = inspect.signature(module.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self._argument_names), CACHE_NAMES[0])
        self._dynamic_ropes = [part for part in module.modules() if getattr(part, "rope_type", None) == "dynamic"]

        # These two describe the cache of the pass that is running.
        self._padded_length = 0
        self._paddings: list[int] = []
        for name, part in module.named_modules():
            if name.endswith("decoder.embed_positions") and "position_ids" not in self._argument_names:
                part.register_forward_hook(self._embed_unpadded_positions, with_kwargs=True)

    def decoder_tokens(self, context: SequenceContext) -> Sequence[int]:
        """Return the tokens that the model's decoder is given. They end where the sequence does."""
        return context.tokens

    def new_cache(self, context: SequenceContext) -> BatchCache:
        """Return a cache of one row, for a sequence of which the decoder has seen no token."""
        return BatchCache()

    def forward(
        self, cache: BatchCache, contexts: Sequence[SequenceContext], tokens: list[Sequence[int]], num_logits: int
    ) -> Tensor:
        """Run equally many tokens for each row of the cache, and extend it. Return `[rows, num_logits, vocabulary]`."""
        input_ids = torch.tensor(tokens, device=self.device)
        self._padded_length = max(cache.lengths)
        self._paddings = [self._padded_length - length for length in cache.lengths]

        arguments = self._arguments(cache, contexts, input_ids)
        arguments[self.cache_name] = cache.past_key_values
        if "logits_to_keep" in self._argument_names:
            arguments["logits_to_keep"] = max(1, num_logits)  # to transformers, 0 means all
        for rope in self._dynamic_ropes:  # or it would keep the frequencies of the longest sequence so far
            rope.max_seq_len_cached = 0
        output = self.module(**arguments, use_cache=True, return_dict=True)

        cache.past_key_values = next((output[name] for name in CACHE_NAMES if name in output), None)
        cache.lengths = _lengths_after(cache, input_ids)
        logits: Tensor = output.logits
        return logits[:, logits.shape[1] - num_logits :]

    def _arguments(self, cache: BatchCache, contexts: Sequence[SequenceContext], input_ids: Tensor) -> dict[str, Any]:
        """Build the model's arguments, except for the cache."""
        arguments = self._ids_or_embeddings(cache, contexts, input_ids)
        if any(self._paddings) and _stores_positions(cache.past_key_values):
            arguments["attention_mask"] = self._padding_mask(_lengths_after(cache, input_ids))
            if "position_ids" in self._argument_names:
                positions = torch.tensor(cache.lengths)[:, None] + torch.arange(input_ids.shape[1])
                arguments["position_ids"] = positions.to(self.device)
        return arguments

    def _ids_or_embeddings(
        self, cache: BatchCache, contexts: Sequence[SequenceContext], input_ids: Tensor
    ) -> dict[str, Any]:
        """Pass embeddings in place of ids if some tokens stand for an image. Prefills have only one row."""
        mm_inputs = contexts[0].mm_inputs if len(contexts) == 1 else None
        start = cache.lengths[0]
        input_embeddings = mm_inputs.input_embeddings(start, start + input_ids.shape[1]) if mm_inputs else []
        if not input_embeddings:
            return {"input_ids": input_ids}
        embeddings = self.module.get_input_embeddings()(input_ids)
        for first, rows in input_embeddings:
            embeddings[0, first : first + len(rows)] = rows
        return {"inputs_embeds": embeddings}

    def _padding_mask(self, lengths: list[int]) -> Tensor:
        """Return `[rows, longest length]`, with 0 for the padding on the left and 1 for the tokens."""
        distances_from_end = torch.arange(max(lengths), 0, -1)
        is_token = distances_from_end <= torch.tensor(lengths)[:, None]
        return is_token.long().to(self.device)

    def _embed_unpadded_positions(self, module: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        """Replace the output of a position embedding with one that is computed for each row without its padding.

        This is a forward hook for BART and its kin, which take no `position_ids` and count from the cache's length.
        """
        if not any(self._paddings):
            return output
        arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        rows = []
        for row, padding in enumerate(self._paddings):
            embeddings = module.forward(**self._without_padding(arguments, padding))
            # Some models return an embedding for each row, and some one for all rows.
            by_row = embeddings.reshape(-1, 1, embeddings.shape[-1]).expand(len(self._paddings), -1, -1)
            rows.append(by_row[row])
        return torch.stack(rows)

    def _without_padding(self, arguments: dict[str, Any], padding: int) -> dict[str, Any]:
        """Subtract a row's padding from those arguments of a position embedding that count it."""
        unpadded = dict(arguments)
        for name, value in arguments.items():
            is_cache_length = type(value) is int and value == self._padded_length
            if is_cache_length or name == "position_ids":
                unpadded[name] = value - padding
        return unpadded


class Seq2SeqCaller(CausalLMCaller):
    """Calls a model such as T5 or BART. The encoder gets the prompt, and the decoder starts from `start_ids`."""

    def __init__(self, module: Any, start_ids: Sequence[int]) -> None:
        super().__init__(module)
        self._start_ids = start_ids

    def decoder_tokens(self, context: SequenceContext) -> Sequence[int]:
        return [*self._start_ids, *context.tokens[context.prompt_length :]]

    def new_cache(self, context: SequenceContext) -> BatchCache:
        """Run the encoder on the prompt, and keep its output."""
        prompt = torch.tensor([context.tokens[: context.prompt_length]], device=self.device)
        encoded = self.module.get_encoder()(input_ids=prompt)
        self._encoder_output_type = type(encoded)
        return BatchCache(encoder_output=encoded[0], cross_lengths=[context.prompt_length])

    def _arguments(self, cache: BatchCache, contexts: Sequence[SequenceContext], input_ids: Tensor) -> dict[str, Any]:
        return {
            "encoder_outputs": self._encoder_output_type(cache.encoder_output),
            "attention_mask": self._padding_mask(cache.cross_lengths),
            "decoder_input_ids": input_ids,
            "decoder_attention_mask": self._padding_mask(_lengths_after(cache, input_ids)),
        }


class CrossAttentionCaller(CausalLMCaller):
    """Calls a decoder that reads images through cross-attention layers: Mllama.

    In a batch with images, a row without any has cross-attention keys and values of zero, which add nothing.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.cross_attention_layers = module.config.text_config.cross_attention_layers

    def new_cache(self, context: SequenceContext) -> BatchCache:
        images = _images_of(context)
        if images is None:
            return BatchCache()
        num_tiles, num_patches, _ = images.states.shape
        return BatchCache(cross_lengths=[num_tiles * num_patches])

    def forward(
        self, cache: BatchCache, contexts: Sequence[SequenceContext], tokens: list[Sequence[int]], num_logits: int
    ) -> Tensor:
        """Run the model, and pad its logits to the size of its embedding: the head lacks the image token."""
        logits = super().forward(cache, contexts, tokens, num_logits)
        num_missing = self.module.get_input_embeddings().num_embeddings - logits.shape[2]
        return pad(logits, (0, num_missing), value=-torch.inf)

    def _arguments(self, cache: BatchCache, contexts: Sequence[SequenceContext], input_ids: Tensor) -> dict[str, Any]:
        arguments = super()._arguments(cache, contexts, input_ids)
        images_by_row = {}
        for row, context in enumerate(contexts):
            if images := _images_of(context):
                images_by_row[row] = images
        if not images_by_row:
            return arguments

        max_images, max_tiles = max(images.mask.shape[1:] for images in images_by_row.values())
        masks = torch.zeros(*input_ids.shape, max_images, max_tiles)
        for row, images in images_by_row.items():
            prompt_length, num_images, _ = images.mask.shape
            positions = cache.lengths[row] + torch.arange(input_ids.shape[1])
            # A generated token attends to the same tiles as the prompt's last token.
            masks[row, :, -num_images:] = images.mask[positions.clamp(max=prompt_length - 1)]
            if cache.lengths[row] == 0:  # later passes find the images in the cache
                arguments["cross_attention_states"] = images.states.to(self.device)
        arguments["cross_attention_mask"] = masks.to(self.device)
        return arguments


def _images_of(context: SequenceContext) -> CrossAttentionInputs | None:
    return context.mm_inputs.cross_attention if context.mm_inputs else None


def _lengths_after(cache: BatchCache, input_ids: Tensor) -> list[int]:
    return [length + input_ids.shape[1] for length in cache.lengths]


def _steady_length(config: Any) -> int:
    """Return the length from which a sequence must run alone, and its prompt in one chunk.

    Past it, the model scales RoPE or attention by the length, and transformers takes that from a batch's longest row.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return int(rope.get("original_max_position_embeddings") or config.max_position_embeddings)
    if getattr(config, "attn_temperature_tuning", False):
        return int(config.floor_scale - 1)
    return sys.maxsize


def _stores_positions(past_key_values: Any) -> bool:
    """Tell whether a cache has an entry for each position. Mamba's does not, and so has no padding to mask."""
    if not hasattr(past_key_values, "layers"):
        return True
    return any(has_keys(layer) for layer in past_key_values.layers)
