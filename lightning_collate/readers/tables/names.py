"""Column names that people commonly use."""

import re
from collections.abc import Sequence

TEXT = {
    *("text", "texts", "sentence", "review", "message", "content", "body", "tweet", "comment"),
    *("question", "document", "utterance", "sms", "sequence", "input", "headline", "phrase"),
}
LABEL = {
    *("label", "labels", "class", "category", "target", "sentiment", "intent", "topic"),
    *("polarity", "emotion", "y"),
}
SOURCE = {"source", "src", "input", "original", "instruction"}
TARGET = {"target", "tgt", "trg", "output", "translation", "reference"}
BOOKKEEPING = {"id", "idx", "index", "guid", "unnamed", "attribution", "license", "licence"}
# Each language's ISO 639 codes and English name.
_LANGUAGES = (
    "en eng english;fr fra fre french;de deu ger german;es spa spanish;it ita italian;"
    "pt por portuguese;nl nld dutch;ru rus russian;zh zho cmn chinese mandarin;ja jpn japanese;"
    "ko kor korean;ar ara arabic;hi hin hindi;cs ces czech;pl pol polish;tr tur turkish;"
    "sv swe swedish;fi fin finnish;ro ron romanian;uk ukr ukrainian;vi vie vietnamese;"
    "el ell greek;hu hun hungarian;da dan danish;th tha thai;heb hebrew;ind indonesian"
)
LANGUAGES = {name: group[:2] for group in _LANGUAGES.split(";") for name in group.split()}
OTHER = {"name", "surname", "word", "title", "language", "answer", "front", "back"}
OTHER |= {"image", "file", "filename", "file_name", "image_id", "path"}
OTHER |= {"prompt", "completion", "response", "context", "solution", "messages", "conversations"}
KNOWN = TEXT | LABEL | SOURCE | TARGET | BOOKKEEPING | OTHER | set(LANGUAGES)
FLAGS = dict.fromkeys(("1", "1.", "1.0", "true"), True)
FLAGS |= dict.fromkeys(("0", "0.", "0.0", "false"), False)


def as_list(stated: str | int | Sequence[str | int] | None) -> list[str | int]:
    """The columns that an option names."""
    return [] if stated is None else [stated] if isinstance(stated, str | int) else list(stated)


def words(name: str) -> list[str]:
    """
    >>> words(" Review_text"), words("SentenceId")
    (['review', 'text'], ['sentence', 'id'])
    """
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def same_name(one: str, other: str) -> bool:
    return "".join(words(one)) == "".join(words(other)) != ""


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?", cell))


def is_fraction(cell: str) -> bool:
    """Whether the cell is a number that is not whole, such as 2.5, 2,5 or .5."""
    cell = re.sub(r"^([-+]?)\.", r"\g<1>0.", cell)
    return is_number(cell) and not float(cell.replace(",", ".")).is_integer()


def is_attribution(cell: str) -> bool:
    """The credit that ends each row of newer Tatoeba exports."""
    return cell.lstrip().startswith(("CC-BY", "CC BY", "CC0"))
