"""The compiled module gives TensorFlow's pixels, bit for bit, or declines."""

import os
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import ROOT
from tests.images import jpegs
from tfinputs.dense import compiled

pytestmark = pytest.mark.skipif(not compiled.available(), reason=compiled.MISSING)


@pytest.fixture(params=[True, False], ids=["vectors", "portable"])
def either_code(request):
    compiled._module().allow_avx2(request.param)
    yield
    compiled._module().allow_avx2(True)


def decoded(file, box, notes=b""):
    jobs, out = np.zeros(1, compiled.JOB), np.zeros((1, *box[2:], 3), np.uint8)
    jobs["box"] = box
    (result,) = compiled.render([file], jobs, out, notes=([notes], compiled.checksums([file])))
    return result, out[0]


@pytest.mark.parametrize("kind", jpegs.PLAIN)
def test_boxes_are_those_of_tensorflows_decoder(kind, either_code):
    rng = np.random.default_rng(0)
    for sides in [(1, 1), (5, 40), (33, 7), (48, 64), (67, 93), (130, 98)]:
        file = jpegs.PLAIN[kind](jpegs.picture(*sides))
        assert compiled.measure([file]).tolist() == [list(sides)]
        notes = compiled.notes_of(file)
        for box in [[0, 0, *sides], *(jpegs.random_box(rng, *sides) for _ in range(25))]:
            expected = tf.io.decode_and_crop_jpeg(file, box, 3).numpy()
            for given, outcome in ((b"", compiled.DONE), (notes, compiled.DONE_BY_NOTES)):
                result, pixels = decoded(file, box, given)
                if result or box[3] > 4:  # libjpeg filters narrower chroma in another way.
                    assert result == outcome
                    np.testing.assert_array_equal(pixels, expected, f"{sides} {box}")


def test_a_damaged_scan_is_declined_or_decoded_as_tensorflow_does():
    rng, outcomes = np.random.default_rng(0), []
    for kind in ("4:4:4", "4:2:0", "restarts", "optimised"):
        whole = jpegs.PLAIN[kind](jpegs.picture(40, 56))
        for _ in range(150):
            file, box = bytearray(whole), jpegs.random_box(rng, 40, 56)
            file[rng.integers(len(file))] ^= 1 << int(rng.integers(8))
            result, pixels = decoded(bytes(file), box)
            outcomes.append(result)
            if result:
                expected = tf.io.decode_and_crop_jpeg(bytes(file), box, 3)
                np.testing.assert_array_equal(pixels, expected)
    assert 0.1 < np.mean(outcomes) < 0.9


def test_resizes_and_flips_as_tensorflow_does(either_code):
    rng, image = np.random.default_rng(0), jpegs.picture(70, 90)
    for _ in range(60):
        top, left, height, width = box = jpegs.random_box(rng, 70, 90)
        sides, flips = rng.integers(1, 100, 2), rng.integers(2, size=2)
        y, x, *size = jpegs.random_box(rng, *sides)
        jobs = np.array([(compiled.PIXELS, 90, box, sides, (y, x), flips)], compiled.JOB)
        out = np.zeros((1, *size, 3), np.float32)
        assert compiled.render([image], jobs, out).all()
        expected = tf.image.resize(image[top : top + height, left : left + width], sides).numpy()
        expected = np.flip(expected[y : y + size[0], x : x + size[1]], np.flatnonzero(flips))
        np.testing.assert_allclose(out[0], expected, atol=1e-4)


def test_notes_lead_past_the_blocks_before_the_box():
    file, box = jpegs.PLAIN["4:4:4"](jpegs.picture(200, 200)), [150, 150, 40, 40]
    notes, at = compiled.notes_of(file), len(file) // 3
    assert len(notes) < 0.04 * len(file)
    # Under the intact file's checksum, so that only a decoder that jumps can get this right.
    at += next(i for i in range(99) if 255 not in file[at + i - 1 : at + i + 9])
    spoilt = file[:at] + bytes(8) + file[at + 8 :]
    jobs, out = np.zeros(1, compiled.JOB), np.zeros((1, 40, 40, 3), np.uint8)
    jobs["box"] = box
    compiled.render([spoilt], jobs, out, notes=([notes], compiled.checksums([file])))
    np.testing.assert_array_equal(out[0], decoded(file, box)[1])
    assert not np.array_equal(out[0], decoded(spoilt, box)[1])


def test_notes_of_another_file_or_with_damage_are_passed_over():
    file, other = (jpegs.PLAIN["4:4:4"](jpegs.picture(99, 99, seed)) for seed in (0, 1))
    notes, box = compiled.notes_of(file), [50, 50, 40, 40]
    for wrong in (compiled.notes_of(other), notes[:-1], notes[:30] + b"??" + notes[32:]):
        result, pixels = decoded(file, box, wrong)
        assert result == compiled.DONE
        np.testing.assert_array_equal(pixels, tf.io.decode_and_crop_jpeg(file, box, 3))


def test_only_scans_that_end_cleanly_get_notes():
    file = jpegs.PLAIN["4:2:0"](jpegs.picture(99, 99))
    for damaged in (file[:-500], file[:-500] + b"\xff\xd9", file[:-2] + b"abc\xff\xd9"):
        assert compiled.notes_of(damaged) == b""


def test_checksums_and_notes_stay_as_indexes_have_stored_them():
    assert compiled.checksums([b"", bytes(range(100))]).tolist() == [
        0xF14609F31C1D5E89,
        0xBB80B72F3A781764,
    ]
    # 2,048 grey blocks, each with the DC code "0" and the bit "1" for +1, and the end code "0".
    tables = b"".join(bytes([kind, 1, *bytes(15), symbol]) for kind, symbol in ((0, 1), (16, 0)))
    file = b"".join(
        [
            b"\xff\xd8\xff\xdb\0\x43\0" + b"\1" * 64,
            b"\xff\xc0\0\x0b\x08\1\0\2\0\1\1\x11\0\xff\xc4\0\x26" + tables,
            b"\xff\xda\0\x08\1\1\0\0\x3f\0" + b"\x49\x24\x92" * 256 + b"\xff\xd9",
        ]
    )
    notes = compiled.notes_of(file)
    places = np.frombuffer(notes, [("bit", "<u4"), ("predictors", "<i2", 3)], offset=12)
    assert int.from_bytes(notes[8:12], "little") == 683
    assert places["bit"].tolist() == [3 * 683, 6 * 683]
    assert places["predictors"].tolist() == [[683, 0, 0], [2 * 683, 0, 0]]
    assert notes[:8].hex() == "2e890615e57b1aa5"


@pytest.mark.slow
def test_fuzzing_under_address_sanitizer_finds_nothing(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    flags = "-O1 -g -shared -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all"
    source, include = ROOT / "tfinputs/dense/native/module.c", sysconfig.get_paths()["include"]
    built = tmp_path / "_native.so"
    subprocess.run(["gcc", *flags.split(), f"-I{include}", source, "-o", built], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    guarded = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, "-m", "tests.images.fuzz", built]
    subprocess.run(command, cwd=ROOT, env={**os.environ, **guarded}, check=True)
