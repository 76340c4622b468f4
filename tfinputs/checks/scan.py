"""One pass over every example, which goes past those that cannot be read and reports them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfinputs import hashing
from tfinputs._process import progress
from tfinputs._tf import as_error, call_on_cpu, plain, tf
from tfinputs.callers import with_labels
from tfinputs.checks.images import Images
from tfinputs.checks.places import listed, places
from tfinputs.checks.report import Report, counted
from tfinputs.dense import sizing
from tfinputs.errors import DamageError, DataError
from tfinputs.ops import mixing
from tfinputs.reading.streamed import batched
from tfinputs.sources import base, scan, sequential
from tfinputs.sources.damage import bisected
from tfinputs.spec import Arrays, Batch, length_key, with_lengths
from tfinputs.transform import Transform

MOST_BAD_ROWS = 1000  # Each takes a read of its own to find, so the scan gives up after these.
_MOST_STREAMED_ROWS = 1024
_FAULTS = {
    "damage": (
        "cannot be read",
        'Copy or write the data again. Until then, on_error = "skip" takes a job past them.',
    ),
    "schema": (
        "cannot be decoded as the others are",
        "Write those examples again, or give `features` a schema that all of them fit.",
    ),
    "pipeline": ("cannot pass the ops", "Correct those examples, or the op."),
    "tpu": ("cannot go to a TPU", "Leave it out with ops.Select or the source's `features`."),
}


class ScannedRows(NamedTuple):
    """Usable examples, as the source gives them and as the ops leave them."""

    indices: np.ndarray
    decoded: Arrays
    transformed: Arrays


class _Failure(NamedTuple):
    """Consecutive examples that failed a check together."""

    first: int
    last: int
    check: str
    message: str


@dataclasses.dataclass
class Scan:
    """Iterates over a source's usable rows, and then adds the others to `report`.

    Attributes:
        transform: The job's ops and its rules for a TPU, if there is a job.
        what: The data's name in findings.
        whole: Whether the scan came to the end.
    """

    source: base.Source
    transform: Transform | None
    report: Report
    what: str
    whole: bool = True
    _failures: list[_Failure] = dataclasses.field(default_factory=list)

    def __iter__(self) -> Iterator[ScannedRows]:
        source, failures, reached = self.source, self._failures, 0
        parts = sequential.sequential_parts(source)
        for indices, both in self._by_part(parts) if parts else self._by_index():
            reached += len(indices)
            if not isinstance(both, DamageError):
                yield ScannedRows(
                    indices, _of_stage("decoded/", both), _of_stage("transformed/", both)
                )
            if len(failures) >= MOST_BAD_ROWS and reached > failures[-1].last:
                self.whole = False
                break
        self.report.examples += reached
        among = f"{'' if self.whole else 'the first '}{counted(reached)}"
        unread = {failure.first for failure in failures if failure.check in ("damage", "schema")}
        if bad_images := self._images.conclude(self.report, unread):  # They fail the ops too.
            failures = [failure for failure in failures if failure.first not in bad_images]
        for check, (fault, remedy) in _FAULTS.items():
            if bad := [failure for failure in failures if failure.check == check]:
                rows = [failure.first for failure in bad]
                problem = f"{len(bad):,} of {among} in {self.what} {fault}: {listed(rows)}."
                problem += f" The first: {bad[0].message}"
                self.report.add(check, problem, remedy, examples=rows, places=places(source, rows))
        if not parts and not any(failure.check == "damage" for failure in failures):
            try:
                source.check_intact()  # For damage that belongs to no row.
            except DamageError as error:
                self.report.add_error("damage", error)

    @functools.cached_property
    def _images(self) -> Images:
        return Images(self.source, self.transform.ops if self.transform else (), self.what)

    def _by_index(self) -> Iterator[tuple[np.ndarray, Arrays | DamageError]]:
        def load(indices: np.ndarray) -> Arrays:
            self._images.see(indices, stored := self.source.read(indices, hashing.fold(0, indices)))
            return call_on_cpu(self.source.decode, stored) if self.source.decodes else stored

        read = functools.partial(self._tried, load)
        return scan.chunks(self.source, "Scanning", read=read, parallel=False)

    def _by_part(self, parts: base.Parts) -> Iterator[tuple[np.ndarray, Arrays | DamageError]]:
        """Streams the data, which cannot go past damage, and so finds the first in each shard."""

        def decode(chunk: Any, positions: tf.Tensor) -> tuple[Batch, Batch]:
            rows = tf.nest.map_structure(lambda column: tf.gather(column, positions), chunk)
            stored = parts.parse(rows)
            strings = {name: x for name, x in stored.items() if x.dtype == tf.string}
            return strings, self.source.decode(stored)

        def load(chunk: Any, indices: np.ndarray) -> Arrays:
            strings, decoded = map(_in_numpy, decode(chunk, indices - first))
            self._images.see(indices, strings)
            return decoded

        def chunks_of(part: Any) -> tf.data.Dataset:
            rows = sequential.whole_part(parts, part)
            return batched(rows.unbatch(), fitting, whole=False).prefetch(1) if fitting else rows

        fitting = self._rows_that_fit(parts)
        # Each is traced once, since tracing anew for each of a thousand shards would be slow.
        chunks_of = _traced(chunks_of, tf.TensorSpec([], "int64"))
        decode = _traced(decode, chunks_of(0).element_spec, tf.TensorSpec([None], "int64"))
        first, errors = 0, []
        with progress("Scanning", sum(parts.sizes), "B") as bar:
            for part, size in enumerate(parts.sizes):
                try:
                    for chunk in chunks_of(part):
                        indices = first + np.arange(len(tf.nest.flatten(chunk)[0]))
                        read = functools.partial(self._tried, functools.partial(load, chunk))
                        yield from bisected(read, indices)
                        first += len(indices)
                        bar.set_postfix_str(counted(first), refresh=False)
                        bar.update(0)
                except tf.errors.OpError as error:
                    errors.append(as_error(error))
                bar.update(size)
        if errors:
            self.report.add(
                "damage",
                f"{len(errors):,} of {counted(len(parts.sizes), 'shard')} in {self.what} cannot "
                f"be read to the end. The first: {errors[0]}",
                _FAULTS["damage"][1],
            )

    def _rows_that_fit(self, parts: base.Parts) -> int | None:
        """Returns how many rows to stream at a time, by the bytes of the first, if those decode."""

        def with_decoded(_: Any, chunk: Any) -> Any:
            return chunk, dict(self.source.decode(parts.parse(chunk)))

        with contextlib.suppress(tf.errors.OpError):
            # Numbered, or tf.data would spread a chunk that is a tuple over several arguments.
            first = sequential.whole_part(parts, 0).take(1).enumerate()
            for chunk in first.map(plain(with_decoded)):
                both = tf.nest.flatten(chunk)
                row_bytes = sizing.nbytes(x.numpy() for x in both) // len(both[0])
                return min(sizing.rows_per_chunk(row_bytes), _MOST_STREAMED_ROWS)
        return None

    def _tried(self, load: Callable[[np.ndarray], Arrays], indices: np.ndarray) -> Arrays:
        """Does all that a job would do to some rows, and returns them before and after the ops."""
        with self._checking("schema", indices):
            decoded = transformed = dict(load(indices))
        for name, feature in self.source.spec.items():
            if feature.missing is not None:  # As the job's transform does.
                lacking = ~decoded[length_key(name)].reshape(len(indices), -1).any(axis=1)
                # If no row has a value, the last axis is empty, and needs a place for the mark.
                room = [(0, 0)] * len(feature.shape) + [(0, int(not decoded[name].shape[-1]))]
                decoded[name] = np.pad(decoded[name], room)
                decoded[name][lacking] = feature.missing
        if self.transform is not None and self.transform.ops:
            with self._checking("pipeline", indices):
                transformed = _in_numpy(self._run_ops(decoded, hashing.fold(0, indices)))
        for name, values in transformed.items():
            # Of a TPU's rules, only that for uint64 depends on the values.
            if values.dtype == np.uint64 and self.transform is not None and self.transform.tpu:
                with self._checking("tpu", indices):
                    self.transform.for_tpu(name, tf.constant(values))
        stages = {"decoded/": decoded, "transformed/": transformed}
        return {stage + name: x for stage, batch in stages.items() for name, x in batch.items()}

    @contextlib.contextmanager
    def _checking(self, check: str, indices: np.ndarray) -> Iterator[None]:
        """Notes a failure, and raises it as damage, so that the rows are tried again in halves."""
        try:
            yield
        except (DataError, tf.errors.OpError) as error:
            message = str(error if isinstance(error, DataError) else as_error(error))
            check = "damage" if isinstance(error, DamageError) else check
            # A half that fails takes the place of its whole. If neither does, the whole stays:
            # its rows are usable alone, but disagree with one another.
            if self._failures and self._failures[-1].last >= indices[-1]:
                self._failures.pop()
            self._failures.append(_Failure(int(indices[0]), int(indices[-1]), check, message))
            raise DamageError(message) from None

    @functools.cached_property
    def _run_ops(self) -> Any:
        """The ops as a graph, as a job runs them, traced once for batches of any size."""
        assert self.transform is not None
        steps = list(map(mixing.unmixed, self.transform.ops))
        transform = dataclasses.replace(self.transform, ops=steps, tpu=False)
        signature = {
            name: tf.TensorSpec([None, *feature.shape], tf.as_dtype(feature.dtype))
            for name, feature in with_lengths(self.source.spec).items()
        }

        def run(batch: Batch, seeds: tf.Tensor) -> Batch:
            return with_labels(transform.after_decoding(batch, seeds, None), transform.label)

        return _traced(run, signature, tf.TensorSpec([None], "int64"))


def _traced(function: Callable[..., Any], *signature: Any) -> Any:
    return tf.function(function, input_signature=signature, autograph=False)


def _in_numpy(batch: Batch) -> Arrays:
    return {name: value.numpy() for name, value in batch.items()}


def _of_stage(stage: str, both: Arrays) -> Arrays:
    return {name.removeprefix(stage): x for name, x in both.items() if name.startswith(stage)}
