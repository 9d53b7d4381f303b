"""Which columns hold what: as stated, else by name, else by content, else an error."""

from collections.abc import Collection, Sequence
from itertools import islice, permutations, product
from statistics import fmean
from typing import NamedTuple

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers.chats import ROLE_KEYS
from lightning_collate.readers.layout import IMAGE_SUFFIXES, listing
from lightning_collate.readers.records import Column, LmOptions, ReadOptions
from lightning_collate.readers.refusals import Ambiguous, Choice, UnknownColumns
from lightning_collate.readers.tables import names
from lightning_collate.readers.tables.row_facts import group_column, split_column
from lightning_collate.readers.tables.table import Table

MEDIA = {
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"),
    "image": tuple(IMAGE_SUFFIXES),
}
MOST_BLANK = 0.2  # of a guessed input column, while another column of text is filled


def text_and_label(table: Table, options: ReadOptions) -> tuple[int, int]:
    text = table.column(options.text_column, "text_column")
    label = table.column(options.label_column, "label_column")
    if label is None:
        label = named_column(table, "label", [text])
    label_names: list[int] = []
    if text is None:
        label_names = _label_names(table, label)
        text = named_column(table, "text", [label, *label_names])
    is_guess = text is None or label is None
    free = _with_content(table, [text, label, *_about_rows(table, options), *label_names])
    if text is None and label is None and len(free) == 2:
        label = _more_like_label(table, *free)
    if text is None and label is not None:
        text = _only(_wordy(table, [column for column in free if column != label]))
    if label is None and text is not None:
        label = _guessed_label(table, free)
    if is_guess:
        _refuse_media(table, options.text_column, options.label_column, text, label)
    if text is None or label is None or text == label:
        # A file that is sorted by class starts with one class only.
        constant = [c for c in free if len(set(table.values(c))) == 1 and len(table.head) > 1]
        likely = dict.fromkeys([*table.lists, *_label_like(table, free), *constant])
        labels = [label] if label is not None else list(likely)
        wordy = _wordy(table, free)
        texts = [c for c in wordy if not _has_few_values(table.values(c))] or wordy
        texts = [text] if text is not None else texts
        raise _unknown(table, "the text and the label", text_column=texts, label_column=labels)
    if options.text_column is None:
        _refuse_partial_input(table, text, label, "text_column")
    return text, label


def source_and_target(table: Table, options: ReadOptions) -> tuple[int, int]:
    source = table.column(options.source, "source")
    target = table.column(options.target, "target")
    named = (
        named_column(table, "source", [target]) if source is None else source,
        named_column(table, "target", [source]) if target is None else target,
    )
    languages = [i for i, name in enumerate(table.columns) if _is_language(name)]
    if len(languages) == 2 and {source, target} <= {None, *languages}:
        free = [column for column in languages if column not in (source, target)]
    else:
        source, target = named
        free = _with_content(table, [*named, *_about_rows(table, options)])
        free = _wordy(table, free) if len(free) > named.count(None) else free
    if len(free) == [source, target].count(None):
        source = free[0] if source is None else source
        target = free[-1] if target is None else target
    if source is None or target is None or source == target:
        texts = _wordy(table, _with_content(table, [source, target, *_about_rows(table, options)]))
        sources, targets = (texts if side is None else [side] for side in (source, target))
        raise _unknown(table, "the source and the target", source=sources, target=targets)
    if options.source is None:
        _refuse_media(table, None, options.target, source, target)
        _refuse_partial_input(table, source, target, "source")
    return source, target


def text_alone(table: Table, options: ReadOptions) -> int:
    """The input column of a table that may or may not hold the answers too."""
    if len(table.columns) == 1:
        return 0
    for option in ("text_column", "source"):
        if (column := table.column(getattr(options, option), option)) is not None:
            return column
    label = named_column(table, "label", [])
    label_names = _label_names(table, label)
    for role in ("text", "source"):
        if (column := named_column(table, role, label_names)) is not None:
            return column
    free = _wordy(table, _with_content(table, [label, *_about_rows(table, options), *label_names]))
    has_classes = any(
        len(set(table.values(c))) * 3 <= len(table.head) for c in range(len(table.columns))
    )
    if table.format == "csv" and not any(table.columns) and not has_classes:
        raise InputError(
            f"{table.name} has no header, so its commas may be text or may separate cells; "
            f"set {Setting('text_column')}, or name it .txt to take each line whole"
        )
    if len(free) == 2:  # text and label, or else source and target
        return free[1] if _more_like_label(table, *free) == free[0] else free[0]
    if len(free) != 1:
        raise _unknown(table, "the text", text_column=free)
    return free[0]


def label_beside(table: Table, options: ReadOptions, taken: Sequence[int]) -> int:
    """The label column of a table whose `taken` columns hold the inputs."""
    stated = table.column(options.label_column, "label_column")
    label = named_column(table, "label", taken) if stated is None else stated
    free = set(range(len(table.columns))) - {*taken, split_column(table, options)}
    others = sorted(free)
    likely = _label_like(table, _with_content(table, [*taken, *_about_rows(table, options)]))
    for found in (label, _only(others), _only(likely), _only(_wordy(table, likely))):
        if found is not None:
            return found
    raise _unknown(table, "the label", label_column=[*likely, *table.lists])


def _about_rows(table: Table, options: ReadOptions) -> list[int | None]:
    """The columns that hold neither inputs nor answers."""
    split = split_column(table, options) if len(table.columns) > 2 else None
    return [split, group_column(table, options)]


def _is_language(name: str) -> bool:
    return any(word in names.LANGUAGES for word in names.words(name))


def _only(columns: Sequence[int]) -> int | None:
    return columns[0] if len(columns) == 1 else None


def named_column(table: Table, role: str, taken: Collection[int | None]) -> int | None:
    """The one free column that has a name of the role, or whose name ends in one."""
    known = names.ROLES[role]
    words = {
        i: names.words(name)
        for i, name in enumerate(table.columns)
        if i not in taken and not (i in table.lists and "." in name)
    }
    for found in (
        [i for i, parts in words.items() if parts == [known[0]]],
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


def _label_names(table: Table, label: int | None) -> list[int]:
    """The columns, such as `label_text`, that only spell out the label beside a real text."""
    if label is None or len(table.head) < max(20, 2 * len(set(table.values(label)))):
        return []
    others = _wordy(table, _with_content(table, [label]))
    count = len({row[label] for row in table.head})
    label_names = [c for c in others if len({(row[label], row[c]) for row in table.head}) == count]
    is_beside_text = len(label_names) < len(others)
    return [
        c
        for c in label_names
        if is_beside_text and table.columns[c].casefold() not in names.ROLES["text"]
    ]


def _guessed_label(table: Table, columns: Sequence[int]) -> int | None:
    """The one column that may hold classes, unless a list of one value may hold them too."""
    singles = [c for c, rows in table.lists.items() if max(map(len, rows)) == 1]
    repeating = [column for column in columns if _repeats(table.values(column))]
    if len(repeating) > 1 or any(_varies(table, column) for column in singles):
        return None
    return _only(_label_like(table, repeating))


def _repeats(values: Sequence[str]) -> bool:
    return len(values) < 20 or len(set(values)) < len(values)


def _has_few_values(values: Sequence[str]) -> bool:
    return len(set(values)) <= min(len(values) / 3, 20)


def _label_like(table: Table, columns: Sequence[int]) -> list[int]:
    """The columns that may hold classes: their values repeat, vary, and are not measurements."""

    def may_be_label(values: Sequence[str]) -> bool:
        kinds = set(values)
        if len(kinds) > 10 and any(map(names.is_fraction, kinds)):
            return False
        is_prose = bool(values) and fmean(len(value.split()) for value in values) >= 4
        return _has_few_values(values) if is_prose else _repeats(values)

    found = [column for column in columns if may_be_label(table.values(column))]
    varied = [c for c in found if len(table.head) < 20 or len(set(table.values(c))) > 1]
    # A file that is sorted by class starts with one class only.
    return varied or (found if len(found) == 1 and not table.lists else [])


def _refuse_media(table: Table, first: Column, second: Column, *guessed: int | None) -> None:
    """A list of audio or image files is not read as texts on a guess."""
    if first is not None and second is not None:
        return
    for column in range(len(table.columns)):
        values = [value.lower() for value in table.values(column)]
        for kind, suffixes in MEDIA.items():
            is_media = values and all(value.endswith(suffixes) for value in values)
            # An image's name beside texts and their classes does no harm.
            if is_media and (column in guessed or (kind == "audio" and second is None)):
                way = "see docs/own-task.md"
                if kind == "image":
                    way = f"{Setting('datamodule', 'mixup', of='')} reads it"
                raise UnknownColumns(
                    f"{table.name} looks like a manifest of {kind} files, listed in "
                    f"{table.describe(column)} ({way}). To read it as text, name both columns "
                    f"among {table.listed_columns()}",
                    header=table.columns,
                )


def _refuse_partial_input(table: Table, chosen: int, target: int, option: str) -> None:
    """An input that is often blank beside a filled column of phrases may be only part of it."""
    enough = (1 - MOST_BLANK) * len(table.head)
    if len(table.values(chosen)) >= enough:
        return
    for other in _wordy(table, _with_content(table, [chosen, target])):
        values = table.values(other)
        if len(values) >= enough and fmean(len(value.split()) for value in values) >= 2:
            both = [table.option(column) for column in sorted((other, chosen))]
            raise Ambiguous(
                f"{table.name}: {table.describe(chosen)} is often blank, and "
                f"{table.describe(other)} holds text too. The columns are {table.listed_columns()}",
                [{option: value} for value in (both, *both)],
            )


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


def _unknown(table: Table, what: str, **candidates: Sequence[int]) -> InputError:
    """`candidates` are the plausible columns for each option."""
    if len(table.columns) == 1:
        return UnknownColumns(
            f"{table.name} has one column, but {what} are needed; if it has more, "
            f"set {Setting('delimiter')}, or state its format with {Setting('format')}",
            header=table.columns,
        )
    problem = f"{table.name}: cannot tell {what} among the columns {table.listed_columns()}"
    if long := [table.describe(c) for c, rows in table.lists.items() if max(map(len, rows)) > 1]:
        problem += f"; {listing(long)} hold lists, such as words with a tag each"
    choices: list[Choice] = [
        dict(zip(candidates, map(table.option, columns), strict=True))
        for columns in islice(product(*candidates.values()), 100)
        if len(set(columns)) == len(columns) and all(_varies(table, c) for c in columns)
    ]
    (option, inputs), *others = candidates.items()
    inputs = [c for c in inputs if not any(c in columns for _, columns in others)]
    only_input_is_open = len(inputs) > 1 and all(len(columns) == 1 for _, columns in others)
    if choices and only_input_is_open and option != "label_column":  # its parts may be joined
        choices.insert(0, {**choices[0], option: [table.option(c) for c in inputs]})
    if len(candidates.get("label_column", ())) > 1 and (flags := _as_flags(table)):
        beside = [c for c in choices if c.get("text_column") not in flags["label_column"]]
        choices[:0] = [{**choice, **flags} for choice in beside[:1]]
    if not choices:
        problem += "; set " + " and ".join(str(Setting(option)) for option in candidates)
    return UnknownColumns(problem, choices, table.columns)


def _as_flags(table: Table) -> Choice:
    """The options that read a 0 or 1 column for each class, if the table has such columns."""
    cells = [{cell.lower() for cell in table.values(c)} for c in range(len(table.columns))]
    flags = [c for c, found in enumerate(cells) if found and found <= names.FLAGS.keys()]
    if len(flags) < 2:
        return {}
    counts = {sum(names.FLAGS.get(row[c].lower(), 0) for c in flags) for row in table.head}
    several = {} if counts == {1} else {"multi_label": True}
    return {"label_column": list(map(table.option, flags)), **several}


def _varies(table: Table, column: int) -> bool:
    """False for a list column that cannot be a label: a constant, or one value a row."""
    rows = table.lists.get(column, [])
    return len(rows) < 20 or 1 < len(set(map(tuple, rows))) < len(rows)


class LmColumns(NamedTuple):
    """The columns for each use. A list of messages is spread over several, one a key."""

    text: list[int] = []
    prompt: list[int] = []
    completion: list[int] = []
    system: list[int] = []
    history: list[int] = []  # messages that are context only
    messages: list[int] = []
    chosen: list[int] = []  # of preference data: an answer, or a conversation that ends in one


def lm_columns(table: Table, options: LmOptions, *, predicting: bool = False) -> LmColumns:
    """As stated, else by name. To predict on, a table needs no completion."""
    system = _named_exactly(table, "system")[:1]
    if options.text_column is not None:
        return LmColumns(text=table.stated_columns(options.text_column, "text_column"))
    is_pair = options.source is not None or options.target is not None
    is_stated = options.target is not None or options.messages_column is not None
    if (
        _spread(table, "chosen")
        and _spread(table, "rejected")
        and options.adapts
        and not (predicting or is_stated)
    ):
        return _preferred_roles(table, options)._replace(system=system)
    if not is_pair and (chat := _chat_roles(table, options, predicting)):
        return chat._replace(system=system)
    prompt = table.stated_columns(options.source, "prompt_column") or _prompt(table)
    if predicting and prompt:
        return LmColumns(prompt=prompt, system=[c for c in system if c not in prompt])
    completion = [] if predicting else table.stated_columns(options.target, "completion_column")
    if len(named := [c for c in _named_exactly(table, "completion") if c not in prompt]) == 1:
        completion = completion or named
    prompt = [column for column in prompt if column not in completion]
    if prompt and completion:
        return LmColumns([], prompt, completion, [c for c in system if c not in prompt])
    text = _named_exactly(table, "document")
    if len(table.columns) == 1 and not prompt:
        text = [0]
    if len(text) == 1 and (predicting or not (is_pair or named)):
        return LmColumns(text=text)
    raise _unknown_roles(table, named, predicting)


def preference_refusal(where: str, good: str) -> Ambiguous:
    problem = f"{where} holds preference data, whose bad answers are not to be learnt. {good}"
    return Ambiguous(problem, [{"preferred": True}])


def _preferred_roles(table: Table, options: LmOptions) -> LmColumns:
    """What comes before the chosen answer, which each row gives by its name."""
    if not options.preferred:
        raise preference_refusal(table.name, "The chosen ones can be")
    lists = (_spread(table, name) for name in ("prompt", *names.ROLES["messages"]))
    history = next((found for found in lists if found and found[0] in table.lists), [])
    prompt = (
        [] if history else table.stated_columns(options.source, "prompt_column") or _prompt(table)
    )
    return LmColumns(prompt=prompt, history=history, chosen=_spread(table, "chosen"))


def _chat_roles(table: Table, options: LmOptions, predicting: bool) -> LmColumns | None:
    if options.messages_column is not None:
        stated = _spread(table, options.messages_column)
        return LmColumns(
            messages=stated or table.stated_columns(options.messages_column, "messages_column")
        )
    parts = [column.rpartition(".") for column in table.columns]
    lists = [
        name
        for column, (name, _, key) in enumerate(parts)
        if key.strip().lower() in ROLE_KEYS and column in table.lists
    ]
    lists = list(
        dict.fromkeys(lists + [table.columns[c] for c in _named_exactly(table, "messages")])
    )
    prompt, completion = _spread(table, "prompt"), _spread(table, "completion")
    if sorted(name.lower() for name in lists) == ["completion", "prompt"]:
        return (
            LmColumns(messages=prompt)
            if predicting
            else LmColumns(history=prompt, messages=completion)
        )
    lists = [name for name in lists if name.lower() in names.ROLES["messages"]] or lists
    if len(lists) > 1:
        problem = f"{table.name}: {listing(lists)} all hold conversations"
        raise UnknownColumns(problem, [{"messages_column": name} for name in lists], table.columns)
    return LmColumns(messages=_spread(table, lists[0])) if lists else None


def _prompt(table: Table) -> list[int]:
    main, beside = _named_exactly(table, "prompt"), _named_exactly(table, "context")
    if len(main) > 1:
        return []
    return main + beside or [
        c for c, name in enumerate(table.columns) if names.same_name(name, "source")
    ]


def _named_exactly(table: Table, *roles: str) -> list[int]:
    """The columns that have a name of these roles, in the order of the names."""
    known = [name for role in roles for name in names.ROLES[role]]
    columns = list(enumerate(table.columns))
    return [column for name in known for column, found in columns if names.same_name(found, name)]


def _spread(table: Table, name: str) -> list[int]:
    columns = enumerate(table.columns)
    return [column for column, found in columns if names.same_name(found.partition(".")[0], name)]


def _unknown_roles(table: Table, answers: list[int], predicting: bool) -> InputError:
    filled = [column for column in range(len(table.columns)) if table.values(column)]
    prompts = _named_exactly(table, "prompt", "context") or filled
    pairs = [
        (p, c) for p, c in permutations(filled, 2) if p in prompts and c in (answers or filled)
    ]
    choices: list[Choice] = [
        {"prompt_column": table.option(p), "completion_column": table.option(c)}
        for p, c in pairs[:4]
    ]
    choices += [{"text_column": table.option(column)} for column in filled[:3]]
    if predicting:
        choices = [{"prompt_column": table.option(column)} for column in filled]
    columns = listing(map(table.describe, range(len(table.columns))), 40)
    return UnknownColumns(
        f"{table.name}: cannot tell a text, a prompt with its completion, or messages among the "
        f"columns {columns}",
        choices,
        table.columns,
    )
