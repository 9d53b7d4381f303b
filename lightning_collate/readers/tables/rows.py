"""Read a table's chosen columns: inputs, labels, and each row's split, group and id."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lightning_collate.errors import InputError
from lightning_collate.readers.records import (
    Columns,
    Dropped,
    Label,
    LabelledText,
    Notes,
    ReadOptions,
)
from lightning_collate.readers.refusals import Ambiguous
from lightning_collate.readers.tables.names import FLAGS
from lightning_collate.readers.tables.row_facts import facts_for
from lightning_collate.readers.tables.table import Rows, Table, cell_text

ROLE_NAMES = {"text_column": "text", "image_column": "images", "label_column": "labels"}
PART_SEPARATOR = "\n\n"  # between the cells of an input that has several columns
FEWEST_ROWS = 20  # with fewer, it may be chance that none has two labels
PRINTED_LIST = re.compile(r"""\[.*\]|[({](['"\d].*)?[)}]""", re.DOTALL)  # also a tuple or a set


def read_rows(
    table: Table, roles: dict[str, int], options: ReadOptions, notes: Notes, *, ids: bool = False
) -> Rows:
    """A value for each of `roles`, which maps an option to its column, and the row's place.

    An option that lists several columns gives their joined texts, or the labels that they flag.
    The place holds the row's split and group or, with `ids`, its id.
    """
    parts = {role: _columns_of(table, role, column, options) for role, column in roles.items()}
    told = (
        f"{ROLE_NAMES.get(r, r)} from {' and '.join(map(table.describe, c))}"
        for r, c in parts.items()
    )
    notes.tell(f"{table.name}: {', '.join(told)}")
    wanted = [c for columns in parts.values() for c in columns]
    if len(set(wanted)) < len(wanted):
        raise InputError(f"{table.name}: one column cannot be both the input and the answer")
    facts = facts_for(table, options, wanted, notes, ids)
    if ids and facts.id is None and roles.get("image_column") not in table.binary:
        facts = facts._replace(id=roles.get("image_column"))  # an image's file name is its id
    wanted += facts.columns
    label = parts.get("label_column", [])
    as_stored = table.binary | {column for column in label if column in table.lists}
    if len(wanted) == len(roles) and not (options.multi_label or as_stored):
        return table.select(wanted, notes)
    readers = [
        _label_reader(table, columns, options) if role == "label_column" else _joined
        for role, columns in parts.items()
    ]

    def rows() -> Rows:
        sizes: Counter[int] = Counter()  # of the label sets
        for cells, where in table.select(wanted, notes, as_stored):
            rest = iter(cells)
            values = [
                read([next(rest) for _ in columns], where)
                for read, columns in zip(readers, parts.values(), strict=True)
            ]
            if isinstance(values[-1], tuple):
                sizes[len(values[-1])] += 1
            if place := facts.located(list(rest), where, notes):
                yield values, place
        if len(label) == 1 and max(sizes, default=0) == 1 and sizes[1] >= FEWEST_ROWS:
            notes.refuse(
                f"multi_label is set, but no row of {table.name} has two labels in "
                f"{table.describe(label[0])}: give each input one row, and if its labels are "
                "separated by another character, give that in place of true"
            )

    return rows()


def chosen(table: Table, input: int, target: int) -> Columns:
    return Columns(table.columns, table.columns[input], table.columns[target])


def declared_classes(table: Table, label: int, options: ReadOptions) -> list[str]:
    """The classes that the table itself states for its label column or columns."""
    columns = _columns_of(table, "label_column", label, options)
    if len(columns) > 1:
        return [str(table.option(column)) for column in columns]
    return [] if options.label_separator else table.classes.get(table.columns[label], [])


def _columns_of(table: Table, role: str, column: int, options: ReadOptions) -> list[int]:
    stated = getattr(options, role)
    is_list = stated is not None and not isinstance(stated, str | int)
    return table.stated_columns(stated, role) if is_list else [column]


def _joined(cells: list[Any], where: str) -> Any:
    return cells[0] if len(cells) == 1 else PART_SEPARATOR.join(filter(None, cells))


def _label_reader(
    table: Table, columns: list[int], options: ReadOptions
) -> Callable[[list[Any], str], Label]:
    name = table.columns[columns[0]]
    printed = (_split(cell, options.multi_label) for cell in table.values(columns[0]))
    is_flags = _are_flags(table.lists.get(columns[0]) or list(printed))
    # Where 0 is written out, a row of blanks was never labelled. -1 is always withheld.
    has_zeros = any(FLAGS.get(c.lower()) is False for n in columns for c in table.values(n))
    withheld = {"-1", "-1.0", ""} if has_zeros else {"-1", "-1.0"}

    def read(cells: list[Any], where: str) -> Label:
        if len(columns) > 1:
            if withheld.issuperset(cells):
                return ""
            labels = list(_flagged(cells, declared_names, where))
        else:
            if isinstance(cells[0], list):
                labels = [cell_text(cell, name, where) for cell in cells[0]]
            else:
                labels = _split(cell_text(cells[0], name, where), options.multi_label)
            if is_flags:
                if not any(labels) or withheld.issuperset(labels):
                    return ""
                labels = list(_flagged(labels, list(map(str, range(len(labels)))), where))
        labels = list(dict.fromkeys(filter(None, labels)))
        if options.multi_label:
            return tuple(labels)
        if len(labels) > 1:
            problem = f"{where}: {name!r} holds list data, or several labels for one input"
            raise Ambiguous(problem, [{"multi_label": True}])
        return "".join(labels)

    declared_names = [str(table.option(column)) for column in columns]
    return read


def _are_flags(rows: Sequence[Sequence[str]]) -> bool:
    """[0, 1, 0] flags classes, as does [0, 1] beside [1, 0], while [0, 1] beside [2] lists them."""
    if len(set(map(len, rows))) != 1 or not all(c.lower() in FLAGS for row in rows for c in row):
        return False
    is_varied = len(rows[0]) > 1 and len(set(map(tuple, rows))) > 1
    return is_varied or any(len(set(row)) < len(row) for row in rows)


def _flagged(cells: Sequence[str], names: Sequence[str], where: str) -> Iterator[str]:
    for cell, name in zip(cells, names, strict=True):
        if cell and cell.lower() not in FLAGS:
            raise InputError(f"{where}: the label {name!r} must be 0 or 1, not {cell[:40]!r}")
        if FLAGS.get(cell.lower()):
            yield name


def _split(cell: str, multi_label: bool | str) -> list[str]:
    """`a,b`, `a;b`, `a|b` or `['a', 'b']`, unless `multi_label` is itself the separator."""
    if isinstance(multi_label, str):
        return [part.strip() for part in cell.split(multi_label)]
    if multi_label and PRINTED_LIST.fullmatch(cell):
        return [
            "".join(part) for part in re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", cell[1:-1])
        ]
    return [part.strip() for part in re.split("[,;|]", cell)] if multi_label else [cell]


def keep_complete(
    rows: Iterable[tuple[Any, Label, str]],
    separator: str | None,
    notes: Notes,
    no_input: Dropped = Dropped.BLANK_TEXT,
) -> Iterator[LabelledText]:
    """Cut each label at `separator`, and drop the (input, label, where) rows that lack either."""

    def cleaned(label: str) -> str:
        label = label.partition(separator)[0].strip() if separator else label
        return unicodedata.normalize("NFC", label)  # `é` has two encodings, but is one class

    for text, label, where in rows:
        label = (
            cleaned(label) if isinstance(label, str) else tuple(dict.fromkeys(map(cleaned, label)))
        )
        if text and label != "":  # with several labels, having none is an answer too
            yield LabelledText(text, label, where)
        else:
            notes.drop(Dropped.BLANK_LABEL if text else no_input, where)
