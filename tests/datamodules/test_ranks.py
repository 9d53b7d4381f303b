"""Real gloo processes."""

import json
import os
import subprocess
import sys

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import Callback
from noisy import contents
from processes import ROOT, on_ranks
from toys import NoisyData, Recorder, fit, make_trainer

import lightning_collate as lc


def indices_in(seen, epoch):
    return [index for at, _, indices, _ in seen if at == epoch for index in indices]


def _train_validate_predict():
    early = NoisyData(24, batch_size=4).train_dataloader()  # before any process group
    found = {}
    for name, count, flag in (("on", 24, True), ("off", 24, False), ("few", 1, True)):
        datamodule = NoisyData(count, max_tokens=60)
        found[name] = fit(datamodule, max_epochs=2, use_distributed_sampler=flag).seen
    found["early"] = [(epoch, 0, *contents(batch)) for epoch in range(2) for batch in early]
    for size in (1, 2, 5):
        datamodule = NoisyData(val=5, batch_size=size)
        found[size] = make_trainer().validate(Recorder(), datamodule, verbose=False)[0]
    gather = lc.GatherPredictions()
    make_trainer(callbacks=[gather]).predict(Recorder(), NoisyData(val=7, batch_size=4))
    return found | {"predictions": [row["double"].item() for row in gather.predictions]}


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_share_training_and_count_each_evaluation_sample_once(ranks):
    outcome = on_ranks(ranks, _train_validate_predict).succeeded()
    for name in ("on", "off", "early"):
        assert len({len(found[name]) for found in outcome.results}) == 1
        for epoch in range(2):
            shares = [indices_in(found[name], epoch) for found in outcome.results]
            assert sorted(sum(shares, [])) == list(range(24))
    for found in outcome.results:
        assert len(found["few"]) == 2
        assert found[1] == found[2] == found[5] == {"accuracy": pytest.approx(0.8), "count": 5}
        assert found["predictions"] == list(range(0, 14, 2))
    assert "filler" in outcome.output and "repeated each epoch" in outcome.output


def _leg(folder, number, steps):
    path = folder / f"{number - 1}.ckpt" if number else None
    model, trainer = Recorder(), make_trainer(max_steps=steps, max_epochs=2)
    trainer.fit(model, datamodule=NoisyData(61, batch_size=3), ckpt_path=path)
    trainer.save_checkpoint(folder / f"{number}.ckpt")
    return model.seen, model.validations


@pytest.mark.parametrize("legs", [[(2, 3), (1, 7), (3, -1)], [(1, 1), (3, -1)]])
def test_another_world_size_finishes_the_epoch_with_nothing_lost_or_repeated(tmp_path, legs):
    seen = []
    for number, (ranks, steps) in enumerate(legs):
        results = on_ranks(ranks, _leg, tmp_path, number, steps).succeeded().results
        seen += [batch for batches, _ in results for batch in batches]
    assert sorted(indices_in(seen, 0)) == sorted(indices_in(seen, 1)) == list(range(61))
    assert [validations for _, validations in results] == [2, 2, 2]


def _seed_by_rank():
    fit(NoisyData(seed=int(os.environ["RANK"])), max_epochs=1)


def test_ranks_with_different_seeds_are_refused():
    outcome = on_ranks(2, _seed_by_rank)
    assert 0 not in outcome.codes and "ranks differ in seed" in outcome.output


class WriteSeen(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_end(self, trainer, model):
        (self.folder / f"{trainer.global_rank}.json").write_text(json.dumps(model.seen))


def _spawn(folder):
    datamodule = NoisyData(24, batch_size=5, num_workers=1, multiprocessing_context="fork")
    fit(datamodule, strategy="ddp_spawn", devices=2, max_epochs=1, callbacks=[WriteSeen(folder)])


def test_ddp_spawn(tmp_path):
    on_ranks(1, _spawn, tmp_path).succeeded()
    shares = [indices_in(json.loads(file.read_text()), 0) for file in tmp_path.glob("*.json")]
    assert len(shares) == 2 and sorted(sum(shares, [])) == list(range(24))


def test_two_nodes_under_torchrun_share_one_cache(tmp_path):
    port = find_free_network_port()
    environment = os.environ | {"LIGHTNING_COLLATE_CACHE": str(tmp_path / "cache")}
    nodes = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
            + ["--master-addr=127.0.0.1", f"--master-port={port}", str(ROOT / "train.py")]
            + ["datamodule=rnn", "trainer=ddp", "trainer.devices=1", "trainer.num_nodes=2"]
            + ["trainer.accelerator=cpu", "trainer.max_epochs=2", "model.hidden_size=32"]
            + [f"output_dir={tmp_path / 'run'}"],
            env=environment | {"OMP_NUM_THREADS": "1"},
        )
        for node in range(2)
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test/accuracy"] > 0.4
    assert len(list((tmp_path / "cache/data").glob("*/manifest.json"))) == 1
