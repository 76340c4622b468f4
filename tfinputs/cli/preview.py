"""Usage: tfinputs preview TARGET --out=FILE.png

Draws the first examples that the input function delivers, after its ops: images in a grid with
their labels, videos as film strips, token ids as text, and anything else as a table.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags

from tfinputs.cli import output, target
from tfinputs.errors import ConfigError
from tfinputs.spec import MASK
from tfinputs.storage import atomic
from tfinputs.storage.paths import normalized

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn

MOST_EXAMPLES = 256

_SOFTWARE = "tfinputs preview"  # Noted in each picture, so that a later run knows it for its own.


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    target.define_flags(flag_values)
    absl_flags.DEFINE_string("out", "preview.png", "The PNG to write.", flag_values=flag_values)
    absl_flags.DEFINE_integer(
        "count", 16, "How many examples to draw.", 1, MOST_EXAMPLES, flag_values=flag_values
    )


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> int:
    from PIL import PngImagePlugin

    from tfinputs.cli import drawing, views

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
    input_fn = target.with_batch_size(input_fn, input_fn.batch_size or _usual_size(input_fn, flags))
    examples = _first_examples(input_fn, flags.count)
    shown = views.of_examples(examples, input_fn.source.metadata)
    picture, notes = drawing.sheet(shown, str(input_fn.source)), PngImagePlugin.PngInfo()
    notes.add_text("Software", _SOFTWARE)
    with atomic.writing(out) as partial:
        picture.save(partial, "PNG", pnginfo=notes)
    output.show(output.table([(view.name, view.note) for view in shown]))
    output.show(f"Drew {len(examples)} examples in {output.printable(out)}")
    return 0


def _is_preview(path: str) -> bool:
    from PIL import Image

    with contextlib.suppress(OSError, ValueError), Image.open(path, formats=["PNG"]) as picture:
        return picture.info.get("Software") == _SOFTWARE
    return False


def _usual_size(input_fn: InputFn, flags: absl_flags.FlagValues) -> int:
    """Returns a batch size that reads little more than is drawn."""
    lanes = getattr(input_fn.shuffle, "lanes", 1)
    return -(-flags.count // lanes) * lanes


def _first_examples(input_fn: InputFn, count: int) -> list[dict[str, Any]]:
    if not input_fn.pipeline.streams:  # Training would go on into the next epoch.
        count = min(count, len(input_fn.source))
    examples: list[dict[str, Any]] = []
    for batch in input_fn.numpy(shard=(0, 1), mode=target.mode_of(input_fn)):
        if isinstance(batch, tuple):
            features, labels = batch
            batch = {
                **(labels if isinstance(labels, dict) else {input_fn.label: labels}),
                **features,
            }
        for row in range(len(next(iter(batch.values())))):
            if MASK not in batch or batch[MASK][row]:
                examples.append({name: rows[row] for name, rows in batch.items()})
        if len(examples) >= count:
            break
    if not examples:
        raise ConfigError("The input function delivers no examples. Check start_step and the data.")
    return examples[:count]
