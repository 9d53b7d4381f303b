"""What a run ends with: its scores and curves, results for each class, and a few predictions."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from lightning_collate.app.config import Config
from lightning_collate.app.file_formats import figure_at, write_csv, write_json
from lightning_collate.app.messages import say, table
from lightning_collate.errors import InputError
from lightning_collate.models.class_results import NO_CLASS, ClassResults
from lightning_collate.storage.prepare import spread
from lightning_collate.training.predictions import GatherPredictions

log = logging.getLogger(__name__)

DRAWN = "drawn"
FILES = ("results.json", "confusion.png", "errors.csv")
MOST_PRINTED, MOST_DRAWN = 20, 30
Namer = Callable[[int], Any]
EXAMPLES = 4
CONFIDENT = 0.5


def report_metrics(metrics: dict[str, float], folder: Path, warnings: list[str]) -> None:
    """`warnings` are about the data. Whoever reads the scores must see them too."""
    finite: dict[str, Any] = {
        name: value if math.isfinite(value) else None for name, value in metrics.items()
    }
    finite |= {"warnings": warnings} if warnings else {}
    write_json(folder / "metrics.json", finite)
    by_name: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        split, _, name = key.rpartition("/")
        by_name.setdefault(name, {})[split] = value
    splits = list(dict.fromkeys(split for values in by_name.values() for split in values))
    rows = [[name, *(values.get(s, "") for s in splits)] for name, values in by_name.items()]
    say("", *table([["", *splits], *rows]), "")
    if warnings:
        say(
            f"These scores come with {len(warnings)} warning(s) about the data: see metrics.json",
            "",
        )


def report_examples(trainer: Trainer, model: Any, datamodule: Any) -> None:
    split = "test" if "test" in datamodule.datasets else "val"
    if split not in datamodule.datasets:
        return
    indices = spread(range(len(datamodule.splits[split].dataset)), EXAMPLES)
    datamodule.predict_on(split, indices)
    gather = GatherPredictions()
    trainer.callbacks.append(gather)  # type: ignore[attr-defined]
    trainer.predict(model, datamodule=datamodule, return_predictions=False)
    if trainer.is_global_zero:
        answers = datamodule.decode_predictions(gather.predictions)
        for index, answer in zip(indices, answers, strict=False):
            shown = map(_brief, (*datamodule.describe_sample(split, index), answer))
            say(*table(list(zip(("input", "expected", "predicted"), shown, strict=True))), "")


def _brief(answer: Any) -> str:
    if isinstance(answer, list) and all(isinstance(box, dict) for box in answer):
        counts = Counter(box["label"] for box in answer if box.get("score", 1) >= CONFIDENT)
        answer = ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "nothing"
    return str(answer) if len(str(answer)) <= 100 else f"{answer!s:.97}..."


def report_classes(
    results: Mapping[str, ClassResults], datamodule: Any, folder: Path, config: Config
) -> None:
    """`results` are by split. The last split is printed and drawn, and its predictions saved."""
    numbers, picture, errors = (folder / name for name in FILES)
    classes = (datamodule.data_schema or {}).get("classes", [])

    def name(n: int) -> str | None:
        return None if n == NO_CLASS else classes[n] if n < len(classes) else str(n)

    summaries = {split: _summary(found, name) for split, found in results.items()}
    write_json(numbers, summaries)
    header = ["split", "where", "input", "expected", "predicted", "severity"]
    write_csv(errors, header, _error_rows(results, datamodule, name))
    split = list(results)[-1]
    if results[split].confusions:
        _draw_confusions(results[split], name, split, picture)
    say(*_lines(split, summaries[split]), f"See {', '.join(FILES)} in {config['output_dir']}", "")
    save_results(
        datamodule, split, results[split].predictions, results[split].truths, folder, config["draw"]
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


def check_draw(draw: Any, datamodule: Any, has_predictions: bool = True) -> None:
    if not isinstance(draw, int) or draw < 0:
        raise InputError(f"draw must be true, false or a number of images, not {draw!r}")
    if draw and not hasattr(datamodule, "draw_prediction"):
        raise InputError(f"draw has no effect: {type(datamodule).__name__} draws no predictions")
    if draw and not has_predictions:
        raise InputError("with a model of your own, draw has an effect only with mode=predict")


def save_results(
    datamodule: Any,
    split: str,
    predictions: Mapping[int, Any],
    truths: Mapping[int, Any] | None,
    folder: Path,
    draw: int,
) -> None:
    """`predictions` are by the samples' indices. `draw` is how many to draw, or true for all."""
    if predictions and hasattr(datamodule, "write_results"):
        files = datamodule.write_results(split, predictions, folder, truths)
        log.info("Wrote %s for the %s split", " and ".join(file.name for file in files), split)
    if not draw:
        return
    chosen = list(islice(predictions, None if draw is True else draw))
    for index in chosen:
        name, _ = datamodule.describe_sample(split, index)
        stem = re.sub(r"[^\w.-]", "_", Path(name).stem)[:50]
        with figure_at(folder / DRAWN / f"{index:06}_{stem}.png", 8, 6) as figure:
            datamodule.draw_prediction(figure, split, index, predictions[index])
    describe = getattr(datamodule, "describe_drawn", None)
    shown = f": {describe([predictions[index] for index in chosen])}" if describe else ""
    log.info("Drew %d image(s) in %s/%s", len(chosen), DRAWN, shown)


def draw_curves(epochs: list[dict[str, float]], path: Path) -> None:
    keys = sorted({key for scores in epochs for key in scores} - {"step"})
    names = list(dict.fromkeys(key.rpartition("/")[2] for key in keys))
    with figure_at(path, 4 * max(1, len(names)), 3.2) as figure:
        for number, name in enumerate(names, start=1):
            axes = figure.add_subplot(1, len(names), number, title=name, xlabel="step")
            for key in (key for key in keys if key.rpartition("/")[2] == name):
                points = [(scores["step"], scores[key]) for scores in epochs if key in scores]
                colour = "C0" if key.startswith("train") else "C1"
                axes.plot(*zip(*points, strict=True), marker=".", label=key, color=colour)
            axes.legend()
