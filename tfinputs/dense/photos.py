"""A batch of image files in Python, which can call the compiled module and name a bad example.

TensorFlow's decoder is called here only for the rare file: in a graph, a call costs far less.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tfinputs._process import parallel_map
from tfinputs._tf import call_on_cpu, tf
from tfinputs.dense import compiled, headers
from tfinputs.dense.decoder import Decoder
from tfinputs.errors import DamageError, DataError

# In place of a file, a row may say where its decoded pixels are kept. It starts as a JPEG does, so
# that it passes for a file in the graph.
HANDLE = np.dtype([("magic", "S8"), ("store", "i8"), ("offset", "i8"), ("sides", "i4", 2)])
HANDLE_MAGIC = b"\xff\xd8\xff\0KEPT"

_ROWS_PER_TURN = 16  # So few that threads share a batch evenly, and that its boxes stay in cache.
_ALIGNMENT = 64  # TensorFlow copies an array that is aligned less.


class Access(Protocol):
    """What the process knows of a source's images, beyond their bytes."""

    threads: int
    has_pixels: bool  # Whether there may be handles.

    def place(self, index: int) -> str:
        """Returns the file and the record of an example."""

    def notes(self, files: Sequence[bytes]) -> tuple[Sequence[Any], np.ndarray] | None:
        """Returns the `notes` of `compiled.render`, if an index has any."""

    def lines(self, handles: np.ndarray, boxes: np.ndarray) -> Sequence[np.ndarray]:
        """Returns, for each handle, the whole lines of pixels that its box touches."""


class _Spare(list[np.ndarray]):
    """The memory of batches that are gone. It lasts only as long as some batch does."""


_spare = weakref.WeakValueDictionary[int, _Spare]()


def _empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Returns an aligned array. Fresh pages would cost the kernel as much as resizing costs us."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = _spare.setdefault(size, _Spare())
    try:
        memory = spare.pop()
    except IndexError:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
    # Through a memoryview, so that a view of the array keeps the array alive, not only its memory.
    array = np.frombuffer(memory.data, dtype, math.prod(shape), -memory.ctypes.data % _ALIGNMENT)
    weakref.finalize(array, spare.append, memory).atexit = False
    return array.reshape(shape)


@dataclasses.dataclass(frozen=True)
class Photos:
    """The files, or handles, of the examples at `indices`."""

    access: Access
    decoder: Decoder
    files: np.ndarray
    indices: np.ndarray

    def __getitem__(self, rows: slice) -> Photos:
        return Photos(self.access, self.decoder, self.files[rows], self.indices[rows])

    @property
    def _handles(self) -> np.ndarray | None:
        if self.access.has_pixels and all(file.startswith(HANDLE_MAGIC) for file in self.files):
            return np.frombuffer(b"".join(self.files), HANDLE)
        return None

    def _by_tensorflow(self, row: int, box: Any) -> np.ndarray:
        def decode(given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            kind = int(self.decoder.kinds(given["file"][None], ["it"])[0])
            return {"pixels": self.decoder.pixels(given["file"], kind, ["it"], box)}

        try:
            return call_on_cpu(decode, {"file": np.array(self.files[row], object)})["pixels"]
        except DataError as error:
            index = int(self.indices[row])
            raise DamageError(
                f"{self.access.place(index) if index >= 0 else 'An example'}: the image "
                f"{self.decoder.name!r} cannot be decoded: {str(error).rstrip('.')}. Replace it, "
                "or leave it out with source.select; `tfinputs check --json` lists all such."
            ) from None

    def measure(self) -> np.ndarray:
        """Returns each image's height and width, and 1 if Python can decode it quickly.

        The sides are 0 where only decoding tells them. A file that is cut short is an error now,
        as a crop would meet or miss the damage by chance.
        """
        table, files = np.zeros((len(self.files), 3), np.int32), self.files.tolist()
        if (handles := self._handles) is not None:
            table[:, :2] = handles["sides"]
        elif compiled.available():
            table[:, :2] = compiled.measure(files)
        table[:, 2] = table[:, 0] > 0
        for row, (file, plain) in enumerate(zip(files, table[:, 2].tolist(), strict=True)):
            if handles is None and not (plain and file.endswith(b"\xff\xd9")):
                # A sequential JPEG that the module declines is rare, or has a broken header.
                sides = headers.sides(file, sequential=plain or not compiled.available())
                table[row, :2] = sides or self._by_tensorflow(row, None).shape[:2]
        return table

    def pixels(self, box: np.ndarray) -> np.ndarray:
        """Returns a box of the only image."""
        if (handles := self._handles) is not None:
            return self.access.lines(handles, box[None])[0][:, box[1] : box[1] + box[3]]
        if compiled.available():
            out, jobs = np.empty((1, *box[2:], 3), np.uint8), np.zeros(1, compiled.JOB)
            jobs["box"], files = box, self.files.tolist()
            if compiled.render(files, jobs, out, notes=self.access.notes(files))[0]:
                return out[0]
        return self._by_tensorflow(0, box)

    def whole(self) -> np.ndarray:
        """Returns all of the only image."""
        ((height, width, plain),) = self.measure()
        if not plain:
            return self._by_tensorflow(0, None)
        return self.pixels(np.array([0, 0, height, width]))

    def resized(
        self, jobs: np.ndarray, others: np.ndarray, jitters: np.ndarray, scale: Any
    ) -> np.ndarray:
        """Returns what `compiled.render` makes. `others` are the images of the RESIZED jobs."""
        out = _empty((len(jobs), *others.shape[1:]), np.float32)
        for row, image in zip(
            np.flatnonzero(jobs["kind"] == compiled.RESIZED), others, strict=True
        ):
            out[row] = np.flip(image, tuple(np.flatnonzero(jobs["flips"][row])))

        def from_pixels(rows: slice, images: Sequence[np.ndarray], box_parts: Any) -> None:
            own = jobs[rows].copy()
            own["kind"], own["box"] = compiled.PIXELS, own["box"] * box_parts
            own["stride"] = [image.shape[1] for image in images]
            if not compiled.render(images, own, out[rows], jitters[rows], scale).all():
                raise MemoryError

        def work(start: int) -> None:
            some = self[rows := slice(start, start + _ROWS_PER_TURN)]
            if (handles := some._handles) is not None:
                return from_pixels(
                    rows, self.access.lines(handles, jobs["box"][rows]), (0, 1, 1, 1)
                )
            notes = self.access.notes(files := some.files.tolist())
            results = compiled.render(files, jobs[rows], out[rows], jitters[rows], scale, notes)
            for row in (start + np.flatnonzero(results == compiled.DECLINED)).tolist():
                image = self._by_tensorflow(row, jobs["box"][row])
                from_pixels(slice(row, row + 1), [image], (0, 0, 1, 1))

        parallel_map(work, range(0, len(jobs), _ROWS_PER_TURN), self.access.threads)
        return out
