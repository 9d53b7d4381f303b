"""The columns that say what a row belongs to: its split, its group and its id."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from lightning_collate.readers import layout
from lightning_collate.readers.records import Dropped, Location, Notes, ReadOptions
from lightning_collate.readers.refusals import Ambiguous, UnknownColumns
from lightning_collate.readers.tables.names import FLAGS, ROLES, is_number, words
from lightning_collate.readers.tables.table import Table

SPLIT_VALUES = layout.SPLIT_WORDS | dict.fromkeys(("eval", "evaluation", "publictest"), "val")
SPLIT_VALUES |= dict.fromkeys(("holdout", "heldout", "privatetest"), "test") | {"restval": "train"}
ID_WORDS = ("id", "ids", "idx", "guid", "uuid")
PEOPLE = ("patient", "subject", "speaker", "participant")  # These are ids with no `id` after them.


class RowFacts(NamedTuple):
    """Which columns a row's `Location` takes its facts from."""

    table: Table
    split: int | None = None
    group: int | None = None
    is_guessed: bool = False
    id: int | None = None

    @property
    def columns(self) -> list[int]:
        return [column for column in (self.split, self.group, self.id) if column is not None]

    def located(self, cells: Sequence[Any], where: str, notes: Notes) -> Location | None:
        """`cells` are those of `columns`. `None` is a row in no split, which is counted."""
        place, rest, names = Location.of(where), iter(cells), self.table.columns
        if self.split is not None:
            if not (cell := next(rest)):
                notes.drop(Dropped.BLANK_SPLIT, where)
                return None
            place.stated_split = split_named(cell, names[self.split])
            if place.stated_split is None:
                raise Ambiguous(
                    f"{where}: {cell[:40]!r} in {self.table.describe(self.split)} is not train, "
                    "val or test. Write it so, or leave the splits to us",
                    [{"split_column": False}],
                )
        if self.group is not None:
            place.group = next(rest)
            place.guessed_group = names[self.group] if self.is_guessed else None
        if self.id is not None:
            place.id = names[self.id], next(rest)
        return place


def facts_for(
    table: Table, options: ReadOptions, used: Collection[int], notes: Notes, ids: bool
) -> RowFacts:
    """With `ids`, the id of each row to predict on; else the `training_facts`."""
    if ids:
        return RowFacts(table, id=id_column(table, options))
    return training_facts(table, options, used, notes)


def training_facts(
    table: Table, options: ReadOptions, used: Collection[int], notes: Notes
) -> RowFacts:
    """The split and the group, among the columns that are not `used` as inputs or answers."""
    split, group = split_column(table, options), group_column(table, options)
    # The name of a file of evaluation data says more than the rows that were copied into it.
    is_named = len(table.files) == 1 and layout.split_of(table.files[0].name) in ("val", "test")
    if split in used or (is_named and options.split_column is None):
        split = None
    if split is not None:
        notes.tell(f"{table.name}: splits from {table.describe(split)}")
    if options.group_column is not None:
        return RowFacts(table, split, group)
    return RowFacts(table, split, _guessed_group(table, used), is_guessed=True)


def split_named(cell: str, column: str = "") -> str | None:
    """
    >>> split_named("Validation"), split_named("PrivateTest"), split_named("1", "is_test")
    ('val', 'test', 'test')
    """
    if (flag := FLAGS.get(cell.lower())) is not None and (flagged := _flagged_split(column)):
        return flagged if flag else "test" if flagged == "train" else "train"
    name = SPLIT_VALUES.get(cell.lower())
    parts = [part for part in words(cell) if part not in ("set", "split", "data")]
    return name or SPLIT_VALUES.get("".join(parts).rstrip("0123456789"))


def split_column(table: Table, options: ReadOptions) -> int | None:
    """The stated column, else the one whose values or name say that it holds splits."""
    if options.split_column is not None:
        return _stated_if_there(table, options.split_column, "split_column")
    for column, name in enumerate(table.columns):
        parts, values = words(name), table.values(column)
        if not values or (parts and parts[-1] in ROLES["label"]) or len(table.columns) < 2:
            continue
        if len(distinct := set(values)) > 20:
            continue
        splits = {split_named(value, name) for value in distinct}
        if _flagged_split(name) and None not in splits:
            # `is_valid` is a split where most rows are for training, and not a check of each row.
            trained = sum(split_named(value, name) == "train" for value in values)
            if trained * 2 >= len(values) and len(table.columns) > 2:
                return column
            continue
        # The head of a sorted table holds training rows alone.
        is_shown = None not in splits and (len(splits) > 1 or splits == {"train"})
        is_named = not set(ROLES["split"]).isdisjoint(parts) and splits != {None}
        # Reading then says that numbers name no split.
        is_numbered = parts == ["split"] and all(map(is_number, distinct))
        if is_shown or is_named or is_numbered:
            return column
    return None


def group_column(table: Table, options: ReadOptions) -> int | None:
    """The stated column. `None` if this table lacks it: only the rows that we split need one."""
    return _stated_if_there(table, options.group_column, "group_column")


def id_column(table: Table, options: ReadOptions) -> int | None:
    """The column that names the rows: the stated one, else the first called like an id."""
    if options.id_column is not None:
        return table.column(options.id_column, "id_column")
    for column, name in enumerate(table.columns):
        is_named = "".join(words(name)[-1:]) in (*ID_WORDS, "index")
        if is_named and len(set(table.values(column))) == len(table.head):
            return column
    return None


def id_columns(table: Table, used: Collection[int | None]) -> list[int]:
    """The free columns that are called like an id, but not like that of a class."""

    def is_id(parts: list[str]) -> bool:
        is_joined = "".join(parts).removesuffix("id") in ROLES["group"] and parts[-1].endswith("id")
        is_named = parts[-1] in ID_WORDS or is_joined or "".join(parts) in PEOPLE
        return is_named and set(ROLES["label"]).isdisjoint(parts)

    named = ((c, words(name)) for c, name in enumerate(table.columns) if c not in used)
    return [c for c, parts in named if parts and is_id(parts) and table.values(c)]


def _guessed_group(table: Table, used: Collection[int]) -> int | None:
    """An id that repeats. The head may not show that, so a patient's counts in any case."""
    counts = {column: len(set(table.values(column))) for column in id_columns(table, used)}
    repeating = [c for c, count in counts.items() if 1 < count < len(table.values(c))]
    named = [c for c in counts if "".join(words(table.columns[c])).startswith(ROLES["group"])]
    found = [column for column in repeating if column in named] or repeating
    if len(found) < 2:
        return next(iter(found or named), None)
    widest = min(found, key=counts.__getitem__)
    if all(len({(row[widest], row[c]) for row in table.head}) == counts[c] for c in found):
        return widest  # A patient's studies lie within that patient's group.
    choices = [{"group_column": table.option(column)} for column in found]
    raise Ambiguous(
        f"{table.name}: {layout.listing(map(table.describe, found))} each hold repeating ids. "
        "Rows with one id can be kept on one side of a split",
        [*choices, {"group_column": False}],
    )


def _stated_if_there(table: Table, stated: str | int | None, option: str) -> int | None:
    try:
        return None if stated is False else table.column(stated, option)
    except UnknownColumns:
        if option == "split_column" and not layout.split_of(table.name.rpartition("/")[2]):
            raise
        return None


def _flagged_split(column: str) -> str | None:
    first, *rest = words(column) or [""]
    return layout.SPLIT_WORDS.get(rest[0]) if first == "is" and rest else None
