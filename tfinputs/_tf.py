"""TensorFlow, imported on first use, and errors raised from inside a graph.

Write `from tfinputs._tf import tf`: `import tfinputs` must not import TensorFlow.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tfinputs._process import INTERRUPTED, Cancellation, Cancelled, callback, guard_callbacks, log
from tfinputs.account import DECODE, charged
from tfinputs.errors import DataError, Error


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__version__", "__internal__"):
            raise AttributeError(name)  # Introspection (pickle, doctest) is no reason to import.
        if importlib.util.find_spec("tensorflow") is None:
            raise Error(
                "TensorFlow is not installed. In the tfinputs checkout, run "
                "`pip install '.[tensorflow]'` (or '.[cpu]', or '.[estimator]' for Estimator)."
            )
        value = getattr(importlib.import_module("tensorflow"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LazyTensorFlow()

# TensorFlow wraps a message in node names and stack traces; these marks let us find it again.
_OPEN, _CLOSE = "[tfinputs: ", " :tfinputs]"

_CALLBACKS: list[Any] = []
_fork = types.SimpleNamespace(after_start=False)


def plain(function: Callable[..., Any]) -> Any:
    """Returns `function` marked so that tf.data traces it without AutoGraph, which is slow."""
    return tf.autograph.experimental.do_not_convert(lambda *arguments: function(*arguments))


def leave_gpus_alone() -> None:
    """Hides the GPUs from TensorFlow, which would take all their memory, unless it has started."""
    if tf.config.get_visible_devices("GPU"):
        with contextlib.suppress(RuntimeError):  # Started: the program uses them on purpose.
            tf.config.set_visible_devices([], "GPU")
            log.warning(
                "The GPUs are now hidden from TensorFlow, to leave their memory to JAX or PyTorch. "
                "To keep them, call tf.config.list_logical_devices() first."
            )


def eager_context() -> Any:
    """Returns the state of eager execution, which alone knows the current device scope."""
    return importlib.import_module("tensorflow.python.eager.context").context()


def call_on_cpu(function: Callable[..., Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `function` of a dict of tensors, in NumPy, run eagerly on the calling thread.

    No pool of threads is used, because its threads might be the ones that wait for this call.
    """
    if not _has_started():
        # This call starts TensorFlow, before anyone has said whether the model is TensorFlow's. So
        # it is told to take a GPU's memory only when it uses it, and not all at once.
        for gpu in tf.config.list_physical_devices("GPU"):
            with contextlib.suppress(RuntimeError, ValueError):  # The program has set them up.
                tf.config.experimental.set_memory_growth(gpu, True)
    try:
        with charged(DECODE), tf.__internal__.eager_context.eager_mode(), tf.device("CPU"):
            tensors = {
                name: tf.convert_to_tensor(array, tf.as_dtype(array.dtype))
                for name, array in arrays.items()
            }
            return {name: value.numpy() for name, value in function(tensors).items()}
    except (tf.errors.OpError, UnicodeDecodeError) as error:
        raise as_error(error) from None


def _has_started() -> bool:
    """Returns whether TensorFlow has set up its devices and threads, which it does only once."""
    imported = "tensorflow.python.eager.context" in sys.modules
    return imported and eager_context()._context_handle is not None


def _note_fork() -> None:
    _fork.after_start = _has_started()


os.register_at_fork(after_in_child=_note_fork)


def prepare_process() -> None:
    """Raises if this process cannot run a dataset, and guards it against hangs if it can."""
    if _fork.after_start:
        raise Error(
            "This process was forked after TensorFlow had started, and its threads were not "
            "copied, so a dataset could hang. Use multiprocessing.get_context('spawn'), or fork "
            "before the first batch is read."
        )
    guard_callbacks(tf.data.Iterator, _let_interrupt_through)


def _let_interrupt_through() -> None:
    """Lets a pending Ctrl-C arrive as KeyboardInterrupt, although a cancelled read fails first.

    Python raises it in the first Python code that it runs. That would be the constructor of
    TensorFlow's error, where pybind11 turns it into a RuntimeError. So that class is given the
    built-in constructor, and reads its attributes from its arguments.
    """
    error = importlib.import_module("tensorflow.python.eager.core")._NotOkStatusException
    names = ("message", "code", "payloads")

    def attribute(self: Exception, name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        return self.args[names.index(name)]

    error.__getattr__, error.__init__ = attribute, Exception.__init__


def call_python(
    function: Callable[..., Any],
    inputs: Any,
    dtypes: Any,
    cancellation: Cancellation | None = None,
    stateful: bool = True,
) -> Any:
    """Returns `tf.numpy_function`, with our errors marked, and with a way to cancel the call."""

    def call(*arguments: Any) -> Any:
        try:
            with callback(cancellation):
                return function(*arguments)
        except Error as error:
            raise ValueError(marked(str(error))) from None
        except Cancelled:  # TensorFlow would log a traceback for any other exception.
            raise StopIteration(INTERRUPTED) from None

    outputs = tf.numpy_function(call, inputs, dtypes, stateful, name="tfinputs_read")
    # From 2.22 on, TensorFlow frees the function with its dataset, which a graph can outlive.
    if tf.compat.v1.executing_eagerly_outside_functions():
        graph = tf.compat.v1.get_default_graph()
        _CALLBACKS.extend(getattr(graph, "_py_funcs_used_in_graph", [])[-1:])
    return outputs


def marked(message: str) -> str:
    """Returns `message` in the form that `as_error` finds inside a TensorFlow error."""
    return f"{_OPEN}{message}{_CLOSE}"


def check(condition: tf.Tensor, *message: str | tf.Tensor) -> Any:
    """Returns an op that fails with `message` unless the scalar `condition` holds.

    The message is strings and scalar tensors, run together. Put the op in
    `tf.control_dependencies` of what it guards, so that it comes first.
    """
    return tf.raw_ops.Assert(condition=condition, data=[_OPEN, *message, _CLOSE], summarize=16)


def as_error(error: Exception) -> DataError:
    """Returns a `tf.errors.OpError` as our own error, without TensorFlow's wrapping."""
    text = str(getattr(error, "message", error))
    if isinstance(error, UnicodeDecodeError):  # What Python makes of a message that quotes bytes.
        text = error.object.decode(errors="backslashreplace")
    found = re.findall(f"{re.escape(_OPEN)}(.*?){re.escape(_CLOSE)}", text, re.DOTALL)
    if found:
        message = found[-1]
        if message.startswith("] ["):  # Assert prints each part in brackets, C-escaped.
            message = message[3:].removesuffix("] [").replace("] [", "")
            unescaped = message.encode().decode("unicode_escape", "replace")
            message = unescaped.encode("latin-1", "replace").decode(errors="replace")
        return DataError(message)
    text = re.sub(r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*", "", text)
    return DataError(" ".join(text.split())[:1000])
