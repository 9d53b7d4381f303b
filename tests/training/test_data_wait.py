"""The wait for data, on a clock that only the test's own steps move."""

import csv
import os

import pytest
from lightning.pytorch.loggers import CSVLogger
from toys import NoisyData, Recorder, make_trainer

import lightning_collate as lc
from lightning_collate.training import loader_metrics


@pytest.mark.parametrize(("loading", "share"), [(3, 0.75), (0.1, 1 / 11)])
def test_the_wait_is_logged_and_a_long_one_gets_advice(
    loading, share, tmp_path, monkeypatch, caplog
):
    times = []
    monkeypatch.setattr(loader_metrics, "perf_counter", lambda: sum(times))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)

    class Slow(NoisyData):
        def make_collator(self, split):
            return lambda samples: times.append(loading) or lc.collate(samples)

    class Model(Recorder):
        def on_before_backward(self, loss):
            times.append(1)

        def on_validation_start(self):
            times.append(1000)

    logger = CSVLogger(tmp_path)
    trainer = make_trainer(max_epochs=2, logger=logger, log_every_n_steps=8, val_check_interval=15)
    trainer.fit(Model(), datamodule=Slow(batch_size=2))

    with open(logger.experiment.metrics_file_path) as file:
        logged = [row["data/wait_share"] for row in csv.DictReader(file)]
    assert [float(value) for value in logged if value] == pytest.approx([share] * 5, rel=0.15)
    lines = [line for line in caplog.messages if "waited" in line]
    expected = "Data: training waited for batches 75% of its time; try num_workers=3"
    assert lines == ([expected] if share > 0.2 else [])


def test_the_advice_fits_the_cores_and_the_data(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert loader_metrics.more_workers(0, processes=2) == ["num_workers=3"]
    assert loader_metrics.more_workers(3, processes=2) == []
    [advice] = lc.DetectionDataModule(num_workers=7).loading_advice()
    assert advice.startswith("store_size")
    assert lc.DetectionDataModule(num_workers=7, store_size=64).loading_advice() == []
