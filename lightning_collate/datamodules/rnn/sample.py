"""Generated requests to a voice assistant, labelled by intent."""

import csv
import random
from pathlib import Path

import yaml

TEXTS_A_CLASS = 400


def write_requests(folder: Path) -> Path:
    words = yaml.safe_load(Path(__file__).with_name("sample_words.yaml").read_bytes())
    rng = random.Random(0)
    rows: dict[str, str] = {}
    for label, templates in words["templates"].items():
        wanted = len(rows) + TEXTS_A_CLASS
        while len(rows) < wanted:
            template = rng.choice(templates)
            core = template.format(**{k: rng.choice(v) for k, v in words["slots"].items()})
            before, time, after = (rng.choice(words[k]) for k in ("openings", "times", "closings"))
            rows[before + core + time + after] = label
    path = folder / "requests.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rng.sample(list(rows.items()), len(rows))])
    return path
