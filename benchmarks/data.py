"""Where the benchmarks find their data."""

import os
import sys
from pathlib import Path

TATOEBA = "tatoeba_eng_fra/fra-eng.zip"
SMS = "sms_spam"
GSM8K = "gsm8k/train.jsonl"


def find(name: str) -> Path | None:
    """`None`, which a DataModule takes as its generated sample, if the real set is not there."""
    path = Path(os.environ.get("LIGHTNING_COLLATE_DATA", "")) / name
    if not path.exists():
        print(f"No {name} under LIGHTNING_COLLATE_DATA: using generated data", file=sys.stderr)
    return path if path.exists() else None


def pairs_name(path: Path | None) -> str:
    return "Tatoeba" if path else "generated pairs"
