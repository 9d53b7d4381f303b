"""All use of Lightning's private and undocumented API. tests/test_internals.py pins each."""

from __future__ import annotations

import re
import signal
import weakref
from collections.abc import Callable, Sequence, Sized
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_collate.loading.callers import calling_frames, main_thread_frames
from lightning_collate.migrations import migrate_loader_state

if (
    TYPE_CHECKING
):  # A loader in a loop of the user's must not import Lightning, which takes seconds.
    from lightning.pytorch import Trainer

LIGHTNING = r"(?:lightning\.pytorch|pytorch_lightning)\."
LOOPS_AND_HOOKS = re.compile(LIGHTNING + r"(loops\.(?!fetchers|utilities)|trainer\.call$)")
PROGRESS_KEYS = (
    "epoch_progress",
    "epoch_loop.batch_progress",
    "epoch_loop.val_loop.batch_progress",
)


class Caller(NamedTuple):
    """A running Trainer, and whether one of its loops is calling or a user's hook."""

    trainer: Trainer
    loop: Any

    @property
    def is_loop(self) -> bool:
        return self.loop is not None

    @property
    def is_training(self) -> bool:
        evaluating = ("_EvaluationLoop", "_PredictionLoop")
        return self.is_loop and not any(k.__name__ in evaluating for k in type(self.loop).__mro__)

    def item_in_use(self, recent: Sequence[tuple[int, Any]]) -> Callable[[], Any] | None:
        """Beside a loader with no length Lightning reads a batch ahead. This finds the one in use.

        `recent` will hold the last batch numbers that a training loader gave, and an item for each.
        """
        fetcher = self.trainer.fit_loop._data_fetcher if self.is_training else None
        if fetcher is None or fetcher.length is not None or not hasattr(fetcher, "batches"):
            return None
        held: Any = weakref.proxy(fetcher)
        return lambda: dict(recent).get(held.fetched - len(held.batches) - 1)


def calling_trainer() -> Caller | None:
    """Lightning tells a loader nothing, so the call stack is the only place to look."""
    for module, frame in calling_frames():
        if LOOPS_AND_HOOKS.match(module):
            loop = frame.f_locals.get("self")
            trainer = frame.f_locals.get("trainer") or getattr(loop, "trainer", None)
            if trainer is not None:
                return Caller(trainer, loop)
    return None


def datamodule_awaiting_batch() -> Any:
    """The DataModule whose transfer hooks get the batch now being fetched, next and unchanged."""
    outside = (name for name, _ in calling_frames() if not name.startswith("lightning_collate."))
    is_direct = re.match(LIGHTNING + r"utilities\.combined_loader", next(outside, ""))
    caller = calling_trainer() if is_direct else None
    if caller is None or not caller.is_loop:
        return None
    # Without a length Lightning reads ahead, and it joins the batches of several training loaders.
    fetcher: Any = (caller.trainer.fit_loop if caller.is_training else caller.loop)._data_fetcher
    if fetcher is None:  # The loop is only trying a generator of the user's.
        return None
    combined = fetcher.combined_loader
    is_alone = combined._mode == "sequential" or combined.iterables is combined.flattened[0]
    if not is_alone or fetcher.length is None:
        return None
    # `trainer.datamodule` stays set after a run, even if the next one is given bare loaders.
    return caller.trainer._data_connector._datahook_selector.datamodule  # type: ignore[union-attr]


def is_main_thread_fitting() -> bool:
    names = ((module, frame.f_code.co_qualname) for module, frame in main_thread_frames())
    return any(name == "Trainer.fit" and re.match(LIGHTNING, module) for module, name in names)


def is_fetching() -> bool:
    """Whether Lightning is asking for a batch, and not a wrapper that reads ahead by itself."""
    names = ((module, frame.f_code.co_name) for module, frame in calling_frames())
    fetchers = LIGHTNING + r"loops\.fetchers"
    return any(name == "__next__" and re.match(fetchers, module) for module, name in names)


def is_tuning() -> bool:
    """The Tuner saves a checkpoint, tries other settings, and loads it again."""
    return any(re.match(LIGHTNING + r"tuner\.", module) for module, _ in calling_frames())


def reloads(trainer: Trainer | None) -> bool:
    return bool(getattr(trainer, "reload_dataloaders_every_n_epochs", 0))


def is_reloading(trainer: Trainer | None) -> bool:
    """Whether `reload_dataloaders_every_n_epochs` is asking for the training loader again."""
    asking = (frame.f_code.co_qualname for _, frame in calling_frames())
    return reloads(trainer) and "_FitLoop.setup_data" in asking


def combined_loader(trainer: Trainer) -> Any:
    """Lightning makes one for each `fit` and reload, also around a single training loader."""
    return trainer.fit_loop._combined_loader


def training_iteration(trainer: Trainer) -> Any:
    """An object that is new in each epoch, and stays when a short loader starts again."""
    return combined_loader(trainer)._iterator


def cycles(trainer: Trainer) -> bool:
    return combined_loader(trainer)._mode == "max_size_cycle"


def steps_fetch(trainer: Trainer) -> bool:
    """Whether `training_step` takes `dataloader_iter`, and so any number of batches."""
    return hasattr(trainer.fit_loop._data_fetcher, "iterator_wrapper")


def batch_limit(trainer: Trainer, batches: Sized) -> int:
    limit = trainer.limit_train_batches
    return min(len(batches), limit) if isinstance(limit, int) else int(len(batches) * limit)


def epoch_to_run(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]


def batches_begun(trainer: Trainer) -> int:
    """In the epoch that is about to run. Until it starts, the counter is still the last one's."""
    is_restarting = trainer.fit_loop.restarting and trainer.fit_loop.restarted_mid_epoch
    return batch_progress(trainer).current.ready if is_restarting else 0


def is_ending_epoch(trainer: Trainer, epoch: int) -> bool:
    """Between the hooks of an epoch's last batch and the end of the epoch's own hooks."""
    batches = batch_progress(trainer).current
    return batches.completed == batches.processed and trainer.current_epoch == epoch


def is_between_batches(trainer: Trainer) -> bool:
    """Whether all that follows the last batch has run: its validation, and plateau schedulers."""
    batches, epochs = batch_progress(trainer).current, trainer.fit_loop.epoch_progress.current
    has_left_epoch = epochs.started == epochs.processed  # type: ignore[attr-defined]
    return batches.ready > batches.processed or has_left_epoch


def begin_with_a_batch(trainer: Trainer) -> None:
    """Resumed just after a validation, Lightning would step schedulers and loggers once more."""
    loop: Any = trainer.fit_loop.epoch_loop

    def reset() -> None:
        del loop.reset
        loop.reset()
        loop.restarting = False

    loop.reset = reset


def finish_restarting(trainer: Trainer) -> None:
    """Left set until the epoch ends, this flag makes Lightning skip its plateau schedulers."""
    if not reads_ahead(trainer) or trainer.fit_loop.restarted_mid_epoch:
        trainer.fit_loop._restarting = False


def reads_ahead(trainer: Trainer) -> bool:
    """Whether training takes each batch a step early, as it does from loaders with no length."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    return fetcher.length is None and getattr(fetcher, "prefetch_batches", 1) > 0


def stop_reading_ahead() -> None:
    """If a loader has no length, the fetcher that is calling it would take each batch early."""
    for module, frame in calling_frames():
        if re.match(LIGHTNING + r"loops\.fetchers", module) and "self" in frame.f_locals:
            frame.f_locals["self"].prefetch_batches = 0


def mark_last_batch(trainer: Trainer) -> None:
    """What Lightning would have learnt by reading ahead. It then steps and validates."""
    trainer.fit_loop._data_fetcher.done = True  # type: ignore[union-attr]


def is_resuming(trainer: Trainer) -> bool:
    return bool(_loops_to_load(trainer)) or trainer.fit_loop.is_resuming


def is_resuming_mid_epoch(trainer: Trainer) -> bool:
    if not is_resuming(trainer):
        return False
    _, _, trained, has_ended = _resumed_counters(trainer)
    return trained > 0 and not has_ended


def saved_loader_state(trainer: Trainer, loader: Any) -> dict[str, Any] | None:
    """Lightning hands it over in mid-epoch only, and not at all after some early calls."""
    if not is_resuming(trainer):
        return None
    states = trainer.fit_loop._combined_loader_states_to_load
    if loops := _loops_to_load(trainer):
        states = loops["state_dict"].get("combined_loader", [])
    loaders = [each for each in combined_loader(trainer).flattened if hasattr(each, "state_dict")]
    found = [state for each, state in zip(loaders, states, strict=False) if each is loader]
    if not found or "position" not in found[0]:
        return None
    is_alone = len(combined_loader(trainer).flattened) == 1
    return migrate_loader_state(found[0], is_alone, *_resumed_counters(trainer))


def _resumed_counters(trainer: Trainer) -> tuple[dict[str, int], int, int, bool]:
    """The epoch counters; the batches fetched and trained on; and whether those were the last."""
    loops = _loops_to_load(trainer) or trainer.fit_loop.state_dict()
    epochs, batches = loops["epoch_progress"]["current"], loops[PROGRESS_KEYS[1]]
    ready, trained = batches["current"]["ready"], batches["current"]["processed"]
    return epochs, ready, trained, batches["is_last_batch"] and ready == trained


def batch_progress(trainer: Trainer) -> Any:
    """`.current.ready` and `.current.processed` count this epoch's training batches."""
    return trainer.fit_loop.epoch_loop.batch_progress


def restate_counters(
    trainer: Trainer, epoch: int, batch: int, is_mid_epoch: bool, again: int
) -> bool:
    """Make the Trainer go on at `batch` of `epoch`, where `again` batches come a second time.

    Returns whether the checkpoint is loaded already. It is not if `configure_optimizers` asks for
    `estimated_stepping_batches`, and then the checkpoint itself is edited.
    """
    loop, waiting, before = trainer.fit_loop, _loops_to_load(trainer), trainer.current_epoch
    counters = dict(zip(PROGRESS_KEYS, attrgetter(*PROGRESS_KEYS)(loop), strict=True))
    state = waiting or {key: counter.state_dict() for key, counter in counters.items()}
    begun = epoch + is_mid_epoch
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    state["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    batches = state["epoch_loop.batch_progress"]
    # Of several loaders, the first has taken `again` off.
    again = again if batches["current"]["processed"] != batch else 0
    _set_counters(batches, total=batches["total"]["processed"] - again, current=batch)
    _set_counters(state["epoch_loop.val_loop.batch_progress"], total=0, current=0)
    if waiting:
        return False
    for key, counter in counters.items():
        counter.load_state_dict(state[key])
    loop.restarting = True  # its setter works out from the counters whether that is so
    if reloads(trainer) and epoch != before:
        _reload_at_epoch_start(trainer)
    return True


def weigh_logs_exactly(trainer: Trainer) -> None:
    """`log(sync_dist=True)` averages the ranks' sample counts as integers, and ours are uneven.

    11 samples on 2 ranks would count as 5 each, and an accuracy of 1.0 would come out as 1.1.
    """
    training = trainer.fit_loop.epoch_loop
    loops: list[Any] = [training, training.val_loop, trainer.validate_loop, trainer.test_loop]
    for results in (loop._results for loop in loops):
        results._get_cache = partial(_with_a_float_count, type(results)._get_cache)


def _with_a_float_count(get_cache: Callable[[Any, bool], Any], logged: Any, on_step: bool) -> Any:
    if not on_step and hasattr(logged, "cumulated_batch_size"):
        logged.cumulated_batch_size = logged.cumulated_batch_size.to(logged.value.dtype)
    return get_cache(logged, on_step)


def logged_now(trainer: Trainer) -> dict[str, Any]:
    """What the running loop has logged in this epoch: each name, with its tensor or its Metric."""
    results: Any = trainer._results
    return {
        name: logged.value
        for logged in results.values()
        if not logged.has_reset
        for name in results._forked_name(logged, on_step=False)
    }


def take_sigterm(trainer: Trainer) -> bool:
    """Whether Lightning's handler has noted a SIGTERM. Left to it, the run would exit with 0."""
    connector = trainer._signal_connector
    received, connector.received_sigterm = connector.received_sigterm, False
    return received


def slurm_requeuer(trainer: Trainer) -> dict[int, Any]:
    """The signal on which this Trainer saves `hpc_ckpt_N.ckpt` and requeues, and its handler."""
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    cluster = trainer._accelerator_connector.cluster_environment
    if not (
        isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal
    ):
        return {}
    handler = signal.getsignal(cluster.requeue_signal)
    # Lightning leaves the signal alone if the program has a handler of its own.
    is_lightnings = type(handler).__name__ == "_HandlersCompose"
    return {cluster.requeue_signal: handler} if is_lightnings else {}


def keep_weights_in_memory(trainer: Trainer) -> None:
    """Under SLURM, a call with no `ckpt_path` would load an `hpc_ckpt_N.ckpt` if there is one."""
    trainer._checkpoint_connector._ckpt_path = None
    trainer._checkpoint_connector._user_managed = True


def is_asked_for_last() -> bool:
    """Whether this run was started with `ckpt_path="last"`, also in a spawned process."""
    starts = ("_call_and_handle_interrupt", "_wrapping_function")
    return any(
        isinstance(argument, str) and argument == "last"
        for module, frame in calling_frames()
        if frame.f_code.co_name in starts and re.match(LIGHTNING, module)
        for argument in frame.f_locals["args"]
    )


def load_if_none_is_given(trainer: Trainer, path: str) -> None:
    """Lightning looks for "last" before any hook, and asks only its own callbacks."""
    connector: Any = trainer._checkpoint_connector

    def restore(given: Any = None, *more: Any) -> None:
        del connector._restore_modules_and_callbacks
        connector._restore_modules_and_callbacks(given or path, *more)

    connector._restore_modules_and_callbacks = restore


def _reload_at_epoch_start(trainer: Trainer) -> None:
    """The loaders were made for the epoch that Lightning thought it was in."""
    loop: Any = trainer.fit_loop

    def reset() -> None:
        del loop.reset
        loop.reset()
        loop._last_train_dl_reload_epoch = float("-inf")

    loop.reset = reset


def loaded_checkpoint(trainer: Trainer | None) -> dict[str, Any]:
    """The checkpoint that the Trainer is loading. It is empty at any other time."""
    return trainer._checkpoint_connector._loaded_checkpoint if trainer else {}


def checkpoint_for_cli() -> dict[str, Any]:
    """The checkpoint to evaluate, while LightningCLI makes its classes. It is empty otherwise."""
    from lightning.fabric.utilities.cloud_io import _load

    for _, frame in calling_frames():
        if frame.f_code.co_qualname == "LightningCLI.instantiate_classes":
            cli = frame.f_locals["self"]
            is_evaluating = cli.subcommand in ("validate", "test", "predict")
            path = cli.config[cli.subcommand].get("ckpt_path") if is_evaluating else None
            if path and path not in ("best", "last"):
                return _load(str(path), map_location="meta", weights_only=True)
    return {}


def _loops_to_load(trainer: Trainer) -> dict[str, Any]:
    return loaded_checkpoint(trainer).get("loops", {}).get("fit_loop", {})


def _set_counters(progress: dict[str, Any], total: int, current: int) -> None:
    progress["total"] = dict.fromkeys(progress["total"], total)
    progress["current"] = dict.fromkeys(progress["current"], current)
    progress["is_last_batch"] = False
