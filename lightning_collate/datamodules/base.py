"""The base of every DataModule: from Datasets to plans, loaders and a state to resume from."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_collate.core.walk import collate
from lightning_collate.core.kernels import WidthRule
from lightning_collate.datamodules.mixing import mixture_in
from lightning_collate.datamodules.sizes import allocation_of, recipe_lengths
from lightning_collate.datamodules.splits import DatasetsBySplit, HeldOutPart, split_of
from lightning_collate.datamodules.streams import StreamedSplit
from lightning_collate.datamodules.subclassing import is_users, users_classes
from lightning_collate.datamodules.unpadded import require_unpadded, sharing_rows
from lightning_collate.errors import InputError
from lightning_collate.loading.steps import BatchInfo
from lightning_collate.loading.identity import UNSHOWN, refuse_changes
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.plan.batch_plan import BatchPlan
from lightning_collate.loading.plan.batch_plan import as_widths
from lightning_collate.loading.plan.cost import Cost
from lightning_collate.loading.steps import Position
from lightning_collate.loading.steps import Shard
from lightning_collate.loading.mixture import Quotas
from lightning_collate.loading.streams.rank_feed import WorkerOptions as Workers
from lightning_collate.loading.streams.libraries import is_stream
from lightning_collate.loading.streams.plan import StreamPlan
from lightning_collate.migrations import CHECKPOINT_FORMAT, RUN_KEY, migrate_state
from lightning_collate.migrations import _require_known as require_known_format  # noqa: F401
from lightning_collate.options import with_options
from lightning_collate.storage.fingerprint import fingerprint
from lightning_collate.storage.prepared import PreparedData, Schema
from lightning_collate.training.context import Handover, LoaderContext
from lightning_collate.training.data_wait import more_workers, report_wait
from lightning_collate.training.lightning_internals import is_reloading, reloads
from lightning_collate.training.loader import DataModuleLoader
from lightning_collate.training.shards import shard_of
from lightning_collate.training.stream_loader import DataModuleStreamLoader

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lightning_collate.datamodules.from_datasets import _FromDatasets

Loader = DataModuleLoader | DataModuleStreamLoader


class _FromDatasetsClass:
    """`from_datasets` is a class, so that `help()` and editors show all of its options."""

    def __get__(self, instance: Any, owner: type) -> "type[_FromDatasets]":
        from lightning_collate.datamodules.from_datasets import _FromDatasets

        def refuse(*_: Any, **__: Any) -> None:
            raise InputError(f"call CollateDataModule.from_datasets, or {owner.__name__} directly")

        return _FromDatasets if owner is CollateDataModule else refuse  # type: ignore[return-value]


@with_options
class CollateDataModule(DatasetsBySplit):
    """Exact batches for any data: grouped by size, sharded over ranks, and resumable.

    A subclass overrides `load_datasets`, or sets `self.train_dataset` in `setup`. Its other hooks
    are optional. `CollateDataModule.from_datasets(train_dataset, ...)` needs no subclass. Of an
    IterableDataset, `sample_sizes` and `sample_loss_counts` get one list of samples at a time.

    Args:
        batch_size: Rows a batch and rank. Without `max_tokens`, the default is 32 or the task's.
        max_tokens: Bounds a batch's rows times the sum of its padded widths.
        cost: `summed` makes `max_tokens` bound the sum of the sizes, for chained and packed fields.
        row_length: Let samples share rows of this length: one number, or one for each side.
            `collate` and a `Collator` then lay their padded fields so; any other collator must.
        oversized: A sample over `max_tokens` or `row_length` goes `alone`, or we `drop` it from
            training, or it is an `error`.
        group: Batch samples of similar size together. It needs `sample_sizes`.
        randomness: Over how many batches the order by size is blurred.
        largest_first: Start each epoch with its costliest batch.
        pad_multiple: The collator rounds widths up to a multiple of this.
        pad_widths: The collator rounds widths up to the next of these.
        balance_classes: Draw every class equally often, with replacement.
        steps_per_epoch: The length of a weighted or balanced epoch, or of an epoch of a stream,
            whose next epoch goes on where this one ends.
        window: How many samples of a stream a worker plans at once. By default 16,384; more for
            large grouped batches, and fewer for samples of over 16 KB.
        seed: Decides the order and all augmentation. By default `seed_everything`'s, else 0.
        split_seed: Alone decides the splits that we make.
        val_fraction: The share of `train` to hold out, if there is no `val`.
        test_fraction: The same for `test`.
        folds: Cross-validate with this many stratified folds; 5 if only `fold` is set.
        fold: Which of them, from 0, is the validation split.
        num_workers: Worker processes, which persist between epochs.
        pin_memory: By default, on under CUDA.
        multiprocessing_context: `fork`, `spawn` or `forkserver`.

    Raises:
        InputError: For a wrong option, or a checkpoint of other data.

    >>> from lightning_collate import pad
    >>> class Rows(CollateDataModule):
    ...     def load_datasets(self):
    ...         return {"train": [pad([7] * n) for n in (1, 9, 1, 9)]}
    ...     def sample_sizes(self, dataset, split):
    ...         return [1, 9, 1, 9]
    >>> loader = Rows(batch_size=2, randomness=0).train_dataloader()
    >>> sorted(tuple(batch.shape) for batch in loader)
    [(2, 1), (2, 9)]
    """

    from_datasets = _FromDatasetsClass()

    def __attrs_post_init__(self) -> None:
        self._loaders: dict[str, Loader] = {}  # the `newest`, `fitting` and `current`
        self._handover = Handover()
        self._stated_batch_size = self._batch_size
        super().__attrs_post_init__()

    @property
    def batch_info(self) -> BatchInfo | None:
        """The current batch's dataset `indices`, whether it `is_filler`, and its `loss_scale`."""
        return self._loaders["current"].batch_info if "current" in self._loaders else None

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        """The function from a list of samples to a batch."""
        return collate

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        """Lengths `(N,)` or `(N, sides)`, which turn grouping on; or `None`."""
        return None

    def sample_weights(self, dataset: Any) -> Any:
        """Weights `(N,)` to draw training samples by; or `None` to see each once an epoch."""
        if not self.balance_classes:
            return None
        labels = self.sample_labels(dataset, "train")
        if labels is None:
            raise InputError("balance_classes needs classes: override sample_labels")
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        return 1 / counts[classes]

    def sample_loss_counts(self, dataset: Any, split: str) -> Any:
        """The units `(N,)` that each training sample adds to the loss, for `loss_scale`; or 1."""
        return None

    def on_batch_loaded(self, batch: Any) -> None:
        """Called with each batch before Lightning casts or moves it. `batch_info` describes it."""

    def data_identity(self) -> dict[str, Any]:
        """Plain values, by name, that must be unchanged for a run to resume."""
        return {"the training data": f"{UNSHOWN}{self._fingerprint}"}

    def follow_first_release(self) -> None:
        """Called before going on from a state of the first release, whose batches must stay."""

    def loading_advice(self) -> list[str]:
        """The options to name if training has waited long for its batches."""
        return more_workers(self.num_workers, self.trainer.num_devices if self.trainer else 1)

    def data_facts(self) -> dict[str, Any]:
        """Entries to add to the `inspect.json` of `mode=inspect`. It prints those in `shown`."""
        return {}

    def draw_samples(self, figure: "Figure") -> None:
        """Draw `inspect.png`. By default it shows the lengths, and a batch's padding."""
        from lightning_collate.datamodules.pictures import draw_lengths

        draw_lengths(figure, self.make_plan("train"), self.make_random_plan())

    @property
    def prepared_data(self) -> PreparedData | None:
        """The cached data of a task; `None` for Datasets that are used as they are."""
        return None

    @property
    def data_schema(self) -> Schema | None:
        """What a task's training data fixes, such as its classes. Checkpoints keep it."""
        return None

    def head_of(self, split: str) -> list[Any] | None:
        """The first samples of a streamed split; `None` for one that is indexed."""
        return self._streamed(split).head if is_stream(self.dataset_of(split)) else None

    def sizes_of(self, split: str) -> Any:
        """The lengths of a split's samples or a stream's head; `None` if nothing needs them."""
        if split not in self._sizes:
            dataset = self.head_of(split) or self._unwrapped(split)
            source = "train" if isinstance(dataset, HeldOutPart) else split_of(split)
            sizes = self._ask(lambda whole: self.sample_sizes(whole, source), split)
            in_rows = self.row_length_of(split_of(split)) is not None
            if sizes is None and (self.max_tokens or in_rows):
                sizes = recipe_lengths(dataset, self._collator(split), in_rows)
            if sizes is not None and len(sizes) != len(dataset):
                raise InputError(f"{len(sizes)} sizes for the {len(dataset)} {split} samples")
            self._sizes[split] = sizes if sizes is None else as_widths(sizes).T
        return self._sizes[split]

    def make_plan(self, split: str, **changes: Any) -> BatchPlan:
        """The plan of a split's loader, or of a stream's head. `changes` replace its arguments."""
        self._follow_hparams()
        dataset = self.dataset_of(split)
        if is_stream(dataset):
            return self._stream_plan(split).of_head(**changes)
        if dataset is None or not len(dataset):
            raise InputError(f"there are no {split} samples; the splits are {list(self.datasets)}")
        sizes = self.sizes_of(split)
        real: dict[str, Any] = {}
        if sizes is not None:
            collator, row_length = self._collator(split), self.row_length_of(split_of(split))
            in_rows, raw = row_length is not None, self._unwrapped(split)
            rounding = WidthRule.checked(self.pad_multiple, self.pad_widths)
            allocation = partial(allocation_of, sizes, raw, collator, rounding, in_rows)
            real = {"real_sizes": sizes, "allocation": allocation}
            # Only a budget needs the recipes before the first batch.
            measured = raw if self.max_tokens or in_rows else None
            sizes = allocation_of(sizes, measured, collator, rounding, in_rows).widths(sizes.T).T
            if in_rows or self.cost == "summed":
                require_unpadded(dataset, collator, sizes, row_length)
        options = self.plan_options(split_of(split), sizes) | real
        if split == "train":
            options["weights"] = self._training_weights()
            options["loss_counts"] = self._ask(lambda d: self.sample_loss_counts(d, split), split)
        plan = BatchPlan(len(dataset) if sizes is None else sizes, **options | changes)
        if self.trainer is not None:
            plan.follow(shard_of(self.trainer))
        return plan

    def make_random_plan(self) -> BatchPlan:
        """Training in random padded batches, which `mode=inspect` compares the plan with."""
        plan = self.make_plan("train", group=False)
        if type(plan.cost) is Cost:
            return plan
        samples = -(-len(plan.kept) // (len(plan) * plan.shard.count))
        return BatchPlan(plan.widths.T[plan.kept], batch_size=samples, group=False)

    def setup(self, stage: str | None = None) -> None:
        # Planning now settles oversized samples at the start, not at the first validation.
        splits = {"fit": ("train", "val"), "validate": ("val",)}.get(str(stage), (stage,))
        for name in () if self._setup_may_set_datasets else self.datasets:
            if stage is None or split_of(name) in splits:
                (self._stream_plan if is_stream(self.dataset_of(name)) else self.make_plan)(name)

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            report_wait(self.trainer, self.loading_advice)
        for loader in (*self._loaders.values(), self._handover.loader):
            if isinstance(loader, DataModuleStreamLoader):
                loader.close()

    def train_dataloader(self) -> Any:
        # `setup` has loaded the data of the first epoch, also where a run goes on from a later one.
        if is_reloading(self.trainer) and self.trainer.current_epoch:  # type: ignore[union-attr]
            self._reload_data()
        self._loaders["newest"] = loader = self._loader("train")
        self._warn_of_unused_datasets()
        if self.window is not None and not any(map(is_stream, self.datasets.values())):
            warnings.warn("window has no effect, as no split is a stream", stacklevel=2)
        if self.trainer is None and self._handover.state:
            loader.load_state_dict(self._handover.state)
        return loader

    def val_dataloader(self) -> Any:
        return [] if self.dataset_of("val") is None else self._loaders_of("val")

    def test_dataloader(self) -> Any:
        return self._loaders_of("test")

    def predict_dataloader(self) -> Any:
        return self._loaders_of("predict")

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"format_version": CHECKPOINT_FORMAT, "batch_size": self.batch_size}
        if self._batch_size != self._stated_batch_size:
            state["batch_size_tuned_from"] = self._stated_batch_size
        if schema := self._known_schema():
            state["schema"] = schema
        loader = self._handover.loader
        loader = self._loaders.get("newest") if loader is None else loader
        return (self._handover.state or {} if loader is None else loader.state_dict()) | state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        task = next(kind.__name__ for kind in type(self).__mro__ if not users_classes(kind))
        loading = self.trainer._checkpoint_connector._loaded_checkpoint if self.trainer else {}  # noqa: SLF001
        state_dict = migrate_state(state_dict, task, loading.get(RUN_KEY))
        for name, value in state_dict.get("options", {}).items():
            setattr(self, name, value)
        self._adopt(state_dict)
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return
        self._handover.state = None
        position = Position.from_state(state_dict.get("position") or Position().as_state())
        if position == Position() or state_dict.get("is_temporary"):  # nothing to continue
            return
        if state_dict.get("batch_size_tuned_from", "untuned") == self._stated_batch_size:
            tuned = state_dict["batch_size"]
            if self._batch_size not in (tuned, self._stated_batch_size):
                message = f"batch_size is {tuned} again, as the run that goes on had set it"
                warnings.warn(message, stacklevel=2)
            self._batch_size = tuned
        # A stream's loader checks for itself, once it knows its rank.
        if not reloads(self.trainer) and not is_stream(self.dataset_of("train")):
            now = self.data_identity() | self.make_plan("train").identity
            refuse_changes(state_dict["data"] | state_dict["plan"], now)
        self._handover.state = state_dict

    def _loader_info(self, split: str) -> dict[str, Any]:
        return {}

    def _known_schema(self) -> Schema | None:
        return vars(self).get("data_schema") or (self.data_schema if self._prepared else None)

    def _adopt(self, state: dict[str, Any]) -> None:
        pass

    def _on_batch(self, loader: Loader, batch: Any) -> None:
        self._loaders["current"] = loader
        self.on_batch_loaded(batch)

    def _training_weights(self) -> Any:
        weights = self._ask(self.sample_weights, "train")
        if (mixed := self._training_mixture()) is None:
            return weights
        if weights is not None:
            raise InputError("a Mixture sets the shares: leave weights and balance_classes unset")
        sizes = self.sizes_of("train")
        return Quotas(*mixed, None if sizes is None else sizes.sum(axis=1))

    def _training_mixture(self) -> tuple[Mixture, np.ndarray] | None:
        """That of indexed training data, with the source of each sample."""
        return mixture_in(self._unwrapped("train"))

    def _loaders_of(self, split: str) -> Any:
        loaders = {name.partition("/")[2]: self._loader(name) for name in self.names_of(split)}
        if list(loaders) == [str(number) for number in range(len(loaders))]:
            return list(loaders.values())
        return loaders.get("", loaders)

    @cached_property
    def _fingerprint(self) -> str | None:
        return fingerprint(self._unwrapped("train"))

    def _collator(self, split: str) -> Callable[[Any], Any]:
        has_own = "collate_fn" in vars(self) or is_users(self, "collate_fn")
        if has_own and not is_users(self, "make_collator") and self.collate_fn:  # type: ignore[attr-defined]
            return sharing_rows(self.collate_fn, self.row_length_of(split_of(split)))  # type: ignore[attr-defined]
        return sharing_rows(
            self.make_collator(split_of(split)), self.row_length_of(split_of(split))
        )

    @cached_property
    def _streams(self) -> dict[str, StreamedSplit]:
        return {}

    def _streamed(self, split: str) -> StreamedSplit:
        dataset = self.dataset_of(split)
        if split not in self._streams or self._streams[split].dataset is not dataset:
            self._streams[split] = StreamedSplit(dataset, split)
        return self._streams[split]

    def _stream_plan(self, split: str) -> StreamPlan:
        self._follow_hparams()
        if split == "train" and (self.balance_classes or self._draws_by_weight()):
            raise InputError(
                "weights and balance_classes need all samples at hand, and a stream has them one "
                "at a time: make a stream of each class or group, and give them to a Mixture"
            )
        plan = self._streamed(split).plan(self, split_of(split), self._collator(split))
        plan.shard = Shard.of_process() if self.trainer is None else shard_of(self.trainer)
        return plan

    def _draws_by_weight(self) -> bool:
        return self.sample_weights(self.head_of("train")) is not None

    def _ask(self, hook: Callable[[Any], Any], split: str) -> Any:
        # Not `head_of` first: it wraps the Datasets, which may need the answer for their schema.
        head = self.head_of(split) if is_stream(self._unwrapped(split)) else None
        return hook(head) if head else super()._ask(hook, split)

    def _loader(self, split: str) -> Loader:
        on_cuda = torch.cuda.is_available()
        if self.trainer is not None:
            on_cuda = self.trainer.strategy.root_device.type == "cuda"
        pin_memory = on_cuda if self.pin_memory is None else self.pin_memory
        context = self.multiprocessing_context if self.num_workers else None
        identity = self.data_identity() if split == "train" else {}
        given = LoaderContext(identity, self._on_batch, self._handover, self._loader_info(split))
        if is_stream(self.dataset_of(split)):
            plan = self._stream_plan(split)
            trip = self._streamed(split).batches_a_trip(plan)
            workers = Workers(self.num_workers > 0, pin_memory, context, trip)
            return DataModuleStreamLoader(plan, workers, given)
        return DataModuleLoader(
            self.dataset_of(split),
            self.make_plan(split),
            given,
            collate_fn=self._collator(split),
            num_workers=self.num_workers,
            pin_memory=pin_memory,
            persistent_workers=self.num_workers > 0,
            multiprocessing_context=context,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_loaders": {},
            "_handover": Handover(self._handover.state),
        }  # running workers do not pickle
