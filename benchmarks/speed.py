"""Every speed benchmark, as a table and a chart: `make bench`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import collate_speed, image_speed, loader_speed, training_speed
from benchmarks.timing import Row, markdown_table

OUTPUT = Path("runs/bench")


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure((11, 0.34 * len(rows) + 1), layout="constrained")
    axes = figure.add_subplot(xlabel="times faster than the peer (bars: quartiles)")
    places = range(len(rows))
    spread = [[row.speedup - row.low for row in rows], [row.high - row.speedup for row in rows]]
    colours = ["#3b75af" if row.reached else "#e08a3c" for row in rows]
    axes.barh(places, [row.speedup for row in rows], xerr=spread, color=colours)
    targets = [row.reach for row in rows]
    axes.scatter(targets, places, s=150, c="black", marker="|", label="target", zorder=3)
    twice = [row.work for row in rows]
    names = [f"{r.work} ({r.peer_name})" if twice.count(r.work) > 1 else r.work for r in rows]
    axes.set_yticks(places, [name.replace("`", "") for name in names], fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parts = (collate_speed, image_speed, loader_speed, training_speed)
    results = [row for part in parts for row in part.rows()]
    print(markdown_table(results))
    OUTPUT.mkdir(parents=True, exist_ok=True)
    (OUTPUT / "speed.json").write_text(json.dumps([row._asdict() for row in results], indent=2))
    draw(results, OUTPUT / "speed.png")
