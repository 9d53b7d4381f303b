"""Recognise images with boxes: COCO, LabelMe, Pascal VOC, YOLO, or a table."""

from pathlib import Path

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers import layout
from lightning_collate.readers.detection.box_tables import open_box_tables
from lightning_collate.readers.detection.boxes import AnnotatedImage
from lightning_collate.readers.detection.coco import open_coco
from lightning_collate.readers.detection.labelme import open_labelme
from lightning_collate.readers.detection.voc import open_voc
from lightning_collate.readers.detection.yolo import open_yolo
from lightning_collate.readers.files.lines import suffix_of
from lightning_collate.readers.image_index import ImageIndex
from lightning_collate.readers.joining import with_notes
from lightning_collate.readers.records import ReadOptions, Remark, Source
from lightning_collate.readers.tables.formats import TABLE_SUFFIXES

READERS = {
    "coco": open_coco,
    "voc": open_voc,
    "yolo": open_yolo,
    "labelme": open_labelme,
    "table": open_box_tables,
}
SUFFIXES = dict.fromkeys(TABLE_SUFFIXES, ["table"])
SUFFIXES |= {".json": ["coco", "labelme", "table"], ".yaml": ["yolo"], ".yml": ["yolo"]}


def open_detection(
    data: Path, options: ReadOptions, cache_dir: Path | None = None
) -> Source[AnnotatedImage]:
    """A data set's folder, or a file of its annotations. Images held as bytes go to `cache_dir`."""
    if not isinstance(data, Path):
        raise InputError(f"detection data is read from a path, not from {type(data).__name__}")
    stated = layout.stated_format(options, list(READERS))
    kinds = [stated] if stated else list(READERS)
    if not data.is_dir() and not (kinds := SUFFIXES.get(suffix_of(data), [])):
        raise InputError(
            f"{data}: give the data set's folder, its COCO .json, its YOLO .yaml or a table"
        )
    index = ImageIndex(data, cache_dir)
    for name in kinds:
        if source := READERS[name](data, index, options):
            remark = Remark(
                f"{data} is read as {name.upper()}; ", Setting("format"), " chooses another format"
            )
            return with_notes(source, [remark])
    raise InputError(
        f"{data} holds no {stated.upper() if stated else 'COCO, Pascal VOC, YOLO or LabelMe'} "
        "annotations: expected a .json with images and categories, an .xml, .txt or .json file for "
        "each image, or a table with columns for images and boxes"
    )
