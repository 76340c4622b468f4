"""The two language-model jobs, as the examples run them, and the commands on their files."""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfinputs
from tests.cli.support import tfinputs_command
from tests.helpers import global_batches

DOCUMENTS = [f"{i} green bottles, " * (1 + i % 9) + "hanging on the wall" for i in range(60)]
LENGTH = 20
FRAMEWORKS = [
    "keras",
    pytest.param("jax", marks=pytest.mark.slow),
    pytest.param("estimator", marks=[pytest.mark.slow, pytest.mark.estimator]),
]


def write(folder, suffix):
    path = folder / f"corpus.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.table({"text": DOCUMENTS}), path, row_group_size=16)
    else:
        form = {"txt": str, "jsonl": lambda text: json.dumps({"text": text})}[suffix]
        path.write_text("\n".join(map(form, DOCUMENTS)))
    return path.name


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_evaluation_loss_is_the_mean_over_real_tokens_at_any_batch_size(bucket, framework):
    pytest.importorskip({"estimator": "tensorflow_estimator"}.get(framework, framework))
    from examples import pretraining

    suffix = {"keras": "txt", "jax": "jsonl", "estimator": "parquet"}[framework]
    text = tfinputs.open(bucket.url(write(bucket.folder, suffix)))
    tokenizer = pretraining.train_tokenizer(text, 50)
    train, test = pretraining.inputs(text, tokenizer, LENGTH, 8)
    first, second = weights = pretraining.initial_weights(50)

    held = [row["text"].decode() + pretraining.END for row in text.partition(0.9)[1]]
    stream = [(n, token) for n, each in enumerate(held) for token in tokenizer.encode(each).ids]
    logits = first.astype(float) @ second
    losses = np.log(np.exp(logits).sum(axis=1, keepdims=True)) - logits
    expected = np.mean([
        losses[stream[i - 1][1], token]
        for i, (document, token) in enumerate(stream)
        if i % LENGTH and stream[i - 1][0] == document
    ])  # fmt: skip

    run = pretraining.FRAMEWORKS[framework]
    assert len(stream) % LENGTH and len(test.source) % 4
    for changes in ({"batch_size": 4}, {"batch_size": 64, "pad": True}):
        found = run(train, dataclasses.replace(test, **changes), weights, 0)
        assert found == pytest.approx(expected, rel=1e-5)
    assert run(train, test, weights, 30) < expected / 2


def test_no_source_of_ready_tokens_repeats_before_its_epoch_ends(bucket):
    from examples import ready_tokens

    ready_tokens.write(bucket.folder)
    train = ready_tokens.training_input(str(bucket.folder))
    whole = global_batches(train, steps=70)
    assert [len(batch["ids"]) for batch in whole] == [8] * 20 + [32] * 50
    drawn = [row.tobytes() for batch in whole for row in batch["ids"]]
    for source in train.source.sources[1:]:
        rows = [row["ids"].tobytes() for row in source]
        own = list(filter(set(rows).__contains__, drawn))
        assert sorted(own[: len(rows)]) == sorted(rows)

    resumed = ready_tokens.training_input(bucket.url("").rstrip("/")).resume(train.state(18))
    np.testing.assert_equal(global_batches(resumed, hosts=2, steps=4), whole[18:22])


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "parquet"])
def test_the_commands_know_the_formats(tmp_path, suffix):
    path = tmp_path / write(tmp_path, suffix)
    assert tfinputs_command("inspect", path, "--json").json["examples"] == len(DOCUMENTS)
    assert tfinputs_command("check", path).status == 0
    assert tfinputs_command("preview", path, f"--out={tmp_path}/preview.png").status == 0
    (tmp_path / "job.toml").write_text(tfinputs_command("inspect", path, "--config").out)
    assert len(tfinputs.load_config(tmp_path / "job.toml").source) == len(DOCUMENTS)


def test_a_config_packs_kept_tokens_and_convert_stores_them(tmp_path):
    (tmp_path / "ids.jsonl").write_text('{"ids": [1, 2, 3]}\n{"ids": [4, 5]}\n')
    (tmp_path / "job.toml").write_text("""
        version = 1
        ops = [{type = "NextToken", key = "ids"}]
        [source]
        type = "JSONLines"
        paths = "ids.jsonl"
        then = [{type = "cache"}, {type = "pack", lengths = 2, split = true}]
        [input]
        batch_size = 3
        training = false
    """)
    job = tfinputs.load_config(tmp_path / "job.toml")
    (batch,) = job.numpy()
    assert batch["targets"].tolist() == [[2, 0], [0, 0], [0, 0]]
    tfinputs.convert(job.source, tmp_path / "out", shuffle=False, workers=1)
    stored = tfinputs.open(tmp_path / "out")
    assert [row["ids"].tolist() for row in stored] == [[1, 2], [3, 4], [5, 0]]
