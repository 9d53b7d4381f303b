"""Which columns hold what: as stated, else by name, else by content, else an error."""

from collections.abc import Collection, Sequence
from statistics import fmean

from lightning_collate.errors import InputError
from lightning_collate.readers.layout import listing
from lightning_collate.readers.records import ReadOptions
from lightning_collate.readers.tables import names
from lightning_collate.readers.tables.table import Table


def text_and_label(table: Table, options: ReadOptions) -> tuple[int, int]:
    text = stated_column(table, options.text_column, "text_column")
    label = stated_column(table, options.label_column, "label_column")
    if label is None:
        label = _named(table, names.LABEL, "label", [text])
    if text is None:
        text = _named(table, names.TEXT, "text", [label])
    free = _with_content(table, [text, label])
    if text is None and label is None and len(free) == 2:
        label = _more_like_label(table, *free)
    if text is None and label is not None:
        text = _only(_wordy(table, [column for column in free if column != label]))
    if label is None and text is not None:
        label = _only([column for column in free if _repeats(table.values(column))])
    if text is None or label is None or text == label:
        raise _ambiguous(table, "the text and the label", "text_column", "label_column")
    return text, label


def source_and_target(table: Table, options: ReadOptions) -> tuple[int, int]:
    source = stated_column(table, options.source, "source")
    target = stated_column(table, options.target, "target")
    named = (
        _named(table, names.SOURCE, "source", [target]) if source is None else source,
        _named(table, names.TARGET, "target", [source]) if target is None else target,
    )
    languages = [i for i, name in enumerate(table.columns) if _is_language(name)]
    if len(languages) == 2 and {source, target} <= {None, *languages}:
        free = [column for column in languages if column not in (source, target)]
    else:
        source, target = named
        free = _with_content(table, named)
        free = _wordy(table, free) if len(free) > named.count(None) else free
    if len(free) == [source, target].count(None):
        source = free[0] if source is None else source
        target = free[-1] if target is None else target
    if source is None or target is None or source == target:
        raise _ambiguous(table, "the source and the target", "source", "target")
    return source, target


def text_alone(table: Table, options: ReadOptions) -> int:
    """The input column of a table that may or may not hold the answers too."""
    if len(table.columns) == 1:
        return 0
    for option in ("text_column", "source"):
        if (column := stated_column(table, getattr(options, option), option)) is not None:
            return column
    for known, plainest in ((names.TEXT, "text"), (names.SOURCE, "source")):
        if (column := _named(table, known, plainest, [])) is not None:
            return column
    free = _wordy(table, _with_content(table, [_named(table, names.LABEL, "label", [])]))
    has_classes = any(
        len(set(table.values(c))) * 3 <= len(table.head) for c in range(len(table.columns))
    )
    if table.format == "csv" and not any(table.columns) and not has_classes:
        raise InputError(
            f"{table.name} has no header, so its commas may be text or may separate cells; "
            "set datamodule.text_column=, or name it .txt to take each line whole"
        )
    if len(free) == 2:  # text and label, or else source and target
        return free[1] if _more_like_label(table, *free) == free[0] else free[0]
    if len(free) != 1:
        raise _ambiguous(table, "the text", "text_column")
    return free[0]


def label_alone(table: Table, options: ReadOptions) -> int:
    for column in (
        stated_column(table, options.label_column, "label_column"),
        _named(table, names.LABEL, "label", []),
        _only(range(len(table.columns))),
    ):
        if column is not None:
            return column
    raise _ambiguous(table, "the label", "label_column")


def stated_column(table: Table, stated: str | int | None, option: str) -> int | None:
    if stated is None:
        return None
    name, columns = str(stated), list(enumerate(table.columns))
    found = (
        [i for i, column in columns if column == name]
        or [i for i, column in columns if names.same_name(column, name)]
        or [i for i, column in columns if names.same_name(column.rpartition(".")[2], name)]
        or [i for i, _ in columns if str(i) == name]
    )
    if len(found) != 1:
        raise InputError(
            f"{table.name}: datamodule.{option}={stated} matches {len(found) or 'none'} "
            f"of the columns: {_columns(table)}"
        )
    return found[0]


def _is_language(name: str) -> bool:
    return any(word in names.LANGUAGES for word in names.words(name))


def _only(columns: Sequence[int]) -> int | None:
    return columns[0] if len(columns) == 1 else None


def _named(
    table: Table, known: Collection[str], plainest: str, taken: Collection[int | None]
) -> int | None:
    words = {i: names.words(name) for i, name in enumerate(table.columns) if i not in taken}
    for found in (
        [i for i, parts in words.items() if parts == [plainest]],
        [i for i, parts in words.items() if len(parts) == 1 and parts[0] in known],
        [i for i, parts in words.items() if parts and parts[-1] in known],
    ):
        if found:
            return _only(found)
    return None


def _with_content(table: Table, taken: Collection[int | None]) -> list[int]:
    """The free columns, less those that are blank, row numbers, ids or credits."""

    def is_bookkeeping(column: int) -> bool:
        values, words = table.values(column), names.words(table.columns[column])
        distinct = len(set(values)) == len(values)
        if all(map(names.is_attribution, values)):
            return True
        if words and (words[-1] in names.BOOKKEEPING or words[0] == "unnamed"):
            return distinct or len(table.columns) > 2
        is_row_number = not words and distinct and all(map(str.isdecimal, values))
        return len(table.columns) > 2 and (is_row_number or len(values) * 10 <= len(table.head))

    return [c for c in range(len(table.columns)) if c not in taken and not is_bookkeeping(c)]


def _repeats(values: Sequence[str]) -> bool:
    return len(values) < 20 or len(set(values)) < len(values)


def _wordy(table: Table, columns: Sequence[int]) -> list[int]:
    return [c for c in columns if not all(map(names.is_number, table.values(c)))]


def _more_like_label(table: Table, one: int, other: int) -> int | None:
    """The column whose values repeat more, or that has single words beside the other's phrases."""
    for label, text in ((one, other), (other, one)):
        labels, texts = table.values(label), table.values(text)
        if not labels or not texts:
            return None
        kinds, text_kinds = len(set(labels)), len(set(texts))
        words = all(len(cell.split()) == 1 for cell in labels)
        phrases = fmean(len(cell.split()) for cell in texts) >= 2
        if kinds * 3 <= text_kinds * 2 or (words and phrases and kinds <= min(text_kinds, 20)):
            return label
    return None


def _columns(table: Table) -> str:
    first = table.head[0] if table.head else [""] * len(table.columns)
    shown = [
        repr(name) if name else f"{i} ({first[i][:20]!r})" for i, name in enumerate(table.columns)
    ]
    return listing(shown, 40)


def _ambiguous(table: Table, what: str, *options: str) -> InputError:
    if len(table.columns) == 1:
        return InputError(
            f"{table.name} has one column, but {what} are needed; if it has more, "
            "set datamodule.delimiter=, or state its format with datamodule.format="
        )
    settings = " and ".join(f"datamodule.{option}=" for option in options)
    return InputError(
        f"{table.name}: cannot tell {what} among the columns {_columns(table)}; set {settings}"
    )
