"""ExactCheckpoint under a plain Trainer: storage, damage, divergence, signals and shards."""

import os
import signal
import zipfile
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from processes import on_ranks
from stores import s3_bucket
from toys import NoisyData, Recorder, Terminate, make_trainer, under_slurm
from upath import UPath

import lightning_collate as lc
from lightning_collate import ExactCheckpoint
from lightning_collate.training.checkpoint import Divergence
from lightning_collate.training.checkpoint_files import LOCK


class Noisily(Recorder):
    """Its weights depend on each batch and on each step's draws."""

    def __init__(self, diverges_at=None):
        super().__init__()
        del self.weight
        self.layer, self.diverges_at = torch.nn.Linear(8, 8), diverges_at

    def training_step(self, batch, batch_idx):
        loss = self.layer(torch.randn(8) * batch["x"].mean()).square().mean()
        return loss * torch.inf if self.global_step == self.diverges_at else loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.layer.parameters(), 0.01)


def fit(folder, ckpt_path=None, *, model=None, callbacks=(), saving=None, **options):
    torch.manual_seed(0)
    saver = lc.ExactCheckpoint(folder, monitor="accuracy", **saving or {})
    options = {"max_epochs": 2, "enable_checkpointing": True} | options
    trainer = make_trainer(callbacks=[saver, *callbacks], **options)
    trainer.fit(model or Noisily(), NoisyData(batch_size=4), ckpt_path=ckpt_path)
    return trainer


def stored(folder):
    with UPath(f"{folder}/last.ckpt").open("rb") as file:
        return torch.load(file)


def assert_same_weights(one, other, key="state_dict"):
    torch.testing.assert_close(stored(one)[key], stored(other)[key], rtol=0, atol=0)


def damage(file):
    """Overwrites part of a tensor, and leaves the file's structure whole."""
    with zipfile.ZipFile(file) as archive:
        tensors = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    tensor = max(tensors, key=len)
    file.write_bytes(file.read_bytes().replace(tensor, bytes(4) + tensor[4:], 1))


@pytest.fixture
def s3():
    with s3_bucket():
        yield


def _on_remote_storage(tmp_path, url):
    fit(tmp_path)
    fit(url, max_steps=13)
    assert stored(url)["global_step"] == 13

    def half_a_save(checkpoint, file):
        file.write(b"PK half")
        raise OSError("the connection was lost")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(lc.InputError, match="was lost"):
        patch.setattr(torch, "save", half_a_save)
        fit(url, f"{url}/last.ckpt")
    assert stored(url)["global_step"] == 13
    trainer = fit(url, f"{url}/last.ckpt")
    assert_same_weights(tmp_path, url)
    trainer.validate(ckpt_path="best", datamodule=NoisyData(), verbose=False)
    assert sorted(path.name for path in UPath(url).iterdir()) == ["best.ckpt", "last.ckpt"]
    assert os.listdir() == ["output"]
    fit(url, max_steps=1)
    assert (stored(f"{url}/earlier.1")["global_step"], stored(url)["global_step"]) == (20, 1)
    if url.startswith("s3"):
        with pytest.raises(lc.InputError, match="there is no bucket corpsu"):
            fit("s3://corpsu/run", model=(model := Recorder()))
        assert not model.seen and UPath(url).fs.ls("", refresh=True) == ["corpus"]


@pytest.mark.parametrize("protocol", ["memory", "s3"])
def test_a_run_continues_from_remote_storage_and_a_failed_write_loses_nothing(
    tmp_path, protocol, request
):
    if protocol == "s3":
        request.getfixturevalue("s3")
    on_ranks(1, _on_remote_storage, tmp_path, f"{protocol}://corpus/run").succeeded()


def test_the_word_last_starts_a_run_and_then_continues_it(tmp_path):
    fit(tmp_path / "whole")
    fit(tmp_path / "parts", "last", max_steps=3)
    trainer = fit(tmp_path / "parts", "last")
    assert trainer.ckpt_path.endswith("parts/last.ckpt") and not list(tmp_path.glob("*/earlier*"))
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert fit(tmp_path / "parts", max_steps=1).global_step == 1


def test_a_model_checkpoint_keeps_its_top_k_beside_ours(tmp_path):
    theirs = ModelCheckpoint(tmp_path / "top", monitor="accuracy", save_top_k=2)
    fit(tmp_path / "whole")
    fit(tmp_path / "parts", max_steps=3, callbacks=[theirs])
    fit(tmp_path / "parts", "last", callbacks=[theirs])
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert len(list(tmp_path.glob("top/*.ckpt"))) == 2


def _last_in_forked_ranks(folder):
    for steps in (2, 3):
        fit(folder, "last", strategy="ddp_fork", devices=2, max_steps=steps)


def test_the_word_last_reaches_the_ranks_that_lightning_starts(tmp_path):
    assert "Restoring states" in on_ranks(1, _last_in_forked_ranks, tmp_path).succeeded().output
    assert stored(tmp_path)["global_step"] == 3 and not list(tmp_path.glob("earlier*"))


def test_a_folder_that_cannot_be_written_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    model = Recorder()
    with pytest.raises(lc.InputError, match="cannot write"):
        fit(tmp_path / "file/below", model=model)
    assert not model.seen
    with pytest.raises(lc.InputError, match="cannot open nowhere://a"):
        lc.ExactCheckpoint("nowhere://a")


@pytest.mark.parametrize("plugins", [[], [AsyncCheckpointIO()]])
def test_damaged_tensor_bytes_are_refused(tmp_path, plugins):
    fit(tmp_path, max_steps=2)
    damage(tmp_path / "last.ckpt")
    with pytest.raises(lc.InputError, match="last.ckpt is damaged"):
        fit(tmp_path, tmp_path / "last.ckpt", plugins=plugins)


@pytest.mark.parametrize(("every", "kept"), [(None, 10), (3, 12)])
def test_a_loss_that_is_not_finite_ends_the_run_and_keeps_the_last_good_checkpoint(
    tmp_path, every, kept
):
    with pytest.raises(lc.InputError, match=f"not finite.*last.ckpt is from step {kept}"):
        fit(tmp_path, model=Noisily(diverges_at=13), saving={"every_n_steps": every})
    for name in ("last.ckpt", "best.ckpt"):
        assert torch.load(tmp_path / name)["state_dict"]["layer.weight"].isfinite().all()
    trainer = fit(tmp_path, model=Noisily(diverges_at=13), saving={"check_finite": False})
    assert trainer.global_step == 20


def test_a_loss_scaler_may_skip_a_few_steps(tmp_path):
    def scaled():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]

    class Broken(Noisily):
        def training_step(self, *arguments):
            return super().training_step(*arguments) * torch.inf

    assert fit(tmp_path, model=Noisily(diverges_at=3), plugins=scaled()).global_step == 20
    with pytest.raises(lc.InputError, match="not finite"):
        fit(tmp_path, model=Broken(), plugins=scaled(), max_epochs=3)


@pytest.mark.parametrize("batch", [3, 9])
def test_ctrl_c_saves_and_weight_averaging_continues_exactly(tmp_path, caplog, batch):
    def averaging():
        return EMAWeightAveraging(decay=0.5, update_starting_at_epoch=0)

    fit(tmp_path / "whole", callbacks=[averaging()])
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit):
        fit(tmp_path, callbacks=[averaging(), Terminate(0, batch, ["SIGINT"])])
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert f"step {batch + 1}: ckpt_path='{tmp_path}/last.ckpt'" in caplog.text
    fit(tmp_path, tmp_path / "last.ckpt", callbacks=[averaging()])
    for key in ("state_dict", "current_model_state"):
        assert_same_weights(tmp_path, tmp_path / "whole", key)


def _slurm_task(tmp_path, callbacks):
    under_slurm(tmp_path)
    trainer = fit(tmp_path / "run", callbacks=callbacks, devices=2, default_root_dir=tmp_path)
    trainer.validate(trainer.lightning_module, NoisyData(), verbose=False)
    return trainer.lightning_module.layer.weight.tolist()


def test_slurms_signal_to_one_rank_saves_requeues_and_continues_exactly(tmp_path):
    (tmp_path / "whole").mkdir()
    expected = on_ranks(2, _slurm_task, tmp_path / "whole", []).succeeded().results
    stopped = on_ranks(2, _slurm_task, tmp_path, [Terminate(1, 1, ["SIGUSR1"])])
    assert stopped.codes == [143, 143], stopped.output
    assert (tmp_path / "scontrol.calls").read_text() == "requeue 77\n"
    # Were it to start again, it would be signalled again.
    continued = on_ranks(2, _slurm_task, tmp_path, [Terminate(0, 0)])
    assert continued.succeeded().results == expected


class Sharded(Noisily):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])


def _with_shards(tmp_path, distributed):
    def run(folder, *arguments, **options):
        torch.manual_seed(0)
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed)
        trainer = fit(folder, *arguments, model=Sharded(), strategy=strategy, **options)
        return trainer.lightning_module.layer.weight.full_tensor().tolist()

    expected, last = run(tmp_path / "whole"), tmp_path / "run/last.ckpt"
    with pytest.raises(SystemExit):
        run(tmp_path / "run", callbacks=[Terminate(1, 1)])
    assert run(tmp_path / "moved", last) == expected
    assert sorted(os.listdir(tmp_path / "moved")) == [LOCK, "best.ckpt", "last.ckpt"]
    with pytest.raises(lc.InputError, match="cannot write to memory://"):
        run("memory://bucket/run")
    assert run(tmp_path / "moved", tmp_path / "moved/last.ckpt") == expected
    assert not (tmp_path / "moved/earlier.1").exists()
    if torch.distributed.get_rank() == 0:
        damage(last / "__1_0.distcp" if distributed else last)
    torch.distributed.barrier()
    with pytest.raises(lc.InputError, match="is damaged"):
        run(tmp_path / "moved", last)


@pytest.mark.parametrize("distributed", [True, False])
def test_a_sharded_model_continues_exactly(tmp_path, distributed):
    on_ranks(2, _with_shards, tmp_path, distributed).succeeded()


def _logging_over_ranks(tmp_path):
    class Syncing(Noisily):
        def validation_step(self, batch):
            mean, count = batch["index"].float().mean(), len(batch["index"])
            name = self.trainer.state.stage.value
            self.log(name, mean, on_step=False, on_epoch=True, sync_dist=True, batch_size=count)

        def training_step(self, batch, batch_idx):
            self.validation_step(batch)
            return super().training_step(batch, batch_idx)

    saver = lc.ExactCheckpoint(tmp_path, monitor="validate", mode="max")
    trainer = make_trainer(max_epochs=1, callbacks=[saver], enable_progress_bar=True)
    trainer.fit(Syncing(), NoisyData(train=11, val=5, batch_size=4))
    return [float(trainer.callback_metrics[name]) for name in ("train", "validate")]


def test_logs_that_sync_at_the_end_of_an_epoch_are_the_mean_over_uneven_ranks(tmp_path):
    means = on_ranks(2, _logging_over_ranks, tmp_path).succeeded().results
    assert means == [pytest.approx([5, 2])] * 2


@pytest.mark.parametrize("steps", [4, 10])
def test_draws_in_the_transfer_and_epoch_hooks_continue_exactly(tmp_path, steps):
    class Augmenting(Noisily):
        def on_train_epoch_start(self):
            self.layer.bias.data += torch.rand(8)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"x": batch["x"] + torch.rand(())}

    def run(folder, max_steps, path=None):
        torch.manual_seed(0)
        fit(folder, path, model=Augmenting(), max_steps=max_steps, val_check_interval=4)

    run(whole := tmp_path / "whole", 12)
    run(parts := tmp_path / "parts", steps)
    run(parts, 12, parts / "last.ckpt")
    assert_same_weights(whole, parts)


def test_a_folder_on_s3_may_have_brackets_in_its_name():
    with s3_bucket() as system:
        folder = "s3://corpus/sizes=[3,1]"
        for _ in range(2):
            saver = ExactCheckpoint(folder, monitor=None)
            make_trainer(max_steps=2, callbacks=[saver]).fit(Recorder(), NoisyData())
        stored = {name.partition("]/")[2] for name in system.find("corpus")}
        assert stored == {"last.ckpt", "earlier.1/last.ckpt"}


@pytest.mark.parametrize(("precision", "ends"), [("16-mixed", False), ("bf16-mixed", True)])
def test_an_overflow_that_deepspeed_skips_does_not_end_the_run(precision, ends):
    strategy = DeepSpeedStrategy.__new__(DeepSpeedStrategy)  # Its library needs a GPU.
    trainer = SimpleNamespace(strategy=strategy, precision=precision, precision_plugin=None)
    divergence = Divergence()
    for loss in (1.0, torch.inf, 1.0):
        divergence.note(torch.tensor(loss))
    assert divergence.in_losses(trainer) is ends
