"""Flattens TFDS's tree of features into leaves, by the arguments `decoders` and `features`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tfinputs.dense.tensors import Shape
from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources.tfds.leaves import SKIP, FlattenedLeaf, Leaf, OptionalLeaf, Picks, flat
from tfinputs.sources.tfds.prepared import first_line, tfds
from tfinputs.spec import check_name


def _walk(
    connector: Any, name: str, outer: Shape, flattened: Mapping[str, Shape]
) -> Iterator[Leaf]:
    if name in flattened:
        yield FlattenedLeaf(name, connector, shape=tuple(flattened[name]))
    elif isinstance(connector, tfds.features.Sequence):  # Videos and nested datasets too.
        yield from _walk(connector.feature, name, (*outer, connector._length), flattened)
    elif isinstance(connector, tfds.features.FeaturesDict):
        for key in sorted(connector.keys()):
            yield from _walk(connector[key], f"{name}/{key}" if name else key, outer, flattened)
    else:
        # TFDS cannot store that an element of a sequence is missing.
        optional = not outer and getattr(connector.get_serialized_info(), "optional", False)
        yield (OptionalLeaf if optional else Leaf)(name, connector, outer)


def leaves_of(
    features: Any, decoders: Any, owner: str, flattened: Mapping[str, Shape]
) -> list[Leaf]:
    """Returns the leaves of a dataset's features, with `decoders` as `tfds.load` takes them."""
    if type(features).decode_example is not tfds.features.FeaturesDict.decode_example:
        raise DataError(
            f"{owner} decodes whole examples with its own {type(features).__name__}, which cannot "
            "be done by batches. Read it with tfinputs.Generator over tfds.as_numpy."
        )
    if isinstance(decoders, tfds.decode.PartialDecoding):
        try:
            features, decoders = decoders.extract_features(features), decoders.decoders
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{owner}: {first_line(error)}") from None
    if not isinstance(decoders, (Mapping, type(None))):
        raise ConfigError(f"decoders is {decoders!r:.80}; give a dict from features to decoders.")
    leaves = {leaf.name: leaf for leaf in _walk(features, "", (), flattened)}
    for name, decoder in flat(decoders or {}).items():
        if decoder == SKIP:
            decoder = tfds.decode.SkipDecoding()
        if not isinstance(decoder, (tfds.decode.Decoder, type(None))):
            raise ConfigError(
                f"The decoder of {name!r} is {decoder!r:.80}; give a tfds.decode.Decoder, or "
                f"{SKIP!r} for the stored bytes."
            )
        members = [name] if name in leaves else [n for n in leaves if n.startswith(f"{name}/")]
        if not members:
            raise ConfigError(f"{owner} has no feature {name!r} to decode. {choices(name, leaves)}")
        if name not in leaves and type(decoder) not in (tfds.decode.SkipDecoding, type(None)):
            raise ConfigError(
                f"{name!r} is a group of features, which are decoded one by one. Give the decoder "
                f"to each that needs it, as in decoders={{{members[0]!r}: decoder}}."
            )
        for member in members:
            leaves[member] = dataclasses.replace(leaves[member], decoder=decoder)
    return list(leaves.values())


def _under(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}/")


def picked(found: Sequence[Leaf], features: Any, owner: str) -> Picks:
    """Returns the features that the argument `features` asks for, under their new names."""
    if features is None:
        features = [leaf.name for leaf in found]
    pairs: list[tuple[Any, Any]] = []
    if isinstance(features, Mapping):
        pairs = list(features.items())
    elif isinstance(features, (list, tuple)):
        pairs = [(name, name) for name in features]
    if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ConfigError(
            f"features is {features!r:.80}; give a list of names, or a dict from new names to "
            "the dataset's."
        )
    picks: Picks = {}
    by_name = {leaf.name: [leaf] for leaf in found}
    for new, old in pairs:
        check_name(new, owner)
        # An exact name first: "image" is a feature beside "image/filename", and not its group.
        near = by_name.get(old) or [c for c in found if _under(c.name, old) or _under(old, c.name)]
        keys = [(leaf, key) for leaf in near for key in leaf.spec if _under(key, old)]
        if not keys:
            raise ConfigError(f"{owner} has no feature {old!r}. {choices(old, by_name)}")
        for leaf, key in keys:
            name = new + key[len(old) :]
            if picks.setdefault(name, (leaf, key))[1] != key:
                raise ConfigError(f"features gives two features the name {name!r}. Rename one.")
    return picks
