"""MkDocs hooks that add pages: the API reference, and the files outside docs/ that pages link to.

A link such as `../examples/events` works on GitHub as it is. On the site it leads to a page that
shows those files.
"""

import ast
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[2]
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+?)/?(?:#[^)]*)?\)")
LANGUAGES = {".py": "python", ".yaml": "yaml", ".md": "markdown", ".toml": "toml", ".sh": "sh"}
TITLES = {
    "core": "Collating",
    "datamodules": "DataModules",
    "loading": "Plans and loaders",
    "models": "Models",
    "training": "Training, predicting and errors",
}
PAGE_OF_LAYER = {layer: layer for layer in TITLES} | {
    "readers": "datamodules",
    "storage": "datamodules",
}


def reference_pages() -> dict[str, str]:
    """The Markdown of each page. Every name in the package's stub is on the page of its layer."""
    pages = {page: f"# {title}\n" for page, title in TITLES.items()}
    stub = ast.parse((ROOT / "lightning_collate/__init__.pyi").read_text())
    for line in stub.body:
        page = PAGE_OF_LAYER.get(line.module.split(".")[0], "training")
        for exported in line.names:
            pages[page] += f"\n::: lightning_collate.{exported.name}\n"
            if exported.name in ("CollateDataModule", "TaskDataModule"):  # their bases hold hooks
                pages[page] += "    options: {inherited_members: true}\n"
    return {f"api/{page}.md": text for page, text in pages.items()}


def source_page(target: str) -> str:
    path = ROOT / target
    files = sorted(f for f in path.rglob("*") if f.suffix in LANGUAGES) if path.is_dir() else [path]
    blocks = [
        f'````{LANGUAGES.get(file.suffix, "text")} title="{file.relative_to(ROOT).as_posix()}"\n'
        f"{file.read_text()}````"
        for file in files
    ]
    return "\n\n".join([f"# `{target}`", *blocks])


def on_files(files: Files, config: Any) -> Files:
    pages = files.documentation_pages()
    linked = {target for page in pages for target in OUTSIDE_LINK.findall(page.content_string)}
    for name, text in reference_pages().items():
        files.append(File.generated(config, name, content=text))
    for target in sorted(linked):
        name, text = f"source/{target}.md", source_page(target)
        files.append(
            File.generated(config, name, content=text, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.generated_by:
        return markdown
    return OUTSIDE_LINK.sub(r"](source/\1.md)", markdown)
