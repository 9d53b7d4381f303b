"""DDP, `fully_shard`, tensor parallelism and a mesh of both, on gloo."""

import copy
import os

import pytest
import torch
import twins
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from processes import on_ranks
from torch import nn
from torchmetrics import MeanMetric
from toys import Terminate, make_trainer
from twins import Toy, ours

import lightning_collate as lc
from lightning_collate.training.link import current_batch_info


class Syncing(LightningModule):
    """Every evaluation step talks to the other ranks, in each way that Lightning offers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
        self.mean = MeanMetric(dist_sync_on_step=True)
        self.seen, self.outputs, self.indices = [], [], []

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        mesh = self.device_mesh
        if mesh is None or type(self.layers[0].weight) is not nn.Parameter:
            return
        if mesh["tensor_parallel"].size() > 1:
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.layers, mesh["tensor_parallel"], plan)
        if mesh["data_parallel"].size() > 1:
            fully_shard(self.layers, mesh=mesh["data_parallel"])

    def forward(self, batch):
        return self.layers(batch["x"][:, :1].expand(-1, 2).contiguous())[:, 0] * 1

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["index"].tolist(), torch.rand(()).item()))
        return self(batch).square().mean()

    def validation_step(self, batch):
        self(batch)
        self.all_gather(torch.ones(1))
        self.log("step", 1.0, on_step=True, sync_dist=True, batch_size=1)
        info = current_batch_info(self.trainer)
        self.mean(batch["index"].float(), float(not info.is_filler))
        self.outputs.append(batch["index"] * 2)
        self.indices += info.indices

    def on_validation_epoch_end(self):
        self.gathered = lc.gather_in_order(torch.cat(self.outputs), self.indices).tolist()
        self.score = self.mean.compute().item()
        self.mean.reset()
        self.outputs, self.indices = [], []

    def predict_step(self, batch):
        self(batch)
        return batch["index"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def _under(mesh, folder):
    def trainer(**options):
        strategy = "ddp" if mesh is None else ModelParallelStrategy(*mesh)
        return make_trainer(strategy=strategy, **options)

    found = {}
    for route, data in {
        "datamodule": lambda: [twins.datamodule(24, val=7)],
        "loaders": lambda: [ours(24), ours(1, training=False)],  # one sample needs a filler
    }.items():
        model, saver = Syncing(), lc.ExactCheckpoint(folder / route, monitor=None)
        trainer(max_epochs=2, callbacks=[saver]).fit(model, *data())
        found[route] = model.seen, model.gathered, model.score
    gather = lc.GatherPredictions()
    trainer(callbacks=[gather]).predict(Syncing(), twins.datamodule(val=7))

    stopped, resumed, saver = (
        Syncing(),
        Syncing(),
        lc.ExactCheckpoint(folder / "stopped", monitor=None),
    )
    trainer(max_steps=3, callbacks=[saver]).fit(stopped, twins.datamodule(24))
    again = trainer(max_epochs=2, callbacks=[lc.ExactCheckpoint(folder / "stopped", monitor=None)])
    again.fit(resumed, twins.datamodule(24), ckpt_path=folder / "stopped/last.ckpt")
    assert stopped.seen + resumed.seen == found["datamodule"][0]
    return found, [int(index) for index in gather.predictions]


MESHES = {"ddp": None, "fully_shard": (2, 1), "tensor_parallel": (1, 2), "2x2": (2, 2)}


@pytest.mark.parametrize("name", MESHES)
def test_each_sample_counts_once_and_peers_share_batches_and_seeds(name, tmp_path):
    shards, peers = MESHES[name] or (2, 1)
    results = on_ranks(shards * peers, _under, MESHES[name], tmp_path).succeeded().results
    for route, count in (("datamodule", 7), ("loaders", 1)):
        streams = [found[route][0] for found, _ in results]
        assert all(stream == streams[rank - rank % peers] for rank, stream in enumerate(streams))
        for epoch in range(2):
            own = [n for s in streams[::peers] for at, batch, _ in s if at == epoch for n in batch]
            assert sorted(own) == list(range(24))
        for found, _ in results:
            assert found[route][1:] == (list(range(0, 2 * count, 2)), (count - 1) / 2)
    assert all(predicted == list(range(7)) for _, predicted in results)


def _leg(folder, resumes, combined, **flags):
    model, saver = Toy(), lc.ExactCheckpoint(folder, monitor="loss")
    callbacks = [saver, *([] if resumes else [Terminate(0, 2)])]
    loaders = (
        {"a": ours(60), "b": twins.datamodule(12).train_dataloader()} if combined else ours(60)
    )
    path = folder / "last.ckpt" if resumes else None
    trainer = make_trainer(max_epochs=1, callbacks=callbacks, **flags)
    try:
        trainer.fit(model, loaders, ours(4, training=False), ckpt_path=path)
    except SystemExit as stop:
        assert stop.code == 143
    return [
        n for _, _, batches in model.seen for n in batches[0]
    ], "score" in trainer.callback_metrics


def _limited_leg(folder, resumes):
    return _leg(folder, resumes, False, limit_train_batches=8)


def test_loaders_given_directly_lose_nothing_to_sigterm(tmp_path):
    first = on_ranks(2, _leg, tmp_path, False, True).succeeded().results
    refused = on_ranks(1, _leg, tmp_path, True, True)
    assert "several loaders cannot go on with another number of ranks" in refused.output
    second = on_ranks(2, _leg, tmp_path, True, True).succeeded().results
    assert sorted(n for seen, _ in first + second for n in seen) == list(range(60))


def test_fewer_ranks_under_a_batch_limit_still_validate(tmp_path):
    first = on_ranks(2, _limited_leg, tmp_path, False).succeeded().results
    [(seen, validated)] = on_ranks(1, _limited_leg, tmp_path, True).succeeded().results
    everything = seen + [n for own, _ in first for n in own]
    assert validated and len(seen) == 5 * 3 and len(set(everything)) == len(everything)


class Scaled(Toy):
    """Its loss is the mean over each sample's tokens, and it notes the gradient of each step."""

    def __init__(self):
        super().__init__()
        self.window, self.steps = [], []

    def token_loss(self, batch):
        x = batch["x"][batch["x"] > 0][:, None]
        return (self.head(self.backbone(x)) - 3 * x).square().mean()

    def training_step(self, batch, batch_idx):
        self.window += batch["index"].tolist()
        return self.token_loss(batch) * current_batch_info(self.trainer).loss_scale

    def on_before_optimizer_step(self, optimizer):
        shares = [self.window]
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(shares := [None, None], self.window)
        whole = Scaled()
        whole.load_state_dict(copy.deepcopy(self.state_dict()))
        whole.token_loss(lc.collate([ROWS[n] for share in shares for n in share])).backward()
        gradients = [[p.grad for p in each.parameters()] for each in (self, whole)]
        torch.testing.assert_close(*gradients)
        self.steps.append(len(self.window))
        self.window = []


ROWS = [{"index": n, "x": lc.pad([(n + 1) / 50] * (1 + 7 * n % 11))} for n in range(50)]


def _scale_losses():
    def length(row):
        return len(row["x"].obj)

    for flags in (
        {},
        {"accumulate_grad_batches": 3},
        {"accumulate_grad_batches": 3, "limit_train_batches": 5},
    ):
        options = {"batch_size": 4, "group": False, "sizes": length, "loss_counts": length}
        model, trainer = Scaled(), make_trainer(max_epochs=2, **flags)
        trainer.fit(model, lc.CollateDataModule.from_datasets(ROWS, **options))
        assert len(model.steps) == trainer.global_step > 2
        assert not flags or trainer.num_training_batches % 3, "the last window should be short"


@pytest.mark.parametrize("ranks", [1, 2])
def test_loss_scale_gives_the_gradient_of_one_large_batch(ranks):
    on_ranks(ranks, _scale_losses).succeeded()


def test_loss_scale_in_a_loop_of_ones_own():
    lengths = twins.sizes(ROWS)
    plan = lc.BatchPlan(lengths, batch_size=4, group=False, loss_counts=lengths)
    loader = lc.PlannedLoader(ROWS, plan, accumulate_grad_batches=4)
    found = [(int((batch["x"] > 0).sum()), loader.batch_info.loss_scale) for batch in loader]
    for start in range(0, len(found), 4):
        tokens, scales = zip(*found[start : start + 4], strict=True)
        assert scales == pytest.approx([4 * count / sum(tokens) for count in tokens])


def _with_a_stated_rank():
    plan = twins.plan(12, rank=1 - int(os.environ["RANK"]), world_size=2)
    make_trainer(max_epochs=1).fit(Toy(), lc.PlannedLoader(twins.samples(12), plan))


def test_a_plan_with_another_rank_than_the_trainers_is_refused():
    assert "leave rank and world_size out" in on_ranks(2, _with_a_stated_rank).output
