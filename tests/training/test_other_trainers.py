"""The recipes of docs/other-trainers.md, as they stand there, on two ranks."""

import os

import pytest
import torch
from processes import ROOT, on_ranks
from test_docs import python_in

import lightning_collate as lc


class StopError(Exception):
    pass


class Model(torch.nn.Module):
    def __init__(self, stop_after=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen, self.stop_after = [], stop_after

    def forward(self, input_ids, labels):
        if len(self.seen) == self.stop_after:
            raise StopError
        self.seen.append((input_ids[:, 0] - 1).tolist())
        return {"loss": (self.weight * input_ids[:, 0] / 80 - labels).square().mean()}


def stopped_and_resumed(train, steps):
    """In the second epoch. `train(model, name, resume)` saves after each step."""
    whole, first, second = Model(), Model(stop_after=steps + 2), Model()
    train(whole, "whole", False)
    with pytest.raises(StopError):
        train(first, "broken", False)
    torch.distributed.barrier()
    train(second, "broken", True)
    assert first.seen + second.seen == whole.seen and torch.equal(second.weight, whole.weight)
    return [sum(whole.seen[epoch * steps :][:steps], []) for epoch in range(3)]


def _both_recipes():
    os.environ["ACCELERATE_USE_CPU"] = "true"
    page = {}
    exec(python_in(ROOT / "docs/other-trainers.md"), page)
    from transformers import TrainingArguments

    def with_accelerate(model, name, resume):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        page["train_with_accelerate"](model, optimizer, name, resume)

    def with_transformers(model, name, resume):
        options = {"save_steps": 1, "use_cpu": True, "disable_tqdm": True, "report_to": "none"}
        arguments = TrainingArguments(f"hf-{name}", num_train_epochs=3, **options)
        page["PlannedTrainer"](model, arguments).train(resume_from_checkpoint=resume or None)

    def without_the_hook(model, name, resume):
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(page["PlannedTrainer"], "get_resumed_dataloader")
            with_transformers(model, f"plain-{name}", resume)

    accelerator = page["Accelerator"]()
    steps = len(page["make_loader"]())
    plan = lc.BatchPlan(page["lengths"], max_tokens=40)
    bare = torch.utils.data.DataLoader(page["rows"], batch_sampler=plan, collate_fn=lc.collate)
    accelerator.even_batches = False
    for loader in (page["make_loader"](), bare):
        with pytest.raises(lc.InputError, match=r"Leave the loader out of prepare\(\)"):
            next(iter(accelerator.prepare(loader)))
    return [
        stopped_and_resumed(train, steps)
        for train in (with_accelerate, with_transformers, without_the_hook)
    ]


def test_two_ranks_see_every_sample_once_and_resume_exactly():
    pytest.importorskip("torch", "2.10", reason="it cannot load to accelerate's device, cpu:0")
    first, second = on_ranks(2, _both_recipes).succeeded().results
    for own, other in zip(sum(first, []), sum(second, []), strict=True):
        assert sorted(own + other) == list(range(80))
