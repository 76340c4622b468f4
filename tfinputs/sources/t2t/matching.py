"""Finds the vocabulary that made a problem's ids, or says why that cannot be told."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, DataError
from tfinputs.sources.t2t import vocabulary
from tfinputs.sources.t2t.folder import Folder
from tfinputs.sources.t2t.vocabulary import EOS, Characters, Vocabulary
from tfinputs.storage import store
from tfinputs.storage.paths import normalized

CHARACTERS = "characters"  # Stands for the vocabulary that has no file.

Rows = Sequence[np.ndarray]


def _largest(rows: Rows) -> int:
    return max((int(row.max(initial=0)) for row in rows), default=0)


def _spell_text(rows: Rows) -> bool:
    """Returns whether the ids, taken as bytes, are prose in UTF-8. Ids of words seldom are."""
    if _largest(rows) >= len(Characters()):
        return False
    text = "".join(Characters().decode(row[row > EOS]) for row in rows)
    # A sequence may be cut within a character, so a few that are not valid prove nothing.
    odd = len(re.findall(r"[\0-\x08\x0e-\x1f\x7f\ufffd]", text))
    spaced_or_not_latin = len(re.findall(r"[^!-~]", text)) - odd
    return odd < len(text) / 50 and spaced_or_not_latin > len(text) / 20


def _has_other_size(name: str, stem: str) -> bool:
    """Returns whether the names say different sizes, as vocab.ende.32768 and ende_wmt8k do."""
    wanted, found = re.search(r"(\d+)k(_|$)", stem), re.search(r"\.(\d+)(\.|$)", name)
    return bool(wanted and found and not 0.9 < int(found[1]) / 1024 / max(int(wanted[1]), 1) < 1.1)


def _candidates(folder: Folder, stem: str) -> tuple[list[str], bool]:
    """Returns the files that may be a problem's vocabulary, and whether they bear its name."""
    names = [name for name in folder.names if name.startswith("vocab.")]
    names = [name for name in names if not name.endswith((".incomplete", ".json", "~"))]
    own = rf"vocab\.{re.escape(stem)}\.(\d+\.subwords|tokens)"
    if named := [name for name in names if re.fullmatch(own, name)]:
        return named, True
    # As in vocab.ende.32768, or a problem that borrows from one whose name it extends.
    related = [name for name in names if f"_{name.split('.')[1]}_" in f"_{stem}_"]
    if not related and folder.stems == [stem]:
        related = [name for name in names if not name.endswith(".subwords")]
    return [name for name in related if not _has_other_size(name, stem)], False


def _guessed(folder: Folder, stem: str, rows: Rows) -> Vocabulary:
    """Returns the vocabulary of `rows`, or raises ConfigError if that is in doubt."""
    names, own = _candidates(folder, stem)
    if not own and CHARACTERS in stem:
        return Characters()
    if len(names) > 1 and len({store.read_bytes(folder.join(name)) for name in names}) > 1:
        raise ConfigError(f"The ids of {stem} may be those of {' or '.join(names)}, which differ.")
    found = vocabulary.load(folder.join(names[0])) if names else None
    if found is not None and own:
        return found
    if found is None or _largest(rows) >= len(found):
        if _spell_text(rows):
            return Characters()
        raise ConfigError(f"{folder.path} holds no vocabulary that fits the ids of {stem}.")
    if _spell_text(rows):
        raise ConfigError(f"The ids of {stem} may be those of {names[0]}, or bytes of text.")
    return found


def vocabularies(
    samples: Mapping[str, Rows],
    folder: Folder,
    stem: str,
    description: Mapping[str, Any],
    given: Mapping[str, Any],
) -> tuple[dict[str, Vocabulary], dict[str, str]]:
    """Returns each role's vocabulary (as `given`, described or found), or why it is in doubt.

    A doubt is no error yet, because the ids can be read without their vocabulary.
    """
    load = functools.cache(vocabulary.load)
    rows = [row for role in samples if role not in given for row in samples[role]]
    guess = functools.cache(lambda: _guessed(folder, stem, rows))
    found: dict[str, Vocabulary] = {}
    doubts = {}
    for role in samples:
        facts = description.get(role, {})
        if role in given:
            path = normalized(given[role])
            found[role] = Characters() if given[role] == CHARACTERS else load(path)
        elif facts.get("characters"):
            found[role] = Characters()
        elif facts.get("vocabulary") in folder.names:
            found[role] = load(folder.join(facts["vocabulary"]), facts.get("n_classes"))
        elif not description:
            try:
                found[role] = guess()
            except ConfigError as doubt:
                doubts[role] = f"{doubt} Give T2T's `vocabulary`: a file, or {CHARACTERS!r}."
        if role in found and _largest(samples[role]) >= len(found[role]):
            raise DataError(
                f"{role!r} of {stem} holds the id {_largest(samples[role])}, which is outside "
                f"{found[role]!r}. Copy that file again, or name the right one with `vocabulary`."
            )
    return found, doubts
