"""`check` names every bad image, and every one that its EXIF data turns."""

import gzip
import io

import pytest
from PIL import Image

from tests.cli.support import images, tfinputs_command, write_records


def encoded(kind="JPEG", orientation=None):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation or 1
    Image.fromarray(images(1, (48, 48, 3))[0]).save(file, kind, exif=exif)
    return file.getvalue()


FILES = [encoded(), encoded("PNG"), encoded("BMP")] * 4
FILES[3], FILES[4], FILES[6], FILES[8] = FILES[0][:-900], FILES[1][:-900], b"", b"<html>"
BAD = [3, 4, 6, 8]


def check(*words):
    result = tfinputs_command("check", "--json", "--batch_size=2", *words)
    assert result.out, result.err
    return result.json


def config(folder, source, op=""):
    op = f'[[ops]]\ntype = "DecodeImage"\nkey = "image"\n{op}'
    (folder / "job.toml").write_text(f"version = 1\n[source]\n{source}\n{op}")
    return folder / "job.toml"


def folder_of(root, files):
    (root / "pets/a").mkdir(parents=True)
    for number, file in enumerate(files):
        (root / f"pets/a/{number:02}.jpg").write_bytes(file)
    return 'type = "ImageFolder"\nfolder = "pets"'


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_bad_images_in_records_are_listed_by_file_and_record(tmp_path, pack):
    rows = [
        {"image": file, "name": b"GIF89a" if n == 5 else b"BMW"} for n, file in enumerate(FILES)
    ]
    for name, own in (("a", rows[:5]), ("b", rows[5:])):
        path = write_records(tmp_path / name, own)
        path.write_bytes(pack(path.read_bytes()))
    [finding] = check(tmp_path)["findings"]
    assert (finding["check"], finding["examples"]) == ("images", BAD)
    records = [("a", 3), ("a", 4), ("b", 1), ("b", 3)]
    assert finding["places"] == [f"{tmp_path / name}, record {row}" for name, row in records]
    assert f"{tmp_path}/a, record 3: its" in finding["problem"]


def test_the_listed_images_can_be_left_out_by_a_config(tmp_path):
    source = folder_of(tmp_path, FILES)
    (tmp_path / "pets/notes.txt").write_text("Not an image.")
    report = check(config(tmp_path, source))
    [finding] = report["findings"]
    assert finding["places"] == [str(tmp_path / f"pets/a/{n:02}.jpg") for n in BAD]
    assert "notes.txt" in report["not_looked_at"][0]
    step = f'{source}\n[[source.then]]\ntype = "select"\nwithout = {finding["examples"]}'
    report = check(config(tmp_path, step))
    assert report["passed"] and report["examples_scanned"] == 8
    assert report["checks"]["images"] == report["checks"]["labels"] == "ok"


@pytest.mark.slow
def test_an_exif_rotation_is_a_finding_until_an_op_applies_it(tmp_path):
    source = folder_of(tmp_path, [encoded(orientation=n) for n in (1, 6, 1, 3)])
    [finding] = check(tmp_path / "pets")["findings"]
    assert finding["examples"] == [1, 3] and "orient=True" in finding["remedy"]
    assert check(config(tmp_path, source, "orient = true"))["passed"]


def test_text_is_not_taken_for_images(tmp_path):
    path = write_records(tmp_path / "a", [{"text": b"BMW" * n} for n in range(9)])
    assert check(path)["checks"]["images"] == "not checked"


@pytest.mark.parametrize("among, fails", [(2, False), (4, True)])
@pytest.mark.slow
def test_mix_is_judged_by_the_jobs_batches_and_not_by_the_scans(tmp_path, among, fails):
    steps = [
        "size = 8",
        '[[ops]]\ntype = "OneHot"\nkey = "label"\ndepth = 2',
        f'[[ops]]\ntype = "Mix"\nkey = "image"\nlabel = "label"\namong = {among}',
    ]
    job = config(tmp_path, folder_of(tmp_path, FILES[:3]), "\n".join(steps))
    result = tfinputs_command("check", "--batch_size=2", job)
    assert ("would be cut" in " ".join((result.out + result.err).split())) == fails
    assert "Drew 3" in tfinputs_command("preview", "--count=3", f"--out={tmp_path}/a.png", job).out
