"""Other loaders on the photographs: a random resized crop to 224, a flip, and float32 in 0 to 1.

Each is set up in the fastest way that we found. All but tf.data resize to bytes, which is less
work than the floats of tf.data and tfinputs.
"""

from __future__ import annotations

import dataclasses
import importlib
import math
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.formats.common import CORES

SIDE, BATCH = 224, 64
AREAS, RATIOS = (0.08, 1.0), (3 / 4, 4 / 3)


def dali(paths: Sequence[str]) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None, seed=0)
    def graph() -> Any:
        files, _ = fn.readers.file(files=list(paths), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            files,
            random_area=AREAS,
            random_aspect_ratio=RATIOS,
            adjust_orientation=False,
            use_fast_idct=True,  # As TensorFlow does.
        )
        images = fn.resize(images, size=[SIDE, SIDE], antialias=False)
        flips = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, std=255.0, mirror=flips, output_layout="HWC")

    pipeline = graph()
    pipeline.build()
    while True:
        yield _DaliBatch(pipeline.run()[0])


@dataclasses.dataclass
class _DaliBatch:
    """Copied into an array only when it is checked."""

    images: Any

    def __len__(self) -> int:
        return len(self.images)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.images.as_array()


def _box(rng: np.random.Generator, height: int, width: int) -> tuple[slice, slice]:
    for _ in range(10):
        area, ratio = height * width * rng.uniform(*AREAS), math.exp(rng.uniform(*np.log(RATIOS)))
        down, across = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < down <= height and 0 < across <= width:
            top, left = rng.integers([height - down + 1, width - across + 1])
            return slice(top, top + down), slice(left, left + across)
    return slice(None), slice(None)


def grain(paths: Sequence[str]) -> Any:
    """On threads, which is faster here than processes, as OpenCV releases the GIL."""
    import cv2
    import grain
    from absl import flags

    def crop(path: str, rng: np.random.Generator) -> np.ndarray:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        image = cv2.resize(image[_box(rng, *image.shape[:2])], (SIDE, SIDE))
        return cv2.flip(image, 1) if rng.integers(2) else image

    flags.FLAGS.mark_as_parsed()
    cv2.setNumThreads(0)
    images = grain.MapDataset.source(paths).seed(0).shuffle().repeat().random_map(crop).batch(BATCH)
    floats = images.map(lambda batch: np.multiply(batch, 1 / 255, dtype=np.float32))
    return floats.to_iter_dataset(grain.ReadOptions(num_threads=CORES, prefetch_buffer_size=CORES))


def torchvision(paths: Sequence[str]) -> Iterator[Any]:
    import torch
    from torchvision import io
    from torchvision.transforms import v2

    crop = v2.Compose([v2.RandomResizedCrop(SIDE, antialias=False), v2.RandomHorizontalFlip()])

    class Photos(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(paths)

        def __getitem__(self, index: int) -> Any:
            return crop(io.decode_image(paths[index], io.ImageReadMode.RGB)).permute(1, 2, 0)

    torch.set_num_threads(1)
    order = torch.utils.data.RandomSampler(Photos(), num_samples=10**7)
    loader = torch.utils.data.DataLoader(
        Photos(), BATCH, sampler=order, num_workers=CORES, multiprocessing_context="fork"
    )
    return map(v2.ToDtype(torch.float32, scale=True), loader)  # Only bytes cross between processes.


def import_ffcv() -> None:
    """FFCV's idle threads would spin, and OpenCV would start more under each."""
    os.environ.update(OMP_WAIT_POLICY="passive", OPENCV_FOR_THREADS_NUM="1")
    importlib.import_module("ffcv")


def write_ffcv(paths: Sequence[str], out: pathlib.Path, mode: str, long_side: int | None) -> None:
    import cv2
    from ffcv.fields import RGBImageField
    from ffcv.writer import DatasetWriter

    class Photos:
        def __len__(self) -> int:
            return len(paths)

        def __getitem__(self, index: int) -> Any:
            return (cv2.imread(paths[index], cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION),)

    cv2.setNumThreads(0)
    fields = {"image": RGBImageField(write_mode=mode, max_resolution=long_side, jpeg_quality=90)}
    page = 2**26 if mode == "raw" and not long_side else 2**23  # It must hold the largest image.
    DatasetWriter(str(out), fields, page, CORES).from_indexed_dataset(Photos())


def ffcv(path: pathlib.Path, count: int) -> Any:
    from ffcv import transforms
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.pipeline.allocation_query import AllocationQuery
    from ffcv.pipeline.compiler import Compiler
    from ffcv.pipeline.operation import Operation

    class Scale(Operation):
        """Faster than FFCV's own NormalizeImage, which looks each value up."""

        def declare_state_and_memory(self, state: Any) -> Any:
            floats = np.dtype(np.float32)
            return dataclasses.replace(state, dtype=floats), AllocationQuery(state.shape, floats)

        def generate_code(self) -> Any:
            in_parallel = Compiler.get_iterator()

            def scale(images: Any, out: Any) -> Any:
                for row in in_parallel(len(images)):
                    given, scaled = images[row].ravel(), out[row].ravel()
                    for at in range(len(given)):
                        scaled[at] = np.float32(given[at]) * np.float32(1 / 255)
                return out

            scale.is_parallel = True  # type: ignore[attr-defined]
            return scale

    crop = RandomResizedCropRGBImageDecoder((SIDE, SIDE), AREAS, RATIOS)
    steps = [crop, transforms.RandomHorizontalFlip(), Scale(), transforms.ToTensor()]
    epochs = np.tile(np.arange(count), 10**6 // count + 1)  # As one, since starting one is slow.
    return Loader(
        str(path),
        BATCH,
        CORES,
        order=OrderOption.RANDOM,
        indices=epochs,
        pipelines={"image": steps},
    )
