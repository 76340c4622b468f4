"""Feeds a build of the compiled module damaged files, forged notes and absurd jobs.

test_compiled.py builds it with sanitizers and runs this. TFINPUTS_FUZZ_ROUNDS and
TFINPUTS_FUZZ_SEED make a longer or another run.
"""

import collections
import importlib.util
import os
import sys

import numpy as np

from tests.images import jpegs
from tfinputs.dense import compiled

EXTREMES = [0, 1, -1, 7, 8, 65535, 2**24, 2**24 + 1, 2**31 - 1, -(2**31)]


def checksum(data, seed):
    """The module's checksum, with which an index can be forged."""
    first, second, word = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 2**64
    lanes, total = [seed + first, seed + second, seed, seed - first], len(data)
    for i, value in enumerate(np.frombuffer(data + bytes(-len(data) % 32), "<u8").tolist()):
        lane = (lanes[i % 4] + value * second) % word
        lanes[i % 4] = (lane << 31 | lane >> 33) * first
    for lane in lanes:
        total = (total ^ lane % word) * first % word
        total ^= total >> 32
    return total


def mutated(rng, data, head):
    """Returns `data` with some changes, half of them within its first `head` bytes."""
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 8])):
        at = rng.integers(min(len(data), rng.choice([head, 2**30])) + 1)
        size, choice = rng.integers(1, 40), rng.integers(8)
        if choice < 4:
            data[at : at + 1] = [rng.choice([0, 1, 2, 0x11, 0x21, 0xFF, rng.integers(256)])]
        elif choice == 4:
            data[at : at + 2] = [0xFF, rng.choice([0, 0xC0, 0xC4, 0xD0, 0xD9, 0xDA, 0xDB, 0xDD])]
        elif choice == 5:
            data[at : at + size] = rng.bytes(rng.integers(40))
        elif choice == 6:
            data[at : at + size] = b"\xff\0" * size
        else:
            data[at:] = b"\xff\xd9" * rng.integers(2)
    return bytes(data)


def exact(data):
    """Returns a copy without the zero that ends a bytes object, which would hide an overrun."""
    return np.frombuffer(data, np.uint8).copy()


def one_case(rng, whole):
    file = exact(mutated(rng, whole, whole.rindex(b"\xff\xda") + 14))
    sides, (key,) = np.clip(compiled.measure([file])[0], 1, 300), compiled.checksums([file])
    rest = mutated(rng, (compiled.notes_of(file) or compiled.notes_of(whole))[8:], 4)
    notes = exact(checksum(rest, int(key)).to_bytes(8, "little") + rest if rng.integers(2) else b"")
    box, size = jpegs.random_box(rng, *sides), rng.integers(1, 40, 2)
    job = np.array(
        [(compiled.JPEG, sides[1], box, size, (0, 0), rng.integers(2, size=2))], compiled.JOB
    )
    if rng.integers(5) == 0:
        job["kind"], file = compiled.PIXELS, np.zeros((*sides, 3), np.uint8)
    if rng.integers(4) == 0:
        job.view(np.int32)[rng.integers(12, size=rng.integers(1, 3))] = rng.choice(EXTREMES)
    return file, notes, key, job


def main(path):
    spec = importlib.util.spec_from_file_location("tfinputs.dense._native", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    assert compiled._module() is module
    rng = np.random.default_rng(int(os.environ.get("TFINPUTS_FUZZ_SEED", 0)))
    makers = [*jpegs.PLAIN.values(), jpegs.OTHERS["progressive"], jpegs.OTHERS["CMYK"]]
    seeds = [
        make(jpegs.picture(*sides)) for make in makers for sides in ((1, 1), (17, 9), (50, 71))
    ]
    seen = collections.Counter()
    for _ in range(int(os.environ.get("TFINPUTS_FUZZ_ROUNDS", 1500))):
        module.allow_avx2(bool(rng.integers(2)))
        # Several in one call, as they share scratch memory and tables.
        cases = [one_case(rng, seeds[rng.integers(len(seeds))]) for _ in range(3)]
        files, notes, keys, jobs = zip(*cases, strict=True)
        jobs = np.concatenate(jobs)
        as_bytes = rng.integers(3) == 0
        size = jobs["box"][:, 2:].max(0) if as_bytes else jobs["sides"].min(0)
        out = np.empty((3, *np.clip(size, 0, 300), 3), np.uint8 if as_bytes else np.float32)
        jitters = rng.random((3, 13 * rng.integers(2)), np.float32)
        results = compiled.render(files, jobs, out, notes=(notes, np.array(keys)), jitters=jitters)
        seen.update(results.tolist())
    print(dict(seen))
    assert min(seen[result] for result in range(3)) > seen.total() / 50, "Too few cases got far."


if __name__ == "__main__":
    main(sys.argv[1])
