"""One split's Dataset -> its sizes, its plan and its loader. It is indexed, or a stream."""

import abc
import math
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from lightning_collate.core.collator import Collator
from lightning_collate.core.measure import Allocation, measure, recipes_of
from lightning_collate.core.rows import RowLength
from lightning_collate.core.sequences import pad_and_pack, pad_batch
from lightning_collate.core.walk import collate
from lightning_collate.datamodules.data import HeldOutPart, split_of, values_of
from lightning_collate.datamodules.options import BatchOptions
from lightning_collate.datamodules.sample_values import StreamedSamples, read_each
from lightning_collate.datamodules.sizes import recipe_lengths, require_unpadded
from lightning_collate.errors import InputError, Setting
from lightning_collate.loading.mixture import Mixture, Quotas
from lightning_collate.loading.plan.batch_plan import (
    WEIGHS_STEPS,
    BatchPlan,
    as_cost,
    as_loss_counts,
    as_widths,
    require_options,
)
from lightning_collate.loading.plan.cost import Cost, RowCost
from lightning_collate.loading.seeding import globals_restored, seed_globals
from lightning_collate.loading.steps import Shard
from lightning_collate.loading.streams.libraries import as_stream
from lightning_collate.loading.streams.plain import PlainStream
from lightning_collate.loading.streams.plan import StreamPlan, WindowRules
from lightning_collate.loading.streams.rank_feed import WorkerOptions
from lightning_collate.loading.streams.reading import TriedStream, read_head
from lightning_collate.loading.streams.stream import Stream
from lightning_collate.storage.fingerprint import fingerprint
from lightning_collate.storage.flat import FlatDataset
from lightning_collate.training.link import LoaderContext
from lightning_collate.training.loader import DataModuleLoader
from lightning_collate.training.stream_loader import DataModuleStreamLoader

HEAD_SAMPLES = 24
DEFAULT_WINDOWS = 2**14, 2**17  # the least and the most samples, where they are light
BATCHES_TO_GROUP = 256  # with fewer in a window, two sides get over 5% of padding
FEWEST_BATCHES = 4
WINDOW_BYTES = 2**28
LIGHT_BATCH_BYTES, LIGHT_BATCHES_A_TRIP = 2**17, 16  # a trip from a worker costs more than these


class SampleHooks(Protocol):
    """What a user says of the samples. `CollateDataModule` describes each hook."""

    def sample_sizes(self, dataset: Any, split: str) -> Any: ...

    def sample_weights(self, dataset: Any) -> Any: ...

    def sample_loss_counts(self, dataset: Any, split: str) -> Any: ...


@dataclass(frozen=True)
class Batching:
    """How one split is to be batched now. Options may change from one loader to the next.

    Attributes:
        hooks: A stream's workers call them, so they must not lead to a Trainer.
        plan_options: From the sizes to the arguments of the plan. It may ask the Trainer.
        row_length: That of this split's shared rows, or `None`.
        shard: The Trainer's, or `None` for that of the process.
        stored_plan: The identity of the plan of a run that is continued.
    """

    options: BatchOptions
    hooks: SampleHooks
    plan_options: Callable[[Any], dict[str, Any]]
    collator: Callable[[Any], Any]
    row_length: RowLength | None
    shard: Shard | None
    pin_memory: bool
    stored_plan: dict[str, Any] | None

    @property
    def in_rows(self) -> bool:
        return self.row_length is not None

    @property
    def needs_sizes(self) -> bool:
        return bool(self.options.max_tokens) or self.in_rows

    @property
    def worker_context(self) -> str | None:
        return self.options.multiprocessing_context if self.options.num_workers else None

    def allocation(self, sizes: np.ndarray, dataset: Any) -> Allocation:
        """What the collator makes of `(N, sides)` sizes, by the recipes in the first sample."""
        fields, first = [], 0
        if dataset is not None and not isinstance(dataset, FlatDataset):
            first = int(sizes.any(axis=1).argmax())  # A sample that is `None` has no size.
            with globals_restored():
                seed_globals(0)
                fields = measure(dataset[first], self.collator)
        found = Allocation.matching(
            fields, sizes[first].tolist(), self.options.rounding, self.in_rows
        )
        if all(field.cells is None for field in fields):
            return found

        def cells(sample: Any) -> int:
            return sum(f.cells or math.prod(f.lengths) for f in measure(sample, self.collator))

        return found._replace(real_cells=lambda: np.array(read_each(dataset, cells)))

    def planned_allocation(self, sizes: np.ndarray, dataset: Any) -> Allocation:
        """Only a budget needs a sample to be read before the first batch."""
        return self.allocation(sizes, dataset if self.needs_sizes else None)


class Split(abc.ABC):
    """
    Attributes:
        name: Such as `train`, `val` or `val/a`.
        raw: The Dataset before `wrap_dataset`.
        dataset: What the loader reads.
    """

    def __init__(self, name: str, raw: Any, dataset: Any) -> None:
        self.name, self.raw, self.dataset = name, raw, dataset

    @property
    def kind(self) -> str:
        """`train`, `val`, `test` or `predict`."""
        return split_of(self.name)

    @cached_property
    def digest(self) -> str | None:
        """Of samples that lie in memory; `None` for a Dataset that loads them."""
        return fingerprint(self.raw)

    @property
    @abc.abstractmethod
    def samples(self) -> Any:
        """What `plan` indexes: the Dataset, or the first samples of a stream."""

    @abc.abstractmethod
    def identity(self) -> Any:
        """Plain values that change when the samples do, as far as is known without reading them."""

    @abc.abstractmethod
    def values(self, hook: Callable[[Any], Any]) -> Any:
        """What a hook gives for each of `samples`."""

    @abc.abstractmethod
    def sizes(self, batching: Batching) -> np.ndarray | None:
        """The lengths `(N, sides)` of `samples`; `None` if nothing gives or needs them."""

    @abc.abstractmethod
    def plan(self, batching: Batching, **changes: Any) -> BatchPlan:
        """How `samples` are batched. `changes` replace the plan's arguments."""

    @abc.abstractmethod
    def loader_plan(self, batching: Batching) -> BatchPlan | StreamPlan:
        """How the whole split is batched."""

    @abc.abstractmethod
    def loader(self, batching: Batching, context: LoaderContext) -> Any: ...


class IndexedSplit(Split):
    """
    Args:
        sources: The mixture that the samples are drawn by, and the source of each.
    """

    def __init__(
        self, name: str, raw: Any, dataset: Any, sources: tuple[Mixture, np.ndarray] | None = None
    ) -> None:
        super().__init__(name, raw, dataset)
        self._sources = sources
        self._sizes: np.ndarray | None = None

    @property
    def samples(self) -> Any:
        return self.dataset

    def identity(self) -> Any:
        return [len(self.raw), self.digest]

    def values(self, hook: Callable[[Any], Any]) -> Any:
        return values_of(self.raw, hook)

    def sizes(self, batching: Batching) -> np.ndarray | None:
        if self._sizes is not None:
            return self._sizes
        given_as = "train" if isinstance(self.raw, HeldOutPart) else self.kind
        sizes = self.values(lambda whole: batching.hooks.sample_sizes(whole, given_as))
        if sizes is None and batching.needs_sizes:
            sizes = recipe_lengths(self.raw, batching.collator, batching.in_rows)
        if sizes is None:
            return None
        if len(sizes) != len(self.raw):
            raise InputError(f"{len(sizes)} sizes for the {len(self.raw)} {self.name} samples")
        self._sizes = as_widths(sizes).T
        return self._sizes

    def plan(self, batching: Batching, **changes: Any) -> BatchPlan:
        if not len(self.dataset):
            raise InputError(f"there are no {self.name} samples")
        hooks, sizes = batching.hooks, self.sizes(batching)
        widths = None if sizes is None else self._allocated(sizes, batching)
        arguments = batching.plan_options(widths)
        if sizes is not None:
            allocation = partial(batching.allocation, sizes, self.raw)
            arguments |= {"real_sizes": sizes, "allocation": allocation}
        if self.name == "train":
            arguments["weights"] = self._weights(hooks, sizes)
            arguments["loss_counts"] = self.values(lambda d: hooks.sample_loss_counts(d, "train"))
        plan = BatchPlan(len(self.dataset) if widths is None else widths, **arguments | changes)
        if batching.shard is not None:
            plan.follow(batching.shard)
        if batching.stored_plan is not None:
            plan.continue_from(batching.stored_plan)
        return plan

    def loader_plan(self, batching: Batching) -> BatchPlan:
        return self.plan(batching)

    def loader(self, batching: Batching, context: LoaderContext) -> DataModuleLoader:
        return DataModuleLoader(
            self.dataset,
            self.plan(batching),
            context,
            collate_fn=batching.collator,
            num_workers=batching.options.num_workers,
            pin_memory=batching.pin_memory,
            persistent_workers=batching.options.num_workers > 0,
            multiprocessing_context=batching.worker_context,
        )

    def _allocated(self, sizes: np.ndarray, batching: Batching) -> np.ndarray:
        """The widths that the collator gives these sizes."""
        widths = batching.planned_allocation(sizes, self.raw).widths(sizes.T).T
        if batching.in_rows or batching.options.cost == "summed":
            require_unpadded(self.dataset, batching.collator, widths, batching.row_length)
        return widths

    def _weights(self, hooks: SampleHooks, sizes: np.ndarray | None) -> Any:
        weights = self.values(hooks.sample_weights)
        if self._sources is None:
            return weights
        if weights is not None:
            raise InputError("a Mixture sets the shares: leave weights and balance_classes unset")
        return Quotas(*self._sources, None if sizes is None else sizes.sum(axis=1))


class StreamSplit(Split):
    """A stream, or a mixture of streams. The first samples of each are read to try it out."""

    def __init__(self, name: str, raw: Any, dataset: Any) -> None:
        super().__init__(name, raw, dataset)
        self._mixture = dataset if isinstance(dataset, Mixture) else None
        self._streams = {f"the {name} stream": dataset}
        if self._mixture is not None:
            if name != "train":
                raise InputError(f"a mixture is for training: give {name} a dict of its sources")
            self._mixture.shares()  # raises if they cannot be known
            titles = (f"the source {each!r}" for each in self._mixture.names)
            self._streams = dict(zip(titles, self._mixture.sources, strict=True))
        self._trials: dict[Shard, tuple[list[TriedStream], StreamedSamples]] = {}

    @property
    def samples(self) -> StreamedSamples:
        return self._trial()[1]

    def identity(self) -> Any:
        return [each.identity() for each in self._streams.values() if isinstance(each, Stream)]

    def values(self, hook: Callable[[Any], Any]) -> Any:
        return hook(self.samples)

    def sizes(self, batching: Batching) -> np.ndarray | None:
        sizes = _Measure(batching, self.kind, self.samples).sizes(self.samples)
        return None if sizes is None else sizes.T

    def plan(self, batching: Batching, **changes: Any) -> BatchPlan:
        return self.loader_plan(batching).of_head(**changes)

    def loader(self, batching: Batching, context: LoaderContext) -> DataModuleStreamLoader:
        plan = self.loader_plan(batching)
        samples = _samples_a_batch(plan.rules.cost, plan.measure(self.samples)[0])
        is_light = samples * _mean_bytes(self.samples) < LIGHT_BATCH_BYTES
        workers = WorkerOptions(
            batching.options.num_workers > 0,
            batching.pin_memory,
            batching.worker_context,
            LIGHT_BATCHES_A_TRIP if is_light else 1,
        )
        return DataModuleStreamLoader(plan, workers, context)

    def _trial(self) -> tuple[list[TriedStream], StreamedSamples]:
        # A stream that asks torch.distributed for its rank looks whole before that has started.
        shard = Shard.of_process()
        if shard not in self._trials:
            sources, heads = [], StreamedSamples()
            for title, each in self._streams.items():
                stream = as_stream(each)
                if isinstance(stream, PlainStream):
                    stream.find_sharding(_digest, is_in_order=self.kind == "predict")
                if not (head := read_head(stream, HEAD_SAMPLES)):
                    raise InputError(f"{title} has no samples")
                sources.append(
                    TriedStream.tried(stream, title, head, _digest, self.name == "train")
                )
                heads += (sample for sample in head if sample is not None)
            self._trials = {shard: (sources, heads)}
        return self._trials[shard]

    def loader_plan(self, batching: Batching) -> StreamPlan:
        sources, head = self._trial()
        if self.name == "train":
            self._require_unweighted(batching)
        if self.name == "train" and batching.options.global_batch_size:
            raise InputError(
                "global_batch_size needs all samples at hand, and each rank reads its own part of "
                f"a stream: set {Setting('global_batch_size', None)}, or use a Dataset with a "
                "length"
            )
        measure = _Measure(batching, self.kind, head)
        widths, _, units = measure(head)
        sizes = measure.sizes(head)
        arguments = batching.plan_options(None if sizes is None else widths.T)
        rules = self._window_rules(arguments, widths, measure)
        return StreamPlan(
            sources,
            self._mixture,
            measure,
            rules,
            batching.collator,
            head,
            training=arguments["training"],
            window=_window(batching.options.window, rules, widths, _mean_bytes(head)),
            head_sizes=None if sizes is None else sizes.T,
            allocation=None
            if sizes is None
            else partial(measure.batching.allocation, sizes.T, head),
            collator_may_draw=_may_draw(batching.collator, head[0]),
            stated_window=batching.options.window,
            oversized=arguments["oversized"],
            largest_first=bool(arguments.get("largest_first")),
            steps_per_epoch=arguments.get("steps_per_epoch"),
            loss_counts=units if measure.has_loss_counts else None,
            seed=int(arguments["seed"]),
            # `Trainer.predict` returns a bare list, which people read as being in input order.
            readers=1 if self.kind == "predict" else max(1, batching.options.num_workers),
            shard=batching.shard or Shard.of_process(),
            may_weigh_steps=batching.stored_plan is None or WEIGHS_STEPS in batching.stored_plan,
        )

    def _require_unweighted(self, batching: Batching) -> None:
        if (
            batching.options.balance_classes
            or self.values(batching.hooks.sample_weights) is not None
        ):
            raise InputError(
                "weights and balance_classes need all samples at hand, and a stream has them one "
                "at a time: make a stream of each class or group, and give them to a Mixture"
            )

    def _window_rules(
        self, arguments: dict[str, Any], widths: np.ndarray, measure: "_Measure"
    ) -> WindowRules:
        budget = arguments["batch_size"], arguments["max_tokens"]
        axes = measure.planned.axes if measure.planned else ()
        cost = as_cost(arguments["cost"], arguments["row_length"], *budget, len(widths), axes)
        if type(cost) is not Cost:
            if not measure.has_sizes:
                raise InputError("cost needs sizes: pass sizes=, or override sample_sizes")
            collator = measure.batching.collator
            require_unpadded(self.samples, collator, widths.T, arguments["row_length"])
        require_options(arguments["randomness"], arguments["oversized"])
        if self._mixture is not None and arguments["steps_per_epoch"] is None:
            raise InputError("a mixture of streams has no end: set steps_per_epoch")
        if self._mixture is not None and self._mixture.unit == "tokens" and not measure.has_sizes:
            raise InputError("shares in tokens need sizes: pass sizes=, or override sample_sizes")
        group = bool(arguments["group"] and measure.has_sizes)
        drop_last = bool(arguments.get("drop_last"))
        return WindowRules(cost, group, float(arguments["randomness"]), drop_last)


def random_plan(ungrouped: BatchPlan) -> BatchPlan:
    """Random padded batches of as many samples, which an inspection compares the plan with."""
    if type(ungrouped.cost) is Cost:
        return ungrouped
    samples = -(-len(ungrouped.kept) // (len(ungrouped) * ungrouped.shard.count))
    return BatchPlan(ungrouped.widths.T[ungrouped.kept], batch_size=samples, group=False)


class _Measure:
    """Asks the hooks about lists of a stream's samples, as a worker reads them."""

    def __init__(self, batching: Batching, split: str, head: list[Any]) -> None:
        # Workers get this object, so it must not lead to a Trainer.
        self.batching, self.split = replace(batching, plan_options=dict), split
        sizes = self.sizes(head)
        self.has_sizes, self.has_loss_counts = sizes is not None, self._units(head) is not None
        self.planned = None if sizes is None else batching.planned_allocation(sizes.T, head)

    def __call__(self, samples: list[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The widths `(sides, N)` that are allocated, and each sample's tokens and loss count."""
        samples = StreamedSamples(samples)
        sizes, units = self.sizes(samples), self._units(samples)
        ones = np.ones(len(samples), np.int64)
        units = ones if units is None else as_loss_counts(units, len(samples))
        if sizes is None or self.planned is None:
            return ones[None], 0 * ones, units
        if len(sizes) != len(self.planned.rules):
            raise InputError("sample sizes must all have the same number of sides")
        return self.planned.widths(sizes), sizes.sum(axis=0), units

    def sizes(self, samples: list[Any]) -> np.ndarray | None:
        """`(sides, N)`"""
        batching = self.batching
        sizes = self._ask(batching.hooks.sample_sizes, samples)
        if sizes is None and batching.needs_sizes:
            sizes = recipe_lengths(samples, batching.collator, batching.in_rows)
        return None if sizes is None else as_widths(sizes)

    def _units(self, samples: list[Any]) -> Any:
        if self.split != "train":
            return None
        return self._ask(self.batching.hooks.sample_loss_counts, samples)

    def _ask(self, hook: Callable[[Any, str], Any], samples: list[Any]) -> Any:
        advice = f"for a stream, {hook.__name__} gets a list of samples, and gives a value for each"
        try:
            values = hook(samples, self.split)
        except AttributeError as error:
            if error.obj is not samples:
                raise
            raise InputError(f"{advice}; a list has no {error.name!r}") from error
        if values is not None and np.ndim(values[:1]) and len(values) != len(samples):
            raise InputError(f"{advice}; it gave {len(values)} for {len(samples)}")
        return values


def _window(stated: int | None, rules: WindowRules, widths: np.ndarray, sample_bytes: float) -> int:
    """With `batch_size` alone it holds whole batches, so that none is short."""
    cost = rules.cost
    whole = cost.max_rows if cost.max_tokens is None else 1
    if stated and stated < whole:
        raise InputError(f"window={stated} counts samples, and is below batch_size={whole}")
    batch = _samples_a_batch(cost, widths)
    batches = BATCHES_TO_GROUP if rules.group and type(cost) is Cost else FEWEST_BATCHES
    wanted = np.clip(2 ** np.ceil(np.log2(batches * batch)), *DEFAULT_WINDOWS)
    fitting = 2 ** np.floor(np.log2(WINDOW_BYTES / sample_bytes))
    window = stated or int(max(min(wanted, fitting), FEWEST_BATCHES * batch))
    return window - window % whole


def _samples_a_batch(cost: Cost, widths: np.ndarray) -> float:
    """An estimate from the `(sides, N)` widths of the first samples."""
    fitting = max(1.0, (cost.max_tokens or np.inf) / max(1, cost.row_cells(widths).mean()))
    return fitting if isinstance(cost, RowCost) else min(fitting, cost.max_rows)


def _may_draw(collator: Any, sample: Any) -> bool:
    """Our own recipes draw no random numbers, and seeding takes as long as collating by them."""
    function = collator.func if isinstance(collator, partial) else collator
    if function is not collate and type(function) is not Collator:
        return function not in (pad_batch, pad_and_pack)
    if getattr(function, "before", None) or getattr(function, "after", None):
        return True
    modules = (type(recipe).__module__ for recipe in recipes_of(sample, function))
    return not all(module.startswith("lightning_collate.") for module in modules)


def _digest(samples: list[Any]) -> str | None:
    """WebDataset notes in each sample where it lay, which may change."""

    def content(sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        return {k: v for k, v in sample.items() if k not in ("__url__", "__local_path__")}

    return fingerprint(list(map(content, samples)))


def _mean_bytes(samples: list[Any]) -> float:
    try:
        return len(pickle.dumps(list(samples))) / len(samples)
    except Exception:  # pickling can fail in any way, and need not work with no workers
        return 1
