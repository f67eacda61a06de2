"""Checks a prompt's images, and gives each the tokens that the model wants for it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from PIL import Image

from api.errors import invalid
from api.prompts.escaping import BREAK, unescaping
from api.prompts.images.marks import MARK
from api.prompts.images.reducing import reading_image
from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.reading import reading
from common.errors import first_line
from common.images.decoding import as_rgb, open_image
from common.images.families import Layout, Vision, image_token_id, load_image_processor

LLAMA_4_PLACEHOLDER = "<|image|>"


class TooManyImageTokens(Exception):
    def __init__(self, count: int) -> None:
        self.count = count  # as far as they were counted


class Expander:
    """Expands each image's placeholder token into all the tokens that the image takes."""

    def __init__(self, checkpoint: Checkpoint, config: Any, vision: Vision, tokenizer: Any) -> None:
        self.vision = vision
        self.token_id = image_token_id(config)
        self._config = config
        self._tokenizer = tokenizer.backend_tokenizer
        self._image_processor = load_image_processor(checkpoint, config)
        self._image_token = self._token(self.token_id)
        self._placeholder = LLAMA_4_PLACEHOLDER if vision.layout is Layout.TILES else self._image_token
        if vision.layout in (Layout.PROCESSOR, Layout.FIXED):
            self._processor = _load_processor(checkpoint, config, self._image_processor)
            added = tokenizer.added_tokens_decoder
            self._processor.tokenizer.add_tokens([added[id_] for id_ in sorted(added)])  # an adapter may have more
            self._placeholder = str(self._processor.image_token)
        self._mark_text = self._placeholder
        if vision.layout is Layout.GRID:  # Qwen's templates write these two, and other families' processors theirs
            start = self._token(config.vision_start_token_id)
            end = self._token(config.vision_end_token_id)
            self._mark_text = f"{start}{self._placeholder}{end}"

    def check_text(self, text: str) -> None:
        """Refuse a user's text that would pass for an image."""
        for word in self._placeholder, self._image_token:
            if word in text:
                raise invalid(f"a prompt with images may not contain {word}, which stands for one")

    def encode(
        self, tokenizer: Any, text: str, files: Sequence[bytes], max_tokens: int, *, add_special_tokens: bool
    ) -> list[int]:
        """Tokenize a text in which each image is a mark, or the placeholder that a chat template writes for it."""
        text = text.replace(MARK, self._mark_text)
        num_places = text.count(self._placeholder)
        if num_places != len(files):
            raise invalid(f"the chat template has a place for {num_places} of the {len(files)} images")
        if self.vision.layout is Layout.FIXED:
            return self._encode_with_processor(text, files, add_special_tokens=add_special_tokens)
        expanded = self._expand_each(text, files, max_tokens)
        (encoding,) = tokenizer.encode_batch_fast([expanded], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _encode_with_processor(self, text: str, files: Sequence[bytes], *, add_special_tokens: bool) -> list[int]:
        """Give the whole text to a processor of fixed-size images, since it also rewrites the text around them."""
        thumbnails = [image.resize((8, 8)) for image in _decode(files)]
        if self.vision.has_cross_attention:  # Mllama's processor writes the BOS itself
            add_special_tokens = False
        processor = self._unescaping_processor if BREAK in text else self._processor
        with _refusing():
            inputs = processor(images=[thumbnails], text=[text], add_special_tokens=add_special_tokens)
        return [int(id_) for id_ in inputs["input_ids"][0]]

    @cached_property
    def _unescaping_processor(self) -> Any:
        processor = copy.copy(self._processor)
        processor.tokenizer = copy.copy(processor.tokenizer)
        processor.tokenizer._tokenizer = unescaping(processor.tokenizer.backend_tokenizer)  # it has no setter
        return processor

    def _expand_each(self, text: str, files: Sequence[bytes], max_tokens: int) -> str:
        """Expand one image at a time, and no more than fit: even a tiny one may become hundreds of megabytes."""
        expanded, *texts_after = text.split(self._placeholder)
        for image, text_after in zip(_decode(files), texts_after, strict=True):
            count = expanded.count(self._image_token)
            if count > max_tokens:
                raise TooManyImageTokens(count)
            with _refusing():
                expanded += self._image_text(image) + text_after
        return expanded

    def _image_text(self, image: Image.Image) -> str:
        """Write out all of an image's tokens."""
        config = self._config
        if self.vision.layout is Layout.GRID:
            num_patches = self._image_processor([image])["image_grid_thw"][0].prod()
            return self._image_token * int(num_patches // self._image_processor.merge_size**2)
        if self.vision.layout is Layout.SOFT_TOKENS:
            (count,) = self._image_processor([image])["num_soft_tokens_per_image"]
            return self._token(config.boi_token_id) + self._image_token * int(count) + self._token(config.eoi_token_id)
        if self.vision.layout is Layout.ROWS:
            ((height, width),) = self._image_processor([image])["image_sizes"]
            patch_size = self._image_processor.patch_size
            return (
                "[IMG_BREAK]".join([self._image_token * (width // patch_size)] * (height // patch_size)) + "[IMG_END]"
            )
        if self.vision.layout is Layout.TILES:
            return self._tiles_text(*self._image_processor.grid(image))
        (ids,) = self._processor(images=[[image]], text=[self._placeholder], add_special_tokens=False)["input_ids"]
        return str(self._tokenizer.decode([int(id_) for id_ in ids], skip_special_tokens=False))

    def _tiles_text(self, num_rows: int, num_columns: int) -> str:
        tower = self._config.vision_config
        tokens_per_side = int(self._image_processor.tile_size // tower.patch_size * tower.pixel_shuffle_ratio)
        tile = self._image_token * tokens_per_side**2
        row = "<|tile_x_separator|>".join([tile] * num_columns) + "<|tile_y_separator|>"
        tiles = row * num_rows if num_rows * num_columns > 1 else ""
        return f"<|image_start|>{tiles}{self._placeholder}{tile}<|image_end|>"

    def _token(self, id_: int) -> str:
        return str(self._tokenizer.id_to_token(id_))


def _decode(files: Sequence[bytes]) -> Iterator[Image.Image]:
    """Decode one image at a time, since each may take hundreds of megabytes."""
    for number, data in enumerate(files, start=1):
        with reading_image(number):
            image = as_rgb(open_image(data))
        yield image


def _load_processor(checkpoint: Checkpoint, config: Any, image_processor: Any) -> Any:
    from transformers import AutoProcessor

    with reading(f"the processor of {checkpoint.model_id}"):
        processor: Any = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
    processor.image_processor = image_processor
    if getattr(processor, "patch_size", 0) is None:  # an early LLaVA has these only in its config
        processor.patch_size = config.vision_config.patch_size
        processor.vision_feature_select_strategy = config.vision_feature_select_strategy
        processor.num_additional_image_tokens = int(config.vision_config.model_type == "clip_vision_model")
    return processor


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # processors raise anything at an image that does not suit them
        raise invalid(f"the model does not take these images: {first_line(error)}") from error
