"""Where every reader of every rank is. Each rank knows it all, as only one writes a checkpoint."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_collate.loading.streams.cursor import Mark
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.loading.streams.reader import Note, first_mark


class RankPlace(NamedTuple):
    """Whose `turn` it is; each reader's window, and how many batches of it were `taken`."""

    turn: int
    marks: list[Mark]
    taken: list[int]

    def after(self, note: Note) -> "RankPlace":
        marks, taken = self.marks.copy(), self.taken.copy()
        marks[note.reader], taken[note.reader] = note.mark or marks[note.reader], note.taken
        return RankPlace((note.reader + 1) % len(marks), marks, taken)


class Place(NamedTuple):
    """The ranks' places, and the samples and tokens that each source of a mixture has given."""

    ranks: dict[int, RankPlace]
    by_source: list[list[int]]

    @staticmethod
    def at_start(plan: StreamPlan, pass_number: int = 0) -> "Place":
        """Other ranks are added when they are first heard of."""
        own = RankPlace(0, [first_mark(plan, pass_number)] * plan.readers, [0] * plan.readers)
        return Place({plan.shard.index: own}, [[0] * len(plan.sources)] * 2)

    def after(self, notes: Mapping[int, Note]) -> "Place":
        """After a step, with each rank's note of its batch."""
        ranks, by_source = self.ranks.copy(), self.by_source
        for rank, note in notes.items():
            ranks[rank] = ranks[rank].after(note)
            if note.by_source:
                rows = zip(by_source, note.by_source, strict=True)
                by_source = [list(map(sum, zip(*row, strict=True))) for row in rows]
        return Place(ranks, by_source)

    def counts(self) -> dict[str, int]:
        """What all readers have left out or changed, up to the end of their windows."""
        marks = (mark for place in self.ranks.values() for mark in place.marks)
        return dict(sum((Counter(mark["counts"]) for mark in marks), Counter[str]()))

    def as_state(self) -> dict[str, Any]:
        ranks = {str(rank): list(place) for rank, place in self.ranks.items()}
        return {"ranks": ranks, "by_source": self.by_source}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Place":
        ranks = {int(rank): RankPlace(*place) for rank, place in state["ranks"].items()}
        return Place(ranks, state["by_source"])
