"""Runs a model's vision tower and projector, to turn a request's images into what the text model takes."""

import inspect
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.generation import GenerationRequest
from common.images.decoding import as_rgb, open_image
from common.images.families import BidirectionalSpan, Layout, image_token_id, vision_of
from worker.models.context import CrossAttentionInputs, MultimodalInputs

KEPT_IMAGES = 16  # a conversation sends its images again at every turn


class EncodedImage(NamedTuple):
    digest: bytes
    embeddings: Tensor  # [tokens, hidden size × levels], or for cross-attention [tiles, patches, hidden size]
    metadata: dict[str, Any]  # the image processor's output, without the pixels


class VisionTower:
    """Encodes images, and keeps the most recent results."""

    def __init__(self, module: Any, config: Any, processor: Any) -> None:
        """The text part of `module` is not used, and may be empty. `config` is that of the whole model."""
        vision = vision_of(config)
        assert vision
        self._module = getattr(module, "model", module)  # without the head, which Llama 4 keeps in its text part
        self._processor = processor
        self._vision = vision
        self._image_token_id = image_token_id(config)
        # Gemma 4's per-layer embeddings take an image's tokens for padding.
        self._filler_id = config.text_config.pad_token_id if vision.layout is Layout.SOFT_TOKENS else None
        self._encode_cached = lru_cache(KEPT_IMAGES)(lambda data, cache_salt: self.encode(data))

    def encode_images(self, request: GenerationRequest) -> MultimodalInputs:
        images = [self._encode_cached(data, request.cache_salt) for data in request.images]
        if self._vision.has_cross_attention:
            return self._for_cross_attention(request.prompt, images)
        return self._as_prompt_embeddings(request.prompt, images)

    @torch.no_grad()
    def encode(self, data: bytes) -> EncodedImage:
        module = self._module
        processed = dict(self._processor([[as_rgb(open_image(data))]], return_tensors="pt"))
        encode = module.vision_model.forward if self._vision.has_cross_attention else module.get_image_features
        argument_names = inspect.signature(encode).parameters
        arguments = {name: value.to(module.device) for name, value in processed.items() if name in argument_names}
        arguments["pixel_values"] = arguments["pixel_values"].to(module.dtype)
        output = encode(**arguments, return_dict=True)
        if self._vision.has_cross_attention:
            embeddings = module.multi_modal_projector(output.last_hidden_state).flatten(0, -3)
        else:
            embeddings = torch.cat([part.flatten(0, -2) for part in output.pooler_output])
            deepstack = [torch.cat(level) for level in output.get("deepstack_features") or ()]
            embeddings = torch.cat([embeddings, *deepstack], dim=1)
        metadata = {name: value for name, value in processed.items() if not name.startswith("pixel")}
        return EncodedImage(blake2b(data, digest_size=16).digest(), embeddings.cpu(), metadata)

    def _as_prompt_embeddings(self, prompt: list[int], images: list[EncodedImage]) -> MultimodalInputs:
        """Place the images' embeddings at the prompt's image tokens."""
        positions = [position for position, id_ in enumerate(prompt) if id_ == self._image_token_id]
        num_embeddings = sum(len(image.embeddings) for image in images)
        if num_embeddings != len(positions):
            raise ValueError(f"they have {num_embeddings} tokens, but the prompt has room for {len(positions)}")

        embeddings = []
        salts = []
        start = 0
        for image in images:
            end = start + len(image.embeddings)
            embeddings += _consecutive_runs(positions[start:end], image.embeddings)
            salts.append((positions[start], image.digest))
            start = end

        if self._vision.span is BidirectionalSpan.PROMPT:
            # The whole prompt attends both ways, so even its first keys depend on all of it.
            prompt_digest = blake2b(repr((prompt, salts)).encode()).digest()
            return MultimodalInputs(embeddings, salts=[(0, prompt_digest)], spans=[range(len(prompt))])
        spans = []
        if self._vision.span:
            spans = [range(first, first + len(rows)) for first, rows in embeddings]
        mrope_positions = self._mrope_positions(prompt, images) if self._vision.layout is Layout.GRID else None
        return MultimodalInputs(embeddings, salts, spans, mrope_positions, self._filler_id)

    def _mrope_positions(self, prompt: list[int], images: list[EncodedImage]) -> Tensor:
        """Return each prompt token's time, row and column."""
        input_ids = torch.tensor([prompt])
        is_image = (input_ids == self._image_token_id).int()
        grids = torch.cat([image.metadata["image_grid_thw"] for image in images])
        positions: Tensor = self._module.get_rope_index(input_ids, is_image, image_grid_thw=grids)[0]
        return positions[:, 0].T

    def _for_cross_attention(self, prompt: list[int], images: list[EncodedImage]) -> MultimodalInputs:
        """Stack the images' tiles, and find which of them each prompt token attends to."""
        from transformers.models.mllama import processing_mllama as mllama

        token_ranges = mllama.get_cross_attention_token_mask(prompt, self._image_token_id)
        num_tiles = [int(image.metadata["num_tiles"][0][0]) for image in images]
        max_tiles = len(images[0].embeddings)
        masks = mllama.convert_sparse_cross_attention_mask_to_dense([token_ranges], [num_tiles], max_tiles, len(prompt))
        states = torch.cat([image.embeddings for image in images])
        return MultimodalInputs(cross_attention=CrossAttentionInputs(states, torch.from_numpy(masks[0])))


def _consecutive_runs(positions: list[int], embeddings: Tensor) -> list[tuple[int, Tensor]]:
    """Cut an image's embeddings where its positions have a gap, as they do if other tokens lie between its tiles."""
    runs = []
    start = 0
    for end in range(1, len(positions) + 1):
        ends_run = end == len(positions) or positions[end] != positions[end - 1] + 1
        if ends_run:
            runs.append((positions[start], embeddings[start:end]))
            start = end
    return runs
