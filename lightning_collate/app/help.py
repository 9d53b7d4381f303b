"""`--help`, with each key described where it is defined: in a docstring, or in `train.yaml`.

Docstrings are read from the source, since importing a class would import torch.
"""

import ast
import io
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from lightning_collate.config_folder import CONFIG_FOLDER

PACKAGE = Path(__file__).parents[1]
HEADING = "Keys (key=value), for the options on this command line\n"
KEY_LINE = re.compile(r"( *)(\w+):.*?(?:  # (.*))?$")
ARGUMENT = re.compile(r"^    (\w+): (.*(?:\n     .+)*)", re.MULTILINE)
COLUMN, WIDTH = 34, 120


@contextmanager
def described_help() -> Iterator[None]:
    """Adds the descriptions to what Hydra prints."""
    try:
        with redirect_stdout(printed := io.StringIO()):
            yield
    finally:
        usage, heading, keys = printed.getvalue().partition(HEADING)
        print(usage + heading + "\n".join(_described(keys)))


def _described(keys: str) -> Iterator[str]:
    ours = _keyed_lines((CONFIG_FOLDER / "train.yaml").read_text())
    descriptions = {key: comment for _, key, comment in ours if comment}
    for group, options in (yaml.safe_load(keys) or {}).items():
        if group in ("datamodule", "model") and isinstance(options, dict):
            arguments = _arguments_of(str(options.get("_target_")), options)
            descriptions |= {f"{group}.{name}": text for name, text in arguments.items()}
    descriptions["trainer"] = "The arguments of Lightning's Trainer. Add any other with a +."
    for line, key, _ in _keyed_lines(keys):
        if text := descriptions.get(key):
            start, indent = f"{line:<{COLUMN}}  # ", f"{'':<{COLUMN}}  # "
            line = textwrap.fill(text, WIDTH, initial_indent=start, subsequent_indent=indent)
        yield line


def _keyed_lines(text: str) -> Iterator[tuple[str, str, str | None]]:
    """Each line of YAML, with its dotted key and its comment."""
    path: list[str] = []
    for line in text.splitlines():
        if found := KEY_LINE.match(line):
            path[len(found[1]) // 2 :] = [found[2]]
        yield line, ".".join(path) if found else "", found[3] if found else None


def _arguments_of(target: str, options: dict[str, Any]) -> dict[str, str]:
    """The `Args:` of one of our classes, of its bases, and of the collator that it names.

    A task of the user's own, known by its `path`, has those of every task.
    """
    module, _, name = target.rpartition(".")
    if module != PACKAGE.name:
        name = "TaskDataModule" if "path" in options else ""
    stub = ast.parse((PACKAGE / "__init__.pyi").read_text())
    arguments: dict[str, str] = {}
    for docstring in _docstrings(stub, name, stub):
        for option, text in ARGUMENT.findall(docstring.partition("Args:")[2].split("\n\n")[0]):
            arguments.setdefault(option, " ".join(text.split()))
    return arguments


def _docstrings(module: ast.Module, name: str, stub: ast.Module) -> Iterator[str]:
    """Of the class that `module` defines or imports as `name`, and then of its bases."""
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name == name:
            yield (docstring := ast.get_docstring(node) or "")
            for base in node.bases:
                yield from _docstrings(module, ast.unparse(base), stub)
            for collator in re.findall(r"those of `(\w+Collator)`", docstring):
                yield from _docstrings(stub, collator, stub)
        elif isinstance(node, ast.ImportFrom) and any(each.name == name for each in node.names):
            parts = (node.module or "").split(".")
            if parts == [PACKAGE.name]:
                yield from _docstrings(stub, name, stub)
            elif node.level or parts.pop(0) == PACKAGE.name:
                source = PACKAGE.joinpath(*parts).with_suffix(".py").read_text(encoding="utf-8")
                yield from _docstrings(ast.parse(source), name, stub)
