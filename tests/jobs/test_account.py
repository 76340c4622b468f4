"""The running account and `bench`, with a bottleneck planted in each stage.

The planted delays are sleeps, which a busy machine can only lengthen.
"""

import dataclasses
import time

import h5py
import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import take
from tests.images import jpegs
from tests.tfrecord.files import example, numbered, write
from tfinputs import Arrays, Feature, Indexable, InputFn, Resources, TFRecords, ops, remedies
from tfinputs.dense import compiled

DELAY = 0.04
ROWS = {"x": np.arange(4000)}


def slowly(value):
    time.sleep(DELAY)
    return value


def slow_op(batch, seeds):
    slowed = tf.numpy_function(slowly, [batch["x"]], batch["x"].dtype)
    return {"x": tf.ensure_shape(slowed, batch["x"].shape)}


class Planted(tfinputs.Source):
    def __init__(self, stage):
        self.stage, self.spec = stage, {"x": Feature((), "int64")}

    def __len__(self):
        return 4000

    def read(self, indices, seeds):
        return {"x": slowly(indices) if self.stage == "read" else indices}

    def decode(self, batch):
        return slow_op(batch, None) if self.stage.startswith("decode") else batch


def slow_map(**resources):
    delay = [0.0]  # Not yet: `map` tries its function on samples.
    source = Arrays(ROWS, resources=Resources(**resources))
    source = source.map(lambda example: time.sleep(delay[0]) or example)
    delay[0] = DELAY / 2
    return source


def planted(stage):
    source = slow_map() if stage == "map" else Planted(stage)
    steps = [ops.Cast("x", "int32"), *[slow_op] * (stage == "slow_op"), ops.Cast("x", "float32")]
    on_error = "skip" if stage == "decode while reading" else "raise"
    return InputFn(source, batch_size=1, training=True, ops=steps, on_error=on_error)


@pytest.mark.parametrize("stage", ["read", "map", "decode", "decode while reading", "slow_op"])
@pytest.mark.parametrize("way", ["numpy", "keras"])
@pytest.mark.slow
def test_a_planted_delay_is_charged_to_its_stage(stage, way):
    fn = planted(stage)
    take(fn.numpy() if way == "numpy" else fn.keras(), 17)
    account = fn.account()
    assert account.slowest == stage.split()[0] and account.seconds[account.slowest] > 8 * DELAY
    assert account.waited > 0.5 and account.slowest in str(account)


def test_a_slow_stream_is_charged_to_reading(tmp_path, monkeypatch):
    source = TFRecords(numbered(tmp_path / "a", range(20)))
    parts = type(source.stream_parts())
    rows = parts.rows

    def delayed(*chunk):
        with tf.control_dependencies([tf.numpy_function(slowly, [0], tf.int32)]):
            return tf.nest.map_structure(tf.identity, chunk if len(chunk) > 1 else chunk[0])

    monkeypatch.setattr(parts, "rows", lambda *given: rows(*given).map(delayed))
    with InputFn(source, batch_size=1, training=True, read="streamed").numpy() as batches:
        next(batches)
    assert batches.account().slowest == "read"


@pytest.mark.parametrize("way", ["numpy", "keras"])
def test_a_slow_model_does_not_wait(way):
    fn = InputFn(Arrays(ROWS), batch_size=2, training=True, ops=[lambda batch, seeds: batch])
    for _ in zip(range(8), fn.numpy() if way == "numpy" else fn.keras(), strict=False):
        time.sleep(2 * DELAY)
    assert 0 < fn.account().waited < 0.5


def test_keras_fit_fills_the_account():
    fn, model = planted("slow_op"), tf.keras.Sequential([tf.keras.layers.Identity()])
    model.compile(loss="mse")
    model.add(tf.keras.layers.Reshape((1,)))
    model.add(tf.keras.layers.Dense(1))
    model.fit(fn.keras(x="x", y="x", model=model), steps_per_epoch=12, shuffle=False, verbose=0)
    assert fn.account().slowest == "slow_op" and fn.account().waited > 0


def test_timing_runs_nothing_that_the_batch_does_not_need():
    def fails(batch, seeds):
        return {**batch, "unused": tf.gather([0], batch["x"] + 5)}

    fn = InputFn(Arrays(ROWS), batch_size=2, training=False, ops=[fails, ops.Select(["x"])])
    assert next(fn.numpy())["x"].tolist() == [0, 1]


def test_there_is_no_account_before_there_are_batches():
    with pytest.raises(tfinputs.ConfigError, match="keep an account"):
        planted("read").account()


def advice(fn):
    report = tfinputs.bench(fn, seconds=0.5)
    assert all(f"{remedy.gain:.1f}x" in str(report) for remedy in report.remedies)
    return " ".join(remedy.advice for remedy in report.remedies)


class SlowItems:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(DELAY / 4)
        return {"x": index}


@dataclasses.dataclass(frozen=True, eq=False)
class Tape(tfinputs.Source):
    """Stored rows, where each seek is slow."""

    spec = Planted("").spec
    traits = tfinputs.Traits(stored=True, resources=Resources(memory=2**21))

    def __len__(self):
        return 10**9

    def read(self, indices, seeds):
        time.sleep(0.002 * np.count_nonzero(np.diff(indices, prepend=-2) != 1))
        return {"x": indices}


@pytest.mark.slow
def test_bench_measures_the_remedy_for_a_slow_map():
    assert ".cache()" in advice(InputFn(slow_map(threads=1), batch_size=1))


@pytest.mark.slow
def test_bench_measures_the_remedy_for_slow_python(monkeypatch):
    monkeypatch.setattr("tfinputs.resources._cores", lambda: 2)
    assert "processes=2" in advice(InputFn(Indexable(SlowItems()), batch_size=4))


@pytest.mark.slow
def test_bench_measures_the_remedy_for_slow_seeks():
    assert "Blocks" in advice(InputFn(Tape(), batch_size=4))


@pytest.mark.slow
def test_bench_measures_the_remedy_for_too_few_requests(bucket):
    write(bucket.folder / "a", [example(x=[bytes(2**17)])] * 100)
    tfinputs.index(TFRecords(bucket.folder / "a"))
    bucket.delay = DELAY
    source = TFRecords(bucket.url("a", "s3"), resources=Resources(requests=1, memory=2**20, disk=0))
    assert "requests=256" in advice(InputFn(source, batch_size=8))


@pytest.mark.parametrize("built", [True, False])
def test_the_remedies_for_jpegs_take_the_fast_paths(tmp_path, monkeypatch, built):
    if built and not compiled.available():
        pytest.skip("needs the compiled module")
    for number in range(4):
        (tmp_path / f"{number}.jpg").write_bytes(jpegs.encoded(jpegs.picture(200, 200, number)))
    crop = [ops.RandomResizedCrop("image", 8)]
    fn = InputFn(tfinputs.ImageFolder(tmp_path), batch_size=2, training=True, ops=crop)
    if not built:
        monkeypatch.setattr(compiled, "_module", lambda: None)
        assert compiled.MISSING in str(tfinputs.bench(fn, seconds=0.01, step_time=100))
        return
    render, seen, ways = compiled.render, set(), {}

    def noting(inputs, jobs, *others, **options):
        results = render(inputs, jobs, *others, **options)
        seen.update(zip(jobs["kind"].tolist(), results.tolist(), strict=True))
        return results

    monkeypatch.setattr(compiled, "render", noting)
    for text, build in remedies.for_stage(fn, "RandomResizedCrop", 1, 4):
        with build() as changed, changed.numpy() as batches:
            seen.clear()
            next(batches)
        ways[text.split()[0]] = seen.copy()
    assert ways == {
        "Decode": {(compiled.PIXELS, compiled.DONE)},
        "Index": {(compiled.JPEG, compiled.DONE_BY_NOTES)},
    }
    assert len(list(tmp_path.iterdir())) == 4


def test_bench_tries_nothing_for_an_accelerator_that_would_not_wait():
    report = tfinputs.bench(planted("map"), seconds=0.05, step_time=100)
    assert (report.slowest_stage, report.remedies, report.account.waited) == ("map", [], 0)


@pytest.mark.parametrize("name", ["a.h5", "a.npy", "a.tfrecord"])
def test_more_requests_are_tried_for_any_format_in_a_bucket(bucket, name):
    with h5py.File(bucket.folder / "a.h5", "w") as file:
        file["x"] = ROWS["x"]
    np.save(bucket.folder / "a.npy", ROWS["x"])
    numbered(bucket.folder / "a.tfrecord", range(3))
    for path, remote in (bucket.url(name, "s3"), True), (bucket.folder / name, False):
        trials = remedies.for_stage(InputFn(tfinputs.open(path), batch_size=2), "read", 1, 4)
        assert any("requests=" in text for text, _ in trials) == remote
