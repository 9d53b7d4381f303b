"""Compares the preprocessing that a model expects with the one that its images get."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def differences(given: Mapping[str, Any], expected: Mapping[str, Any]) -> str:
    """Such as `size [96, 96], not [224, 224]`. A value that either lacks is not compared."""
    found = []
    for key in ("size", "mean", "std"):
        values = given.get(key), expected.get(key)
        if None not in values and not np.allclose(*values, atol=1e-3):  # type: ignore[arg-type]
            ours, theirs = (np.round(each, 3).tolist() for each in values)  # type: ignore[call-overload]
            found.append(f"{key} {ours}, not {theirs}")
    if given.get("keep_aspect") is False and expected.get("keep_aspect"):
        found.append("squashed, not cropped")
    return "; ".join(found)
