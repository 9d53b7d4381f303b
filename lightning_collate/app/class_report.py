"""A run's results for each class: `results.json`, `confusion.png` and `errors.csv`."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate.app.messages import say, table
from lightning_collate.app.pictures import figure_at
from lightning_collate.app.saved_results import save_results
from lightning_collate.app.spreadsheets import write_csv
from lightning_collate.models.class_results import NO_CLASS, ClassResults

FILES = ("results.json", "confusion.png", "errors.csv")
MOST_PRINTED, MOST_DRAWN = 20, 30
Namer = Callable[[int], Any]


def report_classes(
    results: Mapping[str, ClassResults], datamodule: Any, output_dir: Path, draw: int = 0
) -> None:
    """`results` are by split. The last split is printed and drawn, and its predictions saved."""
    numbers, picture, errors = (output_dir / name for name in FILES)
    for stale in (numbers, picture, errors):
        stale.unlink(missing_ok=True)
    if not results:
        return
    classes = (datamodule.data_schema or {}).get("classes", [])

    def name(n: int) -> str | None:
        return None if n == NO_CLASS else classes[n] if n < len(classes) else str(n)

    summaries = {split: _summary(found, name) for split, found in results.items()}
    numbers.write_text(json.dumps(summaries, indent=2) + "\n")
    header = ["split", "where", "input", "expected", "predicted", "severity"]
    write_csv(errors, header, _error_rows(results, datamodule, name))
    split = list(results)[-1]
    if results[split].confusions:
        _draw_confusions(results[split], name, split, picture)
    say(*_lines(split, summaries[split]), f"See {', '.join(FILES)} in {output_dir}", "")
    save_results(
        datamodule, split, results[split].predictions, results[split].truths, output_dir, draw
    )


def _summary(results: ClassResults, name: Namer) -> dict[str, Any]:
    confusions = [
        {"expected": name(truth), "predicted": name(guess), "count": count}
        for (truth, guess), count in sorted(results.confusions.items())
    ]
    by_class = {name(n): scores for n, scores in results.scores().items()}
    return results.averages() | {"classes": by_class, "confusions": confusions}


def _lines(split: str, summary: dict[str, Any]) -> list[str]:
    by_class = summary["classes"]
    columns = list(dict.fromkeys(score for scores in by_class.values() for score in scores))
    weakest = set(sorted(by_class, key=lambda name: by_class[name]["f1"])[:MOST_PRINTED])
    rows = [[n, *(s.get(c, "") for c in columns)] for n, s in by_class.items() if n in weakest]
    title = f"{split}, the {MOST_PRINTED} weakest" if len(by_class) > MOST_PRINTED else split
    macro = ["macro average", *(summary.get(f"macro_{column}", "") for column in columns)]
    return table([[title, *columns], *rows, macro])


def _error_rows(
    results: Mapping[str, ClassResults], datamodule: Any, name: Namer
) -> Iterator[list[Any]]:
    for split, found in results.items():
        samples = [error.sample for error in found.errors]
        # A loader that is not ours does not say which samples it gave: they are numbered below 0.
        is_stored = datamodule.prepared_data is not None and min(samples, default=-1) >= 0
        places, texts, paths = (
            (is_stored and datamodule.texts_of(column, split, samples)) or [""] * len(samples)
            for column in ("where", "input.text", "path")
        )
        for error, place, text, path in zip(found.errors, places, texts, paths, strict=True):
            labels = ("; ".join(map(name, side)) for side in (error.expected, error.predicted))
            where = place or (f"{split} sample {error.sample}" if error.sample >= 0 else "")
            yield [split, where, text or path, *labels, round(error.severity, 4)]


def _draw_confusions(results: ClassResults, name: Namer, split: str, path: Path) -> None:
    scores = results.scores()
    wrong = {n: each["support"] * (1 - each["recall"]) for n, each in scores.items()}
    shown = sorted(sorted(scores, key=lambda n: -wrong[n])[:MOST_DRAWN])
    title = (
        f"{split}: the {len(shown)} classes with most errors" if len(shown) < len(scores) else split
    )
    shown += [NO_CLASS] * any(NO_CLASS in pair for pair in results.confusions)
    counts = np.array([[results.confusions[truth, guess] for guess in shown] for truth in shown])
    totals = [
        scores[n]["support"] if n in scores else sum(row)
        for n, row in zip(shown, counts, strict=True)
    ]
    shares = counts / np.maximum(totals, 1)[:, None]
    side = max(4.5, 2.5 + 0.4 * len(shown))
    with figure_at(path, side, side) as figure:
        axes = figure.add_subplot(title=title, xlabel="predicted", ylabel="expected")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        labels = [(name(n) or "(nothing)")[:24] for n in shown]
        axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right")
        axes.set_yticks(range(len(shown)), labels)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(
                column, row, counts[row, column], ha="center", va="center", color=colour, size=8
            )
