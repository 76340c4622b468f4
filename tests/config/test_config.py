import collections
import dataclasses
import os
import pickle
import random
import re

import numpy as np
import pytest
import tomli_w

import tfinputs
from tests.cli.support import images, write_hdf5, write_records
from tests.helpers import ROOT, corpus, real_rows
from tfinputs import ConfigError, load_config, ops
from tfinputs.config import catalog, document
from tfinputs.config.loading import Config

SOURCE = 'version = 1\n[source]\ntype = "HDF5"\npaths = "data.h5"\n'
WHOLE = f"""{SOURCE}features = {{ image = "x", label = "y" }}
resources = {{ memory = 0, cache_dir = "cache" }}

[input]
batch_size = 4
training = true
label = "label"
shuffle = {{ size = 2, lanes = 2 }}

[[ops]]
type = "Rescale"  # é
key = "image"
low = -1
high = 1.0
"""
ANY_VARIABLE = type("AnyVariable", (collections.UserDict,), {"get": lambda self, name: "/data"})()


@pytest.fixture
def config(tmp_path):
    """Saves a config beside data.h5, whose `y` is 0 to 11, and returns its path."""
    write_hdf5(tmp_path / "data.h5", x=images(12), y=np.arange(12))

    def save(text):
        path = tmp_path / "job.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


def labels(source):
    return [int(example["y"]) for example in source]


def test_every_table_becomes_the_object_that_python_would_make(config, tmp_path):
    loaded = load_config(config(WHOLE))
    assert loaded.source.resources == tfinputs.Resources(memory=0, cache_dir=f"{tmp_path}/cache")
    assert loaded == tfinputs.InputFn(
        loaded.source,
        batch_size=4,
        training=True,
        label="label",
        shuffle=tfinputs.Blocks(2, lanes=2),
        ops=[ops.Rescale("image", -1.0, 1.0)],
    )
    features, label = next(pickle.loads(pickle.dumps(loaded)).numpy())
    np.testing.assert_allclose(features["image"], images(12)[label] / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.toml")), ids=lambda path: path.name)
def test_each_shipped_config_has_right_keys_and_types(path):
    pipeline = Config.from_file(path, variables=ANY_VARIABLE)
    table = "recipe" if "recipe" in pipeline.tables else "source"
    with pytest.raises(ConfigError, match=f"{table}.wrong is not an argument"):
        Config.from_file(path, [f"{table}.wrong=1"], variables=ANY_VARIABLE)


def test_the_hdf5_config_runs(tmp_path, monkeypatch):
    arrays = {"imgs": images(20) % 2, "latents/classes": np.arange(120).reshape(20, 6)}
    write_hdf5(tmp_path / "dsprites.hdf5", **arrays)
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    train = load_config(ROOT / "configs/hdf5.toml")
    features, label = next(train.numpy())
    np.testing.assert_array_equal(features["image"], arrays["imgs"][label[:, 0] // 6] * 2.0 - 1)
    held_out = load_config(ROOT / "configs/hdf5.toml", overrides=["source.then.0.side=rest"])
    assert (len(train.source), len(held_out.source)) == (18, 2)


def test_the_tfrecords_config_runs_on_real_shards():
    path = corpus("tfrecord/tfx_cifar10/cifar10_train.tfrecord")
    train = load_config(ROOT / "configs/tfrecords.toml", overrides=[f"source.paths={path}"])
    features, label = next(train.numpy())
    assert features["image"].shape == (256, 32, 32, 3)
    assert 0.9 < features["image"].max() <= 1 and set(label) == set(range(10))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("input.batchsize=4", "input.batchsize is not an argument .* Did you mean 'batch_size'"),
        ("source.path=x", "source.path is not an argument of HDF5. Did you mean 'paths'"),
        ("source.resources.memroy=1", "source.resources.memroy .* Did you mean 'memory'"),
        ("ops.0.hihg=1", "ops.0.hihg .* Did you mean 'high'"),
        ("inputs.seed=1", "inputs is not a key of a config. Did you mean 'input'"),
        ("batch_size=1", "Did you mean 'input.batch_size'"),
        ("source.type=hdf5", "source.type is \"hdf5\", which is no source. Did you mean 'HDF5'"),
        ("ops.0.type=Rescal", "ops.0.type .* Did you mean 'Rescale'"),
        ("source.type=", "source.type is missing"),
        ("source.paths=", "source.paths is missing; HDF5 needs it"),
        ("input.batch_size='4'", 'input.batch_size is "4"; give a whole number'),
        ("input.batch_size=4.0", "input.batch_size is 4.0; give a whole number"),
        ("input.batch_size=true", "input.batch_size is true; give a whole number"),
        ("input.training=1", "input.training is 1; give true or false"),
        ("input.shuffle=no", "give true or false or a table of size, lanes, window"),
        ("input.label=[1]", "input.label.0 is 1; give text"),
        ("source.paths=3", "source.paths is 3; give a path or a list"),
        ("source.features.image=1", "source.features.image is 1; give text"),
        ("ops.0.from_range=[1]", r"ops.0.*from_range is \[1\]; give"),
        ("input.shuffle.size=0", "input.shuffle: Blocks.size is 0"),
        ("input=3", "input is 3; give a table"),
        ("ops={type='Cast'}", r"give a list of tables, each \[\[ops\]\]"),
        ("version=2", "version is 2, but this tfinputs reads version 1"),
        ("version=true", "version is true"),
        ("version=", "version is missing"),
        ("source=", "There is no data"),
        ("recipe.type=gan.InputFunction", r"\[source\] cannot stand beside \[recipe\]"),
        ("seed", "Write key=value"),
        ("input..seed=1", "Write a dotted key"),
        ("ops.5.low=1", "ops is a list of 1"),
        ("input.batch_size.x=1", "input.batch_size is 4, not a table"),
        ("input.sede=", "Cannot remove input.sede"),
        ("source.then=[{type='partition', fraction=0.5}]", "source.then.0.side is missing"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_what_is_right(config, setting, message):
    path = config(WHOLE)
    with pytest.raises(ConfigError, match=f"^{re.escape(str(path))}: .*{message}"):
        load_config(path, overrides=[setting])


def test_overrides_change_add_and_remove(config):
    settings = ["input.seed = 7", "input.label=", "input.shuffle=False", "ops.0.low=0"]
    settings += ["ops.1.type=Cast", "ops.1.key=label", "ops.1.dtype=int32", "input.batch_size=none"]
    loaded = load_config(config(WHOLE), overrides=settings)
    assert (loaded.seed, loaded.label, loaded.shuffle, loaded.batch_size) == (7, None, False, None)
    assert loaded.ops == (ops.Rescale("image", 0, 1), ops.Cast("label", "int32"))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("data.h5", "{folder}/data.h5"),
        ("./a/*.h5", "{escaped}/a/*.h5"),
        ("~/data.h5", "/home/ada/data.h5"),
        ("$DATA/a.h5", "/mnt/data/a.h5"),
        ("${SUB}x/$$1.h5", "{folder}/subx/$1.h5"),
        ("gs://bucket/$SUB-*", "gs://bucket/sub-*"),
    ],
)
def test_paths_start_at_the_file_and_expand(tmp_path, monkeypatch, written, meant):
    folder = tmp_path / "v[1]"
    folder.mkdir()
    (folder / "job.toml").write_text(SOURCE.replace("data.h5", written))
    monkeypatch.setenv("HOME", "/home/ada")
    variables = {"DATA": "/mnt/data", "SUB": "sub"}
    paths = Config.from_file(folder / "job.toml", variables=variables).paths
    assert paths == {"source.paths": meant.format(folder=folder, escaped=f"{tmp_path}/v[[]1]")}


def test_a_path_in_an_override_starts_at_the_working_folder(config, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    write_hdf5(tmp_path / "elsewhere/$data.h5", y=np.arange(3))
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert len(load_config(config(SOURCE), overrides=["source.paths=$data.h5"]).source) == 3


@pytest.mark.parametrize("variables", [{}, {"DATA": ""}])
def test_an_unset_variable_is_an_error(config, variables):
    with pytest.raises(ConfigError, match="source.paths uses the variable DATA, which is not set"):
        Config.from_file(config(SOURCE.replace("data.h5", "$DATA/x.h5")), variables=variables)


def test_a_tfds_name_stays_a_name_and_a_folder_is_a_path(config, tmp_path):
    os.symlink(corpus("tfds"), tmp_path / "prepared")
    start = 'version = 1\n[source]\ntype = "TFDS"\n'
    by_name = Config.from_file(config(f'{start}dataset = "squad/v1.1"\ndata_dir = "prepared"'))
    by_folder = Config.from_file(config(f'{start}dataset = "prepared/squad/v1.1"'))
    assert by_name.source.metadata["name"] == by_folder.source.metadata["name"] == "squad"


def test_no_path_is_taken_from_the_working_folder(config, tmp_path, monkeypatch):
    (tmp_path / "here/squad").mkdir(parents=True)
    np.save(tmp_path / "x.npy", np.ones(3))
    np.save(tmp_path / "here/x.npy", np.ones(7))
    os.symlink(corpus("tfds/para_crawl/ende/1.2.0"), tmp_path / "here/squad/1.2.0")
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("TFDS_DATA_DIR", str(corpus("tfds")))
    start = "version = 1\n[source]\n"
    arrays = config(f'{start}type = "Arrays"\ndata = "x.npy"')
    assert len(load_config(arrays).source) == 3
    assert len(load_config(arrays, overrides=["source.data=x.npy"]).source) == 7
    assert len(load_config(arrays, overrides=["source.data={x=[1, 2]}"]).source) == 2
    named = Config.from_file(config(f'{start}type = "TFDS"\ndataset = "squad"'))
    assert named.source.metadata["name"] == "squad"
    problem = f'{start}type = "T2T"\nproblem = "p"\ndata_dir = "d"\n'
    problem += 'vocabulary = { inputs = "characters", targets = "v" }'
    arguments = Config.from_file(config(problem)).source_call.arguments
    assert arguments["vocabulary"] == {"inputs": "characters", "targets": f"{tmp_path}/v"}


@pytest.mark.parametrize("version", ['"1"', "1.0"])
def test_the_version_may_be_spelt_otherwise(config, version):
    assert len(load_config(config(SOURCE.replace("= 1", f"= {version}"))).source) == 12


def test_steps_derive_sources_in_order(config):
    steps = '[[source.then]]\ntype = "select"\nstart = 2\nstep = 2\n'
    steps += '[[source.then]]\ntype = "select"\nindices = [4, 0]\n'
    assert labels(Config.from_file(config(SOURCE + steps)).source) == [10, 2]

    step = "source.then=[{type='partition', fraction=0.75, seed=3, side='%s'}]"
    sides = [Config.from_file(config(SOURCE), [step % side]).source for side in ("first", "rest")]
    expected = tfinputs.HDF5(config(SOURCE).with_name("data.h5")).partition(0.75, seed=3)
    assert list(map(labels, sides)) == list(map(labels, expected))


def test_mixtures_nest_and_balance(config, tmp_path):
    write_hdf5(tmp_path / "skewed.h5", y=np.array([100] * 9 + [101]))
    text = """version = 1
        [source]
        type = "Mixture"
        weights = [1, 1]
        [[source.sources]]
        type = "HDF5"
        paths = "data.h5"
        features = ["y"]
        [[source.sources]]
        type = "HDF5"
        paths = "skewed.h5"
        then = [{ type = "balance", key = "y" }]
        [input]
        batch_size = 400
        training = true
    """
    drawn = next(load_config(config(text)).numpy())["y"]
    counts = [(drawn < 12).sum(), (drawn == 100).sum(), (drawn == 101).sum()]
    np.testing.assert_allclose(counts, [200, 100, 100], atol=2)


def test_schemas_buckets_and_packing(config, tmp_path):
    write_records(tmp_path / "text", [{"ids": np.arange(1, n + 1)} for n in (1, 3, 2, 2)])
    text = """version = 1
        [source]
        type = "TFRecords"
        paths = "text"
        features.ids = { shape = [-1], dtype = "int64" }
        [input]
        batch_size = 2
        training = false
    """
    bucketed = load_config(config(text), overrides=["input.buckets.lengths=[2, 4]"])
    assert bucketed.source.spec == {"ids": tfinputs.Feature([None], "int64")}
    assert bucketed.buckets == tfinputs.Buckets([2, 4])
    packed = load_config(config(text), overrides=["source.then=[{type='pack', lengths={ids=4}}]"])
    assert sorted(real_rows(packed)["ids"].tolist()) == [[1, 2, 1, 2], [1, 2, 3, 1]]


def test_arguments_of_several_forms(config, tmp_path):
    for transpose in ("false", "[]"):
        settings = ["source.unpack=False", f"source.transpose={transpose}", "input.pad=true"]
        loaded = load_config(config(SOURCE), overrides=settings)
        assert (loaded.source.unpack, bool(loaded.source.transpose), loaded.pad) == (
            False,
            False,
            True,
        )
    with pytest.raises(ConfigError, match="input._resumed is not an argument"):
        load_config(config(SOURCE), overrides=["input._resumed={}"])

    write_records(tmp_path / "text", [{"a/ids": np.arange(1, n + 1)} for n in (1, 3)])
    text = SOURCE.replace("HDF5", "TFRecords").replace("data.h5", "text")
    text += 'features = { ids = "a/ids" }\nthen = [{ type = "pack", lengths = 4 }]'
    assert sorted(load_config(config(text)).source[0]["ids"]) == [1, 1, 2, 3]


def test_an_op_may_hold_another(config):
    noise = "{type='TrainingOnly', op={type='AddNoise', key='x', stddev=0.1}}"
    padding = "{type='PadOrTrim', key='x', length=9, value=-1}"
    loaded = load_config(
        config(SOURCE),
        overrides=[
            "ops.0={type='Cast', key='x', dtype='float32'}",
            f"ops.1={noise}",
            f"ops.2={padding}",
        ],
    )
    assert loaded.ops[1:] == (
        ops.TrainingOnly(ops.AddNoise("x", 0.1)),
        ops.PadOrTrim("x", 9, value=-1),
    )
    with pytest.raises(ConfigError, match="ops.0.op.type .* Did you mean 'AddNoise'"):
        load_config(config(SOURCE), overrides=[f"ops.0={noise}", "ops.0.op.type=Noise"])


def test_a_new_argument_needs_no_change_to_configs(config, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Blur:
        key: str
        radii: tuple[float, ...] = ()

        def __call__(self, batch, seeds):
            return batch

    monkeypatch.setattr(ops, "Blur", Blur, raising=False)
    monkeypatch.setattr(ops, "__all__", ["Blur"])
    loaded = load_config(config(SOURCE), overrides=["ops=[{type='Blur', key='x', radii=[1, 2.5]}]"])
    assert loaded.ops == (Blur("x", (1, 2.5)),)


@pytest.mark.parametrize(
    "name",
    [
        "os.system",
        "subprocess.run",
        "gan.os.system",
        "gan.__builtins__",
        "tfinputs.convert",
        "convert",
        "Indexable",
        "streams.download_and_prepare",
        "streams.inputs",
        "grounding.load_word_embeddings",
    ],
)
@pytest.mark.parametrize("table", ["[source]", "[recipe]", f"{SOURCE[12:]}[[ops]]"])
def test_a_config_names_nothing_but_sources_ops_and_input_functions(config, table, name):
    with pytest.raises(ConfigError, match="which is no (source|recipe|op)"):
        Config.from_file(config(f'version = 1\n{table}\ntype = "{name}"'))


def test_a_config_cannot_supply_a_function(config):
    [function] = [name for name in catalog.parameters(ops.Apply) if name in ("fn", "function")]
    with pytest.raises(ConfigError, match="a config runs no code"):
        load_config(config(SOURCE), overrides=[f"ops=[{{type='Apply', {function}='os.getcwd'}}]"])
    with pytest.raises(ConfigError, match="which is no step"):
        load_config(config(SOURCE), overrides=["source.then=[{type='map'}]"])


@pytest.mark.parametrize(
    "data",
    [
        WHOLE.encode("utf-8-sig"),
        WHOLE.encode("utf-16"),
        WHOLE.replace("\n", "\r\n").encode(),
        WHOLE.replace("\n", "\r").encode(),
        WHOLE.replace("\n", " \t\n\n").rstrip().encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "spaces"],
)
def test_reads_files_as_editors_save_them(config, data):
    assert document.read(config(data)) == document.read(config(WHOLE))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (WHOLE.encode("latin-1"), "line 15, is not UTF-8"),
        (SOURCE.replace('"HDF5"', "“HDF5”"), "line 3.*straight quotes"),
        (SOURCE.replace("data.h5", r"C:\data\x.h5"), "line 4.*single quotes"),
        (f"```toml\n{SOURCE}```", "line 1.*backticks"),
        (f"{SOURCE}features = 2020-01-01", "source.features is 2020-01-01; give"),
        (f"x = {'[' * 5000}{']' * 5000}", "nested more than 32 deep"),
        (f"{'a.' * 100}a = 1", "nested more than 32 deep"),
        ("[" + "'a' . " * 100_000 + "a]", "nested more than 32 deep"),
        ("".join(f"k{i}.a.b.c = 1\n" for i in range(12_501)), "more than 50,000 keys"),
        ('x = "' + '\\"' * 400_000, "not valid TOML"),
        ("#" * (document.MAX_BYTES + 1), "over 1,048,576 bytes, the limit"),
        ("", "version is missing"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "bytes",
)
def test_refuses_what_is_not_a_config(config, data, message):
    with pytest.raises(ConfigError, match=message):
        load_config(config(data))


def test_a_missing_config_suggests_its_neighbour(config):
    with pytest.raises(ConfigError, match="does not exist. Did you mean 'job.toml'"):
        load_config(config(SOURCE).with_name("jbo.toml"))


@pytest.mark.slow
def test_damaged_configs_are_refused_or_checked_and_never_crash(config):
    rng, clean = random.Random(0), WHOLE.encode()
    damaged = [clean[:end] for end in range(len(clean))]
    for _ in range(400):
        data = bytearray(clean)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        damaged.append(bytes(data))
    outcomes = collections.Counter()
    for data in damaged:
        try:
            outcomes[len(Config.from_file(config(data)).source)] += 1
        except tfinputs.Error:
            outcomes["refused"] += 1
    assert outcomes.keys() == {12, "refused"}


def test_any_value_for_any_argument_is_taken_or_refused(tmp_path):
    rng = random.Random(0)
    values = [0, -1, 3, 2**70, 0.5, float("nan"), True, "", "x", "int32", "(,", "\0", "none", {}]
    values += [[], [1, 2], [[1]], ["x"], [{}], {"x": 1}, {"x": {"shape": 1, "dtype": []}}]
    source = {"type": "HDF5", "paths": "x"}
    outcomes = collections.Counter()
    for kind in ("source", "op", "recipe", "step"):
        for name in catalog.names(kind):
            known = catalog.parameters(catalog.find(kind, name))
            for _ in range(30):
                table = {"type": name}
                for key, (parameter, _) in known.items():
                    if parameter.default is parameter.empty or rng.random() < 1 / len(known):
                        table[key] = rng.choice([rng.choice(values), "x", 3])
                tables = {
                    "source": {"source": table},
                    "op": {"source": source, "ops": [table]},
                    "recipe": {"recipe": table},
                    "step": {"source": {**source, "then": [table]}},
                }[kind]
                try:
                    Config({"version": 1, **tables}, folder=str(tmp_path), variables={})
                    outcomes["taken"] += 1
                except ConfigError:
                    outcomes["refused"] += 1
    assert outcomes["taken"] > 20 and outcomes["refused"] > 200


def test_written_toml_reads_back():
    value = {"a b": ['\x1b\x7f\u202e"\\é😀\n', 1, -0.5, True, {"c": []}], "d": float("inf")}
    written = document.printable(tomli_w.dumps(value))
    assert written.replace("\n", "").isprintable()
    assert document.tomllib.loads(written) == value


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_text_and_comments_are_no_keys(config, quote):
    dots = "a." * 100
    text = f"x = {quote}{dots}{quote} # it's {dots}\ny = [{'0.5, ' * 60_000}]"
    assert document.read(config(text)) == {"x": dots, "y": [0.5] * 60_000}


def test_steps_are_limited_along_a_chain_and_not_in_all(config):
    then = "then = [" + "{ type = 'select', start = 0 }, " * 64 + "]"
    part = f'[[source.sources]]\ntype = "HDF5"\npaths = "data.h5"\n{then}\n'
    path = config(f'version = 1\n[source]\ntype = "Mixture"\n{part * 2}')
    assert labels(load_config(path).source) == [*range(12)] * 2
    with pytest.raises(ConfigError, match="65 steps in a row, above the limit of 64"):
        load_config(path, overrides=["source.then=[{type='select', start=0}]"])
