"""The loader of a stream, as it is in a loop of your own. It knows no Trainer."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist

from lightning_collate.core.ranks import from_all_ranks
from lightning_collate.errors import FillerBatchWarning, InputError, Setting
from lightning_collate.loading.identity import refuse_changes
from lightning_collate.loading.seeding import globals_restored
from lightning_collate.loading.steps import BatchInfo, Position, Shard, Step
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.loading.streams.rank_feed import Feed, StreamProgress, WorkerOptions
from lightning_collate.loading.streams.reader import Clock
from lightning_collate.loading.streams.reading import FIRST_SAMPLES
from lightning_collate.loading.streams.stream import OWN_PART, SHARD_ORDER, SHARDS, SHUFFLE_SEED

log = logging.getLogger(__name__)

State = dict[str, Any]


class StreamLoader:
    """Each `iter` is an epoch: `steps_per_epoch` more batches, or else one pass.

    All ranks must walk it together. For each optimiser step they exchange a few numbers, from which
    each knows the `loss_scale`, and the place of all.

    Attributes:
        accumulate_grad_batches: For `batch_info.loss_scale` in a loop of your own.
        batch_info: That of the last batch.
        counts: What was left out or changed so far, on all ranks, by reason.
    """

    def __init__(self, plan: StreamPlan, workers: WorkerOptions) -> None:
        self.plan, self.workers = plan, workers
        self.accumulate_grad_batches = 1
        self.batch_info: BatchInfo | None = None
        self.counts: dict[str, int] = {}
        self._reported: dict[str, int] = {}
        self._data_of_ranks: dict[int, State] = {}
        self._place: StreamProgress | None = None
        self._feed: Feed | None = None
        self._epoch = self._taken = 0
        self._started = self._is_last = False

    def __len__(self) -> int:
        if self.plan.steps_per_epoch is None:
            raise TypeError("a stream has a length only in training, with steps_per_epoch")
        return self.plan.steps_per_epoch

    @property
    def num_workers(self) -> int:
        return self.plan.readers if self.workers.processes else 0

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self._own_epoch() if self.plan.training else self._evaluation()

    def state_dict(self) -> State:
        """The place after the last batch yielded. It is the same on every rank."""
        position = Position(self._epoch).after(self.plan.num_replicas, self._taken)
        if self._started and self._is_last:
            position = Position(self._epoch + 1)
        return {"position": position.as_state()} | self._state_at(self._place)

    def load_state_dict(self, state: State) -> None:
        """Go on from `state`. A changed seed, batching, data or count of readers is refused."""
        self._restore(state)
        position = Position.from_state(state["position"])
        self._epoch, self._started = position.epoch, False
        self._taken = sum(run.steps for run in position.done)

    def close(self) -> None:
        """End the workers. The next batch starts them again."""
        self._move_to(self._place)
        self._report()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feed": None}

    def _own_epoch(self) -> Iterator[Any]:
        if self._started:
            self._epoch, self._taken = self._epoch + 1, 0
        self._started, self._is_last = True, False
        end, size = self.plan.steps_per_epoch or math.inf, self.accumulate_grad_batches
        for batch in self._training(self._epoch, self._taken, end, lambda: size):
            self._taken += 1
            yield batch

    def _training(
        self, epoch: int, number: int, end: float, accumulated: Callable[[], int]
    ) -> Iterator[Any]:
        """From batch `number` of the epoch. `_place` and `_is_last` follow each batch."""
        plan, shard = self.plan, self.plan.shard
        feed = self._feed_for(Clock(epoch, number, end))
        while number < end:
            size = accumulated()
            count = int(min(size - number % size, end - number))
            own = feed.peek(count + (plan.steps_per_epoch is None))
            if len(own) <= count and plan.steps_per_epoch is None:
                end = number + len(own)
            if not end:
                self._place = self._place and self._with_endings(self._place, feed)
                counts = _listed(self._place.counts()) if self._place else ""
                raise InputError(f"the train stream gave no batch; {counts}")
            notes = gathered(shard, own[:count])
            units = sum(note.units for of_rank in notes.values() for note in of_rank)
            for offset, note in enumerate(own[:count]):
                number += 1
                self._is_last = number == end
                self._advance({rank: each[offset] for rank, each in notes.items()}, feed)
                batch, step = feed.pop()
                scale = note.units * shard.count * size / max(1, units)
                if plan.weighs_steps:
                    scale = note.units / (note.mean_units or 1)
                known = partial(_loss_scale, scale, len(notes) == shard.count or plan.weighs_steps)
                self._on_batch(batch, BatchInfo(step._replace(epoch=epoch), known))
                yield batch

    def _feed_for(self, clock: Clock) -> Feed:
        plan, (epoch, number, _) = self.plan, clock
        self._agree()
        if self._place is None or (plan.steps_per_epoch is None and not number):
            start = StreamProgress.at_start(plan, epoch if plan.steps_per_epoch is None else 0)
            ranks = gathered(plan.shard, start.ranks[plan.shard.index])
            self._move_to(start._replace(ranks=ranks))
        if hasattr(plan.collate_fn, "set_epoch"):
            if self._feed is not None and self._feed.clock != clock:
                self._move_to(self._place)  # The batches that were made ahead are of other epochs.
            plan.collate_fn.set_epoch(epoch)
        assert self._place is not None
        own = self._place.ranks[plan.shard.index]
        self._feed = self._feed or Feed(plan, own, self.workers, clock)
        return self._feed

    def _advance(self, notes: dict[int, Any], feed: Feed) -> None:
        assert self._place is not None
        self._place = place = self._place.after(notes)
        if self._is_last or any(note.mark for note in notes.values()):
            self.counts = (self._with_endings(place, feed) if self._is_last else place).counts()
            if self._is_last or self.counts.keys() - self._reported.keys():
                self._report()

    def _evaluation(self) -> Iterator[Any]:
        plan, shard = self.plan, self.plan.shard
        self._agree()
        place = StreamProgress.at_start(plan)
        self._feed = feed = Feed(plan, place.ranks[shard.index], self.workers)
        try:
            # An evaluation step may sync, so a rank that has run out goes on with fillers.
            while any(gathered(shard, bool(own := feed.peek(1))).values()):
                batch, step = feed.pop() if own else self._filler()
                self._on_batch(batch, BatchInfo(step))
                yield batch
        finally:
            feed.close()
        place = self._with_endings(place, feed)
        self.counts = place._replace(ranks=gathered(shard, place.ranks[shard.index])).counts()
        self._report()

    def _with_endings(self, place: StreamProgress, feed: Feed) -> StreamProgress:
        """Records may have been left out after a reader's last batch."""
        for ending in feed.endings:
            place = place.after({self.plan.shard.index: ending})
        return place

    def _filler(self) -> tuple[Any, Step]:
        with globals_restored():
            batch = self.plan.collate_fn(self.plan.head[:1])
        return batch, Step(np.zeros(1, np.int64), 0, 0, 0, is_filler=True)

    def _on_batch(self, batch: Any, info: BatchInfo) -> None:
        self.batch_info = info

    def _move_to(self, place: StreamProgress | None) -> None:
        if self._feed is not None:
            self._feed.close()
        self._place, self._feed = place, None

    def _agree(self) -> None:
        """Once, with all ranks, before the first batch."""
        plan = self.plan
        if self._data_of_ranks:
            return
        if plan.shard.count > 1 and plan.training and plan.steps_per_epoch is None:
            raise InputError(
                f"{plan.shard.count} ranks would run out of a stream at different steps: set "
                f"{Setting('steps_per_epoch')}. The next epoch goes on where one ends, so nothing "
                "is lost"
            )
        plan.split_already = sources_split_already(plan)
        warn_of_costs(plan)
        if plan.shard.count > 1 and not plan.training:
            warnings.warn(
                "a rank whose part of an evaluation stream ends first gets filler batches. Leave "
                "them out of your own metrics when `batch_info.is_filler` is set.",
                FillerBatchWarning,
                stacklevel=2,
            )
        self._data_of_ranks = gathered(plan.shard, plan.data_identity)

    def _state_at(self, place: StreamProgress | None) -> State:
        if not self.plan.training:
            return {}
        return {
            "plan": self.plan.identity,
            "stream": {
                "ranks": self.plan.shard.count,
                "readers": self.plan.readers,
                "data": {str(rank): data for rank, data in self._data_of_ranks.items()},
                "place": place and place.as_state(),
            },
        }

    def _restore(self, state: State) -> None:
        plan, saved = self.plan, state.get("stream", {})
        if not plan.training:
            return
        refuse_changes(state["plan"], plan.identity)
        rank, is_mid_pass = str(plan.shard.index), plan.steps_per_epoch or state["position"]["done"]
        if saved["place"] is None:
            return
        for name, before, now in (
            ("the number of ranks", saved["ranks"], plan.shard.count),
            ("num_workers", saved["readers"], plan.readers),
        ):
            if before != now and is_mid_pass:
                raise InputError(
                    f"cannot resume a stream: {name} changed from {before} to {now} (0 workers "
                    "count as 1), and each reader stopped in a part of its own. Restore that, or "
                    "start a new run from these weights"
                )
        if rank not in saved["data"]:
            raise InputError(f"this state is of another rank than {rank}, with no process group")
        refuse_changes(saved["data"][rank], plan.data_identity)
        self._move_to(StreamProgress.from_state(saved["place"]) if is_mid_pass else None)
        self._say_how_it_resumes()

    def _say_how_it_resumes(self) -> None:
        marks = self._place.ranks[self.plan.shard.index].marks if self._place else []
        for number, source in enumerate(self.plan.sources):
            cursors = [mark["cursors"][number] for mark in marks]
            if skipped := sum(each["position"] for each in cursors if each["state"] is None):
                warnings.warn(
                    f"{source.name} has no state of its own that restores it exactly, so resuming "
                    f"skips forward through {skipped} records of the shards that were being read",
                    stacklevel=2,
                )

    def _report(self) -> None:
        if self.counts and self.counts != self._reported and not self.plan.shard.index:
            stage = "training stream so far" if self.plan.training else "evaluation stream"
            log.info("Data: in the %s: %s", stage, _listed(self.counts))
        self._reported = self.counts


def _listed(counts: dict[str, int]) -> str:
    phrases = ((reason if "{}" in reason else "{} " + reason, n) for reason, n in counts.items())
    return "; ".join(phrase.replace("{}", str(count), 1) for phrase, count in phrases)


def _loss_scale(scale: float, has_all_ranks: bool) -> float:
    if not has_all_ranks:
        raise InputError("a stream's loss_scale needs the other ranks: start torch.distributed")
    return scale


def gathered(shard: Shard, value: Any) -> dict[int, Any]:
    """Each rank's `value`. Without a process group, only this one's is known."""
    if shard.count == 1 or not (dist.is_available() and dist.is_initialized()):
        return {shard.index: value}
    return dict(from_all_ranks([(shard.index, (shard.index, value))]))


def sources_split_already(plan: StreamPlan) -> frozenset[int]:
    """The sources of which each rank was given its own part. Any other difference is refused."""
    own = plan.identity | {"num_workers": plan.readers}, [s.identity for s in plan.sources]
    ranks = list(gathered(plan.shard, own).values())
    if different := _differences([options for options, _ in ranks]):
        raise InputError(f"ranks differ in {', '.join(different)}: give every rank the same")
    split = set()
    for number, source in enumerate(plan.sources):
        identities = [sources[number] for _, sources in ranks]
        if source.identity.get(OWN_PART):
            split.add(number)
        elif different := _differences(identities):
            if not _are_parts(identities, different):
                raise InputError(
                    f"ranks differ in {', '.join(different)} of {source.name}, so their batches "
                    "would overlap: give every rank the whole stream, with the same seed"
                )
            split.add(number)
            warnings.warn(
                f"{source.name} has other samples on each rank, so it is taken to be split among "
                "the ranks already, and is not split again. If the ranks only shuffle it "
                "differently, each sample comes once a rank: give them the same seed.",
                stacklevel=2,
            )
    return frozenset(split)


def warn_of_costs(plan: StreamPlan) -> None:
    """Says before the first step what is slow or inexact about this stream."""
    for number, source in enumerate(plan.sources):
        readers = plan.reader_of(number, 0).count
        shards = source.stream.shard_count(readers)
        if shards < readers:
            warnings.warn(
                f"{source.name} has {shards} shard(s) for {readers} readers (ranks times workers). "
                f"Each sample still comes once, but is read about {readers / shards:.2g} times and "
                f"kept by one reader. To spare that, {source.stream.more_shards}.",
                stacklevel=2,
            )
        if not source.is_repeatable:
            source.stream.require_order(shards % readers > 0, plan.shard.count > 1)
        if not source.is_repeatable and plan.training:
            warnings.warn(
                f"{source.name} gave other samples when its start was read twice, so a resumed run "
                "will not get the same batches. Draw from the global generators of torch, NumPy or "
                "Python, which are seeded for you.",
                stacklevel=2,
            )


def _differences(identities: list[dict[str, Any]]) -> list[str]:
    names = {name: None for identity in identities for name in identity}
    return [name for name in names if len({repr(each.get(name)) for each in identities}) > 1]


def _are_parts(identities: list[dict[str, Any]], different: list[str]) -> bool:
    def is_distinct(name: str) -> bool:
        values = [identity[name] for identity in identities if name in identity]
        return name in different and len(set(values)) == len(values)

    if SHUFFLE_SEED in different:
        return False
    return is_distinct(SHARDS) or (SHARD_ORDER not in different and is_distinct(FIRST_SAMPLES))
