"""`FSDPStrategy` on two CPU ranks. Lightning allows it only on GPUs, so two settings are forced."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import FSDPStrategy
from processes import on_ranks
from torch.distributed.fsdp import FullyShardedDataParallel as Sharded
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from toys import make_trainer

import lightning_collate as lc

PAIRS = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(60)]
TEXTS = [(f"a b {n}" + " c" * (n % 5), f"d {n}") for n in range(40)]


def allow_the_cpu():
    start = Sharded.__init__

    def on_the_cpu(self, *arguments, **options):
        start(self, *arguments, **options | {"device_id": torch.device("cpu")})

    Sharded.__init__ = on_the_cpu
    set_type = Sharded.set_state_dict_type

    def without_offloading(
        module, state_dict_type, state_dict_config=None, optim_state_dict_config=None
    ):
        for config in (state_dict_config, optim_state_dict_config):
            if config is not None:
                config.offload_to_cpu = False
        return set_type(module, state_dict_type, state_dict_config, optim_state_dict_config)

    Sharded.set_state_dict_type = staticmethod(without_offloading)


class OnTheCpu(FSDPStrategy):
    pass


class Watch(Callback):
    def __init__(self):
        self.losses = []

    def on_train_start(self, trainer, model):
        names = {
            id(p): name.replace("_fsdp_wrapped_module.", "") for name, p in model.named_parameters()
        }
        self.groups = [
            (group["weight_decay"], sorted(names[id(p)] for p in group["params"]))
            for group in trainer.optimizers[0].param_groups
        ]

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())
        self.shares_rows = isinstance(batch, dict) and "position_ids" in batch


def train(task, strategy, folder, steps, resume=False):
    torch.manual_seed(0)
    if task == "lm":
        data = lc.LanguageModelDataModule(PAIRS, row_length=32, batch_size=2)
        model = lc.LanguageModel(**data.data_info, hidden_size=16, layers=1, heads=2)
    else:
        data = lc.Seq2SeqDataModule(
            train_dataset=TEXTS,
            val_dataset=[("a", "d"), ("b c", "d")],
            batch_size=4,
            tokenizer="words",
        )
        model = lc.Translator(**data.data_info, hidden_size=16, layers=1, heads=2)
    callbacks = [watch := Watch(), lc.ExactCheckpoint(folder, monitor=None)]
    trainer = make_trainer(
        strategy=strategy, max_steps=steps, callbacks=callbacks, limit_val_batches=1
    )
    trainer.fit(model, data, ckpt_path=folder / "last.ckpt" if resume else None)
    return watch


def _beside_ddp(task, folder):
    allow_the_cpu()
    policy = partial(size_based_auto_wrap_policy, min_num_params=700)
    ddp = train(task, "ddp", folder / "ddp", 5)
    for kind in ("full", "sharded"):
        strategy = partial(OnTheCpu, state_dict_type=kind, auto_wrap_policy=policy)
        whole = train(task, strategy(), folder / f"{kind}-whole", 5)
        assert (whole.groups, whole.shares_rows) == (ddp.groups, ddp.shares_rows)
        assert whole.groups[0][0] > 0 and whole.groups[0][1]
        assert whole.losses == pytest.approx(ddp.losses, rel=1e-4)
        first = train(task, strategy(), folder / kind, 2)
        rest = train(task, strategy(), folder / kind, 5, resume=True)
        assert first.losses + rest.losses == whole.losses


@pytest.mark.parametrize("task", ["lm", "seq2seq"])
def test_it_trains_as_ddp_does_and_resumes_from_full_and_sharded_checkpoints(task, tmp_path):
    on_ranks(2, _beside_ddp, task, tmp_path).succeeded()
