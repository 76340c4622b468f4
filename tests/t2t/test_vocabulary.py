import pickle
import sys
import unicodedata

import pytest

import tfinputs
from tests.helpers import corpus
from tfinputs.sources.t2t import vocabulary

ENTRIES = ["<pad>_", "<EOS>_", "the_", "th", "e", "_", ", _", "cat_", "s_", "cat", "\\", "u", ";"]
ENTRIES += [*"0123456789", "'", " ", "\u2028", "ü"]
CLEAN = "".join(f"'{entry}'\n" for entry in ENTRIES)


def load(tmp_path, data, name="vocab.x.32.subwords"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return vocabulary.load(str(tmp_path / name))


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("the cats", ["the_", "cat", "s_"]),
        ("the, cat", ["the_", ", _", "cat_"]),
        (" the ", [" ", "_", "the_", " ", "_"]),
        ("the  cat", ["the_", " ", " ", "_", "cat_"]),
        ("e_e", ["e", "_", "\\", "u", "_", "e", "_"]),
        ("\\", ["\\", "\\", "_"]),
        ("\n", ["\\", "1", "0", ";", "_"]),
        ("é", ["\\", "2", "3", "3", ";", "_"]),
        ("'\u2028", ["'", "\u2028", "_"]),
        ("", []),
    ],
)
def test_subwords_are_the_longest_matches_of_the_escaped_runs(tmp_path, text, pieces):
    subwords = load(tmp_path, CLEAN)
    ids = [ENTRIES.index(piece) for piece in pieces]
    assert subwords.encode(text) == ids
    assert subwords.decode([*ids, 1, 0, 0]) == text


def test_words_are_runs_of_unicode_letters_and_numbers():
    everything = list(map(chr, range(sys.maxunicode + 1)))
    expected = [c for c in everything if unicodedata.category(c)[0] in "LN"]
    runs = vocabulary._RUNS.findall("".join(everything))
    assert [c for run in runs if run[0].isalnum() for c in run] == expected


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        f"\n{CLEAN}\n\n",
        CLEAN.replace("\n", " \n\n"),
        "".join(f'"{entry}"\n' for entry in ENTRIES),
        CLEAN.encode("utf-16"),
    ],
    ids=["bom", "crlf", "cr", "no end", "blank ends", "blank lines", "double quotes", "utf-16"],
)
@pytest.mark.parametrize("name", ["vocab.x.32.subwords", "vocab.ende.32768"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, saved, name):
    subwords = load(tmp_path, saved, name)
    assert len(subwords) == len(ENTRIES)
    assert subwords.encode("the cats, ü") == [2, 9, 8, 6, len(ENTRIES) - 1, 5]


def test_tokens_are_line_numbers(tmp_path):
    tokens = load(tmp_path, "\ufeff<pad>\r\n<EOS>\r\n'a'\r\nb\r\n<unk>\r\n", "vocab.x.tokens")
    assert len(tokens) == 5
    assert tokens.encode(" b 'a'  zebra") == [3, 2, 4]
    assert pickle.loads(pickle.dumps(tokens)).decode([3, 1, 2, 1, 0]) == "b <EOS> 'a'"


def test_tokens_without_reserved_entries_keep_ids_0_and_1(tmp_path):
    tokens = load(tmp_path, "a\nb\n", "vocab.x.tokens")
    assert tokens.decode([1, 0]) == "b a"
    with pytest.raises(tfinputs.DataError, match="'c' is not in"):
        tokens.encode("a c")


def test_characters_are_bytes_plus_two():
    characters = vocabulary.Characters()
    assert len(characters) == 258
    assert characters.encode("aé") == [99, 0xC3 + 2, 0xA9 + 2]
    assert characters.decode([99, 0xC3 + 2, 0xA9 + 2, 1, 0]) == "aé"


def test_what_cannot_be_read_or_spelt_is_refused(tmp_path):
    with pytest.raises(tfinputs.DataError, match=", line 2, is not UTF-8"):
        load(tmp_path, "'<pad>_'\n'ü'\n".encode("latin-1"))
    with pytest.raises(tfinputs.DataError, match="is empty"):
        load(tmp_path, "\n")
    with pytest.raises(tfinputs.DataError, match="The id 99 is outside"):
        load(tmp_path, CLEAN).decode([2, 99])
    with pytest.raises(tfinputs.DataError, match="cannot spell 'x'"):
        load(tmp_path, "'<pad>_'\n'<EOS>_'\n").encode("x")


def test_the_real_vocabulary_round_trips_any_text():
    path = corpus("t2t/translate_ende_wmt32k/vocab.translate_ende_wmt32k.32768.subwords")
    subwords = vocabulary.load(str(path))
    assert len(subwords) == 33288
    assert subwords.encode("the, der.") == [4, 2, 11, 3]
    text = "  Grüße_\\ 漢字 \U0001f600\r\n\t1.5 \\12; "
    assert subwords.decode(subwords.encode(text)) == text


def test_blank_lines_never_shift_the_ids_of_tokens(tmp_path):
    name = "vocab.x.tokens"
    assert load(tmp_path, "\n'a'\n\nb\n\nc\n\n", name).encode("c 'a'") == [2, 0]
    with pytest.raises(tfinputs.ConfigError, match="line 3, is blank.*any unused word"):
        load(tmp_path, "a\nb\n\nc\n", name)
    assert vocabulary.load(str(tmp_path / name), 4).encode("c") == [3]
    assert vocabulary.load(str(tmp_path / name), 3).encode("c") == [2]


def test_a_title_or_a_cut_line_is_refused(tmp_path):
    with pytest.raises(tfinputs.ConfigError, match="in line 2. Delete the lines above"):
        load(tmp_path, f"My vocabulary\n{CLEAN}")
    with pytest.raises(tfinputs.DataError, match="was cut within line 3"):
        load(tmp_path, "'<pad>_'\n'<EOS>_'\n'th")
