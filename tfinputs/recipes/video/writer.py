"""Writes the HDF5 file from folders of frames."""

from __future__ import annotations

import io
import mimetypes
import os
import pathlib
from typing import Any

import h5py
import numpy as np

from tfinputs import ConfigError, DataError
from tfinputs.recipes.image_files import on_all_cores, read_rgb, visible
from tfinputs.recipes.toolkit import (
    Path,
    atomic,
    check_int,
    globs,
    image_catalogue,
    normalized,
    progress,
    store,
)
from tfinputs.recipes.video.clips import VERSION, VERSION_ATTRIBUTE
from tfinputs.recipes.video.frames import square

Videos = dict[str, list[str]]  # The files of the frames, by the folder within its split.

_BYTES_AT_ONCE = 64 * 2**20


class _Output(io.FileIO):
    """A file that keeps a failed write from HDF5, which would then crash the process at its exit.

    Attributes:
        error: The first failure, for the caller to raise.
    """

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def check(self) -> None:
        if self.error:
            raise self.error


def write_videos(
    folder: Path,
    data_file: Path,
    *,
    resolution: int | None = None,
    compress: bool = False,
    overwrite: bool = False,
) -> dict[str, int]:
    """Writes each split under `folder`, and returns how many videos each has.

    The splits are `folder`/train, `folder`/test, and any other folder of videos beside them. A
    video is a folder of images, at any depth. Names sort naturally: 2.png comes before 10.png.
    The file appears only once it is whole.

    Args:
        resolution: Resizes and crops each frame as `preprocess` does. None keeps the frames, and
            those of a split must then be equally large.
        compress: Stores each frame as a gzip chunk of its own.
    """
    if resolution is not None:
        check_int("resolution", resolution)
    if not store.of(folder, data_file).is_local:
        raise ConfigError("write_videos works on local files. Copy the result afterwards.")
    root, target = pathlib.Path(normalized(folder)).absolute(), normalized(data_file)
    if os.path.exists(target) and not overwrite:
        raise ConfigError(f"{target} exists. Choose another name, or pass overwrite=True.")
    try:
        splits = _splits(root, target)
    except OSError as error:
        raise store.unreadable(error.filename, error.strerror) from None
    with atomic.writing(target) as partial, _Output(partial, "w+") as output:
        try:
            with h5py.File(output, "w") as file:
                file.attrs[VERSION_ATTRIBUTE] = VERSION
                for split, videos in splits.items():
                    _write_split(file, output, split, videos, resolution, compress)
        finally:
            output.check()
    return {split: len(videos) for split, videos in splits.items()}


def _files(path: pathlib.Path) -> list[pathlib.Path]:
    """Returns a file, or the visible files below a folder, taking each folder once."""
    if not path.exists():
        raise DataError(f"The link {path} leads nowhere. Mend it or remove it.")
    names = image_catalogue.walk(str(path))[0] if path.is_dir() else [""]
    return sorted(path / name for name in names)


def _splits(root: pathlib.Path, target: str) -> dict[str, Videos]:
    """Returns the videos of each split, or raises if a frame or video would be left out."""
    splits: dict[str, Videos] = {name: {} for name in ("train", "test") if (root / name).is_dir()}
    if not splits:
        raise DataError(
            f"{root} has no folder 'train' or 'test'. Lay the frames out as "
            f"{root / 'train' / 'VIDEO' / '0.png'}."
        )
    # Each split is listed by itself, so that "test" may be a link to "train".
    found = [path for name in splits for path in _files(root / name)]
    # Other folders are splits too, less the output and the files that links have led to already.
    known = {os.path.realpath(path) for path in [*map(str, found), target]}
    for entry in visible(root):
        real = os.path.realpath(entry)  # A link to `root` or above it would take in everything.
        if not (entry.name in splits or real in known or root.resolve().is_relative_to(real)):
            found += [path for path in _files(entry) if os.path.realpath(path) not in known]
    images = (str(path) for path in found if path.is_file() and image_catalogue.is_image(str(path)))
    for frame in sorted(images, key=globs.natural_key):
        parts = pathlib.Path(frame).relative_to(root).parts
        if len(parts) < 3:
            raise DataError(
                f"{frame} is in no video. Move it to its video's folder in a split, or away."
            )
        splits.setdefault(parts[0], {}).setdefault("/".join(parts[1:-1]), []).append(frame)
    for name, videos in splits.items():
        if not videos:
            raise DataError(f"{root / name} holds no frames. Give each video a folder of images.")
    homes = {root / name / video for name, videos in splits.items() for video in videos}
    names = {home.name for home in homes}
    for path in found:
        if not (mimetypes.guess_type(f"x{path.suffix.lower()}")[0] or "").startswith("video/"):
            continue
        # A video file is harmless if its frames lie beside it or in a folder of its name. For one
        # outside the splits, that folder may be in any split.
        is_original = path.relative_to(root).parts[0] not in splits and path.stem in names
        if not is_original and not homes & {path.parent, path.with_suffix("")}:
            raise DataError(
                f"{path} is a video file, but only frames are read. Extract its frames to the "
                f"folder {path.with_suffix('')}, or move it away."
            )
    return splits


def _frame(path: str, resolution: int | None) -> np.ndarray:
    frame = np.asarray(read_rgb(path))
    if resolution is None:
        return frame
    return square(frame[None], resolution)[0].round().astype(np.uint8)


def _write_split(
    file: h5py.File,
    output: _Output,
    split: str,
    videos: Videos,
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
            frames = on_all_cores(load, files[start : start + step])
            data[start : start + len(frames)] = np.stack(frames)
            output.check()
            bar.update(len(frames))
