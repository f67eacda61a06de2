"""Llama 4's image processor. transformers has it only for torchvision, which tokenmill does without."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from transformers import BatchFeature, ImageProcessingMixin

DEFAULTS: dict[str, Any] = {
    "size": {"height": 336, "width": 336},
    "max_patches": 16,
    "resize_to_max_canvas": False,
    "rescale_factor": 1 / 255,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


class Tiler:
    """Lays an image on the canvas of square tiles that fits it best. With several tiles, a thumbnail follows them."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = DEFAULTS | settings
        self.tile_size: int = self._settings["size"]["height"]

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        settings, _ = ImageProcessingMixin.get_image_processor_dict(folder)
        return cls(settings)

    def grid(self, image: Image.Image) -> tuple[int, int]:
        """Choose rows and columns: the smallest canvas that holds the image, or else the one that shrinks it least."""
        most = self._settings["max_patches"]
        grids = [(rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)]
        scales = {grid: self.tile_size * min(grid[0] / image.height, grid[1] / image.width) for grid in grids}
        enlarging = [scale for scale in scales.values() if scale >= 1]
        best = min(enlarging) if enlarging and not self._settings["resize_to_max_canvas"] else max(scales.values())
        return min((grid for grid in grids if scales[grid] == best), key=math.prod)

    def __call__(self, images: Sequence[Sequence[Image.Image]], return_tensors: str) -> dict[str, Any]:
        """Process one image, which is given as transformers' processors take it."""
        ((image,),) = images
        size = self.tile_size
        rows, columns = self.grid(image)
        canvas = Image.new("RGB", (columns * size, rows * size))
        canvas.paste(image.resize(self._size_on(canvas, image), Image.Resampling.BILINEAR))
        corners = [(left, top) for top in range(0, canvas.height, size) for left in range(0, canvas.width, size)]
        tiles = [canvas.crop((left, top, left + size, top + size)) for left, top in corners]
        if len(tiles) > 1:
            tiles.append(image.resize((size, size), Image.Resampling.BILINEAR))

        pixels = np.array(tiles, np.float32) * self._settings["rescale_factor"]
        normalized = (pixels - self._settings["image_mean"]) / self._settings["image_std"]
        return dict(BatchFeature({"pixel_values": normalized.transpose(0, 3, 1, 2)}, tensor_type=return_tensors))

    def _size_on(self, canvas: Image.Image, image: Image.Image) -> tuple[int, int]:
        """Return the width and height that the image gets. By default it is enlarged only up to one tile."""
        width, height = canvas.size
        if not self._settings["resize_to_max_canvas"]:
            width = min(width, max(image.width, self.tile_size))
            height = min(height, max(image.height, self.tile_size))
        if width / image.width < height / image.height:
            return width, max(1, min(height, math.floor(image.height * (width / image.width))))
        return max(1, min(width, math.floor(image.width * (height / image.height)))), height
