"""Pascal VOC: an XML file an image, as VOC itself, labelImg, Roboflow and CVAT lay them out."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from lightning_collate.errors import InputError
from lightning_collate.readers import layout, limits
from lightning_collate.readers.detection.boxes import (
    AnnotatedImage,
    Annotation,
    Box,
    box_splits,
    is_true,
    numbers,
)
from lightning_collate.readers.files.lines import read_lines, read_whole
from lightning_collate.readers.image_index import ImageIndex
from lightning_collate.readers.layout import is_image
from lightning_collate.readers.records import Dropped, Notes, ReadOptions, Source
from lightning_collate.readers.refusals import skippable

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def open_voc(data: Path, index: ImageIndex, options: ReadOptions) -> Source[AnnotatedImage] | None:
    documents = [file for file in index.files if file.suffix.lower() == ".xml"]
    if not documents or (len(documents) == 1 and _parse(documents[0], options).tag != "annotation"):
        return None
    lists = [
        file
        for file in index.files
        if file.parent.name.lower() in ("main", "imagesets")
        and file.suffix.lower() == ".txt"
        and file.stem.lower() in (*layout.SPLIT_WORDS, "trainval")
    ]
    # A member of a split is an XML file, or an image that has none and so has no objects.
    groups = _listed(lists, documents, index, options) or _by_folder(documents, index, options)
    if lists and "train" not in groups:  # CVAT lists the images of no subset in default.txt
        listed = {member for group in groups.values() for member in group}
        if rest := [document for document in documents if document not in listed]:
            groups = {"train": rest, **groups}
    used = {member for group in groups.values() for member in group}

    def annotations(group: Sequence[Path], notes: Notes) -> Iterator[Annotation]:
        for member in group:
            if is_image(member):
                notes.tell("images without an XML file are kept, as images without objects")
                yield Annotation(member, [], str(member))
                continue
            with skippable(member, options, notes):
                yield _annotation(member, index, options)

    unused = [(Dropped.ANNOTATION_IN_NO_SPLIT, file) for file in documents if file not in used]
    splits = box_splits(groups, annotations, options, unused)
    return Source("voc", documents + lists + index.images, splits)


def _listed(
    lists: Sequence[Path], documents: Sequence[Path], index: ImageIndex, options: ReadOptions
) -> dict[str, list[Path]]:
    """The splits that ImageSets/Main states. `trainval` adds only what the others leave out."""
    known = set(documents)
    by_stem = {document.stem: document for document in documents}
    members: dict[str, dict[Path, None]] = {}
    for file in lists:
        folder = file.parents[2 if file.parent.name.lower() == "main" else 1] / "Annotations"
        group = members.setdefault(layout.SPLIT_WORDS.get(file.stem.lower(), "trainval"), {})
        for name in filter(None, map(str.strip, read_lines(file, options.encoding))):
            name = str(Path(name).with_suffix("")) if is_image(Path(name)) else name
            document = folder / f"{name}.xml"
            if document not in known:
                document = by_stem.get(Path(name).name) or index.find(name, file) or document
            group[document] = None
    both = members.pop("trainval", {})
    rest = [
        m for m in both if m not in members.get("train", {}) and m not in members.get("val", {})
    ]
    for split in ("train", "val"):
        if not members.get(split):
            members[split], rest = dict.fromkeys(rest), []
    return {split: list(members[split]) for split in layout.SPLITS if members.get(split)}


def _by_folder(
    documents: Sequence[Path], index: ImageIndex, options: ReadOptions
) -> dict[str, list[Path]]:
    pictured = {_image(document, index, options) for document in documents}
    folders = {image.parent for image in pictured if image}
    bare = [image for image in index.images if image.parent in folders and image not in pictured]
    return index.by_folder([*documents, *bare])


def _image(path: Path, index: ImageIndex, options: ReadOptions) -> Path | None:
    """The image named like the XML file, else the one in <filename>, which is often stale."""
    if image := index.find(f"{path.parent.name}/{path.stem}", path):
        return image
    try:
        return index.find(_parse(path, options).findtext("filename", ""), path)
    except InputError:
        return None  # reported when the file is read


def _parse(path: Path, options: ReadOptions) -> Element:
    text = read_whole(path, options.encoding, limits.MAX_MARKUP_CHARACTERS)
    try:
        return ElementTree.fromstring(text.lstrip())
    except DefusedXmlException:
        raise InputError(f"{path} declares XML entities, which are never expanded") from None
    except ParseError as error:
        raise InputError(f"{path} is not valid XML: {error}") from None


def _annotation(path: Path, index: ImageIndex, options: ReadOptions) -> Annotation:
    root = _parse(path, options)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"{path} is not Pascal VOC: its top element is <{root.tag}>")
    image = _image(path, index, options)
    if image is None:
        raise InputError(f"{path}: its image {root.findtext('filename') or path.stem} is missing")
    sides = [root.findtext(f"size/{side}", "").strip() or 0 for side in ("width", "height")]
    width, height = numbers(sides, f"{path}: <size>")
    objects = enumerate(root.findall("object"), 1)
    boxes = [_box(element, f"{path}:object {number}") for number, element in objects]
    return Annotation(image, boxes, str(path), (width, height))


def _box(element: Element, where: str) -> Box:
    fields = {tag: element.findtext(f"bndbox/{tag}", "").strip() for tag in CORNERS}
    label = element.findtext("name", "").strip()
    for tag, text in {"name": label, **fields}.items():
        if not text:
            raise InputError(f"{where} has no <{tag}>")
    left, top, right, bottom = numbers(fields.values(), where)
    if left < right and top < bottom:  # a stray click stays degenerate, and is dropped as such
        left, top = left - 1, top - 1  # VOC counts pixels from 1, and includes the last
    difficult = is_true(element.findtext("difficult"))
    return Box((left, top, right, bottom), label, where, difficult=difficult)
