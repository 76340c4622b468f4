"""Pins what the installed version stores: `python -m tests.stored.write_release`.

Run it once for each release, and commit the new folder in `releases`. It replaces no file.
"""

import json

import tensorflow as tf

import tfinputs
from tests.stored.cases import CASES, HERE, STEP, Case, sentences, table, train


def pinned(case, input_fn):
    state = input_fn.state(STEP, hosts=case.hosts)
    pins = {
        "fingerprint": input_fn.source.fingerprint(),
        "state": state.to_json(),
        "training": case.training_rows(input_fn.resume(state, hosts=case.hosts)),
    }
    if case.evaluate:
        pins["evaluation"] = case.evaluation_rows(input_fn)
    return pins


def write(path, pins):
    """Writes a JSON object with one entry on each line."""
    lines = (f"{json.dumps(k)}: {json.dumps(v, separators=(',', ':'))}" for k, v in pins.items())
    with open(path, "x", encoding="utf-8") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    folder = HERE / "releases" / tfinputs.__version__
    (folder / "cases").mkdir(parents=True)
    for name, case in CASES.items():
        write(folder / "cases" / f"{name}.json", pinned(case, case.make()))

    state = CASES["arrays"].make().state(STEP)
    state.save(folder / "state.json")
    tf.train.Checkpoint(weight=tf.Variable(1.5), inputs=state).write(str(folder / "checkpoint"))

    fit, held_out = sentences().partition(0.7)
    tfinputs.convert({"train": fit, "test": held_out}, folder / "sentences", shards=2, workers=1)
    tfinputs.convert(table(), folder / "table", seed=1, workers=1)
    for name in ("sentences", "table"):
        case = Case(lambda name=name: train(tfinputs.open(folder / name)), evaluate=True)
        write(folder / f"{name}.json", pinned(case, case.make()))


if __name__ == "__main__":
    main()
