"""Batches of NumPy arrays, for custom loops."""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tfinputs._process import INTERRUPTED, Cancellation
from tfinputs._tf import as_error, leave_gpus_alone, tf
from tfinputs.errors import Error

if TYPE_CHECKING:
    from tfinputs.account import Account
    from tfinputs.meter import Meter
    from tfinputs.resume import ResumeState


class Batches:
    """An iterator of batches that knows its step. `InputFn.numpy` and `InputFn.jax` make one.

    After an error or Ctrl-C, the next call tries the same step again. As a context manager it
    closes itself.

    Attributes:
        step: The step of the next batch, and so the number of steps taken since step 0.
    """

    def __init__(
        self,
        step: int,
        *,
        datasets: Callable[..., Sequence[tf.data.Dataset]],
        assemble: Callable[..., Any],
        state: Callable[[int], ResumeState],
        errors: Sequence[Error],
        meter: Callable[[], Meter],
    ) -> None:
        """`assemble` makes a batch from one element of each of the `datasets`."""
        leave_gpus_alone()
        self.step = step
        self._datasets, self._assemble, self._state = datasets, assemble, state
        self._errors, self._closed = errors, False
        self._meter, self._first_arrival = meter(), 0.0
        self._start()

    def _start(self) -> None:
        cancellation = Cancellation()
        options = {"start_step": self.step, "cancellation": cancellation, "meter": self._meter}
        if tf.executing_eagerly():
            with tf.device("CPU"):
                iterators = [dataset.as_numpy_iterator() for dataset in self._datasets(**options)]
        else:
            with tf.Graph().as_default() as graph:
                iterators = [_from_session(graph, dataset) for dataset in self._datasets(**options)]
        self._iterators = iterators
        self._stop = weakref.finalize(self, _stop, iterators, cancellation)
        self._stop.atexit = False

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        if not self._iterators:
            self._start()
        asked = time.perf_counter()
        try:
            batch = self._assemble(*[next(iterator) for iterator in self._iterators])
        except BaseException as failure:
            self._closed = isinstance(failure, StopIteration)
            self._stop()  # They may have moved past this step.
            if not isinstance(failure, (tf.errors.OpError, UnicodeDecodeError)):
                raise
            error: Error = as_error(failure)
        else:
            self.step += 1
            if not self._first_arrival:
                self._first_arrival = time.perf_counter()
            else:
                self._meter.waited += (now := time.perf_counter()) - asked
                self._meter.elapsed = now - self._first_arrival
            return batch
        if INTERRUPTED in str(error):  # By a Ctrl-C that the program has caught elsewhere.
            return next(self)
        # The reader's own exception has the right class and cause.
        raise next((known for known in self._errors if str(known) == str(error)), error)

    def state(self) -> ResumeState:
        """Returns what to save beside a checkpoint, to go on with the next batch."""
        return self._state(self.step)

    def account(self) -> Account:
        """Returns how much of its time this iterator's caller has waited, and for what."""
        return self._meter.account()

    def close(self) -> None:
        """Stops the reading threads and frees their buffers. The iterator then ends."""
        self._closed = True
        self._stop()

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stop(iterators: list[Any], cancellation: Cancellation) -> None:
    cancellation.until = math.inf  # Or destroying the iterators would wait for their reads.
    iterators.clear()


def _from_session(graph: tf.Graph, dataset: tf.data.Dataset) -> Iterator[Any]:
    with graph.as_default():
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
        element, tables = iterator.get_next(), tf.compat.v1.tables_initializer()
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    with contextlib.closing(tf.compat.v1.Session(graph=graph, config=config)) as session:
        session.run([tables, iterator.initializer])
        fetch = session.make_callable(element)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                yield fetch()


def by_device(devices: int, batch: Any) -> Any:
    """Returns `batch` with its rows split along a new first axis, as `jax.pmap` takes them."""
    return tf.nest.map_structure(
        lambda rows: rows.reshape(devices, len(rows) // devices, *rows.shape[1:]), batch
    )
