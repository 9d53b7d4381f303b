"""`mode=inspect`: read everything, train nothing, and say what was found."""

from collections import Counter
from itertools import combinations
from typing import Any

import numpy as np

from lightning_collate.app.building import build_datamodule, follow_configured_model, typed_in
from lightning_collate.app.config import Config
from lightning_collate.app.file_formats import figure_at, write_json
from lightning_collate.app.messages import say, table
from lightning_collate.app.run_folder import RunFolder
from lightning_collate.datamodules.base import CollateDataModule
from lightning_collate.datamodules.splits import random_plan
from lightning_collate.datamodules.task import prepare_for_inspection
from lightning_collate.loading.steps import Position

MOST_CLASSES_SHOWN = 30
MOST_PLACES_SHOWN = 3


def inspect_data(config: Config) -> None:
    datamodule = build_datamodule(config["datamodule"], typed_in(config))
    prepare_for_inspection(datamodule)
    datamodule.prepare_data()
    follow_configured_model(config, datamodule)
    datamodule.setup()
    facts = _sample_facts(datamodule) | _reading_facts(datamodule) | datamodule.data_facts()
    if "train" in datamodule.datasets:
        facts |= _plan_facts(datamodule)
    with RunFolder(config).writing(replaces=["inspect.png"]) as folder:
        write_json(folder / "inspect.json", facts)
        say(*_summary(facts))
        if "train" in datamodule.datasets:
            with figure_at(folder / "inspect.png", 12, 7) as figure:
                datamodule.draw_samples(figure)
    say("", f"Wrote inspect.json and inspect.png to {config['output_dir']}")


def _sample_facts(datamodule: CollateDataModule) -> dict[str, Any]:
    data, lengths, labels = datamodule.prepared_data, {}, {}
    for split in datamodule.datasets:
        if (sizes := datamodule.sizes_of(split)) is not None:
            sides = ["input", "target", *(f"side {n + 1}" for n in range(2, sizes.shape[1]))]
            lengths[split] = dict(zip(sides, map(_range, sizes.T), strict=False))
        found = data.labels(split) if data and split in data.splits else datamodule.labels_of(split)
        if found is not None and len(found) and split != "predict":
            labels[split] = Counter(np.asarray(found).tolist())
    names = dict(enumerate(datamodule.data_schema["classes"])) if data else {}  # type: ignore[index]
    names = names or {label: str(label) for label in sorted(set().union(*labels.values()))}
    counts = {split: {names[n]: found[n] for n in names} for split, found in labels.items()}
    samples = {name: len(split.samples) for name, split in datamodule.splits.items()}
    classes = {"classes": list(names.values()), "class_counts": counts}
    return {"samples": samples, "lengths": lengths} | classes


def _reading_facts(datamodule: CollateDataModule) -> dict[str, Any]:
    if (data := datamodule.prepared_data) is None:
        return {"dropped": {}}
    splits = [split for split in datamodule.datasets if split in data.splits]
    keys = {split: data.store.array("keys")[data.rows(split)] for split in splits}
    shared = {f"{a}/{b}": len(np.intersect1d(keys[a], keys[b])) for a, b in combinations(keys, 2)}
    read = {"format": data.format, "choices": data.notes["choices"]}
    dropped = {"dropped": data.notes["dropped"], "dropped_at": data.notes["places"]}
    stopping = [text for text, stops in data.findings if stops]
    found = {"unused": data.notes["unused"], "warnings": data.warnings, "stops_training": stopping}
    return read | found | dropped | {"shared_inputs": shared}


def _plan_facts(datamodule: CollateDataModule) -> dict[str, Any]:
    plan = datamodule.make_plan("train")
    batches = [step.indices for step in plan.steps(Position())]
    shapes = [(*plan.shape_of(batch), len(batch)) for batch in batches]
    rows, widths, samples = max(shapes, key=lambda shape: shape[0] * sum(shape[1]))
    facts: dict[str, Any] = {
        "batches": len(plan),
        "padding": plan.padding(),
        "padding_random": random_plan(datamodule.make_plan("train", group=False)).padding(),
        "largest_batch": {"rows": rows} | ({"samples": samples} if samples != rows else {}),
    }
    if datamodule.sizes_of("train") is not None:
        facts["largest_batch"] |= {"widths": widths, "cells": rows * sum(widths)}
    if datamodule.max_tokens or datamodule.row_length_of("train") is not None:
        facts["oversized"] = int(plan.cost.oversized(plan.widths).sum())
    if left_out := plan.sample_count - len(plan.kept):
        facts["oversized_left_out"] = left_out
    return facts


def _range(lengths: np.ndarray) -> dict[str, int]:
    return {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())}


def _summary(facts: dict[str, Any]) -> list[str]:
    splits = list(facts["samples"])
    rows: list[list[Any]] = [["", *splits], ["samples", *facts["samples"].values()]]
    for side in next(iter(facts["lengths"].values()), ()):
        ranges = ("/".join(map(str, facts["lengths"][s][side].values())) for s in splits)
        rows.append([f"{side} length (min/median/max)", *ranges])
    if "unknown_token_rate" in facts:
        rows.append(["unknown tokens", *(f"{r:.2%}" for r in facts["unknown_token_rate"].values())])
    counts = facts["class_counts"]
    used = [name for name in facts["classes"] if any(c[name] for c in counts.values())]
    for name in used[:MOST_CLASSES_SHOWN]:
        rows.append([f"class {name}", *(counts.get(s, {}).get(name, "") for s in splits)])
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
        lines.append("Dropped: no rows" if facts.get("unused") else "Dropped: nothing")
    for reason, paths in facts.get("unused", {}).items():
        lines.append(f"Unused: {len(paths)} file(s) or folder(s), such as {paths[0]}: {reason}")
    lines += [f"Stops training: {text}" for text in facts.get("stops_training", ())]
    if "padding" in facts:
        largest = ", ".join(f"{name} {value}" for name, value in facts["largest_batch"].items())
        batches = f"in {facts['batches']} training batches"
        if facts["padding"] is None:
            lines.append(f"Padding: unknown {batches}, as the samples have no sizes")
        else:
            random = f"random batches would pad {facts['padding_random']:.1%}"
            lines.append(f"Padding: {facts['padding']:.1%} {batches}; {random}")
        lines.append(f"Largest batch: {largest}")
    if facts.get("oversized"):
        fate = "left out" if "oversized_left_out" in facts else "each in a batch of its own"
        lines.append(f"Oversized: {facts['oversized']} training sample(s), {fate}")
    return lines + facts.get("shown", [])
