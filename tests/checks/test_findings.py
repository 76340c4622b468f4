"""Each finding is planted, and each check also stays silent on data that is nearly as odd."""

import gzip

import h5py
import numpy as np
import pytest

from tests.cli.support import flip_byte, images, tfinputs_command, write_hdf5, write_records
from tests.helpers import corpus
from tfinputs import HDF5, Arrays, InputFn, TFRecords, ops
from tfinputs._tf import tf
from tfinputs.checks import machines, scan, shuffle
from tfinputs.checks.examine import examine
from tfinputs.checks.report import JobFacts, Report
from tfinputs.dense import sizing

SORTED = np.repeat(np.arange(10), 200)


def findings(check, *words):
    """Returns the problems that the command reports, all of which must be of one kind."""
    result = tfinputs_command("check", "--json", "--batch_size=40", *words)
    assert result.out, result.err
    report = result.json
    assert {finding["check"] for finding in report["findings"]} <= {check}, report
    assert all(finding["remedy"] for finding in report["findings"])
    assert result.status == bool(report["findings"]) != report["passed"]
    assert report["checks"][check] == ("failed" if report["findings"] else "ok")
    return [finding["problem"] for finding in report["findings"]]


def labelled(path, labels):
    return write_records(path, ({"label": label, "id": i} for i, label in enumerate(labels)))


def test_damaged_records_are_all_found(tmp_path):
    path = write_records(tmp_path / "a", [{"x": b"." * 20}] * 300)
    assert findings("damage", path) == []
    size = path.stat().st_size // 300
    for record in (7, 150, 151):
        flip_byte(path, record * size + 25)
    [problem] = findings("damage", path)
    assert problem.startswith("3 of 300 examples") and "examples 7, 150 to 151" in problem


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_shard_is_damage(tmp_path, pack):
    path = labelled(tmp_path / "a", range(50))
    path.write_bytes(pack(path.read_bytes())[:-5])
    assert str(path) in findings("damage", path)[0]


def test_a_damaged_chunk_is_found(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("x", data=images(40), chunks=(4, 8, 8), compression="gzip")
        offset = stored.id.get_chunk_info(3).byte_offset
    assert findings("damage", path) == []
    flip_byte(path, offset + 50)
    [problem] = findings("damage", path)
    assert "examples 12 to 15" in problem


def test_rows_that_were_never_written_fail_on_either_side(tmp_path):
    whole, cut = write_hdf5(tmp_path / "a.h5", x=images(20)), tmp_path / "b.h5"
    with h5py.File(cut, "w") as file:
        file.create_dataset("x", (20, 8, 8), "u1")[:12] = images(12, seed=1)
    assert findings("unwritten", whole) == []
    for words in ([cut], [whole, f"--eval={cut}"]):
        assert "from row 12" in findings("unwritten", *words)[0]
    assert tfinputs_command("check", cut, "--set=source.allow_unwritten=True").status == 0


def test_the_scan_gives_up_on_data_that_is_all_bad(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MOST_BAD_ROWS", 10)
    op = "ops=[{type='CheckRange', key='x', low=0, high=1}]"
    path = write_hdf5(tmp_path / "b.h5", x=np.full((80, 2**16), 2, np.float32))
    report = tfinputs_command("check", path, "--json", "--set", op).json
    assert "73 of the first 73 examples" in report["findings"][0]["problem"]
    assert report["checks"]["damage"] == "not checked"


@pytest.mark.parametrize("odd", [{"x": [1, 2, 3]}, {"x": [1.0, 2.0]}, {"x": [1, 2], "new": 1}])
def test_schema_drift_is_found_beyond_the_samples(tmp_path, odd):
    examples = [{"x": [1, 2]}] * 5000
    examples[1237] = odd
    [problem] = findings("schema", write_records(tmp_path / "a", examples))
    assert problem.startswith("1 of 5,000 examples") and "example 1237" in problem


def test_lengths_that_vary_throughout_are_no_drift(tmp_path):
    examples = [{"x": np.arange(i % 5 + 1)} for i in range(100)]
    assert findings("schema", write_records(tmp_path / "a", examples)) == []


def test_evaluation_data_of_another_shape_is_drift(tmp_path):
    train = write_hdf5(tmp_path / "a.h5", x=images(9))
    other = write_hdf5(tmp_path / "b.h5", x=images(9, (8, 9)))
    [problem] = findings("schema", train, f"--eval={other}")
    assert "(8, 8)" in problem and "(8, 9)" in problem


def test_nan_and_infinity(tmp_path):
    values = np.full((50, 3), 3e38, np.float32)
    path = write_hdf5(tmp_path / "a.h5", x=values, y=np.arange(50))
    assert findings("nan", path) == []
    doubled = "ops=[{type='Rescale', key='x', low=0, high=2, from_range=[0, 1]}]"
    assert "made by the ops" in findings("nan", path, "--set", doubled)[0]
    values[17, 1:], values[49, 0] = np.nan, -np.inf
    path = write_hdf5(tmp_path / "b.h5", x=values, y=np.arange(50))
    assert findings("nan", path) == [
        "'x' has NaN or infinity in 2 examples, first nan in example 17."
    ]
    assert findings("nan", path, "--set", "ops=[{type='Select', keys=['y']}]") == []


@pytest.mark.parametrize("wrong", [10, -1, 2.5])
def test_labels_out_of_range(tmp_path, wrong):
    path = write_hdf5(tmp_path / "a.h5", y=np.array([0, 9, wrong, 3]))
    assert findings("labels", path, "--num_classes=10", "--label=y") == [
        f"'y' is not a class from 0 to 9 in 1 example, first {wrong} in example 2."
    ]


def test_labels_in_range_and_soft_labels_pass(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", label=np.arange(10), soft=np.full((10, 10), 0.1))
    assert findings("labels", path, "--num_classes=10") == []
    assert findings("labels", path, "--num_classes=10", "--label=soft") == []
    assert "Did you mean 'label'" in tfinputs_command("check", path, "--label=lable").error
    assert "--label" in tfinputs_command("check", path, "--features=soft", "--num_classes=2").error


def test_a_missing_label_is_found_without_the_number_of_classes(tmp_path):
    path = write_records(tmp_path / "a", [{"x": 1, "label": 3}, {"x": 2}, {"x": 3, "label": 0}])
    for classes in ([], ["--num_classes=4"]):
        expected = ["'label' is missing in 1 example, first in example 1."]
        assert findings("labels", path, *classes) == expected
    advice = "--set=source.then=[{type='select', indices=[0, 2]}]"
    assert findings("labels", path, "--set=input.label=label") == expected
    assert findings("labels", path, "--num_classes=4", "--set=input.allow_unlabelled=true") == []
    renamed = "--set=input.label=y", "--set=ops=[{type='Rename', names={label='y'}}]"
    assert (
        "example 1. The first: The label 'y' is missing" in findings("pipeline", path, *renamed)[0]
    )
    assert findings("labels", path, "--num_classes=4", advice) == []


def test_the_classes_of_an_enum_may_have_gaps(tmp_path):
    enum = h5py.enum_dtype({"cat": 1, "dog": 5}, "i1")
    assert findings("labels", write_hdf5(tmp_path / "a.h5", y=np.array([1, 5], enum))) == []
    [problem] = findings("labels", write_hdf5(tmp_path / "b.h5", y=np.array([1, 0], enum)))
    assert "not a class of [1, 5] in 1 example" in problem


def test_padding_is_no_label(tmp_path):
    padded = ("--num_classes=3", "--set=ops=[{type='PadOrTrim', key='label', length=4, value=-1}]")
    assert findings("labels", labelled(tmp_path / "a", [[0], [1, 2]]), *padded) == []
    [problem] = findings("labels", labelled(tmp_path / "b", [[0], [1, -1]]), *padded)
    assert "in 1 example, first -1 in example 1" in problem


def test_the_values_of_the_evaluation_data_are_checked_too(tmp_path):
    train = write_hdf5(tmp_path / "a.h5", x=np.arange(3.0), label=np.arange(3))
    unlabelled = write_hdf5(tmp_path / "b.h5", x=np.full(2, 7.0), label=np.full(2, -1))
    [problem] = findings("labels", train, f"--eval={unlabelled}", "--num_classes=3")
    assert problem.startswith("'label' of the evaluation data is not a class")
    spoilt = write_hdf5(tmp_path / "c.h5", x=np.array([7, np.nan]), label=np.arange(2))
    assert "'x' of the evaluation data has NaN" in findings("nan", train, f"--eval={spoilt}")[0]


def test_evaluation_data_that_numbers_its_tokens_otherwise(tmp_path):
    for name, words, ids in [("a", "yes\nno", [2, 1]), ("b", "no\nyes", [3, 1])]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "vocab.tiny.tokens").write_text(f"<pad>\n<EOS>\n{words}\n")
        write_records(tmp_path / name / "tiny-train-00000-of-00001", [{"targets": ids}])
    [problem] = findings("labels", tmp_path / "a", f"--eval={tmp_path / 'b'}")
    assert "2 stands for 'yes' in the training data and for 'no'" in problem


def test_the_ops_run_as_the_job_would_run_them(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", x=np.array([1.0] * 700 + [5.0]))
    op = "--set=ops=[{type='TrainingOnly', op={type='CheckRange', key='x', low=0, high=2}}]"
    assert "example 700" in findings("pipeline", path, op, "--set=input.shuffle=false")[0]
    assert findings("pipeline", path, op, "--set=input.training=false") == []


def test_it_says_what_it_did_not_look_at(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", x=images(9), y=np.arange(9), mean=np.zeros(3))
    report = tfinputs_command("check", path, "--json", "--features=x").json
    assert report["passed"] and report["not_checked"]["tpu"] == "give --tpu"
    other, unverified = report["not_looked_at"]
    assert "other than 'x'" in other and "no checksum is verified" in unverified
    assert "'mean'" in tfinputs_command("check", path).out.partition("Not looked at:")[2]


def test_every_feature_that_a_tpu_refuses(tmp_path):
    examples = [{"name": b"a", "ids": np.arange(i + 1), "x": 1.5} for i in range(5)]
    path = write_records(tmp_path / "a", examples)
    problems = " ".join(findings("tpu", path, "--tpu"))
    assert "'name' is a string" in problems and "'ids' has the shape" in problems
    mended = "ops=[{type='PadOrTrim', key='ids', length=5}]"
    assert findings("tpu", path, "--tpu", "--features=ids,x", "--set", mended) == []
    unpadded = ("--features=x", "--set=input={training=false, pad=false}")
    assert "batches of one size" in findings("tpu", path, "--tpu", *unpadded)[0]


def test_rows_that_fail_only_side_by_side_are_a_finding(tmp_path):
    def at_most_four(batch):
        tf.debugging.assert_less(tf.reduce_sum(batch["x"]), np.int64(5))
        return batch

    source = Arrays({"x": np.ones(9, np.int64)})
    train = InputFn(source, batch_size=1, training=True, ops=[ops.Apply(at_most_four)])
    [finding] = examine(lambda: source, lambda: train, JobFacts()).findings
    assert finding.check == "pipeline" and "1 of 9 examples" in finding.problem


def test_a_value_too_wide_for_a_tpu(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", x=np.array([1] * 500 + [2**63], np.uint64))
    assert "exceeds int64" in findings("tpu", path, "--tpu")[0]
    path = write_hdf5(tmp_path / "b.h5", x=np.array([2**63 - 1], np.uint64))
    assert findings("tpu", path, "--tpu") == []


@pytest.mark.slow
def test_too_few_shards_for_the_hosts(tmp_path):
    for shard in range(4):
        write_records(tmp_path / f"part-{shard}", [{"x": np.arange(20)}] * 30)
    streamed = (tmp_path, "--set", "input.read=streamed", "--set", "input.shuffle_buffer_size=8")
    assert "8 hosts would stream from 4 shards" in findings("hosts", *streamed, "--hosts=8")[0]
    assert findings("hosts", *streamed, "--hosts=4") == []
    assert findings("hosts", tmp_path, "--hosts=8") == []  # An index shares out any file.
    assert "40" in findings("hosts", tmp_path, "--hosts=3")[0]  # The batch does not divide.


@pytest.mark.slow
def test_a_buffer_too_small_for_sorted_records(tmp_path):
    streamed = ("--set", "input.read=streamed", "--set", "input.shuffle_buffer_size=50")
    ordered = labelled(tmp_path / "a", SORTED)
    [problem] = findings("shuffle", ordered, *streamed)
    assert "sorted by 'label'" in problem and "against 10.0% in a full shuffle" in problem
    mixed = labelled(tmp_path / "b", np.random.default_rng(0).permutation(SORTED))
    assert findings("shuffle", mixed, *streamed) == []


def test_blocks_too_large_for_sorted_factors(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "CHUNK_BYTES", 8000)  # Only a sample of the values is kept.
    factors = np.stack([np.arange(2000) % 7, SORTED], axis=1)
    path = write_hdf5(tmp_path / "a.h5", factors=factors, row=np.arange(2000))
    coarse, fine = "input.shuffle={size=200, lanes=2, window=1}", "input.shuffle={size=4}"
    assert "sorted by 'factors'[1]" in findings("shuffle", path, "--set", coarse)[0]
    assert findings("shuffle", path, "--set", fine) == []


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.995, 0.005], [1 / 500] * 500])
def test_the_measure_tells_sorted_from_shuffled_whatever_the_classes(shares):
    rng = np.random.default_rng(0)
    stored = np.sort(rng.choice(len(shares), 6400, p=shares))
    assert shuffle.too_alike(stored, stored.reshape(-1, 64)[:50]) is not None
    for _ in range(20):
        assert shuffle.too_alike(stored, rng.permutation(stored).reshape(-1, 64)[:50]) is None


def test_examples_on_both_sides_are_found_under_other_ids_and_labels(tmp_path):
    trained, held_out = images(30), images(10, seed=1)
    held_out[2] = trained[5]
    held_out[2, 0, 0] ^= 1
    train = write_hdf5(tmp_path / "a.h5", image=trained, label=np.zeros(30), row=np.arange(30))
    clean = write_hdf5(tmp_path / "b.h5", image=held_out, label=np.zeros(10), row=np.arange(10))
    assert findings("overlap", train, f"--eval={clean}") == []
    held_out[[4, 9]] = trained[[21, 3]]
    leaky = write_hdf5(tmp_path / "c.h5", image=held_out, label=np.ones(10), row=np.arange(10))
    [problem] = findings("overlap", train, f"--eval={leaky}")
    assert problem.startswith("2 of 10") and "example 4, equal to training example 21" in problem


def test_overlap_ignores_padding_and_tells_it_from_zeros(tmp_path):
    train = write_records(tmp_path / "a", [{"ids": ids} for ids in ([1, 2], [3], [4, 5, 6, 7])])
    other = write_records(tmp_path / "b", [{"ids": ids} for ids in ([3, 0], [1, 2], [9])])
    assert findings("overlap", train, f"--eval={other}")[0].startswith("1 of 3")


@pytest.mark.slow
def test_overlap_between_slices_of_one_target():
    squad = ("squad/v1.1", f"--data_dir={corpus('tfds')}", "--split=train[:2]")
    assert findings("overlap", *squad, "--eval_split=train[2:]") == []
    assert findings("overlap", *squad, "--eval_split=train[1:]")[0].startswith("1 of")


def test_pipelines_that_cannot_go_to_remote_workers(tmp_path):
    [problem] = findings("remote", write_hdf5(tmp_path / "a.h5", x=images(4)), "--remote")
    assert "read by Python code" in problem
    records = labelled(tmp_path / "a", [1, 0, 1])
    assert findings("remote", records, "--remote") == []
    assert "skip" in findings("remote", records, "--remote", "--set", "input.on_error=skip")[0]

    def in_python(batch):
        return {"id": tf.numpy_function(np.negative, [batch["id"]], tf.int64)}

    report = Report()
    machines.remote(InputFn(TFRecords(records), ops=[ops.Apply(in_python)]), report)
    assert "ops[0] (Apply) calls Python code" in report.findings[0].problem


def test_ops_that_cannot_work_are_findings_and_the_data_is_still_scanned(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", x=np.array([1.0] * 700 + [5.0]))
    limit = "ops=[{type='CheckRange', key='%s', low=0, high=2}]"
    assert "example 700" in findings("pipeline", path, "--set", limit % "x")[0]
    report = tfinputs_command("check", path, "--json", "--set", limit % "y").json
    assert (report["checks"]["pipeline"], report["examples_scanned"]) == ("failed", 701)


def test_the_text_gives_one_verdict_and_says_what_was_not_checked(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", label=np.array([1.0, np.nan, 7.0]))
    result = tfinputs_command("check", path, "--num_classes=3")
    assert (result.status, result.err) == (1, "")
    assert result.out.count("Remedy: ") == 2 and "not checked (give --tpu)" in result.out
    assert result.out.endswith("FAIL: 2 findings (3 examples scanned)\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        "hdf5/caffe/sample_data_2_gzip.h5",
        "t2t/translate_ende_wmt32k",
    ],
)
def test_intact_real_files_pass(target):
    result = tfinputs_command("check", corpus(target))
    assert result.status == 0 and result.out.splitlines()[-1].startswith("PASS")


@pytest.mark.slow
def test_a_real_file_with_missing_floats_fails_on_them_alone():
    path = corpus("tfrecord/tfx_taxi/data_tfrecord-00000-of-00012.gz")
    records = tf.data.TFRecordDataset(str(path), "GZIP").as_numpy_iterator()
    features = [tf.train.Example.FromString(record).features.feature for record in records]
    missing = sum(not row["dropoff_latitude"].float_list.value for row in features)
    out = tfinputs_command("check", path).out
    assert f"'dropoff_latitude' has NaN or infinity in {missing} examples" in out
    assert out.count("FAILED") == 1


@pytest.mark.slow
def test_compressed_shards_are_scanned_without_a_copy(tmp_path):
    for shard in range(3):
        examples = [{"x": [1.0, 2.0]}] * 3000
        examples[1237] = {"x": [1.0, 2.0, 3.0]} if shard == 1 else examples[0]
        path = write_records(tmp_path / f"part-{shard}", examples)
        path.write_bytes(gzip.compress(path.read_bytes()))
    no_room = "--set=source.resources.disk=0"
    assert 'read="streamed"' in str(tfinputs_command("check", tmp_path / "part-0", no_room).out)
    no_room = (no_room, "--set=input.read=streamed")
    [problem] = findings("schema", tmp_path, *no_room)
    assert problem.startswith("1 of 9,000 examples") and "part-1, record 1237" in problem
    assert findings("schema", tmp_path / "part-[02]", *no_room) == []


def test_files_that_make_no_source_are_a_finding(tmp_path):
    write_hdf5(tmp_path / "a.h5", x=images(2))
    assert findings("open", tmp_path) == []
    write_hdf5(tmp_path / "b.h5", y=images(2))
    assert "b.h5" in findings("open", tmp_path)[0]
    assert "'z'" in findings("open", tmp_path / "a.h5", "--features=z")[0]


def test_token_ids_beyond_the_vocabulary(tmp_path):
    (tmp_path / "vocab.tiny.tokens").write_text("<pad>\n<EOS>\nyes\nno\n")
    shard = tmp_path / "tiny-train-00000-of-00001"
    write_records(shard, [{"targets": [3, 1]}, {"targets": [2, 2, 1]}])
    assert findings("labels", tmp_path) == []
    examples = [{"targets": [3, 1]}] * 5000
    examples[1237] = {"targets": [2, 4, 1]}
    write_records(shard, examples)
    assert "first 4 in example 1237" in findings("labels", tmp_path)[0]


def test_a_recipe_is_checked_like_any_input_function(tmp_path):
    examples = [{"image_raw": bytes(12), "label": label} for label in (0, 1, 7)]
    write_records(tmp_path / "train.tfrecords", examples)
    config = tmp_path / "gan.toml"
    config.write_text(
        'version = 1\n[recipe]\ntype = "gan.InputFunction"\nis_training = true\nnoise_dim = 4\n'
        'dataset_name = "tiny"\nnum_classes = 8\ndata_dir = "."\nimage_size = 2\n'
    )
    assert findings("tpu", config, "--tpu") == []
    assert "has the label 7" in findings("open", config, "--set=recipe.num_classes=7")[0]


def test_a_schedule_of_batch_sizes_is_measured_by_its_first():
    fn = InputFn(Arrays({"label": SORTED}), batch_size={0: 40, 3: 80}, shuffle=False)
    report = examine(lambda: fn.source, lambda: fn, JobFacts(hosts=2))
    assert [finding.check for finding in report.findings] == ["shuffle"]


@pytest.mark.parametrize("group, parts", [("origin/part", "demo_*"), ("origin/file", None)])
def test_an_episode_or_scan_on_both_sides_is_found(tmp_path, group, parts):
    for n in range(4):
        write_hdf5(tmp_path / f"{n}.h5", **{f"demo_{n}/x" if parts else "x": images(6, seed=n)})
    source = HDF5(tmp_path, features=["x"], parts=parts)

    def found(train, held):
        fn = InputFn(train, batch_size=2)
        return examine(lambda: train, lambda: fn, JobFacts(), lambda: held).findings

    [finding] = found(source.select(slice(0, 12, 2)), source.select(slice(1, None, 2)))
    assert len(finding.places) == 2 and f"group={group!r}" in finding.remedy
    assert found(*source.with_origin().partition(0.5, group=group)) == []
    if not parts:
        assert found(source.select(slice(9)), source.select(slice(9, None))) == []


def test_empty_cells_of_a_table_are_found_as_the_model_gets_them(tmp_path):
    (tmp_path / "a.csv").write_text("x,label\n,0\n1.5,1\n2.5,\n")
    problems = [
        f["problem"]
        for f in tfinputs_command("check", "--json", tmp_path / "a.csv").json["findings"]
    ]
    assert problems == [
        "'x' has NaN or infinity in 1 example, first nan in example 0.",
        "'label' is missing in 1 example, first in example 2.",
    ]
