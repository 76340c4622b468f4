import dataclasses
import io
import itertools
import os
import pickle
import struct
import zipfile

import h5py
import numpy as np
import pytest

import tfinputs
from tests.helpers import ROOT, global_batches, joined, real_rows
from tfinputs.recipes import factors
from tfinputs.recipes.factors.pickled import read_pickle

VALUES = {
    "color": [1.0],
    "shape": [1.0, 2.0, 3.0],
    "scale": [0.5, 1.0],
    "orientation": [0.0, np.pi, 2 * np.pi],
    "posX": [0.0, 1.0],
    "posY": [0.0, 0.1 + 0.2, 0.6, 1.0],
}
SIZES = [1, 3, 2, 3, 2, 4]
CLASSES = np.array(list(itertools.product(*map(range, SIZES))))
LATENTS = np.array(list(itertools.product(*VALUES.values())))
SPRITES = np.unpackbits(np.arange(144, dtype=np.uint8)).reshape(144, 2, 4)  # Its row, in bits.
ABOUT = {"title": "Bits", "description": "é", "author": "A", "date": "May", "version": 1}
METADATA = {
    **ABOUT,
    "latents_names": tuple(VALUES),
    "latents_sizes": np.array(SIZES),
    "latents_possible_values": {name: np.array(own) for name, own in VALUES.items()},
}


def rows_of(images):
    return np.packbits(images[..., 0].reshape(-1, 8) > 0).tolist()


def python2(value):
    """Returns the opcodes of protocol 2 as Python 2 wrote them: bytes and text are both `str`."""
    if isinstance(value, (str, bytes)):
        data = value.encode("latin-1") if isinstance(value, str) else value
        return b"T" + struct.pack("<i", len(data)) + data
    if isinstance(value, dict):
        return b"}(" + b"".join(python2(part) for item in value.items() for part in item) + b"u"
    if isinstance(value, (tuple, list)):
        items = b"".join(map(python2, value))
        return b"(" + items + b"t" if isinstance(value, tuple) else b"](" + items + b"e"
    if isinstance(value, np.dtype):
        code, flags = ("O8", 63) if value.hasobject else (value.str[1:], 0)
        state = python2((3, value.str[0], None, None, None, -1, -1, flags))
        return b"cnumpy\ndtype\n" + python2((code, 0, 1)) + b"R" + state + b"b"
    if isinstance(value, np.ndarray):
        content = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
        empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        return empty + python2((1, value.shape, value.dtype, False, content)) + b"b"
    return pickle.dumps(value, 2)[2:-1]


PYTHON2_METADATA = b"\x80\x02" + python2(np.array(METADATA)) + b"."


def write_npz(path, pickled=PYTHON2_METADATA):
    np.savez_compressed(path, imgs=SPRITES, latents_classes=CLASSES, latents_values=LATENTS)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|O", "fortran_order": False, "shape": ()}
    )
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("metadata.npy", header.getvalue() + pickled)
    return path


def write_hdf5(path, imgs=SPRITES, classes=CLASSES, values=LATENTS, **attributes):
    with h5py.File(path, "w") as file:
        file.create_dataset("imgs", data=imgs, compression="gzip").attrs.update(ABOUT)
        file["latents/classes"], file["latents/values"] = classes, values
        file["latents"].attrs.update(
            {"names": np.array(list(VALUES), "S"), "sizes": SIZES, **attributes},
            **{f"possible_values_{name}": own for name, own in VALUES.items()},
        )
    return path


@pytest.fixture(scope="module")
def hdf5(tmp_path_factory):
    return write_hdf5(tmp_path_factory.mktemp("factors") / "sprites.hdf5")


@pytest.fixture(params=["hdf5", "npz"])
def either(request, hdf5, tmp_path):
    return hdf5 if request.param == "hdf5" else write_npz(tmp_path / "sprites.npz")


@pytest.fixture
def shapes3d(tmp_path):
    columns = [0, 0.9], [0.0], [0.1, 0.5], [0.75, 1.25], [0.0, 1, 2], [-30.0, 0, 30]
    with h5py.File(tmp_path / "3dshapes.h5", "w") as file:
        file["labels"] = list(itertools.product(*columns))
        file["images"] = np.broadcast_to(np.uint8(184 + np.arange(72)), (3, 2, 2, 72)).T
    return tmp_path / "3dshapes.h5"


def test_both_formats_give_the_same_metadata_and_rows(either):
    data = factors.DSprites(either)
    np.testing.assert_equal(dict(data.metadata), METADATA)
    assert data.metadata["latents_names"] == tuple(VALUES)
    assert (data.num_factors, data.factors_num_values) == (6, SIZES)
    assert (len(data), data.observation_shape) == (144, [2, 4, 1])
    rows = real_rows(data.input_fn(batch_size=50, training=False))
    assert rows["image"].dtype == np.float32
    np.testing.assert_equal(
        rows, {"image": SPRITES[..., None], "factors": CLASSES, "values": LATENTS}
    )


def test_factors_to_index_and_back(hdf5):
    data = factors.DSprites(hdf5)
    assert data.factors_to_index([[0, 2, 1, 0, 1, 3]]).tolist() == [2 * 48 + 24 + 4 + 3]
    np.testing.assert_array_equal(data.factors_to_index(CLASSES), np.arange(144))
    np.testing.assert_array_equal(data.index_to_factors(range(144)), CLASSES)

    backwards = factors.DSprites(hdf5, [5, 4, 3, 2, 1])  # Only the constant colour is hidden.
    assert backwards.index_to_factors([127]).tolist() == [[3, 1, 0, 1, 2]]
    assert backwards.factors_to_index([[3.0, 1, 0, 1, 2]]).tolist() == [127]
    with pytest.raises(tfinputs.ConfigError, match="'shape' is hidden"):
        factors.DSprites(hdf5, [2, 3, 4, 5]).factors_to_index([[0, 0, 0, 0]])


def test_rows_are_read_in_any_order_with_repeats(either):
    images = factors.DSprites(either).sample_observations_from_factors(
        CLASSES[[143, 0, 7, 143]], np.random.RandomState(0)
    )
    assert rows_of(images) == [143, 0, 7, 143]


@pytest.mark.parametrize(
    ("name", "exposed"),
    [
        ("dsprites_full", [1, 2, 3, 4, 5]),
        ("dsprites_noshape", [2, 3, 4, 5]),
        ("color_dsprites", [1, 2, 3, 4, 5]),
        ("noisy_dsprites", [1, 2, 3, 4, 5]),
    ],
)
def test_sampling_makes_the_originals_draws_in_its_order(hdf5, name, exposed):
    rng = np.random.RandomState(5)
    classes = np.zeros((9, 6), int)
    for factor in exposed + [factor for factor in range(6) if factor not in exposed]:
        classes[:, factor] = rng.randint(SIZES[factor], size=9)
    expected = SPRITES[classes @ [144, 48, 24, 8, 4, 1]][..., None]
    if name == "color_dsprites":
        expected = expected * rng.uniform(0.5, 1, (9, 1, 1, 3))
    if name == "noisy_dsprites":
        expected = np.minimum(expected + rng.uniform(0, 1, (9, 2, 4, 3)), 1)

    data, ours = factors.get_named_ground_truth_data(name, hdf5), np.random.RandomState(5)
    drawn, images = data.sample(9, ours)
    np.testing.assert_array_equal(drawn, classes[:, exposed])
    np.testing.assert_array_equal(images, expected.astype(np.float32))
    assert (drawn.dtype, images.dtype) == (np.int64, np.float32)
    assert list(images.shape[1:]) == data.observation_shape
    assert ours.rand() == rng.rand()
    np.testing.assert_array_equal(data.sample_observations(9, np.random.RandomState(5)), images)
    assert data.sample_observations(0, ours).shape == (0, *data.observation_shape)


def test_shapes3d_takes_values_from_the_file_and_ranks_them(shapes3d, hdf5):
    data = factors.get_named_ground_truth_data("shapes3d", shapes3d)
    assert (data.factors_num_values, data.observation_shape) == ([2, 1, 2, 2, 3, 3], [2, 2, 3])
    assert data.metadata.keys() == factors.DSprites(hdf5).metadata.keys()
    assert data.metadata["latents_possible_values"]["scale"].tolist() == [0.75, 1.25]
    assert data.metadata["title"] is None
    images = data.sample_observations_from_factors([[1, 0, 1, 1, 2, 2]], np.random.RandomState(0))
    assert images.dtype == np.float32
    assert (images == 1).all()
    row = data[38]
    assert row["factors"].tolist() == [1, 0, 0, 0, 0, 2]
    assert row["values"].tolist() == [0.9, 0, 0.1, 0.75, 0, 30]
    np.testing.assert_allclose(row["image"], 222 / 255, rtol=1e-6)
    assert data[71]["image"].max() == 1


def test_colour_and_noise_come_from_the_rows_seed(hdf5):
    indices, seeds = np.full(3000, 0b01010000), np.arange(3000)
    lit = SPRITES[indices[0]] == 1
    colour, noisy = (
        kind(hdf5).read(indices, seeds)["image"]
        for kind in (factors.ColorDSprites, factors.NoisyDSprites)
    )
    assert colour.dtype == noisy.dtype == np.float32
    assert not colour[:, ~lit].any()
    np.testing.assert_array_equal(colour[:, 0, 1], colour[:, 0, 3])
    quartiles = [0, 0.25, 0.5, 0.75, 1]
    np.testing.assert_allclose(
        np.quantile(colour[:, 0, 1], quartiles), np.linspace(0.5, 1, 5), atol=0.01
    )
    assert (noisy[:, lit] == 1).all()
    np.testing.assert_allclose(np.quantile(noisy[:, ~lit], quartiles), quartiles, atol=0.01)
    for draws in (colour[:, 0, 1], noisy[:, ~lit].reshape(3000, -1)):
        np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(draws.shape[1]), atol=0.08)
    again = factors.NoisyDSprites(hdf5).read(indices[-1:], seeds[-1:])["image"]
    np.testing.assert_array_equal(again, noisy[-1:])


def test_subsets_by_value_and_class(hdf5):
    data = factors.DSprites(hdf5, [1, 2])
    some = data.subset(
        values={"shape": [3, 1], "posY": 0.3, "orientation": 3.142}, classes={"scale": range(1, 2)}
    )
    rows = some.read(np.arange(len(some)), np.zeros(len(some), int))
    assert rows_of(rows["image"]) == [33, 37, 129, 133]
    assert len(data.subset()) == 144


@pytest.mark.parametrize(
    ("shared", "expected"), [(None, {1, 2}), ("posY", {1}), (["color", "shape"], {0, 2})]
)
def test_pairs_share_a_factor_and_nothing_else(hdf5, shared, expected):
    pairs = factors.DSprites(hdf5, [0, 5, 1]).pairs(shared)
    batch = pairs.read(np.full(2000, 77), np.arange(2000))
    assert set(rows_of(batch["image"])) == {77}
    assert set(batch["shared_factor"]) == expected
    partners = np.array(rows_of(batch["other_image"]))
    np.testing.assert_array_equal(batch["other_factors"], CLASSES[partners][:, [0, 5, 1]])
    for place in expected:
        column = CLASSES[:, [0, 5, 1][place]]
        alike = np.flatnonzero(column == column[77])
        seen = set(partners[batch["shared_factor"] == place])
        assert seen <= set(alike)
        assert len(seen) >= 0.98 * len(alike)


@pytest.mark.parametrize("painted_pairs", [False, True])
def test_as_an_input_fn_it_shuffles_shards_resumes_and_fits_a_tpu(hdf5, painted_pairs):
    data = factors.ColorDSprites(hdf5).pairs() if painted_pairs else factors.DSprites(hdf5)
    train = tfinputs.InputFn(
        pickle.loads(pickle.dumps(data)), batch_size=48, training=True, tpu=True
    )
    whole = global_batches(train, steps=4)
    epoch = joined(whole[:3])
    assert sorted(rows_of(epoch["image"])) == list(range(144)) != rows_of(epoch["image"])
    np.testing.assert_array_equal(epoch["factors"], CLASSES[rows_of(epoch["image"])])
    assert epoch["values"].dtype == np.float32
    resumed = dataclasses.replace(train, start_step=2)
    np.testing.assert_equal(global_batches(resumed, hosts=2, steps=2), whole[2:])


@pytest.mark.parametrize("derive", [lambda s: s, lambda s: tfinputs.Mixture([s.map(dict), s])])
def test_partitioned_pairs_draw_partners_from_their_own_side(hdf5, derive):
    for side in derive(factors.DSprites(hdf5).pairs()).partition(0.8):
        draws = np.arange(2000)
        batch = side.read(draws % len(side), draws)
        assert set(rows_of(batch["other_image"])) == set(rows_of(batch["image"]))
        assert len(set(rows_of(batch["image"]))) in (115, 29)
        assert (batch["factors"] == batch["other_factors"])[draws, batch["shared_factor"]].all()


def test_variants_of_one_image_stay_on_one_side_and_mixed_factors_must_agree(hdf5):
    mixed = tfinputs.Mixture([factors.ColorDSprites(hdf5), factors.NoisyDSprites(hdf5)])
    fit, held_out = ({tuple(row["factors"]) for row in side} for side in mixed.partition(0.75))
    assert (len(fit), len(held_out), fit & held_out) == (108, 36, set())
    with pytest.raises(tfinputs.ConfigError, match="'factors'"):
        tfinputs.Mixture([factors.DSprites(hdf5, [1, 2]), factors.DSprites(hdf5, [2, 1])])


def test_both_images_of_a_pair_are_scaled(shapes3d):
    pair = factors.Shapes3D(shapes3d).pairs("shape")[3]
    partner = pair["other_factors"] @ [36, 36, 18, 9, 3, 1]
    np.testing.assert_allclose(pair["image"], 187 / 255, rtol=1e-6)
    np.testing.assert_allclose(pair["other_image"], (184 + partner) / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (
            lambda d: d.factors_to_index([[0] * 6, [0, 3, 0, 0, 0, 0]]),
            "Row 1 .*'shape' the class 3",
        ),
        (lambda d: d.factors_to_index([[0, 0, 0, 0, 0, -1]]), "'posY' the class -1.* 0 to 3"),
        (lambda d: d.factors_to_index([[0, 0, 0.5, 0, 0, 0]]), "'scale' the class 0.5"),
        (lambda d: d.factors_to_index([[0, 0, np.nan, 0, 0, 0]]), "'scale' the class nan"),
        (lambda d: d.factors_to_index([[0] * 5]), r"shape \(n, 6\)"),
        (lambda d: d.sample_observations_from_factors([[1] * 6], np.random), "'color' the class 1"),
        (lambda d: d.index_to_factors([144]), "Index 144 .* 0 to 143"),
        (lambda d: d.index_to_factors([0.5]), "whole numbers"),
        (lambda d: d.sample(2, 0), "RandomState"),
        (lambda d: d.sample(-1, np.random), "num is -1"),
        (lambda d: d.subset(values={"posx": 0}), "Did you mean 'posX'"),
        (lambda d: d.subset(values={"shape": 0}), r"no value 0. It has \[1.0, 2.0, 3.0\]"),
        (lambda d: d.subset(values={"shape": "heart"}), "no value 'heart'"),
        (lambda d: d.subset(classes={"shape": 3}), "no class 3"),
        (lambda d: d.subset(values={"shape": 1}, classes={"shape": 1}), "No image"),
        (lambda d: d.pairs("size"), "shared factor is 'size'"),
        (lambda d: d.pairs([]), "name one or more"),
        (lambda d: factors.DSprites(d.path, [6]), "from 0 to 5"),
        (lambda d: factors.DSprites(d.path, [1, 1]), "distinct"),
        (lambda d: factors.DSprites(d.path, []), "distinct"),
        (lambda d: factors.Shapes3D(d.path), "Did you mean 'imgs'"),
        (lambda d: factors.get_named_ground_truth_data("dsprites", d.path), "'dsprites_full'"),
    ],
)
def test_bad_arguments(hdf5, use, message):
    with pytest.raises(tfinputs.Error, match=message):
        use(factors.DSprites(hdf5))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"classes": CLASSES[[*range(142), 143, 142]]}, "Row 142 of 'latents/classes'"),
        ({"classes": CLASSES + 1}, "Row 0 of 'latents/classes'"),
        ({"values": LATENTS[[*range(143), 0]]}, "Row 143 of 'latents/values'"),
        ({"values": LATENTS[:, 1:]}, "5 columns for 6 factors"),
        ({"imgs": SPRITES[1:], "classes": CLASSES[1:]}, "144 combinations, but it has 143 rows"),
        ({"imgs": SPRITES[:100]}, "each of the 100 images"),
        ({"imgs": SPRITES / 2}, "must be uint8 images"),
        ({"imgs": SPRITES * 255}, "holds 255, but sprites hold only 0 and 1"),
        ({"sizes": [1, 3, 6, 40, 32, 32]}, r"has the sizes \[1, 3, 2, 3, 2, 4\]"),
        ({"names": ["a", "b"]}, "declares the factors"),
    ],
)
def test_a_file_that_is_not_a_grid_of_sprites_is_refused(tmp_path, parts, message):
    with pytest.raises(tfinputs.DataError, match=message):
        factors.DSprites(write_hdf5(tmp_path / "bad.h5", **parts)).sample(
            4, np.random.RandomState(0)
        )


def test_shapes3d_out_of_order_and_missing_or_cut_files(shapes3d, tmp_path):
    with h5py.File(shapes3d, "r+") as file:
        file["labels"][40, 5] = 30
    with pytest.raises(tfinputs.DataError, match="Row 40 of 'labels'.*column 5"):
        factors.Shapes3D(shapes3d)
    with pytest.raises(tfinputs.DataError, match="does not exist"):
        factors.DSprites(tmp_path / "none.npz")
    for path in (write_npz(tmp_path / "cut.npz"), write_hdf5(tmp_path / "cut.h5")):
        path.write_bytes(path.read_bytes()[:-30])
        with pytest.raises(tfinputs.DamageError, match=path.name):
            factors.DSprites(path)


@pytest.mark.filterwarnings("ignore:numpy.core")
def test_the_python2_pickle_reads_as_numpy_reads_it():
    np.testing.assert_equal(pickle.loads(PYTHON2_METADATA, encoding="latin1").item(), METADATA)
    np.testing.assert_equal(read_pickle(PYTHON2_METADATA), METADATA)


@pytest.mark.parametrize("protocol", [3, 4])
def test_plain_data_from_python3(protocol):
    shared = np.arange(6, dtype=">i2").reshape(2, 3).T
    value = {
        "arrays": [shared, shared, np.array(["é", "bc"]), np.array([b"x"]), np.array([True])],
        "scalars": (np.float32(1.5), np.int64(-3), 2**70, 0.25, None, True, b"\xff", (), [1]),
    }
    np.testing.assert_equal(read_pickle(pickle.dumps(np.array(value), protocol)), value)


def test_metadata_saved_again_by_numpy(tmp_path):
    arrays = {"imgs": SPRITES, "latents_classes": CLASSES, "latents_values": LATENTS}
    np.savez(tmp_path / "again.npz", metadata=METADATA, **arrays)
    np.testing.assert_equal(dict(factors.DSprites(tmp_path / "again.npz").metadata), METADATA)
    np.savez(tmp_path / "bare.npz", **arrays)
    assert factors.DSprites(tmp_path / "bare.npz").factor_names == list(VALUES)


@pytest.mark.parametrize("protocol", [2, 4])
def test_pickled_code_does_not_run_and_the_arrays_still_read(tmp_path, caplog, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pickled = pickle.dumps({"title": MakesAFolder()}, protocol)
    data = factors.DSprites(write_npz(tmp_path / "code.npz", pickled))
    assert not (tmp_path / "ran").exists()
    assert "mkdir', which is not plain data" in caplog.text
    np.testing.assert_equal(dict(data.metadata), {**METADATA, **dict.fromkeys(ABOUT)})
    assert rows_of(data.read(np.array([9]), np.array([0]))["image"]) == [9]


@pytest.mark.parametrize(
    "pickled",
    [
        b"cnumpy\nload\n.",
        b"(inumpy\nndarray\n.",
        b"cnumpy\nndarray\n" + python2(((1,), "O", b"12345678")) + b"R.",
        python2(np.zeros(1)).replace(b"f8", b"O8") + b".",
        python2(np.zeros(1)).replace(b"(K\x01t", b"(J\xff\xff\xff\x7ft") + b".",
        b"]q\x00h\x00a.",  # A list that holds itself.
        b")" + b"q\x00h\x00\x86" * 60 + b".",  # 2**60 leaves.
        b"})" + b"\x85" * 50_000 + b"Ns.",  # Hashing this key would overflow the C stack.
        b"(" + python2("x" * 2**16) + b"q\x00" + b"h\x00" * 2**12 + b"t.",
        b"T\xff\xff\xff\x7f.",
    ],
    ids=range(10),
)
def test_other_pickles_are_refused_quickly(pickled):
    with pytest.raises(ValueError):
        read_pickle(pickled)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_damaged_pickle_is_refused_or_gives_plain_data():
    whole = pickle.dumps(np.array({"a": np.arange(2), "b": ("x", np.float64(2))}), 4)
    rng = np.random.default_rng(0)
    for place in range(len(whole)):
        with pytest.raises(ValueError):
            read_pickle(whole[:place])
        for byte in rng.integers(256, size=4).tolist():
            try:
                value = read_pickle(whole[:place] + bytes([byte]) + whole[place + 1 :])
            except ValueError:
                continue
            assert "_Call" not in repr(value)


def test_the_config_runs(hdf5):
    path = ROOT / "configs" / "factors.toml"
    features, labels = next(tfinputs.load_config(path, overrides=[f"source.path={hdf5}"]).numpy())
    np.testing.assert_array_equal(labels, CLASSES[rows_of(features["image"]), 1:])


@pytest.mark.slow
def test_the_example_learns(tmp_path):
    from examples import factors as example

    losses, held_out_loss = example.train(factors.DSprites(example.write_sprites(tmp_path)))
    assert losses[-1] < losses[0] / 2
    assert held_out_loss < losses[0] / 2


def test_the_originals_calls_and_attributes(tmp_path, monkeypatch):
    monkeypatch.setenv("DISENTANGLEMENT_LIB_DATA", str(tmp_path))
    (tmp_path / "dsprites").mkdir()
    write_npz(tmp_path / "dsprites/dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz")
    data = factors.ColorDSprites([1, 4])
    assert factors.get_named_ground_truth_data("dsprites_noshape").factors_num_values == SIZES[2:]
    assert (data.latent_factor_indices, data.data_shape) == ([1, 4], [2, 4, 3])
    assert data.factor_sizes.tolist() == data.full_factor_sizes == SIZES
    assert data.state_space.observation_factor_indices == [0, 2, 3, 5]
    chosen = data.state_space.sample_latent_factors(9, np.random.RandomState(0))
    classes = data.state_space.sample_all_factors(chosen, np.random.RandomState(1))
    np.testing.assert_equal(CLASSES[rows := (classes @ data.factor_bases).astype(int)], classes)
    plain = data.sample_observations_from_factors_no_color(chosen, np.random.RandomState(1))
    np.testing.assert_equal(plain[..., 0], SPRITES[rows])
    assert (data.images.shape, data.images.dtype, len(data.images)) == (SPRITES.shape, "u1", 144)
    keys = [7, -1, [], rows.reshape(3, 3), np.s_[100::-9, 1], np.s_[rows, :, 2], np.s_[..., 0]]
    for key in (*keys, CLASSES[:, 1] == 2, np.s_[:0]):
        np.testing.assert_array_equal(data.images[key], SPRITES[key], strict=True)
    with pytest.raises(IndexError):
        data.images[144]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_3d_shapes_with_an_axis_for_each_factor(tmp_path, save):
    sizes = [2, 1, 3, 2, 2, 2]
    images = np.arange(48 * 12, dtype=np.uint8).reshape(*sizes, 2, 2, 3)
    save(tmp_path / "a.npz", images=images, labels=np.moveaxis(np.indices(sizes), 0, -1) / 10)
    data = factors.Shapes3D(tmp_path / "a.npz")
    assert (data.factor_sizes, data.num_total_factors) == (sizes, 6)
    chosen, found = data.sample(9, np.random.RandomState(0))
    np.testing.assert_equal(found, images[tuple(chosen.T)] / np.float32(255))
    np.testing.assert_equal(np.asarray(data.images), images.reshape(48, 2, 2, 3) / np.float32(255))
