"""AnnData's CSR matrices as dense rows."""

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse

from tests.hdf5.support import assert_rows, noise, plans, read
from tfinputs import HDF5, DamageError, Resources
from tfinputs.storage.files import Files


def cells(count, seed):
    values = noise(count, 300, dtype="f4", seed=seed)
    values[values < 70], values[1] = 0, 0
    return values


def write_cells(path, values, matrix=scipy.sparse.csr_matrix, **options):
    anndata.AnnData(matrix(values), layers={"raw": matrix(2 * values)}).write_h5ad(path, **options)
    return path


def stored_again(path, name, **options):
    with h5py.File(path, "a") as file:
        values = file[name][()]
        del file[name]
        file.create_dataset(name, data=values, **options)


@pytest.mark.parametrize("memory", [0, 2**20])
def test_rows_of_files_that_are_stored_in_every_way(tmp_path, memory):
    every = [cells(20 + i, i) for i in range(5)] + [np.zeros((3, 300), "f4")]
    write_cells(tmp_path / "0.h5ad", every[0])
    write_cells(tmp_path / "1.h5ad", every[1], np.array)
    write_cells(tmp_path / "2.h5ad", every[2], compression="gzip")
    for number in (3, 4, 5):
        write_cells(tmp_path / f"{number}.h5ad", every[number])
    stored_again(tmp_path / "3.h5ad", "X/data", chunks=(37,))
    stored_again(tmp_path / "3.h5ad", "X/indices", dtype=">u2")
    stored_again(tmp_path / "4.h5ad", "X/indptr", dtype="i8", scaleoffset=0)
    features = {"x": "X", "twice": "layers/raw"}
    source = HDF5(tmp_path, features=features, resources=Resources(memory=memory))
    assert set(plans(source)) == {"sparse", "contiguous"}
    for order in (np.random.default_rng(0).integers(113, size=200), [1], [111, 112]):
        batch = read(source, order)
        assert_rows(source, batch, "x", np.concatenate(every)[order])
        assert_rows(source, batch, "twice", 2 * np.concatenate(every)[order])
    assert list(HDF5(tmp_path / "0.h5ad").spec) == ["X", "layers/raw", "obs/_index"]


def test_only_a_rows_own_values_are_read(tmp_path, monkeypatch):
    values, sizes, gather = cells(500, 0), [], Files.gather
    source = HDF5(write_cells(tmp_path / "a.h5ad", values), features=["X"])
    monkeypatch.setattr(
        Files, "gather", lambda *given: (out := gather(*given), sizes.append(len(out)))[0]
    )
    np.testing.assert_array_equal(read(source, [400, 7])["X"], values[[400, 7]])
    assert sizes == [2 * 2 * 4] + [4 * np.count_nonzero(values[[400, 7]])] * 2


def test_repeated_columns_add_up_and_impossible_ones_are_damage(tmp_path):
    path = write_cells(tmp_path / "a.h5ad", np.float32([[1, 2], [3, 0], [0, 4], [5, 0]]))
    with h5py.File(path, "a") as file:
        file["X/indices"][:3], file["X/indptr"][4] = [1, 1, 2], 9
    source = HDF5(path, features=["X"])
    assert read(source, [0, 2])["X"].tolist() == [[0, 3], [0, 4]]
    for row, message in [(1, "has a column that is not one of 2"), (3, "lies outside")]:
        with pytest.raises(DamageError, match=f"row {row} of the sparse matrix {message}"):
            read(source, [0, row])
