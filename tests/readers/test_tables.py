import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from readers.reading import one_file, read, rows

from lightning_collate.errors import InputError
from lightning_collate.readers.files.lines import read_lines
from lightning_collate.readers.pairs import open_pairs
from lightning_collate.readers.text import open_sequences

EXPECTED = [("Good, très good", "NA"), ("Bad film", "007"), ("So so", "NA")]
CLEAN = 'text,label\n"Good, très good",NA\nBad film,007\nSo so,NA\n'
SEMICOLONS = "text;label\nGood, très good;NA\nBad film;007\nSo so;NA\n"
characters = st.characters(codec="utf-8", exclude_characters="\r\0\ufeff")
cells = st.text(characters | st.sampled_from('",;\t\n|'), min_size=1).map(lambda s: f"a{s}z")
tables = st.lists(st.tuples(cells, cells), min_size=1, max_size=6)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("text,label", " Text , LABEL "),
        CLEAN.replace("text,label", "Review Text,Sentiment Label"),
        CLEAN.removeprefix("text,label\n"),
        CLEAN + "text,label\n",
        "Film reviews\n\n" + CLEAN,
        "Film reviews,\nExported,Monday\n" + CLEAN,
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", "|"),
        ',label,text\n0,NA, "Good, très good"\n1,007,Bad film\n2,NA,So so',
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert rows(open_sequences, one_file(tmp_path, "a.csv", content)) == EXPECTED


def test_what_is_dropped_is_counted_at_its_line(tmp_path):
    path = one_file(tmp_path, "a.csv", 'Title\ntext,label\n"two\nlines",a\n\n ,b\nlast,\nok,b\n')
    splits, notes = read(open_sequences, path)
    assert splits["train"] == [("two\nlines", "a", f"{path}:3"), ("ok", "b", f"{path}:8")]
    lines = {"line above the table": 1, "empty row": 5, "blank text": 6, "blank label": 7}
    assert notes.places == {reason: [f"{path}:{line}"] for reason, line in lines.items()}
    assert f"{path}: text from 'text', labels from 'label'" in notes.choices


def test_an_unknown_header_is_told_from_the_classes_below_it(tmp_path):
    body = "".join(f"{'ab'[i % 2]},some words {i}\n" for i in range(10))
    found = rows(open_sequences, one_file(tmp_path, "a.csv", "v1,v2\n" + body))
    assert found == rows(open_sequences, one_file(tmp_path, "b.csv", body))
    assert found[0] == ("some words 0", "a")


def test_stated_options_win(tmp_path):
    path = one_file(tmp_path, "a.csv", "text:label:Mood\nfine:x:up\n")
    assert rows(open_sequences, path, delimiter=":", label_column="mood") == [("fine", "up")]
    stated = {"delimiter": ":", "header": False, "text_column": 2, "label_column": "0"}
    assert rows(open_sequences, path, **stated) == [("Mood", "text"), ("up", "fine")]


def test_composed_and_decomposed_accents_are_one_label(tmp_path):
    path = one_file(tmp_path, "a.csv", "text,label\na,caf\u00e9\nb,cafe\u0301\n")
    assert {label for _, label in rows(open_sequences, path)} == {"caf\u00e9"}


def test_quotes_in_tsv_are_text(tmp_path):
    path = one_file(tmp_path, "a.tsv", 'ham\t"It starts here\nspam\tand ends"\nham\t"Whole one"\n')
    texts = [text for text, _ in rows(open_sequences, path)]
    assert texts == ['"It starts here', 'and ends"', '"Whole one"']


@pytest.mark.parametrize("text", ['He said "no"', "two\nlines", "a\ttab"])
def test_tsv_from_a_spreadsheet_is_unquoted(tmp_path, text):
    file = io.StringIO()
    csv.writer(file, delimiter="\t").writerows([("text", "label"), (text, "a"), ("plain", "b")])
    path = one_file(tmp_path, "a.tsv", file.getvalue())
    assert rows(open_sequences, path) == [(text, "a"), ("plain", "b")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na, b,x\nc, d,y\n", r"a.csv:2: 3 cells where the table has 2"),
        ("a.csv", 'text,label\nok,x\n"open,y\nmore,z\n', r"a.csv:3: broken quoting"),
        ("a.csv", "title,abstract,label\na,b,x\n", r"'title', 'abstract', 'label'.*text_column="),
        ("a.csv", "id,text\n1,a\n2,b\n", r"cannot tell the text and the label"),
        ("a.csv", "name,language\nLi,Chinese\nAbe,Japanese\n", "cannot tell the text"),
        ("a.csv", "", "holds no rows"),
        ("a.csv", CLEAN.encode("cp1252"), r"a.csv is not utf-8.*encoding="),
        ("a.csv", "text,label\na,b\n".encode("utf-16-le"), r"encoding="),
        ("a.txt", "pos good film\nneg bad film\n", "format='label_first'"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text"\n', r"a.jsonl:2: not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', r"a.jsonl:1: 'label' holds list"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', r"a.jsonl:1: .*half of a character"),
        ("a.parquet", "text,label\n", "not a readable Parquet"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(open_sequences, one_file(tmp_path, name, content))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"text_column": "body"},
            "text_column='body' matches none of the columns: 'text', 'label'",
        ),
        ({"encoding": "utf-9"}, "encoding='utf-9' is not a known"),
        ({"delimiter": "::"}, "delimiter to one character"),
        ({"format": "xlsx"}, "format='xlsx' is not one of csv"),
    ],
)
def test_bad_options_name_themselves(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read(open_sequences, one_file(tmp_path, "a.csv", CLEAN), **options)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_stated_encoding_and_gzip(tmp_path, encoding):
    path = one_file(tmp_path, "a.csv.gz", CLEAN.encode(encoding))
    assert rows(open_sequences, path, encoding=encoding) == EXPECTED


def test_typed_labels_become_text(tmp_path):
    records = [{"text": "a", "label": 1}, {"text": "b", "label": None}, {"text": "c", "label": 0}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    one_file(tmp_path, "a.jsonl", "\n".join(map(json.dumps, records)))
    one_file(tmp_path, "a.json", json.dumps(records, indent=2))
    for path in tmp_path.iterdir():
        assert rows(open_sequences, path) == [("a", "1"), ("c", "0")]


@given(tables, st.sampled_from(",;|"), st.sampled_from(["\n", "\r\n"]))
def test_csv_round_trip(tmp_path_factory, table, delimiter, end):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=end).writerows([("text", "label"), *table])
    path = one_file(tmp_path_factory.getbasetemp(), "round.csv", file.getvalue())
    assert rows(open_sequences, path) == table


@given(tables)
def test_json_lines_round_trip(tmp_path_factory, table):
    lines = [json.dumps({"src": a, "tgt": b}, ensure_ascii=False) for a, b in table]
    path = one_file(tmp_path_factory.getbasetemp(), "round.jsonl", "\n".join(lines))
    assert rows(open_pairs, path) == table


@given(st.lists(st.text("a \r\x0b\x0c\x1c\x85\u2028\u2029").map("<{}>".format), min_size=1))
def test_only_a_real_line_end_ends_a_line(tmp_path_factory, lines):
    path = one_file(tmp_path_factory.getbasetemp(), "lines.txt", "\r\n".join(lines) + "\n")
    assert list(read_lines(path, "utf-8")) == lines


def test_lines_survive_the_joins_between_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_collate.readers.files.lines.CHUNK_CHARACTERS", 3)
    lines = ["ab", "", "long line", "c", "de"]
    assert list(read_lines(one_file(tmp_path, "a", "\r\n".join(lines)), "utf-8")) == lines


PIECES = ['"', ",", ";", "\t", "\n", "\r", " ", "a", "1", "text", "label", "{", "}", "[", "]", ":"]
PIECES += ["#separator:tab", "#tags column:9", "sep=", "__label__", "@data", "@classLabel true"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt", "jsonl", "ts"])
@given(content=st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_gives_whole_records_or_a_one_line_error(tmp_path_factory, suffix, content):
    path = one_file(tmp_path_factory.getbasetemp(), f"noise.{suffix}", content)
    for opener in (open_sequences, open_pairs):
        try:
            assert all(len(first) and second for first, second in rows(opener, path))
        except InputError as error:
            assert path.name in str(error) and "\n" not in str(error)
