"""A resume state notices an edit anywhere in a recipe's data, which no fingerprint samples."""

import h5py
import numpy as np
import pytest

import tfinputs
from tests.recipes import grounding_files
from tfinputs.recipes import factors, grounding, video

ROWS = 4096  # Fingerprints sample 1,024 of them, but not row 100.


def clips(folder):
    with h5py.File(path := folder / "videos.h5", "w") as file:
        file["train_data"], file["train_idx"] = np.zeros((ROWS, 2, 2, 3), np.uint8), [0, 9]
    return path, "train_data", 100, lambda: video.Clips(path, sequence_length=2)


def sprites(folder):
    with h5py.File(path := folder / "sprites.h5", "w") as file:
        file["imgs"] = np.zeros((ROWS, 2, 2), np.uint8)
        file["latents/classes"] = file["latents/values"] = np.indices((64, 64)).reshape(2, -1).T
    return path, "imgs", 100, lambda: factors.ColorDSprites(path)


def pairs(folder):
    path, name, row, _ = sprites(folder)
    return path, name, row, lambda: factors.DSprites(path).pairs()


def regions(folder):
    path = grounding_files.write(folder, [(str(i), "dog", "0", "1", [0.9]) for i in range(40)])
    options = {"split": "train", "tok2idx": {"dog": 1}, "region_dim": 5, "max_boxes": 2}
    return path, "1", 0, lambda: grounding.PhraseRegions(folder, **options)


@pytest.mark.parametrize("write", [clips, sprites, pairs, regions])
def test_an_edit_that_the_fingerprint_misses_is_refused(tmp_path, write):
    path, name, row, source = write(tmp_path)

    def train():
        return tfinputs.InputFn(source(), batch_size=2, training=True)

    state, fingerprint = train().state(3), source().fingerprint()
    assert train().resume(state).start_step == 3
    with h5py.File(path, "r+") as file:
        file[name][row] = 1
    assert source().fingerprint() == fingerprint
    with pytest.raises(tfinputs.Error, match="Cannot resume"):
        train().resume(state)
