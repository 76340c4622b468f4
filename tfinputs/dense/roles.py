"""What a feature's name says that it holds: classes, coordinates or a picture."""

from __future__ import annotations

import re

CLASSES, POINTS, PICTURE = "classes", "points", "picture"

# The first pattern that matches a word of the name wins, so "image/mask" holds classes.
_WORDS = (
    (CLASSES, "mask|label|labelmap|seg|segmap|segmentation|class(es)?|annotation|instance|trimap"),
    (PICTURE, "heatmap"),
    (POINTS, "b?box(es)?|keypoint|kpt|landmark"),
    (PICTURE, "image|img|photo|picture|video|frame|pixel|rgb"),
)


def role_of(name: str) -> str | None:
    """Returns what a feature's name says that it holds, if anything."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
    for role, pattern in _WORDS:
        if any(re.fullmatch(f"({pattern})s?", word) for word in words):
            return role
    return None
