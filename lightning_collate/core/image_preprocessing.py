"""Compares the preprocessing that a model expects with the one that its images get."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def differences(given: Mapping[str, Any], expected: Mapping[str, Any]) -> str:
    """Such as `size [96, 96], not [224, 224]`. A value that either lacks is not compared."""
    found = []
    for key in ("size", "mean", "std"):
        ours, theirs = given.get(key), expected.get(key)
        if ours is not None and theirs is not None and not np.allclose(ours, theirs, atol=1e-3):
            found.append(f"{key} {np.round(ours, 3).tolist()}, not {np.round(theirs, 3).tolist()}")
    if "resize" in given and "resize" in expected:
        ours, theirs = (each["size"][0] / each["resize"][0] for each in (given, expected))
        if expected["keep_aspect"] and not given["keep_aspect"]:
            found.append("squashed, not cropped")
        elif abs(ours - theirs) > 0.05:  # more than rounding gives
            found.append(f"a crop of {ours:.2f}, not {theirs:.2f}")
    return "; ".join(found)
