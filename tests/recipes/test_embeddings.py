import bz2
import codecs
import gzip
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tfinputs
from tests.helpers import ROOT, corpus
from tfinputs.recipes.grounding import load_word_embeddings

CLEAN = "The 0.5 -1.25\nÉté 3 4e-2\n, -0.0 12.5\n"
TOKENS = {"the": 1, "été": 2, ",": 3}
VECTORS = np.array([[0, 0], [0.5, -1.25], [3, 0.04], [0, 12.5]], np.float32)


@pytest.fixture
def load(tmp_path):
    def load(content, length=2, **options):
        path = tmp_path / "vectors"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_word_embeddings(path, length, **options)

    return load


def by_float(lines, length):
    """The reference: Python's own parser, on lines that are all sound."""
    table = {}
    for line in lines:
        token, *numbers = line.split()
        table.setdefault(token.lower(), [float(number) for number in numbers])
    vectors = np.array([[0] * length, *table.values()], np.float32)
    return {token: i + 1 for i, token in enumerate(table)}, vectors


SAVED_AS = {
    "clean": CLEAN,
    "header": "3 2\n" + CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "bom and header": codecs.BOM_UTF8 + b"3 2 \r\n" + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(" ", "\t"),
    "aligned": " " + CLEAN.replace(" ", "   ").replace("\n", " \n "),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n \n"),
    "no last newline": CLEAN[:-1],
    "signs and capitals": CLEAN.replace(" 3 4e", " +3. 4E").replace(" 0.5", " .5"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "bzip2": bz2.compress(CLEAN.encode()),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in parts": gzip.compress(codecs.BOM_UTF8 + b"3 2\n") + gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_reads_a_file_however_it_was_saved(load, caplog, way):
    tok2idx, vecs = load(SAVED_AS[way])
    assert tok2idx == TOKENS
    assert vecs.dtype == np.float32
    np.testing.assert_array_equal(vecs, VECTORS)
    assert not caplog.records


@pytest.mark.parametrize("token", ["a b", "a\xa0b", ". . .", "\xa0", "1", "7 up", "to infinity"])
def test_tokens_may_hold_spaces_and_look_like_numbers(load, token):
    tok2idx, vecs = load(f"x 3 4\n{token} 1 2\n")
    assert tok2idx == {"x": 1, token: 2}
    assert vecs.tolist() == [[0, 0], [3, 4], [1, 2]]


def test_the_first_spelling_wins(load):
    tok2idx, vecs = load("Cat 1 2\ncat 3 4\ndog 5 6\nCAT 7 8\n")
    assert tok2idx == {"cat": 1, "dog": 2}
    assert vecs.tolist() == [[0, 0], [1, 2], [5, 6]]


def test_a_numeric_first_token_of_length_one_is_no_header(load):
    assert load("7 3\nx 4\n", 1)[0] == {"7": 1, "x": 2}
    assert load("1 1\nx 4\n", 1)[0] == {"x": 1}


@pytest.mark.parametrize(
    "line",
    [
        b"short 1",
        b"long 1 2 3",
        b"two 1 2 joined 3 4",
        b"word 1 two",
        b"word 1 0.5.5",
        b"word 1 0.1:3",
        b"word 1 -",
        b"word 1_0 2",
        b"word nan 2",
        b"word 1e39 2",
        b"word 1 0.5\x002",
        b"caf\xe9 1 2",
        b"# a comment",
    ],
)
def test_any_other_line_is_refused_or_skipped_on_request(load, line):
    content = b"a 1 2\n\n" + line + b"\nb 3 4\n"
    with pytest.raises(
        tfinputs.DamageError, match=r"1 of its 3 lines.*\(line 3\).*on_error='skip'"
    ):
        load(content)
    tok2idx, vecs = load(content, on_error="skip")
    assert tok2idx == {"a": 1, "b": 2}
    assert vecs.tolist() == [[0, 0], [1, 2], [3, 4]]


def test_a_file_with_a_header_is_refused_wherever_it_was_cut(load):
    text = "12 2\n" + "".join(f"w{n} 0.125 -0.375\n" for n in range(12))
    for end in range(len(text) - 1):
        with pytest.raises(tfinputs.Error):
            load(text[:end])
    assert len(load(text[:-1])[0]) == 12
    with pytest.raises(tfinputs.DamageError, match="promises 9 vectors, but only 3 follow"):
        load("9 2\n" + CLEAN)
    assert load("9 2\n" + CLEAN, on_error="skip")[0] == load("2 2\n" + CLEAN)[0] == TOKENS


@pytest.mark.parametrize("header", ["", "2 3\n"])
@pytest.mark.parametrize("length", [1, 2, 4, 6000])
def test_a_wrong_length_names_the_right_one(load, header, length):
    with pytest.raises(tfinputs.ConfigError, match="Give embedding_length=3"):
        load(header + "a 1 2 3\nb c 4 5 6\n", length)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no word vectors"),
        (b"2 3\n", "holds no word vectors"),
        (b"a,1,2\nb,3,4\n", "separated by spaces"),
        (b"a 0,5 1,5\n", "separated by spaces"),
        (b"a nan 1\n", "No line"),
        (b"1 2\nword " + np.float32([1, 2]).tobytes() + b"\n", "is binary"),
        (gzip.compress(CLEAN.encode())[:-5], "truncated or corrupt"),
        (gzip.compress(b"a 1 2\n" + b"1" * (2**26 + 2**20), 1), "line 2, is over the limit"),
    ],
    ids=range(8),
)
def test_what_is_no_file_of_vectors_is_refused(load, content, message):
    with pytest.raises(tfinputs.DataError, match=message):
        load(content)


def test_bad_paths_and_arguments(tmp_path):
    with zipfile.ZipFile(tmp_path / "glove.zip", "w") as archive:
        archive.writestr("glove.txt", CLEAN)
    with pytest.raises(tfinputs.DataError, match="zip archive. Unpack it"):
        load_word_embeddings(tmp_path / "glove.zip", 2)
    with pytest.raises(tfinputs.DataError, match="Did you mean 'glove.zip'"):
        load_word_embeddings(tmp_path / "glove.zp", 2)
    with pytest.raises(tfinputs.ConfigError, match="embedding_length is 0"):
        load_word_embeddings(tmp_path / "glove.zip", 0)


def test_reads_utf8_in_an_ascii_locale(tmp_path):
    (tmp_path / "wiki.vec").write_bytes("2 3\nété 1 2 3 \n日本 4 5 6 \n".encode())
    program = (
        "import sys; from tfinputs.recipes.grounding import load_word_embeddings as load;"
        "tok2idx, vecs = load(sys.argv[1], 3);"
        "print(ascii(tok2idx), vecs.shape, 'tensorflow' in sys.modules)"
    )
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-c", program, tmp_path / "wiki.vec"]
    output = subprocess.check_output(command, env={**os.environ, **locale}, cwd=ROOT, text=True)
    assert output.strip() == f"{ {'été': 1, '日本': 2}!a} (3, 3) False"


@pytest.mark.parametrize("form", ["%.5g", "%.4f", "%f", "%.8f", "%.9f", "%.17g", "%.6e", "%.0f"])
def test_values_are_pythons_bit_for_bit(load, form):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(200, 50)) * 10.0 ** rng.integers(-6, 2, (200, 50))
    lines = [f"w{i} " + " ".join(form % x for x in row) for i, row in enumerate(numbers)]
    assert load("\n".join(lines), 50)[1].tobytes() == by_float(lines, 50)[1].tobytes()


def test_a_file_of_many_blocks_keeps_its_order_and_line_numbers(load, caplog):
    rows = [" ".join(f"{x:.10f}" for x in np.arange(100) / (i + 1)) for i in range(7)]
    lines = [f"W{i % 2000} {rows[i % 7]}" for i in range(2500)]
    broken = [*lines[:2400], f"bad {rows[0]}x", *lines[2400:]]
    tok2idx, vecs = load("\n".join(broken), 100, on_error="skip")
    expected_tokens, expected = by_float(lines, 100)
    assert tok2idx == expected_tokens
    np.testing.assert_array_equal(vecs, expected)
    assert "1 of its 2501 lines" in caplog.text and "(line 2401)" in caplog.text


@pytest.mark.parametrize(
    ("name", "length", "header", "count"),
    [
        ("fake_embeddings.5d.txt", 5, 0, 15),
        ("glove.6B.100d.sample.txt.gz", 100, 0, 100),
        ("test_embed_with_header.txt", 4, 1, 2),
    ],
)
def test_published_files(name, length, header, count):
    path = corpus(f"embeddings/{name}")
    with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8") as file:
        expected_tokens, expected = by_float(list(file)[header:], length)
    tok2idx, vecs = load_word_embeddings(path, length)
    assert tok2idx == expected_tokens
    assert len(tok2idx) == count
    np.testing.assert_array_equal(vecs, expected)


def damaged(content):
    rng = np.random.default_rng(0)
    for place in range(len(content)):
        yield content[:place]
        for bits in (1 << int(rng.integers(8)), int(rng.integers(1, 256))):
            yield content[:place] + bytes([content[place] ^ bits]) + content[place + 1 :]


def test_damaged_gzip_is_an_error_or_the_right_values(load):
    refused = 0
    for content in damaged(gzip.compress(CLEAN.encode(), mtime=0)):
        try:
            tok2idx, vecs = load(content)
        except tfinputs.Error:
            refused += 1
        else:
            assert tok2idx == TOKENS
            np.testing.assert_array_equal(vecs, VECTORS)
    assert refused > 100


def test_damaged_text_gives_only_what_its_lines_say(load):
    loaded = 0
    for content in damaged(b"3 2\nab 0.51234 -1.25\ncd 3.0 4e-2\nef -0.00012345 12.5\n"):
        try:
            tok2idx, vecs = load(content, on_error="skip")
        except tfinputs.Error:
            continue
        loaded += 1
        lines = [line.rsplit(maxsplit=2) for line in content.split(b"\n")]
        said = {
            line[0].strip().decode(errors="replace").lower(): line[1:] for line in lines if line
        }
        for token, row in tok2idx.items():
            np.testing.assert_array_equal(vecs[row], np.float32(list(map(float, said[token]))))
    assert loaded > 100
