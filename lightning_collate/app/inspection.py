"""`mode=inspect`: read everything, train nothing, and say what was found."""

import json
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate.app.building import Config, build_datamodule
from lightning_collate.app.messages import say, table
from lightning_collate.app.pictures import draw_data
from lightning_collate.datamodules.base import CollateDataModule
from lightning_collate.datamodules.task import TaskDataModule
from lightning_collate.loading.plan.position import Position
from lightning_collate.storage.flat import Ragged

MOST_CLASSES_SHOWN = 30
MOST_PLACES_SHOWN = 3


def inspect_data(config: Config) -> None:
    datamodule = build_datamodule(config["datamodule"])
    datamodule.prepare_data()
    datamodule.setup()
    facts: dict[str, Any] = {
        "samples": {split: len(dataset) for split, dataset in datamodule.datasets.items()},
        "dropped": {},
        "classes": [],
    }
    if isinstance(datamodule, TaskDataModule) and datamodule._is_stored:
        facts |= _stored_facts(datamodule)
    if "train" in datamodule.datasets:
        facts |= _plan_facts(datamodule)
    output_dir = Path(config["output_dir"])
    (output_dir / "inspect.json").write_text(json.dumps(facts, indent=2) + "\n")
    say(*_summary(facts))
    if "train" in datamodule.datasets:
        draw_data(datamodule, output_dir / "inspect.png")
    say("", f"Wrote inspect.json and inspect.png to {output_dir}")


def _stored_facts(datamodule: TaskDataModule) -> dict[str, Any]:
    store, prepared = datamodule._prepared
    rows = {split: store.array(f"rows.{split}") for split in datamodule.datasets}
    keys = {split: store.array("keys")[found] for split, found in rows.items()}
    facts = {
        "format": prepared["format"],
        "choices": prepared["notes"]["choices"],
        "dropped": prepared["notes"]["dropped"],
        "dropped_at": prepared["notes"]["places"],
        "classes": datamodule.classes,
        "shared_inputs": {
            f"{one}/{other}": len(np.intersect1d(keys[one], keys[other]))
            for one, other in combinations(keys, 2)
        },
    }
    if "boxes" in store.layouts:
        facts["boxes"] = len(store.array("boxes"))
    if classes := datamodule.classes:
        facts["class_counts"] = {}
        for split, found in rows.items():
            counts = np.bincount(_labels_of(store, found), minlength=len(classes)).tolist()
            facts["class_counts"][split] = dict(zip(classes, counts, strict=True))
    sides = [side for side in ("input", "target") if side in store.layouts]
    if sides:
        facts["lengths"] = {
            split: {side: _range(store.ragged(side).lengths(found)) for side in sides}
            for split, found in rows.items()
        }
    if vocabulary := getattr(datamodule, "_vocabulary", None):
        facts["vocab_size"] = vocabulary.size
        facts["unknown_token_rate"] = {
            split: _share_of(vocabulary.unk_id, [store.ragged(side) for side in sides], found)
            for split, found in rows.items()
        }
    return facts


def _plan_facts(datamodule: CollateDataModule) -> dict[str, Any]:
    plan = datamodule._plan("train")
    widths = plan.widths
    largest = max(
        (step.indices for step in plan.steps(Position())),
        key=lambda rows: len(rows) * widths[:, rows].max(axis=1).sum(),
    )
    facts: dict[str, Any] = {
        "batches": len(plan),
        "padding": plan.padding(),
        "padding_random": datamodule._plan("train", group=False).padding(),
        "largest_batch": {"rows": len(largest)},
    }
    if np.ndim(datamodule._padded_widths("train")):
        widest = widths[:, largest].max(axis=1).tolist()
        facts["largest_batch"] |= {"widths": widest, "cells": len(largest) * sum(widest)}
    if left_out := plan.sample_count - len(plan._arranger.kept):
        facts["oversized_left_out"] = left_out
    return facts


def _labels_of(store: Any, rows: np.ndarray) -> np.ndarray:
    if "boxes" not in store.layouts:
        return store.array("labels")[rows]
    return Ragged(store.array("labels"), store.array("boxes.offsets")).gather(rows).values


def _share_of(token: int, columns: list[Any], rows: np.ndarray) -> float:
    found = total = 0
    for part in np.array_split(rows, 1 + len(rows) // 100_000):
        for column in columns:
            values = column.gather(part).values
            found, total = found + int((values == token).sum()), total + len(values)
    return found / total


def _range(lengths: np.ndarray) -> dict[str, int]:
    return {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())}


def _summary(facts: dict[str, Any]) -> list[str]:
    splits = list(facts["samples"])
    rows: list[list[Any]] = [["", *splits], ["samples", *facts["samples"].values()]]
    for side in next(iter(facts.get("lengths", {}).values()), ()):
        ranges = ("/".join(map(str, facts["lengths"][s][side].values())) for s in splits)
        rows.append([f"{side} length (min/median/max)", *ranges])
    if "unknown_token_rate" in facts:
        rows.append(["unknown tokens", *(f"{r:.2%}" for r in facts["unknown_token_rate"].values())])
    counts = facts.get("class_counts", {})
    used = [name for name in facts["classes"] if any(c[name] for c in counts.values())]
    rows += [[f"class {n}", *(counts[s][n] for s in splits)] for n in used[:MOST_CLASSES_SHOWN]]
    lines = ["", *table(rows), ""]
    if unshown := len(facts["classes"]) - len(used[:MOST_CLASSES_SHOWN]):
        lines.append(f"{unshown} more class(es) are listed in inspect.json")
    if "boxes" in facts:
        lines.append(f"Boxes kept: {facts['boxes']}")
    if shared := facts.get("shared_inputs"):
        lines.append("Inputs in two splits: " + ", ".join(f"{k} {n}" for k, n in shared.items()))
    for reason, count in facts["dropped"].items():
        places = ", ".join(facts["dropped_at"][reason][:MOST_PLACES_SHOWN])
        lines.append(f"Dropped {count}: {reason} ({places}{', ...' * (count > MOST_PLACES_SHOWN)})")
    if not facts["dropped"]:
        lines.append("Dropped: nothing")
    if "padding" in facts:
        largest = ", ".join(f"{name} {value}" for name, value in facts["largest_batch"].items())
        lines += [
            f"Padding: {facts['padding']:.1%} in {facts['batches']} training batches; "
            f"random batches would pad {facts['padding_random']:.1%}",
            f"Largest batch: {largest}",
        ]
    return lines
