"""Every speed benchmark, as a table: `make bench`."""

import json
from pathlib import Path

from benchmarks import collate_speed, image_speed, loader_speed, training_speed
from benchmarks.timing import markdown_table

OUTPUT = Path("runs/bench")


if __name__ == "__main__":
    parts = (collate_speed, image_speed, loader_speed, training_speed)
    results = [row for part in parts for row in part.rows()]
    print(markdown_table(results))
    OUTPUT.mkdir(parents=True, exist_ok=True)
    (OUTPUT / "speed.json").write_text(json.dumps([row._asdict() for row in results], indent=2))
