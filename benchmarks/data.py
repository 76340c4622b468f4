"""The files that several workloads share. Each function makes its own once and returns the path."""

from __future__ import annotations

import io
import itertools
import pathlib
import zipfile
from collections.abc import Iterator

import h5py
import numpy as np
from PIL import Image, ImageDraw

from benchmarks.harness import made
from examples import fashion_mnist

DSPRITES_NAMES = ("color", "shape", "scale", "orientation", "posX", "posY")
DSPRITES_SIZES = (1, 3, 6, 40, 32, 32)
DSPRITES_ROWS = 737_280
_SLAB = 23_040  # The height of h5py's automatic chunks for dSprites' shape.


def fashion(copies: int = 1) -> tuple[np.ndarray, np.ndarray]:
    images, labels = fashion_mnist.load("train")
    return np.tile(images, (copies, 1, 1)), np.tile(labels, copies)


def fashion_hdf5(folder: pathlib.Path, copies: int = 1) -> pathlib.Path:
    return made(
        folder / f"fashion-x{copies}.h5",
        lambda path: fashion_mnist.write_hdf5(path, *fashion(copies)),
    )


def fashion_gzip(folder: pathlib.Path) -> pathlib.Path:
    layout = {"chunks": (1, 28, 28), "compression": "gzip"}
    return made(
        folder / "fashion-gzip.h5",
        lambda path: fashion_mnist.write_hdf5(path, *fashion(), **layout),
    )


def fashion_records(folder: pathlib.Path, copies: int = 1) -> pathlib.Path:
    return made(
        folder / f"fashion-records-x{copies}",
        lambda path: fashion_mnist.write_tfrecords(path, *fashion(copies)),
    )


def fashion_tfds(folder: pathlib.Path, file_format: str = "tfrecord") -> pathlib.Path:
    return made(
        folder / f"fashion-tfds-{file_format}",
        lambda path: fashion_mnist.write_tfds(path, {"train": fashion()}, file_format=file_format),
    )


def pictures(count: int, height: int, width: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Yields colour pictures: mosaics of Fashion-MNIST images, enlarged, with some grain."""
    images, rng = fashion()[0], np.random.default_rng(seed)
    grain = rng.integers(0, 12, (height, width, 3), np.uint8)
    for _ in range(count):
        tiles = images[rng.integers(len(images), size=(4, 4, 3))]
        mosaic = Image.fromarray(tiles.transpose(0, 3, 1, 4, 2).reshape(112, 112, 3))
        yield np.minimum(mosaic.resize((width, height), Image.Resampling.BILINEAR), 243) + grain


def gan_examples() -> tuple[list[np.ndarray], np.ndarray]:
    return list(pictures(12_000, 128, 128)), np.arange(12_000) % 1000


def gan_records(folder: pathlib.Path) -> pathlib.Path:
    """12,000 raw images of 128 x 128 x 3: 590 MB, more than tfinputs would keep in memory."""
    return made(
        folder / "gan-records", lambda path: fashion_mnist.write_tfrecords(path, *gan_examples())
    )


def many_gan_records(folder: pathlib.Path) -> pathlib.Path:
    """Nine links to each of those files: enough to fill a buffer of 100,000, which takes 5 GB."""

    def link(path: pathlib.Path) -> None:
        path.mkdir()
        for file in gan_records(folder).iterdir():
            for copy in range(9):
                (path / f"{copy}-{file.name}").symlink_to(file)

    return made(folder / "many-gan-records", link)


def jpeg_records(folder: pathlib.Path) -> pathlib.Path:
    """2,048 JPEGs of four of ImageNet's usual sizes, each labelled with its own number."""

    def write(path: pathlib.Path) -> None:
        encoded = []
        for seed, size in enumerate([(375, 500), (500, 375), (333, 500), (480, 640)]):
            for picture in pictures(512, *size, seed):
                Image.fromarray(picture).save(buffer := io.BytesIO(), "JPEG", quality=90)
                encoded.append(buffer.getvalue())
        fashion_mnist.write_tfrecords(path, encoded, np.arange(len(encoded)))

    return made(folder / "jpeg-records", write)


def dsprites_classes() -> np.ndarray:
    return np.stack(np.unravel_index(np.arange(DSPRITES_ROWS), DSPRITES_SIZES), axis=1)


def dsprites_values() -> dict[str, np.ndarray]:
    ranges = [(1, 1), (1, 3), (0.5, 1), (0, 2 * np.pi), (0, 1), (0, 1)]
    return {
        name: np.linspace(low, high, size)
        for name, (low, high), size in zip(DSPRITES_NAMES, ranges, DSPRITES_SIZES, strict=True)
    }


def dsprites_sprites() -> np.ndarray:
    """Returns a 96 x 96 canvas for each shape, scale and orientation."""
    canvases, values = [], dsprites_values()
    for corners, scale, angle in itertools.product(
        (4, 24, 3), values["scale"], values["orientation"]
    ):
        turn = np.linspace(0, 2 * np.pi, corners, endpoint=False)
        points = 14 * scale * (np.cos(turn) + 0.7j * np.sin(turn)) * np.exp(1j * angle) + (48 + 48j)
        canvas = Image.new("L", (96, 96))
        ImageDraw.Draw(canvas).polygon([(point.real, point.imag) for point in points], fill=1)
        canvases.append(np.asarray(canvas))
    return np.stack(canvases)


def dsprites_images(sprites: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns the 64 x 64 images at `indices`, worked out without any file."""
    sprite, x, y = np.unravel_index(indices, (len(sprites), 32, 32))
    windows = np.lib.stride_tricks.sliding_window_view(sprites, (64, 64), axis=(1, 2))
    return windows[sprite, 31 - y, 31 - x]


def _dsprites_slabs() -> Iterator[tuple[int, np.ndarray]]:
    sprites = dsprites_sprites()
    for start in range(0, DSPRITES_ROWS, _SLAB):
        yield start, dsprites_images(sprites, np.arange(start, start + _SLAB))


def _dsprites_latents() -> tuple[np.ndarray, np.ndarray]:
    classes = dsprites_classes()
    columns = [values[classes[:, i]] for i, values in enumerate(dsprites_values().values())]
    return classes, np.stack(columns, axis=1)


_DSPRITES_TEXT = {
    "title": "Sprites in the layout of dSprites",
    "description": "Polygons drawn for a benchmark.",
    "author": "tfinputs",
    "date": "2026",
    "version": 1,
}


def dsprites_hdf5(folder: pathlib.Path, chunks: tuple[int, ...] | bool = True) -> pathlib.Path:
    """A file with the layout and full size of dSprites, in gzip chunks: by default h5py's own."""

    def write(path: pathlib.Path) -> None:
        with h5py.File(path, "w") as file:
            images = file.create_dataset(
                "imgs", (DSPRITES_ROWS, 64, 64), np.uint8, compression="gzip", chunks=chunks
            )
            for start, slab in _dsprites_slabs():
                images[start : start + _SLAB] = slab
            images.attrs.update(_DSPRITES_TEXT)
            file["latents/classes"], file["latents/values"] = _dsprites_latents()
            attributes = file["latents"].attrs
            attributes["names"], attributes["sizes"] = DSPRITES_NAMES, DSPRITES_SIZES
            for name, values in dsprites_values().items():
                attributes[f"possible_values_{name}"] = values

    suffix = "" if isinstance(chunks, bool) else "-" + "x".join(map(str, chunks))
    return made(folder / f"dsprites{suffix}.hdf5", write)


def dsprites_npz(folder: pathlib.Path) -> pathlib.Path:
    """The same examples as a deflated .npz with pickled metadata."""

    def write(path: pathlib.Path) -> None:
        metadata = {
            **_DSPRITES_TEXT,
            "latents_names": DSPRITES_NAMES,
            "latents_sizes": np.array(DSPRITES_SIZES),
            "latents_possible_values": dsprites_values(),
        }
        classes, values = _dsprites_latents()
        np.savez_compressed(
            path, metadata=np.array(metadata), latents_classes=classes, latents_values=values
        )
        header = {"descr": "|u1", "fortran_order": False, "shape": (DSPRITES_ROWS, 64, 64)}
        with (
            zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("imgs.npy", "w", force_zip64=True) as member,
        ):
            np.lib.format.write_array_header_1_0(member, header)
            for _, slab in _dsprites_slabs():
                member.write(slab.tobytes())

    return made(folder / "dsprites.npz", write)
