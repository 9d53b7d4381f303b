"""The base of every DataModule: Lightning's hooks, the user's hooks, and the data they load."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import ismethod
from operator import length_hint
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import attrs
import numpy as np
import torch
from attrs import field
from lightning.pytorch import LightningDataModule

from lightning_collate.core.rows import RowLength
from lightning_collate.core.walk import collate
from lightning_collate.datamodules.data import (
    SPLITS,
    LoadedData,
    is_view_of,
    mixture_in,
    named_datasets,
    require_datasets,
    same_view_of,
    split_of,
    with_held_out,
)
from lightning_collate.datamodules.options import (
    BATCHES,
    NOTHING,
    Affects,
    BatchOptions,
    SplitOptions,
    defaults_of,
    effects_of_options,
    options_from,
)
from lightning_collate.datamodules.sample_values import Column, Option, StreamedSamples, read_values
from lightning_collate.datamodules.sizes import sharing_rows
from lightning_collate.datamodules.splits import (
    Batching,
    IndexedSplit,
    Split,
    StreamSplit,
    random_plan,
)
from lightning_collate.datamodules.subclassing import our_class, overrides, with_options
from lightning_collate.errors import InputError
from lightning_collate.loading.identity import UNSHOWN, refuse_changes
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.plan.batch_plan import DEFAULT_RANDOMNESS, BatchPlan
from lightning_collate.loading.steps import BatchInfo, Position
from lightning_collate.loading.streams.libraries import is_stream
from lightning_collate.migrations import CHECKPOINT_FORMAT, RUN_KEY, migrate_state
from lightning_collate.storage.prepared import PreparedData, Schema
from lightning_collate.training.global_batch import set_accumulation
from lightning_collate.training.lightning_internals import is_reloading, loaded_checkpoint, reloads
from lightning_collate.training.link import (
    Handover,
    LoaderContext,
    has_batch_norm,
    note_batch_norm,
    shard_of,
)
from lightning_collate.training.loader_metrics import more_workers, report_wait
from lightning_collate.training.stream_loader import DataModuleStreamLoader

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DATASET_ATTRIBUTES = {f"{split}_dataset": split for split in SPLITS}
# A saved hyperparameter with another option's name, such as `window`, may mean something else.
HPARAMS = (
    "batch_size",
    "global_batch_size",
    "max_tokens",
    "num_workers",
    "pin_memory",
    "group",
    "randomness",
)


class _FromDatasetsClass:
    """`from_datasets` is a class, so that `help()` and editors show all of its options."""

    def __get__(self, instance: Any, owner: type) -> "type[_FromDatasets]":
        def refuse(*_: Any, **__: Any) -> None:
            raise InputError(f"call CollateDataModule.from_datasets, or {owner.__name__} directly")

        return _FromDatasets if owner is CollateDataModule else refuse  # type: ignore[return-value]


@with_options
class CollateDataModule(LightningDataModule):
    """Exact batches for any data: grouped by size, sharded over ranks, and resumable.

    A subclass overrides `load_datasets`, or sets `self.train_dataset` in `setup`. Its other hooks
    are optional. `CollateDataModule.from_datasets(train_dataset, ...)` needs no subclass. Of an
    IterableDataset, `sample_sizes` and `sample_loss_counts` get one list of samples at a time.

    Args:
        batch_size: Rows a batch and rank. Without `max_tokens`, the default is 32 or the task's.
        global_batch_size: The samples of an optimiser step, over all ranks. They are a random draw,
            cut by size into micro-batches of `batch_size` on average at most. We set the Trainer's
            accumulation and weigh each micro-batch, so the run is the same on any devices.
        max_tokens: Bounds a batch's rows times the sum of its padded widths.
        cost: `summed` makes `max_tokens` bound the sum of the sizes, for chained and packed fields.
        row_length: Let samples share rows of this length: one number, or one for each side.
            `collate` and a `Collator` then lay their padded fields so; any other collator must.
        oversized: A sample over `max_tokens` or `row_length` goes `alone`, or we `drop` it from
            training, or it is an `error`.
        group: Batch samples of similar size together. By default training does so only with
            `max_tokens`, `row_length` or sizes of your own, and never for a model with BatchNorm.
        randomness: Over how many batches the order by size is blurred.
        drop_last: Train on full batches alone. With a fixed width, or rows, they have one shape.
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
        keep_together: What a split that we make never parts. `similar`, the default, is equal
            inputs, texts that differ by punctuation, and Roboflow's copies of a photo. `equal` is
            equal inputs alone, and of ready Datasets those in a list of tuples.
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

    default_batch_size: ClassVar[int] = 32
    _has_users_sizes: ClassVar[bool] = True  # A task finds sizes unasked.
    from_datasets = _FromDatasetsClass()
    train_dataset = val_dataset = test_dataset = predict_dataset = None

    _batch_size: int | None = field(default=None, alias="batch_size", metadata=BATCHES)
    global_batch_size: int | None = field(default=None, metadata=BATCHES)
    max_tokens: int | None = field(default=None, metadata=BATCHES)
    cost: Literal["padded", "summed"] = field(default="padded", metadata=BATCHES)
    row_length: int | Sequence[int] | None = field(default=None, metadata=BATCHES)
    oversized: Literal["alone", "drop", "error"] = field(default="alone", metadata=BATCHES)
    group: bool | None = field(default=None, metadata=BATCHES)
    randomness: float = field(default=DEFAULT_RANDOMNESS, metadata=BATCHES)
    drop_last: bool = field(default=False, metadata=BATCHES)
    largest_first: bool = field(default=False, metadata=BATCHES)
    pad_multiple: int = field(default=1, metadata=BATCHES)
    pad_widths: Sequence[int] | None = field(default=None, metadata=BATCHES)
    balance_classes: bool = field(default=False, metadata=BATCHES)
    steps_per_epoch: int | None = field(default=None, metadata=BATCHES)
    window: int | None = field(default=None, metadata=BATCHES)
    seed: int | None = field(default=None, metadata=BATCHES)
    split_seed: int = 0
    val_fraction: float | None = None
    test_fraction: float | None = None
    folds: int | None = None
    fold: int | None = None
    keep_together: Literal["similar", "equal"] | None = None
    num_workers: int = field(default=0, metadata=NOTHING)
    pin_memory: bool | None = field(default=None, metadata=NOTHING)
    multiprocessing_context: str | None = field(default=None, metadata=NOTHING)

    _data: LoadedData | None = field(default=None, init=False)
    _splits: dict[str, Split] | None = field(default=None, init=False)
    # Views of our own Datasets that a subclass has set, such as a Subset. Each replaces its split.
    _views: dict[str, Split] = field(factory=dict, init=False)
    _has_called_setup: bool = field(default=False, init=False)
    _seen_hparams: dict[str, Any] = field(factory=dict, init=False)
    _stated_batch_size: int | None = field(default=None, init=False)
    _stored_options: dict[str, Any] = field(factory=dict, init=False)
    _held_out: Mapping[str, np.ndarray] = field(factory=dict, init=False)
    _stored_plan: dict[str, Any] | None = field(default=None, init=False)
    _handover: Handover = field(factory=Handover, init=False)
    _newest_loader: Any = field(default=None, init=False)
    _current_loader: Any = field(default=None, init=False)

    def __attrs_pre_init__(self) -> None:
        LightningDataModule.__init__(self)

    def __attrs_post_init__(self) -> None:
        self._stated_batch_size = self._batch_size
        self._check_options()

    # The hooks that a subclass may override.

    def load_datasets(self) -> Mapping[str, Any]:
        """Map any of train, val, test and predict to a Dataset. Every rank must load the same."""
        if datasets := self._assigned_datasets():
            return datasets
        raise NotImplementedError(
            f"{type(self).__name__} must override load_datasets(), or set self.train_dataset"
        )

    def wrap_dataset(self, dataset: Any, split: str) -> Any:
        """The Dataset that a loader reads. Augment here: the splits have been made by now."""
        return dataset

    def sample_labels(self, dataset: Any, split: str) -> Any:
        """Classes `(N,)`, for `balance_classes` and for stratifying the splits that we make."""
        return None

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

    def row_length_of(self, split: str) -> RowLength | None:
        """The length of the rows that this split's samples share, or `None` if they are padded."""
        return self.row_length

    def plan_options(self, split: str, sizes: Any) -> dict[str, Any]:
        """The keyword arguments of a split's `BatchPlan`, given its sizes or `None`."""
        options = self._batch_options()
        if sizes is None and options.rounds_widths:
            warnings.warn(
                "pad_multiple and pad_widths round the samples' sizes, and these samples have "
                "none, so they have no effect. To pad so, write pad(x, multiple=...).",
                stacklevel=2,
            )
        arguments = options.plan_arguments(split) | {"row_length": self.row_length_of(split)}
        if split == "train" and options.group is None:
            stored = (self._stored_plan or {}).get("group")
            arguments["group"] = self._groups_by_default() if stored is None else stored
            if options.global_batch_size and arguments["group"]:
                arguments["group"] = None  # The same, but a far outlier may then be alone.
        return arguments

    def data_identity(self) -> dict[str, Any]:
        """Plain values, by name, that must be unchanged for a run to resume."""
        return {"the training data": f"{UNSHOWN}{self._split('train').digest}"}

    def loading_advice(self) -> list[str]:
        """The options to name if training has waited long for its batches."""
        return more_workers(self.num_workers, self.trainer.num_devices if self.trainer else 1)

    def data_facts(self) -> dict[str, Any]:
        """Entries to add to the `inspect.json` of an inspection. It prints those in `shown`."""
        return {}

    def draw_samples(self, figure: "Figure") -> None:
        """Draw `inspect.png`. By default it shows the lengths, and a batch's padding."""
        from lightning_collate.datamodules.padding_picture import draw_lengths

        draw_lengths(
            figure, self.make_plan("train"), random_plan(self.make_plan("train", group=False))
        )

    # What a user may read.

    @property
    def batch_size(self) -> int | None:
        """Rows a batch and rank; `None` where `max_tokens` alone cuts the batches."""
        is_unset = self._batch_size is None and self.max_tokens is None
        return self.default_batch_size if is_unset else self._batch_size

    @batch_size.setter
    def batch_size(self, rows: int | None) -> None:
        if rows is not None and self.batch_size is None:
            raise InputError("these batches are cut by max_tokens: tune that, not batch_size")
        self._batch_size = rows

    @property
    def batch_info(self) -> BatchInfo | None:
        """The current batch's dataset `indices`, whether it `is_filler`, and its `loss_scale`."""
        return None if self._current_loader is None else self._current_loader.batch_info

    @property
    def datasets(self) -> dict[str, Any]:
        """Split name to its Dataset, with the splits that were made."""
        return {name: split.dataset for name, split in self._own_splits().items()}

    @property
    def splits(self) -> dict[str, Split]:
        """Split name to what its loader is made of: its `dataset`, and the `raw` one within."""
        return self._own_splits() | self._views

    @property
    def prepared_data(self) -> PreparedData | None:
        """The cached data of a task; `None` for Datasets that are used as they are."""
        return None

    @property
    def data_schema(self) -> Schema | None:
        """What a task's training data fixes, such as its classes. Checkpoints keep it."""
        return None

    def labels_of(self, split: str) -> Any:
        """The classes of a split's samples or a stream's head, from `sample_labels`."""
        return self._split(split).values(lambda whole: self.sample_labels(whole, split_of(split)))

    def sizes_of(self, split: str) -> Any:
        """The lengths of a split's samples or a stream's head; `None` if nothing needs them."""
        return self._split(split).sizes(self._batching(split))

    def make_plan(self, split: str, **changes: Any) -> BatchPlan:
        """The plan of a split's loader, or of a stream's head. `changes` replace its arguments."""
        batching = self._batching(split)
        return self._split(split).plan(batching, **changes)

    # Lightning's hooks.

    def setup(self, stage: str | None = None) -> None:
        if self._setup_may_set_datasets or self._awaits_checkpoint:
            return
        is_open = stage == "fit" and self.group is None and self._implies_grouping()
        if is_open and not self._groups_by_default():
            note_batch_norm()
        # Planning now settles oversized samples at the start, not at the first validation.
        wanted = {"fit": ("train", "val"), "validate": ("val",)}.get(str(stage), (stage,))
        for name in self.splits:
            if stage is None or split_of(name) in wanted:
                batching = self._batching(name)
                plan = self._split(name).loader_plan(batching)
                # Here already, since a strategy may read the accumulation before it has loaders.
                if self.trainer and isinstance(plan, BatchPlan) and plan.global_batch_size:
                    set_accumulation(self.trainer, plan)

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            report_wait(self.trainer, self.loading_advice)
        for loader in (self._handover.loader, self._newest_loader, self._current_loader):
            if isinstance(loader, DataModuleStreamLoader):
                loader.close()

    def train_dataloader(self) -> Any:
        # `setup` has loaded the data of the first epoch, also where a run goes on from a later one.
        if is_reloading(self.trainer) and self.trainer.current_epoch:  # type: ignore[union-attr]
            self._load_again()
        self._newest_loader = loader = self._loader("train")
        if self.window and not any(isinstance(s, StreamSplit) for s in self.splits.values()):
            warnings.warn("window has no effect, as no split is a stream", stacklevel=2)
        if self.trainer is None and self._handover.state:
            loader.load_state_dict(self._handover.state)
        return loader

    def val_dataloader(self) -> Any:
        return self._loaders("val") if "val" in map(split_of, self.splits) else []

    def test_dataloader(self) -> Any:
        return self._loaders("test")

    def predict_dataloader(self) -> Any:
        return self._loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        loader = self._newest_loader if self._handover.loader is None else self._handover.loader
        state = dict(self._handover.state or {}) if loader is None else loader.state_dict()
        state |= {"format_version": CHECKPOINT_FORMAT, "batch_size": self.batch_size}
        if self._stored_options:
            state["options"] = self._stored_options
        if reloads(self.trainer) and self._data is not None:
            ids = self._data.held_out.items()
            state["held_out"] = {name: torch.tensor(each.view(np.int64)) for name, each in ids}
        if self._batch_size != self._stated_batch_size:
            state["batch_size_tuned_from"] = self._stated_batch_size
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        run = loaded_checkpoint(self.trainer).get(RUN_KEY) if self.trainer else None
        state = migrate_state(state_dict, our_class(type(self)).__name__, run)
        self._take_options(state.get("options", {}))
        if held_out := state.get("held_out"):  # The data may have grown since it was first split.
            self._held_out = {s: ids.cpu().numpy().view(np.uint64) for s, ids in held_out.items()}
            self._encode_again()
        if self.trainer is not None and self.trainer.state.fn != "fit":
            self._take_schema(state)
            return
        self._handover.state = None
        position = Position.from_state(state.get("position") or Position().as_state())
        has_begun = position != Position() and not state.get("is_temporary")
        # Data that is loaded anew for each epoch may differ, so its loader checks for itself.
        is_checked = has_begun and not reloads(self.trainer)
        if is_checked:
            refuse_changes(state["data"], self.data_identity())
        self._take_schema(state)
        if has_begun:
            self._take_tuned_batch_size(state)
            self._handover.state, self._stored_plan = state, state.get("plan")
        if is_checked:
            batching = self._batching("train")
            refuse_changes(state["plan"], self._split("train").loader_plan(batching).identity)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainer" and type(value).__module__.startswith("pytorch_lightning."):
            raise InputError(
                "our DataModules and callbacks are those of the `lightning` package: import the "
                "Trainer and LightningModule from lightning.pytorch, or give pytorch_lightning's "
                "Trainer datamodule.train_dataloader()"
            )
        is_loaded = getattr(self, "_data", None) is not None
        if is_loaded and not name.startswith("_") and name not in DATASET_ATTRIBUTES:
            self._require_changeable(name, value)
        super().__setattr__(name, value)
        if is_loaded and name in DATASET_ATTRIBUTES:
            self._follow_assignment(DATASET_ATTRIBUTES[name], value)

    def __getstate__(self) -> dict[str, Any]:
        # Running workers do not pickle.
        loaders = {"_newest_loader": None, "_current_loader": None}
        return self.__dict__ | loaders | {"_handover": Handover(self._handover.state)}

    # The options.

    def _check_options(self) -> None:
        """Raise `InputError` for a wrong option. The constructor calls it last."""
        self._batch_options()
        self._split_options()

    def _batch_options(self) -> BatchOptions:
        rows = self.batch_size  # a subclass's attribute of that name hides our default
        if rows is None and self.max_tokens is None:
            rows = self.default_batch_size
        return options_from(BatchOptions, self, batch_size=rows)

    def _groups_by_default(self) -> bool:
        """Whether training batches hold samples of one size, where `group` does not say."""
        if self.row_length_of("train") is not None:  # Packed rows are random all the same.
            return True
        model = self.trainer.lightning_module if self.trainer else None
        return self._implies_grouping() and not has_batch_norm(model)

    def _implies_grouping(self) -> bool:
        is_asked = self.max_tokens or self.global_batch_size or overrides(self, "sample_sizes")
        return bool(is_asked or self._has_users_sizes)

    def _split_options(self) -> SplitOptions:
        return options_from(SplitOptions, self)

    def _require_changeable(self, name: str, value: Any) -> None:
        if effects_of_options(type(self)).get(name) is not Affects.DATA:
            return
        if value is not (before := getattr(self, name)) and str(value) != str(before):
            raise InputError(
                f"{name} cannot be changed once the data is loaded: make a new DataModule with it"
            )

    def _follow_hparams(self) -> None:
        """People, and Lightning's Tuner, set `hparams` and expect the next loader to follow."""
        for option in attrs.fields(type(self)):  # type: ignore[arg-type]
            name = option.alias
            if not (option.init and name in self.hparams):
                continue
            if name not in self._seen_hparams:
                is_unset = name in HPARAMS and getattr(self, option.name) is option.default
                initial = self.hparams_initial.get(name, option.default)
                self._seen_hparams[name] = option.default if is_unset else initial
            value = self.hparams[name]
            if isinstance(value, str | int | float | None) and value != self._seen_hparams[name]:
                setattr(self, name, value)
                self._seen_hparams[name] = value

    def _take_options(self, options: Mapping[str, Any]) -> None:
        """Those that a migration gives replace today's defaults, so a run goes on as it began."""
        defaults = defaults_of(type(self))
        self._stored_options = options = {k: v for k, v in options.items() if k in defaults}
        changed = {k: v for k, v in options.items() if v != getattr(self, k) == defaults[k]}
        for name, value in changed.items():
            object.__setattr__(self, name, value)
        if any(effects_of_options(type(self))[name] is Affects.DATA for name in changed):
            self._encode_again()

    def _take_tuned_batch_size(self, state: dict[str, Any]) -> None:
        if state.get("batch_size_tuned_from", "untuned") != self._stated_batch_size:
            return
        tuned = state["batch_size"]
        if self._batch_size not in (tuned, self._stated_batch_size):
            message = f"batch_size is {tuned} again, as the run that goes on had set it"
            warnings.warn(message, stacklevel=2)
        self._batch_size = tuned

    def _take_schema(self, state: dict[str, Any]) -> None:
        """Only a task has one."""

    # From the user's Datasets to `LoadedData`.

    def _load(self) -> LoadedData:
        if self._data is None:
            self._call_users_setup()
        if self._data is None:  # that `setup` may have loaded it
            datasets = named_datasets(self.load_datasets())
            require_datasets(datasets)
            self._data = self._loaded_data(datasets)
        return self._data

    def _loaded_data(self, datasets: dict[str, Any]) -> LoadedData:
        return with_held_out(datasets, self._split_options(), self.sample_labels, self._held_out)

    def _unload(self) -> None:
        self._data, self._splits, self._views = None, None, {}

    def _unload_changed_data(self) -> None:
        self._unload()

    def _encode_again(self) -> None:
        """Load the same samples anew. What a subclass has selected of them stays selected."""
        if not self._views:
            self._unload()
            return
        old, views = self.datasets, self._views
        self._unload()
        for split in views:  # or they would be taken for the data
            setattr(self, f"{split}_dataset", None)
        new = self.datasets
        for split, view in views.items():
            setattr(self, f"{split}_dataset", same_view_of(view.dataset, old, new))

    def _load_again(self) -> None:
        """For `reload_dataloaders_every_n_epochs`: the data may have grown or changed."""
        if self._views:
            views = self._views.values()
            self._views = {v.name: self._new_split(v.name, v.raw, v.dataset) for v in views}
            return
        self._held_out = self._load().held_out
        self._unload_changed_data()

    def _assigned_datasets(self) -> dict[str, Any]:
        found = {split: getattr(self, name) for name, split in DATASET_ATTRIBUTES.items()}
        return {split: d for split, d in found.items() if d is not None and not ismethod(d)}

    def _follow_assignment(self, split: str, dataset: Any) -> None:
        own = self._splits or {}
        if is_view_of(dataset, {name: each.dataset for name, each in own.items()}):
            is_same = split in own and dataset is own[split].dataset
            self._views[split] = own[split] if is_same else self._new_split(split, dataset, dataset)
        elif not overrides(self, "load_datasets"):
            self._unload_changed_data()

    @property
    def _setup_may_set_datasets(self) -> bool:
        return overrides(self, "setup") and not overrides(self, "load_datasets")

    @property
    def _awaits_checkpoint(self) -> bool:
        """A Trainer that only evaluates loads its checkpoint, with the schema, after `setup`."""
        if self.trainer is None or self._data is not None:
            return False
        return self.trainer.state.status == "running" and self.trainer.state.fn != "fit"

    def _call_users_setup(self) -> None:
        """A model is built from the data's classes before a Trainer has called `setup`."""
        if self._has_called_setup or not self._setup_may_set_datasets:
            return
        if "train" in self._assigned_datasets():
            return
        self._has_called_setup = True
        try:
            if self.trainer is None:
                self.prepare_data()
            self.setup("fit")
        except AttributeError as error:
            if self.trainer is not None or error.obj is not None or error.name is None:
                raise  # else it needs `self.trainer`, and the Trainer will call it

    # From `LoadedData` to splits and their loaders.

    def _own_splits(self) -> dict[str, Split]:
        data = self._load()
        if self._splits is None:
            self._splits = {
                name: self._new_split(name, raw, self.wrap_dataset(raw, split_of(name)))
                for name, raw in data.datasets.items()
            }
        return self._splits

    def _new_split(self, name: str, raw: Any, dataset: Any) -> Split:
        if is_stream(dataset):
            return StreamSplit(name, raw, dataset)
        return IndexedSplit(name, raw, dataset, self._sources_of(raw) if name == "train" else None)

    def _sources_of(self, training: Any) -> tuple[Mixture, np.ndarray] | None:
        """The mixture of an indexed training Dataset, and the source of each sample."""
        return mixture_in(training)

    def _split(self, name: str) -> Split:
        splits = self.splits
        if name not in splits:
            raise InputError(f"there are no {name} samples; the splits are {list(splits)}")
        return splits[name]

    def _batching(self, name: str) -> Batching:
        self._follow_hparams()
        split, options = self._split(name), self._batch_options()
        row_length = self.row_length_of(split.kind)
        collator = getattr(self, "collate_fn", None)
        if collator is None or overrides(self, "make_collator"):
            collator = self.make_collator(split.kind)
        on_cuda, shard = torch.cuda.is_available(), None
        if self.trainer is not None:
            on_cuda, shard = (
                self.trainer.strategy.root_device.type == "cuda",
                shard_of(self.trainer),
            )
        return Batching(
            options,
            self._without_trainer() if isinstance(split, StreamSplit) else self,
            partial(self.plan_options, split.kind),
            sharing_rows(collator, row_length),
            row_length,
            shard,
            on_cuda if options.pin_memory is None else options.pin_memory,
            self._stored_plan if name == "train" else None,
        )

    def _without_trainer(self) -> Any:
        """A copy for workers: one that is spawned would otherwise get the whole model."""
        hooks = copy.copy(self)
        hooks.trainer = None
        return hooks

    def _loader(self, name: str) -> Any:
        batching = self._batching(name)
        identity = self.data_identity() if name == "train" else {}
        context = LoaderContext(identity, self._on_batch, self._handover, self._loader_info(name))
        return self._split(name).loader(batching, context)

    def _loaders(self, split: str) -> Any:
        """One loader; or for several sets a dict of them, or a list if they were given as one."""
        names = [name for name in self.splits if split_of(name) == split] or [split]
        loaders = {name.partition("/")[2]: self._loader(name) for name in names}
        if list(loaders) == [str(number) for number in range(len(loaders))]:
            return list(loaders.values())
        return loaders.get("", loaders)

    def _loader_info(self, split: str) -> dict[str, Any]:
        """What our models need to know of a split, and find on its loader."""
        return {}

    def _on_batch(self, loader: Any, batch: Any) -> None:
        self._current_loader = loader
        self.on_batch_loaded(batch)


def _are_columns(given: Any) -> bool:
    if not isinstance(given, list | tuple) or not 0 < len(given) < 10:
        return False
    return all(callable(each) or isinstance(each, str | int) for each in given)


def take_options(datamodule: CollateDataModule, options: Mapping[str, Any]) -> None:
    """Give it a stored run's options before it reads any data, for which no state is needed."""
    datamodule._take_options(options)  # noqa: SLF001


# Lightning files a DataModule's state under the name of its class, so the name must stay.
@with_options
class _FromDatasets(CollateDataModule):
    """A `CollateDataModule` of ready Datasets, with no subclass. It takes that class's options.

    Args:
        train_dataset: Anything with `__len__` and `__getitem__`; or a stream: an IterableDataset,
            also of Hugging Face `datasets`, litData or WebDataset. So are the other three.
        collate_fn: A list of samples -> a batch.
        length_fn: The same as a function given as `sizes`.
        sizes: Each sample's length, which turns grouping on. This and the next three are a column
            (a key, attribute or position) or a function of the sample. A Hugging Face column is
            read through Arrow. A column of sequences gives their lengths. For several sides, give
            a list of columns, or a function that returns a tuple. An array holds the values of
            the training samples themselves, and a dict an array for each split.
        labels: Each sample's class, for `balance_classes` and to stratify the splits.
        weights: Draw training samples with replacement, in proportion to these.
        loss_counts: The units that a sample adds to the loss, for `batch_info.loss_scale`. A
            column of sequences gives their entries other than -100.

    >>> from lightning_collate import pad
    >>> datamodule = CollateDataModule.from_datasets([pad([1, 2]), pad([3])], max_tokens=4)
    >>> [tuple(batch.shape) for batch in datamodule.train_dataloader()]
    [(2, 2)]
    """

    train_dataset: Any = field(default=None, kw_only=False)
    val_dataset: Any = field(default=None, kw_only=False)
    test_dataset: Any = field(default=None, kw_only=False)
    predict_dataset: Any = field(default=None, kw_only=False)
    collate_fn: Callable[[Any], Any] = collate
    length_fn: Callable[[Any], Any] | None = None
    sizes: Column | Sequence[Column] | None = None
    labels: Column | None = None
    weights: Column | None = None
    loss_counts: Column | None = None

    _values: dict[Any, Any] = field(factory=dict, init=False)

    def _check_options(self) -> None:
        super()._check_options()
        if self.length_fn is not None and self.sizes is not None:
            raise InputError("give sizes or length_fn, not both")
        if self.weights is not None and self.balance_classes:
            raise InputError("give weights or balance_classes, not both")
        if self.balance_classes and self.labels is None:
            raise InputError("balance_classes needs classes: pass labels=")
        for option in ("sizes", "labels", "weights", "loss_counts"):
            column = getattr(self, option)
            is_column = column is None or callable(column) or isinstance(column, str | int)
            if not (
                is_column
                or self._given_values(column) is not None
                or option == "sizes"
                and _are_columns(column)
            ):
                raise InputError(
                    f"{option} must name a column, be a function of the sample, or hold a value "
                    "for each training sample"
                )

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        return self.collate_fn

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        column = self.length_fn or self.sizes
        if (given := self._given_values(column)) is not None:
            return next((values for owner, values in given if owner is dataset), None)
        return None if column is None else read_values(dataset, column, "sizes", self.collate_fn)

    def _given_values(self, column: Any) -> list[tuple[Any, np.ndarray]] | None:
        """Each Dataset with its values, if `column` holds them and does not name where they are."""
        if not isinstance(column, Mapping):
            if isinstance(column, str) or not hasattr(column, "__len__"):
                return None
            # `[0, 1]` names two positions in the sample.
            if _are_columns(column) and not 4 <= len(column) == length_hint(self.train_dataset):
                return None
            column = {"train": column}
        datasets = named_datasets(self._assigned_datasets())
        for split, values in column.items():
            if len(values) != len(datasets.get(split, ())):
                raise InputError(
                    f"{len(values)} values for {len(datasets.get(split, ()))} {split} samples"
                )
        return [(datasets[split], np.asarray(values)) for split, values in column.items()]

    def sample_labels(self, dataset: Any, split: str) -> Any:
        return None if split == "predict" else self._read(dataset, self.labels, "labels")

    def sample_weights(self, dataset: Any) -> Any:
        weights = self._read(dataset, self.weights, "weights")
        return super().sample_weights(dataset) if weights is None else weights

    def sample_loss_counts(self, dataset: Any, split: str) -> Any:
        return self._read(dataset, self.loss_counts, "loss_counts")

    def _read(self, dataset: Any, column: Any, option: Option) -> Any:
        """Once for each Dataset, or again if it has grown: every plan asks."""
        if (given := self._given_values(column)) is not None:
            return next((values for owner, values in given if owner is dataset), None)
        if isinstance(dataset, StreamedSamples):
            return None if column is None else read_values(dataset, column, option)
        key = id(dataset), len(dataset), option
        if column is not None and key not in self._values:
            self._values[key] = read_values(dataset, column, option, self.collate_fn)
        return self._values.get(key)
