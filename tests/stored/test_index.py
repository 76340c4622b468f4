"""An index of each version still spares the scan. Never edit a file in `indexes`."""

import pytest

import tfinputs
from tests.stored.cases import DATA, HERE
from tfinputs.sources.tfrecord import framing


@pytest.mark.parametrize("index", sorted((HERE / "indexes").iterdir()), ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["records", "gzip"])
def test_a_stored_index_gives_what_a_scan_does(index, name, tmp_path, monkeypatch):
    scanned = tfinputs.TFRecords(DATA / name)
    expected = scanned.fingerprint(), repr(list(scanned))
    indexed = tfinputs.TFRecords(
        DATA / name, index=index, resources=tfinputs.Resources(cache_dir=tmp_path)
    )
    monkeypatch.delattr(framing, "scan")
    assert (indexed.fingerprint(), repr(list(indexed))) == expected
    assert not list(tmp_path.glob("record-index*"))
