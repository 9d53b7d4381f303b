"""A translation memory in TMX, as a table with a column for each language."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from lightning_collate.readers.files.lines import DAMAGE, UNPACKERS
from lightning_collate.readers.records import Location
from lightning_collate.readers.refusals import explained
from lightning_collate.readers.tables.table import HEAD_ROWS, Fields, Table, flatten, record_table

LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
MARKUP = ("bpt", "ept", "it", "ph", "ut")  # They hold the formatting codes of the original file.


def open_tmx(path: Path) -> Table:
    head = [record for record, _ in islice(_units(path), HEAD_ROWS)]
    return record_table("tmx", str(path), head, lambda *_: _units(path))


def _units(path: Path) -> Iterator[tuple[Fields, str]]:
    """Each unit's texts by language, the source language first."""
    unpack, source, count = UNPACKERS.get(path.suffix.lower()), "", 0
    with (
        explained(f"{path} is not readable TMX", ParseError, DefusedXmlException, *DAMAGE),
        open(path, "rb") as file,
    ):
        for _, element in ElementTree.iterparse(unpack(file) if unpack else file):
            element.tag = element.tag.rpartition("}")[2]
            if element.tag == "header":
                source = element.get("srclang", "").lower()
            elif element.tag == "tu":
                count += 1
                yield flatten(_texts(element, source)), Location(str(path), part=f":unit {count}")
                element.clear()


def _texts(unit: Element, source: str) -> Fields:
    variants = {v.get(LANGUAGE, v.get("lang", "")).lower(): v for v in unit.iterfind("tuv")}
    # `en-US` is `en`, unless the unit has `en-GB` too.
    languages = [code.replace("_", "-").partition("-")[0] for code in variants]
    names = dict(
        zip(variants, languages if len(set(languages)) == len(variants) else variants, strict=True)
    )
    order = sorted(variants, key=lambda code: (code != source, code[:2] != source[:2]))
    return {names[code]: "".join(map(_text, variants[code].iterfind("seg"))) for code in order}


def _text(element: Element) -> str:
    inner = (("" if each.tag in MARKUP else _text(each)) + (each.tail or "") for each in element)
    return (element.text or "") + "".join(inner)
