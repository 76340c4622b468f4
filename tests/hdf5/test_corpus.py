"""Real files that other software wrote read as in h5py, or are refused with their true cause."""

import json
import re

import h5py
import numpy as np
import pytest

from tests.hdf5.support import BUDGETS, assert_rows, read
from tests.helpers import corpus
from tfinputs import HDF5, DataError, Error
from tfinputs.sources.hdf5 import description
from tfinputs.sources.hdf5.source import recognises

# For each file: what it says with no `features` (a number of rows, or an error), how many of its
# datasets read when they are named, and why the others do not.
FILES = {
    "allennlp/lm_embeddings_0.hdf5": ("one dataset for each example", 10, None),
    "caffe/sample_data.h5": (10, 3, None),
    "caffe/sample_data_2_gzip.h5": (10, 3, None),
    "hdf5plugin/blosc.h5": (100, 1, None),
    "jhdf/bitshuffle_datasets.hdf5": (20, 40, None),
    "jhdf/compound_datasets_latest.hdf5": ("unequal lengths", 10, None),
    "jhdf/fletcher32_datasets_earliest.hdf5": (7, 5, None),
    "jhdf/test_compressed_chunked_datasets_latest.hdf5": (7, 10, None),
    "jhdf/test_file.hdf5": ("unequal lengths", 10, "dangling link"),
    "jhdf/test_file_ext.hdf5": (21, 1, None),
    "jhdf/test_odd_datasets_latest.hdf5": (5, 3, "no axis of examples"),
    "jhdf/test_string_datasets_latest.hdf5": (10, 5, None),
    "jhdf/test_vlen_datasets_latest.hdf5": (3, 22, None),
    "pyfive/netcdf4_classic.nc": (4, 1, "never written"),
    "pytables/Tables_lzo1.h5": ("needs the filter lzo", 0, "needs the filter lzo"),
    "pytables/blosc_bigendian.h5": (10, 4, None),
    "pytables/float.h5": (5, 4, "type that NumPy lacks"),
    "pytables/matlab_file.mat": (3, 1, None),
    "pytables/smpl_SDSextendible.h5": (10, 1, None),
    "pytables/test_ref_array2.mat": ("references to other objects", 4, "references|is empty"),
}
UNCLOSED = "jhdf/test_byteshuffle_compressed_datasets_latest.hdf5"


def test_every_file_is_covered_and_recognised():
    paths = list(corpus("hdf5").glob("*/*"))
    assert {f"{path.parent.name}/{path.name}" for path in paths} == {*FILES, UNCLOSED}
    assert all(map(recognises, paths))


@pytest.mark.parametrize("name", FILES)
def test_reads_as_in_h5py_or_is_refused(name):
    pytest.importorskip("hdf5plugin")
    path, (whole, readable, refusal) = corpus(f"hdf5/{name}"), FILES[name]
    if isinstance(whole, int):
        source = HDF5(path)
        assert len(source) == whole
        json.dumps([source.storage_layout(), source.cache_identity(), list(source.metadata)])
    else:
        with pytest.raises(Error, match=whole):
            HDF5(path)
    count = 0
    for node in description.describe(path)["nodes"]:
        if node["kind"] == "group":
            continue
        try:
            sources = [
                HDF5(path, features={"x": node["path"]}, resources=r) for r in BUDGETS.values()
            ]
        except DataError as error:
            assert refusal and re.search(refusal, str(error))
            continue
        count += 1
        with h5py.File(path) as file:
            stored = file[node["path"]][()]
        indices = np.r_[np.arange(len(stored))[::-1], 0]
        for source in sources:
            batch = read(source, indices)
            for feature in source.spec:
                expected = stored[indices]
                for field in feature.split("/")[1:]:
                    expected = expected[field]
                assert_rows(source, batch, feature, expected)
    assert count == readable


def test_a_file_left_open_for_writing():
    for call in (HDF5, description.describe):
        with pytest.raises(DataError, match="marked as open for writing.*h5clear"):
            call(corpus(f"hdf5/{UNCLOSED}"))


def test_the_two_caffe_files_disagree():
    with pytest.raises(DataError, match="'label' is .*float32.* but is .*uint8"):
        HDF5(corpus("hdf5/caffe"))
    assert len(HDF5(corpus("hdf5/caffe"), features=["data"])) == 20
