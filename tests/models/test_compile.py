"""`torch.compile` makes a few graphs for each model, however many shapes the batches have."""

import pytest
import torch
from processes import on_ranks
from toys import make_trainer

import lightning_collate as lc

TASKS = {
    "rnn": (lc.RNNDataModule, lc.RNNClassifier, {"hidden_size": 8}),
    "seq2seq": (lc.Seq2SeqDataModule, lc.Translator, {"hidden_size": 16, "layers": 1}),
    "lm": (lc.LanguageModelDataModule, lc.LanguageModel, {"hidden_size": 16, "layers": 1}),
    "mixup": (lc.MixUpDataModule, lc.ImageClassifier, {"width": 4}),
}


def graphs_after(task, *steps):
    """How many graphs there are after each of so many steps."""
    data_kind, model_kind, options = TASKS[task]
    data, graphs, counts = data_kind(batch_size=3), [], []
    torch._dynamo.config.fail_on_recompile_limit_hit = True

    def count(graph, _):
        graphs.append(graph)
        return graph.forward

    model = torch.compile(model_kind(**data.data_info, **options), backend=count)
    trainer = make_trainer(limit_val_batches=0)
    for trainer.fit_loop.epoch_loop.max_steps in steps:
        trainer.fit(model, data)
        counts.append(len(graphs))
    return counts


@pytest.mark.parametrize("task", TASKS)
def test_more_steps_make_no_more_graphs(task):
    [(early, late)] = on_ranks(1, graphs_after, task, 6, 20).succeeded().results
    assert 0 < early == late <= 8
