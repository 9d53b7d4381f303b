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


def test_each_row_that_is_marked_tested_names_tests_that_exist():
    sources = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    rows = re.findall(r"\| tested \|(.*)", (ROOT / "docs/guarantees.md").read_text())
    assert len(rows) > 10
    for row in rows:
        names = re.findall(r"`(test_\w+)`", row)
        assert names and all(f"def {name}(" in sources for name in names), row
