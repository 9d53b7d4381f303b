import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from readers.reading import counts, one_file, read, rows, write

from lightning_collate.errors import InputError
from lightning_collate.readers.pairs import open_pairs

EXPECTED = [("Go.", "Va !"), ('"Hi," I said.', "Salut.")]
PLAIN = 'Go.\tVa !\n"Hi," I said.\tSalut.\n'
CREDIT = "\tCC-BY 2.0 (France) Attribution: tatoeba.org #1\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", CREDIT),
        PLAIN.replace("\n", CREDIT, 1),
        PLAIN[:-1] + CREDIT,
        "English\tFrench\n" + PLAIN,
        "input_text\ttarget_text\n" + PLAIN,
        'Target\tSource\nVa !\tGo.\nSalut.\t"Hi," I said.\n',
        '1\tGo.\t20\tVa !\n2\t"Hi," I said.\t21\tSalut.\n',
        "#separator:tab\n#html:false\n#deck column:1\n#tags column:4\n"
        'd\tGo.\tVa !\tverb\nd\t"""Hi,"" I said."\tSalut.\t\n',
    ],
)
def test_anki_and_tatoeba_exports(tmp_path, content):
    assert rows(open_pairs, one_file(tmp_path, "fra.txt", content)) == EXPECTED


def test_short_words_that_are_also_language_codes_are_not_a_header(tmp_path):
    path = one_file(tmp_path, "a.tsv", "it is hot\tes ist heiß\nyes\tja\n")
    assert counts(open_pairs, path) == {"train": 2}


def test_a_nested_translation_column(tmp_path):
    records = [{"id": 1, "translation": {"de": "Ja", "en": "Yes", "fr": "Oui"}}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert rows(open_pairs, tmp_path, source="fr", target="en") == [("Oui", "Yes")]
    with pytest.raises(InputError, match="'translation.de'.*source="):
        read(open_pairs, tmp_path)


def test_splits_keep_the_direction_of_the_training_table(tmp_path):
    write(tmp_path, {"train.csv": "en,fr\nYes,Oui\n", "test.csv": "fr,en\nNon,No\n"})
    assert read(open_pairs, tmp_path)[0]["test"][0][:2] == ("No", "Non")


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("train.en", "train.de"),
        ("corpus.fr-en.fr.gz", "corpus.fr-en.en.gz"),
        ("src-train.txt", "tgt-train.txt"),
        ("train.source", "train.target"),
        ("english.txt", "french.txt"),
        ("train/text.en.txt", "train/text.fr.txt"),
    ],
)
def test_parallel_files_and_their_direction(tmp_path, source, target):
    write(tmp_path, {source: "one\ntwo\n \n", target: "un\n\ntrois"})
    for path in (tmp_path, tmp_path / source):
        splits, notes = read(open_pairs, path)
        assert splits["train"] == [("one", "un", f"{tmp_path / source}:1")]
        assert notes.dropped == {"blank side": 2}


def test_stated_sides_choose_among_several(tmp_path):
    write(tmp_path, {"a.en": "one", "a.fr": "un", "a.simple": "1"})
    assert rows(open_pairs, tmp_path, source="simple", target="fr") == [("1", "un")]
    write(tmp_path, {"a.de": "eins"})
    with pytest.raises(InputError, match="source and target.*de, en, fr"):
        read(open_pairs, tmp_path)


def test_two_anki_tables_are_not_parallel_files(tmp_path):
    write(tmp_path, {"fra.txt": PLAIN, "deu.txt": PLAIN})
    assert rows(open_pairs, tmp_path / "fra.txt") == EXPECTED


@given(*[st.lists(st.text('a" \x85\u2028').map("<{}>".format), min_size=1, max_size=3)] * 2)
def test_parallel_lines_pair_up_or_give_both_counts(tmp_path_factory, left, right):
    folder = tmp_path_factory.getbasetemp() / "parallel"
    write(folder, {"a.en": "\n".join(left), "a.fr": "\r\n".join(right) + "\r\n"})
    if len(left) == len(right):
        assert rows(open_pairs, folder) == list(zip(left, right, strict=True))
    else:
        with pytest.raises(InputError, match=f"en has {len(left)} lines .*fr has {len(right)}"):
            read(open_pairs, folder)
