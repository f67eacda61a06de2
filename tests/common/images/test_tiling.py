"""Llama 4's tiles, against the arithmetic of transformers' processor."""

import ast
import math
import random
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from common.images.tiling import Tiler

TILE = 16


@pytest.fixture(scope="module")
def theirs():
    """Load the functions of transformers' module, which cannot be imported without torchvision."""
    path = Path(transformers.__file__).parent / "models/llama4/image_processing_llama4.py"
    functions = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)]
    names = {"math": math, "torch": torch, "defaultdict": defaultdict, "lru_cache": lru_cache}
    source = "from __future__ import annotations\n" + ast.unparse(ast.Module(functions, []))
    exec(source, names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize("fills_canvas", [False, True])
def test_the_canvas_and_the_image_s_place_on_it(theirs, fills_canvas):
    tiler = Tiler({"size": {"height": TILE, "width": TILE}, "resize_to_max_canvas": fills_canvas})
    size = transformers.image_utils.SizeDict(height=TILE, width=TILE)
    canvases = torch.tensor(theirs.find_supported_resolutions(16, size))
    chance = random.Random(0)
    for _ in range(200):
        height, width = chance.randint(1, 120), chance.randint(1, 120)
        image = Image.new("RGB", (width, height), "white")
        canvas = theirs.get_best_fit((height, width), canvases, fills_canvas).tolist()
        rows, columns = tiler.grid(image)
        assert [rows * TILE, columns * TILE] == canvas

        room = (
            canvas
            if fills_canvas
            else [min(max(side, TILE), most) for side, most in zip((height, width), canvas, strict=True)]
        )
        new_height, new_width = (max(1, side) for side in theirs.get_max_res_without_distortion((height, width), room))
        expected = np.full(canvas, -1.0)
        expected[:new_height, :new_width] = 1
        tiles = tiler([[image]], "np")["pixel_values"]
        assert len(tiles) == rows * columns + (rows * columns > 1)
        joined = tiles[: rows * columns, 0].reshape(rows, columns, TILE, TILE).swapaxes(1, 2).reshape(canvas)
        np.testing.assert_allclose(joined, expected, atol=1e-6)
