"""Recognise images with boxes: COCO, Pascal VOC or YOLO."""

from pathlib import Path

from lightning_collate.errors import InputError, Setting
from lightning_collate.readers import layout
from lightning_collate.readers.detection.boxes import AnnotatedImage
from lightning_collate.readers.detection.coco import open_coco
from lightning_collate.readers.detection.voc import open_voc
from lightning_collate.readers.detection.yolo import open_yolo
from lightning_collate.readers.files.lines import suffix_of
from lightning_collate.readers.image_index import ImageIndex
from lightning_collate.readers.joining import with_notes
from lightning_collate.readers.records import ReadOptions, Remark, Source

READERS = {"coco": open_coco, "voc": open_voc, "yolo": open_yolo}
SUFFIXES = {".json": "coco", ".yaml": "yolo", ".yml": "yolo"}


def open_detection(data: Path, options: ReadOptions) -> Source[AnnotatedImage]:
    """A data set's folder, a COCO JSON file or a YOLO YAML file."""
    if not isinstance(data, Path):
        raise InputError(f"detection data is read from a path, not from {type(data).__name__}")
    kind = layout.stated_format(options, list(READERS))
    if not data.is_dir():
        kind = SUFFIXES.get(suffix_of(data))
        if kind is None:
            raise InputError(
                f"{data}: give the data set's folder, its COCO .json or its YOLO .yaml"
            )
    index = ImageIndex(data)
    for name in [kind] if kind else READERS:
        if source := READERS[name](data, index, options):
            remark = Remark(
                f"{data} is read as {name.upper()}; ", Setting("format"), " chooses another format"
            )
            return with_notes(source, [remark])
    raise InputError(
        f"{data} holds no {kind.upper() if kind else 'COCO, Pascal VOC or YOLO'} annotations: "
        "expected a .json with images and categories, or an .xml or .txt file for each image"
    )
