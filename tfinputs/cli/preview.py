"""Usage: tfinputs preview TARGET --out=FILE.png

Draws the first examples that the input function delivers, after its ops: images in a grid with
their labels, boxes and masks, and videos and volumes as film strips. Examples without any picture
are printed as a table, with token ids as text.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tfinputs.callers import usual_mode, with_labels
from tfinputs.cli import output, target
from tfinputs.cli.flags import Flag, Values
from tfinputs.errors import ConfigError
from tfinputs.spec import MASK, varying_axes
from tfinputs.storage import atomic
from tfinputs.storage.paths import normalized

if TYPE_CHECKING:
    from tfinputs.cli.views import View
    from tfinputs.input_fn import InputFn

MOST_EXAMPLES = 256

_COLUMNS = 5  # Of a table. Further features go on in another table below.
_SOFTWARE = "tfinputs preview"  # Noted in each picture, so that a later run knows it for its own.

FLAGS = [
    *target.FLAGS,
    Flag("out", "string", "The PNG to write.", "preview.png"),
    Flag("count", "integer", "How many examples to draw.", 16, bounds=(1, MOST_EXAMPLES)),
]


def run(flags: Values, arguments: Sequence[str]) -> int:
    from tfinputs.cli import views

    out = normalized(flags.out)
    # This also keeps a slip of the hand from writing over the data.
    if not out.lower().endswith(".png"):
        raise ConfigError(f"--out is {out!r}; give a file name that ends in .png.")
    if not os.path.isdir(os.path.dirname(out) or "."):
        raise ConfigError(f"The folder of {out} does not exist. Make it, or give another --out.")
    if not flags["out"].present and os.path.exists(out) and not _is_preview(out):
        raise ConfigError(
            f"{out} exists, and is not marked as a preview. Give another name, or replace it with "
            f"--out={out}."
        )
    pipeline = target.from_flags(flags, arguments)
    target.hide_gpus()
    input_fn = pipeline.input_fn
    if input_fn.label:
        input_fn = dataclasses.replace(input_fn, allow_unlabelled=True)
    lanes = getattr(input_fn.shuffle, "lanes", 1)
    multiple = math.lcm(lanes, *(getattr(op, "among", 1) for op in input_fn.ops))
    input_fn = target.with_batch_size(input_fn, None, multiple, usual=flags.count)
    examples = _first_examples(input_fn, flags.count)
    notes = input_fn.pipeline.transform(input_fn.training is not False, False).notes()
    padded = {name: varying_axes(feature) for name, feature in input_fn.source.spec.items()}
    padded |= {name: [axis - 1 for axis in note.padded or ()] for name, note in notes.items()}
    ties = {name: note.tie for name, note in notes.items() if note.tie and not note.tie.stale}
    shown = views.of_examples(examples, input_fn.source.metadata, ties, padded)
    output.show(output.table([(view.name, view.note) for view in shown]))
    if any(view.frames for view in shown):
        _draw(shown, str(input_fn.source), out)
        output.show(f"Drew {len(examples)} examples in {output.printable(out)}")
        return 0
    for start in range(0, len(shown), _COLUMNS):
        columns = [[view.name, *view.texts] for view in shown[start : start + _COLUMNS]]
        output.show(f"\n{output.table(zip(*columns, strict=True))}")
    output.show(f"\nNo feature is a picture, so {output.printable(out)} was not written.")
    return 0


def _draw(shown: Sequence[View], title: str, out: str) -> None:
    from PIL import PngImagePlugin

    from tfinputs.cli import drawing

    picture, notes = drawing.sheet(shown, title), PngImagePlugin.PngInfo()
    notes.add_text("Software", _SOFTWARE)
    with atomic.writing(out) as partial:
        picture.save(partial, "PNG", pnginfo=notes)


def _is_preview(path: str) -> bool:
    from PIL import Image

    with contextlib.suppress(OSError, ValueError), Image.open(path, formats=["PNG"]) as picture:
        return picture.info.get("Software") == _SOFTWARE
    return False


def _first_examples(input_fn: InputFn, count: int) -> list[dict[str, Any]]:
    if not input_fn.pipeline.streams:  # Training would go on into the next epoch.
        count = min(count, len(input_fn.source))
    examples: list[dict[str, Any]] = []
    for element in input_fn.numpy(shard=(0, 1), mode=usual_mode(input_fn)):
        batch = with_labels(element, input_fn.label)
        for row in range(len(next(iter(batch.values())))):
            if MASK not in batch or batch[MASK][row]:
                examples.append({name: rows[row] for name, rows in batch.items()})
        if len(examples) >= count:
            break
    if not examples:
        raise ConfigError("The input function delivers no examples. Check start_step and the data.")
    return examples[:count]
