"""Checks a prompt's images, and gives each the tokens that the model wants for it."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, UnidentifiedImageError

from api.errors import invalid
from api.images.marks import MARK
from common.checkpoint import Checkpoint, reading
from common.errors import first_line
from common.images import FORMATS, VISION, as_rgb, image_token_id, load_image_processor, open_image

MAX_ASPECT_RATIO = 200  # processors that stretch the short side would make a thinner one huge


class Expander:
    def __init__(self, checkpoint: Checkpoint, config: Any, tokenizer: Any, max_pixels: int) -> None:
        self.vision = VISION[config.model_type]
        self.token_id = image_token_id(config)
        self._max_pixels = max_pixels
        self._tokenizer = tokenizer.backend_tokenizer
        if self.vision.has_grid:  # Qwen's whole processor needs torchvision, for videos
            self._images = load_image_processor(checkpoint)
            ids = config.vision_start_token_id, self.token_id, config.vision_end_token_id
            self._words = [self._tokenizer.id_to_token(id_) for id_ in ids]
            return
        from transformers import AutoProcessor

        with reading(f"the processor of {checkpoint.model_id}"):
            self._processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self._processor.image_processor = load_image_processor(checkpoint)
            self._words = ["", str(self._processor.image_token), ""]

    def check_text(self, text: str) -> None:
        """A user's own words must not pass for an image."""
        for word in self._words[1], self._tokenizer.id_to_token(self.token_id):
            if word in text:
                raise invalid(f"a prompt with images may not contain {word}, which stands for one")

    def encode(self, text: str, files: Sequence[bytes], *, add_special_tokens: bool) -> list[int]:
        """Each image has a mark in `text`, or the token that a chat template writes for it."""
        text, word = text.replace(MARK, "".join(self._words)), self._words[1]
        if text.count(word) != len(files):
            raise invalid(f"the chat template has a place for {text.count(word)} of the {len(files)} images")
        images = self._decode(files)
        try:
            if self.vision.has_grid:
                return self._with_grids(text, images, add_special_tokens)
            inputs = self._processor(images=[images], text=[text], add_special_tokens=add_special_tokens)
            return [*map(int, inputs["input_ids"][0])]
        except Exception as error:  # processors raise anything at an image that does not suit them
            raise invalid(f"the model does not take these images: {first_line(error)}") from error

    def _with_grids(self, text: str, images: list[Image.Image], add_special_tokens: bool) -> list[int]:
        counts = (
            int(self._images([image])["image_grid_thw"][0].prod()) // self._images.merge_size**2 for image in images
        )
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return [id_ for id_ in encoding.ids for _ in range(next(counts) if id_ == self.token_id else 1)]

    def _decode(self, files: Sequence[bytes]) -> list[Image.Image]:
        images, num_pixels = [], 0
        for number, data in enumerate(files, start=1):
            try:
                image = open_image(data)
                if (num_pixels := num_pixels + image.width * image.height) > self._max_pixels:
                    raise ValueError(f"a request's images may have up to {self._max_pixels} pixels together")
                if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                    raise ValueError(f"one side is more than {MAX_ASPECT_RATIO} times the other")
                images.append(as_rgb(image))
            except UnidentifiedImageError:
                raise invalid(f"image {number} is not a file in one of the formats {', '.join(FORMATS)}") from None
            except Exception as error:  # as Pillow does at a damaged file
                raise invalid(f"image {number} cannot be read: {first_line(error)}") from error
        return images
