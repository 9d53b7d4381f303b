"""From a DataModule's streamed split to the plan of its loader."""

import copy
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_collate.core.collator import Collator
from lightning_collate.core.measure import recipes_of
from lightning_collate.core.sequences import pad_and_pack, pad_batch
from lightning_collate.core.walk import collate
from lightning_collate.core.kernels import WidthRule
from lightning_collate.datamodules.sizes import (
    StreamedSamples,
    allocation_of,
    recipe_lengths,
)
from lightning_collate.datamodules.unpadded import require_unpadded
from lightning_collate.errors import InputError
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.plan import checks
from lightning_collate.loading.plan.cost import Cost, RowCost
from lightning_collate.loading.steps import Shard
from lightning_collate.loading.streams.libraries import as_stream
from lightning_collate.loading.streams.plain import PlainStream
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.loading.streams.reading import TriedStream as Source
from lightning_collate.loading.streams.reading import read_head
from lightning_collate.loading.streams.plan import WindowRules
from lightning_collate.storage.fingerprint import fingerprint

if TYPE_CHECKING:
    from lightning_collate.datamodules.base import CollateDataModule

HEAD_SAMPLES = 24
DEFAULT_WINDOWS = 2**14, 2**17  # the least and the most samples, where they are light
BATCHES_TO_GROUP = 256  # with fewer in a window, two sides get over 5% of padding
FEWEST_BATCHES = 4
WINDOW_BYTES = 2**28
LIGHT_BATCH_BYTES, LIGHT_BATCHES_A_TRIP = 2**17, 16  # a trip from a worker costs more than these


class StreamedSplit:
    """A split's streams, tried out once, and the `head` of each end to end."""

    def __init__(self, dataset: Any, name: str) -> None:
        self.dataset = dataset
        self.mixture = dataset if isinstance(dataset, Mixture) else None
        if self.mixture is not None and name != "train":
            raise InputError(f"a mixture is for training: give {name} a dict of its sources")
        named = {f"the {name} stream": dataset}
        if self.mixture is not None:
            self.mixture.shares()  # raises if they cannot be known
            names = (f"the source {each!r}" for each in self.mixture.names)
            named = dict(zip(names, self.mixture.sources, strict=True))
        self._name, self._named = name, named
        self._try_out()

    def _try_out(self) -> None:
        name, self._tried_as = self._name, Shard.of_process()
        self.sources, self.head = [], StreamedSamples()
        for title, each in self._named.items():
            stream = as_stream(each)
            if isinstance(stream, PlainStream):
                stream.find_sharding(_digest, is_in_order=name.startswith("predict"))
            if not (head := read_head(stream, HEAD_SAMPLES)):
                raise InputError(f"{title} has no samples")
            self.sources.append(Source.tried(stream, title, head, _digest, name == "train"))
            self.head += head
        self.sample_bytes = _bytes_of(self.head) / len(self.head)

    def plan(self, datamodule: "CollateDataModule", split: str, collator: Any) -> StreamPlan:
        # A stream that asks torch.distributed for its rank looked whole before that had started.
        if self._tried_as != Shard.of_process():
            self._try_out()
        measure = _Measure(datamodule, split, collator, self.head)
        widths, _, units = measure(self.head)
        options = datamodule.plan_options(split, widths.T if measure.has_sizes else None)
        budget = options["batch_size"], options["max_tokens"]
        axes = measure.planned.axes if measure.planned else ()
        cost = checks.as_cost(options["cost"], options["row_length"], *budget, len(widths), axes)
        if type(cost) is not Cost:
            if not measure.has_sizes:
                raise InputError("cost needs sizes: pass sizes=, or override sample_sizes")
            require_unpadded(self.head, collator, widths.T, options["row_length"])
        checks.require_options(options["randomness"], options["oversized"])
        if self.mixture is not None and options["steps_per_epoch"] is None:
            raise InputError("a mixture of streams has no end: set steps_per_epoch")
        if self.mixture is not None and self.mixture.unit == "tokens" and not measure.has_sizes:
            raise InputError("shares in tokens need sizes: pass sizes=, or override sample_sizes")
        group = bool(options["group"] and measure.has_sizes)
        rules = WindowRules(cost, group, float(options["randomness"]))
        return StreamPlan(
            self.sources,
            self.mixture,
            measure,
            rules,
            collator,
            self.head,
            training=options["training"],
            window=self._window(datamodule.window, rules, widths),
            head_sizes=measure.sizes(self.head).T if measure.has_sizes else None,  # type: ignore[union-attr]
            allocation=measure.allocation,
            collator_may_draw=_may_draw(collator, self.head[0]),
            stated_window=datamodule.window,
            oversized=options["oversized"],
            largest_first=bool(options.get("largest_first")),
            steps_per_epoch=options.get("steps_per_epoch"),
            loss_counts=units if measure.has_loss_counts else None,
            seed=int(options["seed"]),
            # `Trainer.predict` returns a bare list, which people read as being in input order.
            readers=1 if split == "predict" else max(1, datamodule.num_workers),
        )

    def batches_a_trip(self, plan: StreamPlan) -> int:
        samples = _samples_a_batch(plan.rules.cost, plan.measure(self.head)[0])
        return LIGHT_BATCHES_A_TRIP if samples * self.sample_bytes < LIGHT_BATCH_BYTES else 1

    def _window(self, stated: int | None, rules: WindowRules, widths: np.ndarray) -> int:
        """With `batch_size` alone it holds whole batches, so that none is short."""
        cost = rules.cost
        whole = cost.max_rows if cost.max_tokens is None else 1
        if stated and stated < whole:
            raise InputError(f"window={stated} counts samples, and is below batch_size={whole}")
        batch = _samples_a_batch(cost, widths)
        batches = BATCHES_TO_GROUP if rules.group and type(cost) is Cost else FEWEST_BATCHES
        wanted = np.clip(2 ** np.ceil(np.log2(batches * batch)), *DEFAULT_WINDOWS)
        fitting = 2 ** np.floor(np.log2(WINDOW_BYTES / self.sample_bytes))
        window = stated or int(max(min(wanted, fitting), FEWEST_BATCHES * batch))
        return window - window % whole


def _samples_a_batch(cost: Cost, widths: np.ndarray) -> float:
    """About, going by the `(sides, N)` widths of the head."""
    fitting = max(1.0, (cost.max_tokens or np.inf) / max(1, cost.row_cells(widths).mean()))
    return fitting if isinstance(cost, RowCost) else min(fitting, cost.max_rows)


def _may_draw(collator: Any, sample: Any) -> bool:
    """Our own recipes do not, and seeding would take as long as collating by them."""
    function = collator.func if isinstance(collator, partial) else collator
    if function is not collate and type(function) is not Collator:
        return function not in (pad_batch, pad_and_pack)
    modules = (type(recipe).__module__ for recipe in recipes_of(sample, function))
    return not all(module.startswith("lightning_collate.") for module in modules)


class _Measure:
    """Asks the DataModule's hooks about lists of samples, as a worker reads them."""

    def __init__(self, datamodule: Any, split: str, collator: Any, head: list[Any]) -> None:
        self.hooks = copy.copy(datamodule)
        self.hooks.trainer = None  # a worker that is spawned would get the whole model
        self.split, self.collator = split, collator
        self.in_rows = datamodule.row_length_of(split) is not None
        self.is_budgeted = bool(datamodule.max_tokens) or self.in_rows
        rounding = WidthRule.checked(datamodule.pad_multiple, datamodule.pad_widths)
        sizes = self.sizes(head)
        self.has_sizes, self.has_loss_counts = sizes is not None, self._units(head) is not None
        self.allocation = self.planned = None
        if sizes is not None:
            self.allocation = partial(
                allocation_of, sizes.T, head, collator, rounding, self.in_rows
            )
            # Only a budget needs the recipes before the first batch.
            measured = head if self.is_budgeted else None
            self.planned = allocation_of(sizes.T, measured, collator, rounding, self.in_rows)

    def __call__(self, samples: list[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        samples = StreamedSamples(samples)
        sizes, units = self.sizes(samples), self._units(samples)
        ones = np.ones(len(samples), np.int64)
        units = ones if units is None else checks.as_loss_counts(units, len(samples))
        if sizes is None or self.planned is None:
            return ones[None], 0 * ones, units
        if len(sizes) != len(self.planned.rules):
            raise InputError("sample sizes must all have the same number of sides")
        return self.planned.widths(sizes), sizes.sum(axis=0), units

    def sizes(self, samples: list[Any]) -> np.ndarray | None:
        """`(sides, N)`"""
        sizes = self._ask(self.hooks.sample_sizes, samples)
        if sizes is None and self.is_budgeted:
            sizes = recipe_lengths(samples, self.collator, self.in_rows)
        return None if sizes is None else checks.as_widths(sizes)

    def _units(self, samples: list[Any]) -> Any:
        return self._ask(self.hooks.sample_loss_counts, samples) if self.split == "train" else None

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


def _digest(samples: list[Any]) -> str | None:
    """WebDataset notes in each sample where it lay, which may change."""

    def content(sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        return {k: v for k, v in sample.items() if k not in ("__url__", "__local_path__")}

    return fingerprint(list(map(content, samples)))


def _bytes_of(samples: list[Any]) -> int:
    try:
        return len(pickle.dumps(list(samples)))
    except Exception:  # pickling can fail in any way, and need not work with no workers
        return len(samples)
