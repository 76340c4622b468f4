"""Writes the HDF5 file from folders of frames."""

from __future__ import annotations

import glob
import os
import pathlib

import h5py
import numpy as np

from tfinputs._process import parallel_map, progress
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.recipes._images import read_rgb
from tfinputs.recipes.video._clips import VERSION, VERSION_ATTRIBUTE
from tfinputs.recipes.video._frames import square
from tfinputs.resources import Resources, thread_count
from tfinputs.storage import paths

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_BYTES_AT_ONCE = 64 * 2**20


def write_videos(
    folder: paths.Path,
    data_file: paths.Path,
    *,
    resolution: int | None = None,
    compress: bool = False,
    overwrite: bool = False,
) -> dict[str, int]:
    """Writes the videos under `folder`/train and `folder`/test, and returns how many each has.

    A video is a folder of images, at any depth. Names sort naturally: 2.png comes before 10.png.
    The file appears only once it is whole.

    Args:
        resolution: Resizes and crops each frame as `preprocess` does. None keeps the frames, and
            those of a split must then be equally large.
        compress: Stores each frame as a gzip chunk of its own.
    """
    if resolution is not None:
        check_int("resolution", resolution)
    root, target = (
        pathlib.Path(folder).expanduser().absolute(),
        pathlib.Path(data_file).expanduser(),
    )
    if target.exists() and not overwrite:
        raise ConfigError(f"{target} exists. Choose another name, or pass overwrite=True.")
    splits = {name: _videos(root / name) for name in ("train", "test") if (root / name).is_dir()}
    if not splits:
        raise DataError(
            f"{root} has no folder 'train' or 'test'. Lay the frames out as "
            f"{root / 'train' / 'VIDEO' / '0.png'}."
        )
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with h5py.File(partial, "w", locking=False) as file:
                file.attrs[VERSION_ATTRIBUTE] = VERSION
                for split, videos in splits.items():
                    _write_split(file, split, videos, resolution, compress)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(f"Cannot write {target}: {error}. Check the path and the space.") from None
    return {split: len(videos) for split, videos in splits.items()}


def _videos(folder: pathlib.Path) -> dict[str, list[str]]:
    """Returns each video's frames, by the path of its folder within `folder`."""
    pattern = os.path.join(glob.escape(str(folder)), "**", "*")
    try:
        files = paths.expand(pattern, lambda path: path.lower().endswith(_SUFFIXES))
    except DataError:
        raise DataError(f"{folder} holds no frames. Give each video a folder of images.") from None
    videos: dict[str, list[str]] = {}
    for file in files:
        videos.setdefault(os.path.relpath(os.path.dirname(file), folder), []).append(file)
    if os.curdir in videos:
        raise DataError(f"{videos[os.curdir][0]} is in no video. Move it to its video's folder.")
    return videos


def _frame(path: str, resolution: int | None) -> np.ndarray:
    frame = np.asarray(read_rgb(path))
    if resolution is None:
        return frame
    return square(frame[None], resolution)[0].round().astype(np.uint8)


def _write_split(
    file: h5py.File,
    split: str,
    videos: dict[str, list[str]],
    resolution: int | None,
    compress: bool,
) -> None:
    files = [path for frames in videos.values() for path in frames]
    lengths = np.array([len(frames) for frames in videos.values()], np.int64)
    file[f"{split}_idx"] = np.cumsum(lengths) - lengths
    file[f"{split}_names"] = np.array(list(map(os.fsencode, videos)))
    first = _frame(files[0], resolution)
    layout = {"chunks": (1, *first.shape), "compression": "gzip"} if compress else {}
    data = file.create_dataset(f"{split}_data", (len(files), *first.shape), np.uint8, **layout)

    def load(path: str) -> np.ndarray:
        frame = _frame(path, resolution)
        if frame.shape != first.shape:
            raise DataError(
                f"{path} is {frame.shape[0]} x {frame.shape[1]}, but {files[0]} is "
                f"{first.shape[0]} x {first.shape[1]}. Pass `resolution` to resize them all."
            )
        return frame

    step = min(max(_BYTES_AT_ONCE // first.nbytes, 1), 1024)
    with progress(f"Writing {split}", len(files), "frames") as bar:
        for start in range(0, len(files), step):
            frames = parallel_map(load, files[start : start + step], thread_count(Resources()))
            data[start : start + len(frames)] = np.stack(frames)
            bar.update(len(frames))
