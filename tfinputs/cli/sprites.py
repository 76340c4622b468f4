"""Draws a small dataset of squares, ellipses and hearts, and stores it as dSprites is stored."""

from __future__ import annotations

import os
from typing import BinaryIO

import h5py
import numpy as np

SIDE = 64
SHAPES = ("square", "ellipse", "heart")
FACTORS = {
    "color": np.array([1.0]),
    "shape": np.array([1.0, 2.0, 3.0]),
    "scale": np.linspace(0.7, 1.0, 4),
    # An odd number, or symmetric shapes would repeat, and be on both sides of a split.
    "orientation": np.linspace(0, 2 * np.pi, 11, endpoint=False),
    "posX": np.linspace(0, 1, 9),
    "posY": np.linspace(0, 1, 9),
}
_TRAVEL = 32  # Pixels between the first position and the last.
_RADIUS = 11  # Pixels, at scale 1.


def _sprite(shape: str, scale: float, angle: float) -> np.ndarray:
    """Returns one shape in the middle of a square that is `SIDE - _TRAVEL` wide."""
    width = SIDE - _TRAVEL
    down, right = (np.indices((width, width)) - (width - 1) / 2) / (_RADIUS * scale)
    x = right * np.cos(angle) - down * np.sin(angle)
    y = -right * np.sin(angle) - down * np.cos(angle)
    if shape == "square":
        return np.maximum(abs(x), abs(y)) <= 0.9
    if shape == "ellipse":
        return (x / 1.3) ** 2 + (y / 0.65) ** 2 <= 1
    return (x**2 + y**2 - 1) ** 3 <= x**2 * y**3


def write(target: str | os.PathLike[str] | BinaryIO) -> None:
    """Writes every combination of `FACTORS` once, the last factor changing fastest."""
    sizes = [len(values) for values in FACTORS.values()]
    images = np.zeros((*sizes[1:], SIDE, SIDE), np.uint8)
    for shape, scale, angle in np.ndindex(*sizes[1:4]):
        sprite = _sprite(SHAPES[shape], FACTORS["scale"][scale], FACTORS["orientation"][angle])
        for x, y in np.ndindex(*sizes[4:]):
            left, top = round(FACTORS["posX"][x] * _TRAVEL), round(FACTORS["posY"][y] * _TRAVEL)
            images[shape, scale, angle, x, y, top:, left:][: len(sprite), : len(sprite)] = sprite
    classes = np.indices(sizes, np.int64).reshape(len(sizes), -1).T
    with h5py.File(target, "w") as file:
        stored = file.create_dataset("imgs", data=images.reshape(-1, SIDE, SIDE), compression=1)
        stored.attrs.update(
            title="Demo sprites",
            description="Three shapes at every scale, orientation and position.",
            author="tfinputs demo",
            date="none",
            version=1,
        )
        latents = file.create_group("latents")
        latents["classes"] = classes
        latents["values"] = np.stack(
            [values[column] for values, column in zip(FACTORS.values(), classes.T, strict=True)], 1
        )
        latents.attrs.update(names=list(FACTORS), sizes=sizes)
        latents.attrs.update({f"possible_values_{name}": v for name, v in FACTORS.items()})
