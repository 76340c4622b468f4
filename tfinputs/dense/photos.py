"""A batch of image files in Python: the compiled module decodes them, or else TensorFlow.

Unlike a graph, Python can catch the decoder's error, and so say which example it is about.
"""

from __future__ import annotations

import dataclasses
import math
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tfinputs._process import parallel_map
from tfinputs._tf import call_on_cpu, tf
from tfinputs.dense import compiled, decoder
from tfinputs.errors import DamageError, DataError

# In place of a file, a row may say where its decoded pixels are kept.
HANDLE = np.dtype([("magic", "S8"), ("store", "i8"), ("offset", "i8"), ("sides", "i4", 2)])
HANDLE_MAGIC = b"\x89PIXELS\n"

_ROWS_PER_TURN = 16  # So few that threads share a batch evenly, and that its boxes stay in cache.
_ALIGNMENT = 64  # TensorFlow copies an array that is aligned less.
_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\0\0\0\0IEND\xaeB`\x82"

Resize = Callable[["tf.Tensor", np.ndarray], "tf.Tensor"]  # Of frames, to some sides.


class Access(Protocol):
    """What the process knows of a source's images, beyond their bytes."""

    threads: int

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
    decoder: decoder.Decoder
    files: np.ndarray
    indices: np.ndarray

    def _handles(self, rows: slice) -> np.ndarray | None:
        files = self.files[rows]
        if len(files) and all(len(f) == HANDLE.itemsize and f[:8] == HANDLE_MAGIC for f in files):
            return np.frombuffer(b"".join(files), HANDLE)
        return None

    def _eagerly(self, row: int, function: Callable[[tf.Tensor, int], tf.Tensor]) -> np.ndarray:
        """Returns `function` of a file and its kind, or raises an error that names the example."""
        file = self.files[row]

        def call(given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            kind = self.decoder.plain_kind(file)
            if kind is None:
                kind = int(self.decoder.kinds(given["file"][None], ["it"])[0])
            return {"result": function(given["file"], kind)}

        try:
            return call_on_cpu(call, {"file": np.array(file, object)})["result"]
        except DataError as error:
            # A user's op may have given a decoding op other rows than the source's.
            known = len(self.indices) == len(self.files)
            place = self.access.place(int(self.indices[row])) if known else "An example"
            raise DamageError(
                f"{place}: the image {self.decoder.name!r} cannot be decoded: "
                f"{str(error).rstrip('.')}. Replace it, or leave it out with source.select; "
                "`tfinputs check --json` lists all such examples."
            ) from None

    def _decoded(self, row: int, box: Any, then: Callable[[Any], Any] = lambda x: x) -> np.ndarray:
        return self._eagerly(row, lambda f, kind: then(self.decoder.pixels(f, kind, ["it"], box)))

    def sides(self) -> np.ndarray:
        """Returns each image's height and width. Raises for one that is cut short."""
        if (handles := self._handles(slice(None))) is not None:
            return handles["sides"].copy()
        sides = np.zeros((len(self.files), 2), np.int32)
        if compiled.available():
            sides = compiled.measure(self.files.tolist())
        for row, (file, height) in enumerate(zip(self.files, sides[:, 0].tolist(), strict=True)):
            if height and file.endswith(b"\xff\xd9"):
                continue
            if file.startswith(_PNG_START) and file.endswith(_PNG_END) and max(file[16:24:4]) < 128:
                sides[row] = struct.unpack_from(">2i", file, 16)[::-1]
            elif _is_whole_jpeg(file):
                sides[row] = sides[row] if height else self._eagerly(row, self.decoder.sides)
            else:  # Decoded whole, as a crop would meet or miss the damage by chance.
                sides[row] = self._decoded(row, None, lambda image: tf.shape(image)[:2])
        return sides

    def _render(self, rows: slice, jobs: np.ndarray, out: np.ndarray, **more: Any) -> list[int]:
        """Has the module make these rows of JPEGs, and returns those that it has not made."""
        if not compiled.available():
            return list(range(len(self.files))[rows])
        files = self.files[rows].tolist()
        results = compiled.render(files, jobs, out, notes=self.access.notes(files), **more)
        return (np.flatnonzero(results == compiled.DECLINED) + rows.start).tolist()

    def _in_turns(self, work: Callable[[slice], None]) -> None:
        rows, threads = len(self.files), self.access.threads
        turns = [slice(at, min(at + _ROWS_PER_TURN, rows)) for at in range(0, rows, _ROWS_PER_TURN)]
        parallel_map(work, turns, threads)

    def pixels(self, boxes: np.ndarray) -> np.ndarray:
        """Returns the RGB bytes of each box, padded to the largest."""
        out = np.zeros((len(boxes), *boxes[:, 2:].max(0, initial=0), 3), np.uint8)
        jobs = np.zeros(len(boxes), compiled.JOB)
        jobs["box"] = boxes

        def work(rows: slice) -> None:
            for row in self._render(rows, jobs[rows], out[rows]):
                out[row, : boxes[row, 2], : boxes[row, 3]] = self._decoded(row, boxes[row])

        self._in_turns(work)
        return out

    def resized(
        self,
        jobs: np.ndarray,
        size: Sequence[int],
        resize: Resize | None,
        jitters: np.ndarray | None,
        scale: Any,
    ) -> np.ndarray:
        """Returns float32 images of `size`, as `compiled.render` describes them.

        `resize` takes the place of the module's own, and then nothing is flipped or scaled.
        """
        out = _empty((len(jobs), *size, 3), np.float32)

        def from_pixels(rows: slice, images: Sequence[np.ndarray], boxes: np.ndarray) -> None:
            if resize is None:
                own = jobs[rows].copy()
                own["kind"], own["box"] = compiled.PIXELS, boxes
                own["stride"] = [image.shape[1] for image in images]
                more = {"jitters": None if jitters is None else jitters[rows], "scale": scale}
                results = compiled.render(images, own, out[rows], **more)
                if not results.all():
                    raise MemoryError
                return
            for row, image, (_, left, _, width) in zip(
                range(rows.start, rows.stop), images, boxes, strict=True
            ):
                box = {"image": image[:, left : left + width]}
                out[row] = call_on_cpu(lambda t, r=row: {"": fitted(r, t["image"])}, box)[""]

        def fitted(row: int, image: tf.Tensor) -> tf.Tensor:
            assert resize is not None
            frames = resize(tf.raw_ops.ExpandDims(input=image, axis=0), jobs["sides"][row])
            if tuple(jobs["sides"][row]) == tuple(size):
                return frames
            return tf.slice(frames, [0, *jobs["corner"][row], 0], [1, *size, 3])

        def work(rows: slice) -> None:
            boxes = jobs["box"][rows]
            if (handles := self._handles(rows)) is not None:
                from_pixels(rows, self.access.lines(handles, boxes), boxes * (0, 1, 1, 1))
                return
            rest: Sequence[int] = range(rows.start, rows.stop)
            if resize is None:
                own = None if jitters is None else jitters[rows]
                rest = self._render(rows, jobs[rows], out[rows], jitters=own, scale=scale)
            for row in rest:
                one, box = slice(row, row + 1), jobs["box"][row]
                if not compiled.available():
                    out[row] = self._decoded(row, box, lambda image, r=row: fitted(r, image))
                    continue
                image = np.empty((1, *box[2:], 3), np.uint8)
                if resize is None or self._render(one, jobs[one], image):
                    image = self._decoded(row, box)[None]
                from_pixels(one, list(image), box[None] * (0, 0, 1, 1))

        self._in_turns(work)
        return out


def _is_whole_jpeg(file: bytes) -> bool:
    # Bytes may follow the end marker. A thumbnail has one too, but before the last scan starts.
    ends = file.endswith(b"\xff\xd9") or file.rfind(b"\xff\xd9") > file.rfind(b"\xff\xda\0")
    return ends and file.startswith(b"\xff\xd8\xff")
