"""YOLO: a text file of boxes an image, as Ultralytics, Roboflow, CVAT and labelImg lay them out."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_collate.errors import InputError
from lightning_collate.readers import layout
from lightning_collate.readers.detection.boxes import (
    AnnotatedImage,
    Annotation,
    Box,
    Legend,
    box_splits,
    numbers,
)
from lightning_collate.readers.detection.image_index import ImageIndex
from lightning_collate.readers.detection.yolo_config import Config, find_config
from lightning_collate.readers.faults import skippable
from lightning_collate.readers.joining import UNLABELLED, telling
from lightning_collate.readers.lines import placed_lines
from lightning_collate.readers.records import Notes, ReadOptions, Source

# A box may pass the edge of its image, but one this far out is in pixels.
LARGEST_FRACTION = 1.5


def open_yolo(data: Path, index: ImageIndex, options: ReadOptions) -> Source[AnnotatedImage] | None:
    config = find_config(data, index, options)
    groups = config.splits or index.by_folder(index.images)
    labels = {image: _label_file(image) for group in groups.values() for image in group}
    used = {file for file in labels.values() if file}
    if not used:
        return None
    # An image without a label file has no objects; a whole split of them is just not labelled.
    unlabelled = [
        split
        for split, group in groups.items()
        if not any(labels[image] for image in group) and all(map(Path.exists, group))
    ]
    folders = {file.parent for file in used}
    orphans = [
        file
        for file in index.files
        if file.suffix == ".txt" and file.parent in folders and file not in used
        if file not in config.files and not layout.is_document(file)
    ]

    ids = {name: number for number, name in reversed(config.names.items())}
    legend = Legend(ids, dict.fromkeys(ids, config.keypoint_flip) if config.keypoint_flip else {})

    def annotations(group: Sequence[Path], notes: Notes) -> Iterator[Annotation]:
        for image in group:
            file = labels[image]
            if file is None:
                notes.tell("images without a label file are kept, as images without objects")
            with skippable(file, options, notes):
                boxes = list(_boxes(file, config, options)) if file else []
                yield Annotation(image, boxes, str(file or image), normalised=True, legend=legend)

    unused = [("label file without an image in any split", file) for file in orphans]
    unused += [("image in no split", image) for image in index.images if image not in labels]
    unused += [("corrupt or missing file", place) for place in config.missing]
    labelled = {split: group for split, group in groups.items() if split not in unlabelled}
    splits = box_splits(labelled, annotations, options, unused)
    classes = list(dict.fromkeys(config.names.values()))
    withheld = {image for split in unlabelled for image in groups[split]}
    images = sorted(image for image in {*labels, *index.images} - withheld if image.exists())
    reasons = config.unused | dict.fromkeys(sorted({i.parent for i in withheld}), UNLABELLED)
    source = Source(
        "yolo", [*config.files, *sorted(used), *orphans, *images], splits, classes, ids, reasons
    )
    return telling(source, config.remarks, config.doubts)


def _label_file(image: Path) -> Path | None:
    """Under `labels` in place of the innermost `images`, or else beside the image."""
    parts = image.with_suffix(".txt").parts
    places = [i for i, part in enumerate(parts) if part.lower() in ("images", "jpegimages")]
    candidates = [
        Path(*parts[:place], name, *parts[place + 1 :])
        for place in places[-1:]
        for name in ("labels", "Labels")
    ]
    return next(filter(Path.is_file, [*candidates, Path(*parts)]), None)


def _boxes(path: Path, config: Config, options: ReadOptions) -> Iterator[Box]:
    for line, where in placed_lines(path, options.encoding):
        if not line:
            continue
        label, *values = numbers(line.split(), where)
        points, outline = [], None
        if config.keypoint_shape:
            values, points = values[:4], values[4:]
            points = (
                _keypoints(points, config.keypoint_shape, where) if options.keypoints else points
            )
        if len(values) == 5 and values[4].is_integer():
            values.pop()  # CVAT appends a track id
        if not label.is_integer() or label < 0 or (config.names and label not in config.names):
            raise InputError(f"{where}: {label:g} is not one of the class numbers")
        if len(values) == 4:
            x, y, width, height = values
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(values) >= 6 and len(values) % 2 == 0:  # an outline, or a rotated box
            xs, ys, outline = values[::2], values[1::2], values
            corners = (min(xs), min(ys), max(xs), max(ys))
        else:
            raise InputError(f"{where}: {len(values) + 1} numbers; expected class x y width height")
        if max(map(abs, values)) > LARGEST_FRACTION:
            raise InputError(f"{where}: YOLO coordinates are fractions of the image, not pixels")
        name = config.names.get(int(label), str(int(label)))
        yield Box(corners, name, where, outline=outline, keypoints=points)


def _keypoints(values: list[float], shape: tuple[int, int], where: str) -> list[float]:
    """x, y and visibility of each. Without a visibility, a point at or below 0 is not labelled."""
    count, width = shape
    if width not in (2, 3) or len(values) not in (0, count * width):
        raise InputError(f"{where}: {len(values)} numbers follow the box; kpt_shape is {[*shape]}")
    points = [values[start : start + width] for start in range(0, len(values), width)]
    if any(max(point[:2]) > LARGEST_FRACTION for point in points):
        raise InputError(f"{where}: YOLO coordinates are fractions of the image, not pixels")
    return [
        value for point in points for value in [*point, 2 * (min(point) >= 0 and any(point))][:3]
    ]
