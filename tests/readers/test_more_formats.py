"""Workbooks, TMX, partitions, series with a row a step, LabelMe, and boxes in a table."""

import base64
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from openpyxl import Workbook
from PIL import Image
from pyarrow import parquet

import lightning_collate as lc
from lightning_collate.readers.detection import open_detection
from lightning_collate.readers.pairs import open_pairs
from lightning_collate.readers.records import Notes, ReadOptions
from lightning_collate.readers.refusals import Ambiguous
from lightning_collate.readers.text import open_sequences

ROWS = [("a fine boat", "good"), ("a leaking boat", "bad"), ("a fine sail", "good")]


def read(opener, path, **options):
    records = opener(path, ReadOptions(**options)).records(Notes())
    return [(split, record.input, record.target) for split, record in records]


def workbook(path, **sheets):
    book = Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_reads_as_its_table(tmp_path):
    rows = [[None, "Reviews"], [], [None, "Text", "Label"], [None, "a boat", 1], [], [None, 7, 0.0]]
    path = workbook(tmp_path / "a.xlsx", reviews=rows)
    assert read(open_sequences, path) == [("train", "a boat", "1"), ("train", "7", "0")]
    assert [where for _, where in lc.read_table(path)] == [f"{path}:reviews:{n}" for n in (4, 6)]


def test_sheets_are_splits_or_must_be_chosen(tmp_path):
    header = [("text", "label")]
    path = workbook(tmp_path / "a.xlsx", Train=header + ROWS[:2], Test=header + ROWS[2:])
    assert [split for split, *_ in read(open_sequences, path)] == ["train", "train", "test"]
    path = workbook(tmp_path / "b.xlsx", old=header + ROWS[:2], new=header + ROWS[2:])
    with pytest.raises(lc.InputError, match="sheet='old'.*sheet='new'"):
        read(open_sequences, path)
    assert read(open_sequences, path, sheet="NEW") == [("train", *ROWS[2])]
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(lc.InputError, match="b.xlsx is not a readable workbook"):
        read(open_sequences, path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tmx_gives_pairs_from_its_source_language_without_markup(tmp_path, encoding):
    unit = (
        '<tu><tuv xml:lang="fr-FR"><seg>la <hi>mer</hi></seg></tuv><tuv xml:lang="EN-US">'
        "<seg>the <bpt>&lt;b&gt;</bpt>sea<ept>&lt;/b&gt;</ept></seg></tuv></tu>"
    )
    text = f'<?xml version="1.0"?><tmx><header srclang="en-US"/><body>{unit}</body></tmx>'
    (path := tmp_path / "memory.tmx").write_text(text, encoding)
    assert read(open_pairs, path) == [("train", "the sea", "la mer")]
    assert read(open_pairs, path, source="fr") == [("train", "la mer", "the sea")]


@pytest.mark.parametrize("keys", [["label"], ["split", "label"], ["label", "split"]])
def test_partition_folders_are_columns(tmp_path, keys):
    labels, splits = ["very good", "bad"] * 4, ["train"] * 6 + ["test"] * 2
    columns = {"text": [f"text {n}" for n in range(8)], "label": labels, "split": splits}
    parquet.write_to_dataset(pa.table(columns), tmp_path, partition_cols=keys)
    (tmp_path / "_SUCCESS").touch()
    expected = zip(splits, columns["text"], labels, strict=True)
    assert sorted(read(open_sequences, tmp_path)) == sorted(expected)


def test_a_row_a_step_gives_series_in_the_order_of_time(tmp_path):
    rows = [f"{n},{t},{n}.5,{t},{'ab'[n % 2]}" for t in (2, 10, 1) for n in range(4)]
    (path := tmp_path / "a.csv").write_text("\n".join(["id,time,roll,pitch,label", *rows]))
    found = read(open_sequences, path)
    assert [(x.tolist(), y) for _, x, y in found] == [
        ([[n + 0.5, t] for t in (1, 2, 10)], "ab"[n % 2]) for n in range(4)
    ]
    datamodule = lc.RNNDataModule(path)
    datamodule.use_schema(datamodule.data_schema, inputs=path)
    assert len(datamodule.datasets["predict"]) == 4
    path.write_text(path.read_text() + "\n3,11,0,0,a")
    with pytest.raises(lc.InputError, match="a.csv:14: the label is 'a', but the series has 'b'"):
        read(open_sequences, path)


@pytest.mark.parametrize("cell", ["n/a", "NULL", "#DIV/0!", "inf", "about 3"])
def test_one_odd_reading_does_not_turn_series_into_texts(tmp_path, cell):
    rows = [f"{n},{t},{n + t if n + t else cell},{'ab'[n % 2]}" for n in range(4) for t in range(3)]
    (path := tmp_path / "a.csv").write_text("\n".join(["id,time,roll,label", *rows]))
    if cell in ("n/a", "NULL"):
        assert str(read(open_sequences, path)[0][1].tolist()) == "[[nan], [1.0], [2.0]]"
    else:
        with pytest.raises(lc.InputError, match=f"a.csv:2: '{cell}' is not a number"):
            read(open_sequences, path)


@pytest.mark.parametrize("side", ['["0", "1"]', '{"0": "bad", "1": "good"}'])
def test_a_side_json_file_is_no_training_data(tmp_path, side):
    (tmp_path / "names.json").write_text(side)
    (tmp_path / "test.csv").write_text("\n".join(["text,label", *map(",".join, ROWS)]))
    assert [row[1:] for row in read(open_sequences, tmp_path)] == ROWS


def test_entity_tags_are_refused_as_tags(tmp_path):
    sentences = ["it\tO\nrains\tO"] * 9 + ["in\tO\nElmport\tB-location"]
    (path := tmp_path / "a.txt").write_text("\n\t\n".join(sentences))
    with pytest.raises(Ambiguous, match="CoNLL") as refusal:
        read(open_sequences, path)
    assert not refusal.value.choices


def test_a_table_sorted_by_class_offers_that_class_and_no_sentence(tmp_path):
    rows = [
        f"{'NS'[n // 1100]},{'xy'[n % 2]},{'uvw'[n % 3]},it is text {n // 2}" for n in range(1200)
    ]
    (path := tmp_path / "a.csv").write_text("\n".join(["region,kind,shop,remark", *rows]))
    with pytest.raises(Ambiguous) as refusal:
        read(open_sequences, path)
    assert {"text_column": "remark", "label_column": "region"} in refusal.value.choices
    assert all(choice["label_column"] != "remark" for choice in refusal.value.choices)


def test_read_table_serves_a_task_of_ones_own(tmp_path):
    class Lengths(lc.TaskDataModule):
        def read_records(self, path, notes):
            for row, where in lc.read_table(path, ["word", "kind"], notes):
                yield lc.Record(row["word"], row["kind"], where)

        def encode_records(self, records, schema, notes):
            return {"input": [len(record.input) for record in records]}

    (path := tmp_path / "a.csv").write_text("Word;Kind;Split\na;x;train\nbb;y;train\nccc;x;val")
    assert [len(dataset) for dataset in Lengths(path).datasets.values()] == [2, 1]


def png(shade):
    Image.new("RGB", (40, 30), (shade, 0, 0)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def objects(path, cache=None, **options):
    images = open_detection(path, ReadOptions(**options), cache).splits["train"](Notes())
    return [(np.round(image.boxes, 3).tolist(), image.labels) for image in images]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for n in range(2):
        (tmp_path / f"data/{n}.png").write_bytes(png(n))
    return tmp_path / "data"


EXPECTED = [([[2, 3, 12, 11], [20, 10, 32, 22]], ["buoy", "boat"]), ([], [])]


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\n0.png,40,30,buoy,2,3,12,11\n"
        "1.png,40,30,,,,,\n0.png,40,30,boat,20,10,32,22",
        "image;width;height;x;y;w;h;label\n0.png;40;30;2;3;10;8;buoy\n0.png;40;30;20;10;12;12;boat\n"
        "1.png;40;30;;;;;",
        'image_id,bbox,name\n0,"[2, 3, 10, 8]",buoy\n0,"[20, 10, 12, 12]",boat\n1,,',
        "0.png,2,3,12,11,buoy\n0.png,20,10,32,22,boat\n1.png,,,,,",
        "file,x_center,y_center,width,height,class\n0.png,0.175,0.233333,0.25,0.266667,buoy\n"
        "0.png,0.65,0.533333,0.3,0.4,boat\n1.png,,,,,",
    ],
)
def test_boxes_in_a_csv_file(folder, text):
    (folder / "boxes.csv").write_text(text)
    assert objects(folder) == objects(folder / "boxes.csv") == EXPECTED


def test_boxes_in_lists_with_images_as_names_or_bytes(folder, tmp_path):
    listed = [{"bbox": [[2, 3, 10, 8], [20, 10, 12, 12]], "category": ["buoy", "boat"]}]
    listed.append({"bbox": [], "category": []})
    rows = [{"file_name": f"{n}.png", "objects": each} for n, each in enumerate(listed)]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert objects(folder) == EXPECTED
    listed[0]["category"] = [0, 1]
    rows = [{"image": {"bytes": png(n)}, "objects": each} for n, each in enumerate(listed)]
    category = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["buoy", "boat"]}}
    features = json.dumps({"info": {"features": {"objects": {"category": category}}}})
    (path := tmp_path / "hub/train.parquet").parent.mkdir()
    parquet.write_table(pa.Table.from_pylist(rows, metadata={"huggingface": features}), path)
    assert objects(path, tmp_path / "cache") == EXPECTED


def test_boxes_that_fit_in_two_ways_are_refused_with_each(folder):
    (folder / "boxes.csv").write_text("0.png,2,3,12,11,buoy\n1.png,2,3,12,11,boat")
    with pytest.raises(lc.InputError, match="box_format='xyxy'.*box_format='xywh'"):
        objects(folder)
    assert objects(folder, box_format="xywh")[0] == ([[2, 3, 14, 14]], ["buoy"])


def test_labelme(folder, tmp_path):
    shapes = [
        {"label": "buoy", "points": [[12, 11], [2, 3]], "shape_type": "rectangle"},
        {"label": "boat", "points": [[20, 10], [25, 10], [25, 15]], "group_id": 1},
        {"label": "boat", "points": [[28, 18], [32, 18], [32, 22]], "group_id": 1},
        {"label": "_background_", "points": [[1, 1], [5, 5]], "shape_type": "rectangle"},
        {"label": "mast", "points": [[1, 1]], "shape_type": "point"},
    ]
    (folder / "0.json").write_text(json.dumps({"shapes": shapes, "imagePath": "C:\\a\\0.png"}))
    inline = {"shapes": [], "imagePath": "2.png", "imageData": base64.b64encode(png(2)).decode()}
    (folder / "2.json").write_text(json.dumps(inline))
    assert objects(folder, tmp_path / "cache") == EXPECTED


def test_coco_with_urls_a_nested_key_and_a_background(folder):
    document = {
        "info": {"categories": [{"id": 1, "name": "harbours"}]},
        "images": [{"id": n, "coco_url": f"http://example.org/data/{n}.png"} for n in range(2)],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [2, 3, 10, 8]}],
        "categories": [{"id": 0, "name": "_background_"}, {"id": 1, "name": "buoy"}],
    }
    (folder / "a.json").write_text(json.dumps(document))
    assert objects(folder) == [([[2, 3, 12, 11]], ["buoy"]), ([], [])]
    assert open_detection(folder, ReadOptions()).classes == ["buoy"]


def test_a_file_over_the_limit_is_refused_unread(folder):
    with open(folder / "a.json", "wb") as file:
        file.truncate(2_100_000_000)  # A hole, which would read as NULs.
    with pytest.raises(lc.InputError, match="longer than the limit"):
        objects(folder)
