"""Click logs: 13 numbers and 26 lists of strings, a tenth of them missing."""

from __future__ import annotations

import functools
import pathlib
from typing import Any

from benchmarks.harness import Checker, Contender, Ratio, Workload, made, one_epoch_of

_ROWS, _BATCH = 2**15, 1024


def _log(folder: pathlib.Path) -> pathlib.Path:
    from examples.clicks import write_records

    return made(folder / "clicks.tfrecord", functools.partial(write_records, count=_ROWS))


def _ours(declared: bool, folder: pathlib.Path) -> Any:
    import tfinputs
    from examples.clicks import LISTS, NUMBERS

    features = dict.fromkeys(NUMBERS, tfinputs.Feature((), "float32", default=0.0))
    features |= dict.fromkeys(LISTS, tfinputs.Feature((None,), "string"))
    features["clicked"] = tfinputs.Feature((), "int64")
    source = tfinputs.TFRecords(_log(folder), features=features if declared else None)
    return tfinputs.InputFn(source, batch_size=_BATCH, training=True)()


def _parsed(records: Any) -> Any:
    import tensorflow as tf

    from examples.clicks import LISTS, NUMBERS

    features = dict.fromkeys(NUMBERS, tf.io.FixedLenFeature((), tf.float32, 0.0))
    features |= dict.fromkeys(LISTS, tf.io.FixedLenSequenceFeature((), tf.string, True))
    features["clicked"] = tf.io.FixedLenFeature((), tf.int64)
    parse = functools.partial(tf.io.parse_example, features=features)
    return records.batch(_BATCH).map(parse, tf.data.AUTOTUNE).prefetch(2)


def _tuned(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    return _parsed(tf.data.TFRecordDataset(str(_log(folder))).shuffle(10_000).repeat())


def _keys(batch: Any) -> list[Any]:
    lists = (batch[name].tolist() for name in ("c0", "c1", "c25"))
    return [tuple(map(b"".join, row)) for row in zip(*lists, strict=True)]


def _checker(folder: pathlib.Path) -> Checker:
    import tensorflow as tf

    batches = _parsed(tf.data.TFRecordDataset(str(_log(folder)))).as_numpy_iterator()
    return one_epoch_of([key for batch in batches for key in _keys(batch)], _keys)


WORKLOADS = [
    Workload(
        "clicks",
        "Click records: 13 numbers with defaults and 26 padded lists of strings, batch 1,024",
        _log,
        [
            Contender("tfinputs", functools.partial(_ours, True)),
            Contender("tfinputs, nothing declared", functools.partial(_ours, False)),
            Contender("tuned tf.data", _tuned),
        ],
        checker=_checker,
        targets=[Ratio(1.2, over=["tuned tf.data"])],
    )
]
