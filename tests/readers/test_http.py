"""Servers that compress, refuse, drop and stall. One policy retries and times out for all reads."""

import json

import pytest
from stores import flaky_server
from streamed import ids_of, streaming, web_dataset, write_tars

import lightning_collate as lc
from lightning_collate import files


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(files, "TIMEOUT_SECONDS", 0.5)
    rows = ({"text": f"word{n} here", "label": n % 2} for n in range(400))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with flaky_server(tmp_path) as served:
        yield served


def rows_at(url, folder, **options):
    held_out = {"val_fraction": 0, "test_fraction": 0}
    data = lc.RNNDataModule(f"{url}/a.jsonl", cache_dir=folder / "cache", **held_out, **options)
    return sum(len(labels) for _, labels in data.train_dataloader())


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "faults", [["gzip"] * 99, ["drop", "drop"], ["stall", "stall"], [503, 429]], ids=lambda f: f[0]
)
def test_every_row_comes(site, tmp_path, faults, streams):
    url, pending = site
    pending += faults
    assert rows_at(url, tmp_path, streaming=streams) == 400


@pytest.mark.parametrize("streams", [False, True])
def test_a_refusal_is_named_and_not_tried_again(site, tmp_path, streams):
    url, pending = site
    pending += [403, 403]
    with pytest.raises(lc.InputError, match="403") as raised:
        rows_at(url, tmp_path, streaming=streams)
    assert "does not exist" not in str(raised.value) and pending == [403]


@pytest.mark.filterwarnings("ignore")
def test_a_stall_under_webdataset_times_out(site, tmp_path):
    url, pending = site
    write_tars(tmp_path, 20, 1)
    loader = streaming(web_dataset([f"{url}/part-0.tar"])).train_dataloader()
    pending.append("stall")
    assert sorted(ids_of(loader)) == list(range(20)) and not pending
    pending += ["stall"] * 9
    with pytest.raises(lc.InputError, match="part-0.tar"):
        list(loader)
