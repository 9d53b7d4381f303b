"""A training step must not wait for the device. On the meta device, any wait is an error."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_collate as lc

META = torch.device("meta")
TASKS = {
    "rnn": (lc.RNNDataModule, lc.RNNClassifier, {"hidden_size": 8}),
    "transformer": (lc.Seq2SeqDataModule, lc.Translator, {"hidden_size": 16}),
    "gru": (lc.Seq2SeqDataModule, lc.Translator, {"hidden_size": 16, "architecture": "gru"}),
    "lm": (lc.LanguageModelDataModule, lc.LanguageModel, {"hidden_size": 16}),
    "mixup": (lc.MixUpDataModule, lc.ImageClassifier, {"width": 4}),
}


class NoBlockingCopies(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.ops.aten._to_copy.default and kwargs.get("device") == META:
            assert args[0].is_meta or kwargs.get("non_blocking"), "this copy waits for the device"
        return function(*args, **kwargs)


@pytest.mark.parametrize("task", TASKS)
def test_a_training_step_reads_nothing_from_the_device(task, monkeypatch):
    if task == "lm":
        pytest.importorskip("transformers", "5", reason="transformers 4 cannot run on meta")
    data_kind, model_kind, options = TASKS[task]
    datamodule = data_kind(batch_size=4)
    model, logged = model_kind(**datamodule.data_info, **options).to(META), []
    monkeypatch.setattr(model, "log", lambda *_, **settings: logged.append(settings))
    monkeypatch.setattr(model_kind, "_batch_info", property(lambda _: datamodule.batch_info))
    monkeypatch.setattr(datamodule, "on_batch_loaded", lambda batch: None)
    batch = next(iter(datamodule.train_dataloader()))
    with NoBlockingCopies():
        model.training_step(datamodule.transfer_batch_to_device(batch, META, 0)).backward()
    # A bar reads what is logged at each step.
    assert logged and not any(each.get("prog_bar") and each.get("on_step", True) for each in logged)
