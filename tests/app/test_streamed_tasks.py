"""`datamodule.streaming=true` through the command line."""

import gzip
import json

import pytest
import torch
from processes import cli
from stores import s3_bucket

import lightning_collate as lc

ROWS = [
    {"question": f"{n}+{n}" + "?" * (n % 9), "answer": str(2 * n), "label": "ab"[n % 2]}
    for n in range(150)
]
STREAMED = ["datamodule.streaming=true", "datamodule.head_rows=40", "logger=none"]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def read(file):
    return json.loads(file.read_text())


def test_two_ranks_on_s3_stopped_by_sigterm_end_with_the_unbroken_runs_weights(tmp_path):
    run = ["datamodule=lm", *STREAMED, f"datamodule.cache_dir={tmp_path}/cache"]
    run += ['datamodule.path={sources:{a:"s3://corpus/a-*",b:"s3://corpus/b"},weights:[3,1]}']
    run += ["datamodule.row_length=24", "datamodule.batch_size=2", "datamodule.max_vocab_size=260"]
    run += ["datamodule.steps_per_epoch=7", "datamodule.window=16", "datamodule.num_workers=1"]
    run += ["model.hidden_size=8", "model.layers=1", "model.heads=1", "model.max_new_tokens=1"]
    run += ["model.warmup_steps=1", "trainer.max_epochs=2"]
    with s3_bucket() as store:
        for n in range(4):
            store.pipe(f"corpus/a-{n}.jsonl.gz", gzip.compress(lines(ROWS[n::4])))
        store.pipe("corpus/b/0.jsonl", lines({"text": f"tale {n}"} for n in range(30)))
        shown = cli(*run, f"output_dir={tmp_path}/whole", ranks=2).succeeded().output
        run += [f"output_dir={tmp_path}/broken", "ckpt_path=last"]
        terminate = "+trainer.callbacks=[{_target_:toys.Terminate,epoch:1,batch:2}]"
        assert cli(*run, terminate, ranks=2).codes == [143, 143]
        stopped = torch.load(tmp_path / "broken/checkpoints/last.ckpt", weights_only=True)
        resumed = cli(*run, ranks=2).succeeded().output
    whole, broken = (
        torch.load(tmp_path / name / "checkpoints/last.ckpt", weights_only=True)
        for name in ("whole", "broken")
    )
    assert (stopped["global_step"], broken["global_step"]) == (10, 14)
    torch.testing.assert_close(whole["state_dict"], broken["state_dict"], rtol=0, atol=0)
    assert read(tmp_path / "whole/metrics.json") == read(tmp_path / "broken/metrics.json")
    assert [folder.name for folder in (tmp_path / "cache").iterdir()] == ["named"]  # and no data
    assert shown.count("checks see no more") == 1 and "row(s) left out, as their input" in shown
    shares = [[s for s in out.splitlines() if "Mixture:" in s][-1] for out in (shown, resumed)]
    assert shares[0] == shares[1]


def test_a_streamed_classifier_is_inspected_trained_for_one_pass_tested_and_predicts(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(lines(ROWS))
    run = ["datamodule=rnn", *STREAMED, f"datamodule.path={tmp_path}/a.jsonl"]
    run += ["model.hidden_size=8", "trainer.max_epochs=1", f"output_dir={tmp_path}"]
    cli(*run, "mode=inspect", "datamodule.steps_per_epoch=5").succeeded()
    facts = read(tmp_path / "inspect.json")
    assert (facts["stream"]["about_rows"], sum(facts["samples"].values())) == (150, 40)
    cli(*run).succeeded()
    best = tmp_path / "checkpoints/best.ckpt"
    cli("mode=test", f"ckpt_path={best}", f"output_dir={tmp_path}/t").succeeded()
    assert read(tmp_path / "t/metrics.json") == pytest.approx(read(tmp_path / "metrics.json"))
    assert lc.predict(best, ["1+1?"], accelerator="cpu")[0] in "ab"
    (tmp_path / "a.jsonl").write_bytes(lines(ROWS + ROWS[-1:]))  # beyond the head
    assert (
        "cannot continue this run: the shards of the train split" in cli(*run, "resume=true").output
    )
