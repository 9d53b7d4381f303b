import os
import re
import runpy

import pytest
from processes import ROOT, cli, on_ranks

import lightning_collate as lc

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def python_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def _run(page, folder):
    os.chdir(folder)
    exec(compile(python_in(page), str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page)], ids=lambda p: p.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    if "runs/a/" in python_in(page):
        run = ["datamodule=rnn", "trainer.max_epochs=3", "model.hidden_size=32"]
        cli(*run, f"output_dir={tmp_path}/runs/a").succeeded()
    on_ranks(1, _run, page, tmp_path).succeeded()


def test_links_lead_somewhere_and_the_readme_lists_every_page_and_example():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    readme = (ROOT / "README.md").read_text()
    listed = [*ROOT.glob("docs/*.md"), *ROOT.glob("examples/[!_]*")]
    assert all(f"({path.relative_to(ROOT)}" in readme for path in listed)


def test_the_reference_has_every_exported_name_once():
    pages = runpy.run_path(ROOT / "docs/build/pages.py")["reference_pages"]()
    documented = re.findall(r"^::: lightning_collate\.(\w+)$", "".join(pages.values()), re.M)
    assert sorted(documented) == sorted(lc.__all__)
    assert all(f"- {page}" in (ROOT / "mkdocs.yml").read_text() for page in pages)


def test_every_exported_name_has_an_example():
    assert [name for name in lc.__all__ if ">>> " not in getattr(lc, name).__doc__] == []


def test_the_manuals_t5_recipe_adds_the_prefix_and_gives_a_loss(tmp_path, monkeypatch):
    import transformers

    (tmp_path / "pairs.tsv").write_text("".join(f"go {n}\tva {n}\n" for n in range(30)))
    monkeypatch.chdir(tmp_path)
    [code] = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/tasks.md").read_text(), re.M | re.S)
    config = transformers.T5Config(
        d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    t5 = transformers.T5ForConditionalGeneration(config)
    monkeypatch.setattr(transformers.AutoModelForSeq2SeqLM, "from_pretrained", lambda _: t5)
    names = {"transformers": transformers, "Seq2SeqDataModule": lc.Seq2SeqDataModule}
    exec(code.replace('tokenizer="google-t5/t5-small"', 'tokenizer="bpe"'), names)
    assert names["loss"].isfinite()
    assert names["datamodule"].decode(names["x"])[0].startswith("translate English to French: go")
