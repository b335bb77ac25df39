"""Turns a picture into tokens. It sizes the picture as the model's own processor does, and feeds the towers."""

import math

import numpy as np
from PIL import Image, ImageOps

from ggmlc.ir import ops
from ggmlc.ir import vision as names
from ggmlc.ir.node import Array
from ggmlc.ir.vision import Vision
from ggmlc.support.errors import ActivationOverflowError
from ggmlc.targets.feeds import Execute, PictureToken

_ROTARY_BASE = 10_000.0


def fitted(picture: Image.Image, vision: Vision) -> Image.Image:
    """At the size that the towers take."""
    if vision.crops:
        return ImageOps.fit(picture, (vision.side, vision.side), Image.Resampling.BICUBIC)
    if vision.side:
        smooth = Image.Resampling.BILINEAR if vision.bilinear else Image.Resampling.LANCZOS
        return picture.resize((vision.side, vision.side), smooth)
    cell = vision.patch * vision.merge
    across, down = _cells(np.array(picture.size) / cell, vision)
    return picture.resize((across * cell, down * cell), Image.Resampling.BICUBIC)


def token_grid(picture: Image.Image, vision: Vision) -> tuple[int, int]:
    """The rows and columns of a fitted picture's tokens."""
    return picture.height // vision.patch // vision.merge, picture.width // vision.patch // vision.merge


def picture_tokens(picture: Image.Image, vision: Vision, execute: Execute, marker: int) -> list[PictureToken]:
    """Of a fitted picture."""
    pixels = ((np.asarray(picture, np.float32) / 255 - vision.mean) / vision.deviation).astype(np.float32)
    if vision.side:
        vectors = execute(names.TOWER, {names.PIXELS: np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])})
    else:
        vectors = (_grouped_patches if vision.position_rows else _placed_patches)(pixels, vision, execute)
    if not np.isfinite(vectors).all():
        raise ActivationOverflowError
    grid, rows = token_grid(picture, vision), np.array(vectors.reshape(-1, vectors.shape[-1]))
    return [
        PictureToken(marker, row, divmod(index, grid[1]), max(grid) * (index == len(rows) - 1))
        for index, row in enumerate(rows)
    ]


def _cells(sides: Array, vision: Vision) -> list[int]:
    """Gemma 4 fills its budget of tokens. Qwen keeps a picture's size if that is within its bounds."""
    cells, area = np.rint(sides).clip(min=1), sides.prod()
    if not vision.position_rows or cells.prod() > vision.most_tokens:
        cells = np.floor(sides * math.sqrt(vision.most_tokens / area) + 1e-9)
    elif cells.prod() < vision.least_tokens:
        cells = np.ceil(sides * math.sqrt(vision.least_tokens / area) - 1e-9)
    return [int(count) for count in cells.clip(1, vision.most_tokens)]


def _placed_patches(pixels: Array, vision: Vision, execute: Execute) -> Array:
    side = vision.patch
    down, across = (length // side for length in pixels.shape[:2])
    patches = pixels.reshape(down, side, across, -1).swapaxes(1, 2).reshape(1, down * across, -1)
    places = np.ascontiguousarray(np.indices((down, across), np.int64).reshape(2, -1)[::-1].T[None])
    return execute(names.TOWER, {names.PIXELS: patches, names.PATCH_PLACES: places})


def _grouped_patches(pixels: Array, vision: Vision, execute: Execute) -> Array:
    """The patches of a token lie together."""
    patch, merge = vision.patch, vision.merge
    grid = pixels.shape[0] // patch, pixels.shape[1] // patch
    rows, columns = np.indices(grid).reshape(2, -1, merge, grid[1] // merge, merge).swapaxes(2, 3).reshape(2, -1)
    patches = pixels.reshape(grid[0], patch, grid[1], patch, 3)[rows, :, columns].transpose(0, 3, 1, 2)
    x = execute(names.TOWER, {names.PATCHES: patches[:, :, None].repeat(2, 2).reshape(len(rows), -1)})
    if vision.table_side:
        x = x + _interpolated(execute, vision.table_side, rows, columns)
    frequencies = _ROTARY_BASE ** (np.arange(0, vision.angles, 2) / -vision.angles)
    angles = np.concatenate([np.outer(rows, frequencies), np.outer(columns, frequencies)], 1).astype(np.float32)
    feeds = {names.PATCHES: x, names.ANGLES: angles, names.PATCH_MASK: np.zeros((1, len(x), len(x)), np.float32)}
    if span := vision.window * merge:
        windows = rows // span * grid[1] + columns // span
        feeds[names.WINDOW_ORDER] = windows[:: merge**2].argsort(kind="stable").astype(np.int64)
        windows.sort()
        feeds[names.WINDOW_MASK] = np.where(windows == windows[:, None], np.float32(0), np.float32(ops.MASKED))[None]
    return execute(names.MERGER, feeds)


def _interpolated(execute: Execute, side: int, rows: Array, columns: Array) -> Array:
    """Each patch's vector from the square table of positions, which is stretched over the picture."""

    def neighbours(places: Array) -> tuple[Array, Array]:
        share, lower = np.modf(places * (side - 1) / max(places.max(), 1))
        return np.stack([lower, lower + 1]).clip(max=side - 1).astype(np.int64), np.stack([1 - share, share])

    (near_rows, row_shares), (near_columns, column_shares) = neighbours(rows), neighbours(columns)
    corners = execute(
        names.PATCH_POSITIONS, {names.TABLE_ROWS: (near_rows[:, None] * side + near_columns).reshape(4, -1)}
    )
    shares = (row_shares[:, None] * column_shares).reshape(4, -1, 1).astype(np.float32)
    return np.asarray((corners * shares).sum(0))
