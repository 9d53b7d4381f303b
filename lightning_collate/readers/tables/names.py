"""The names that people commonly give to columns, by the role that a column plays."""

import re
from collections.abc import Sequence

# Each role's names, with the plainest first.
ROLES: dict[str, tuple[str, ...]] = {
    # Texts with a class each
    "text": (
        *("text", "texts", "sentence", "review", "message", "content", "body", "tweet", "comment"),
        *("question", "document", "utterance", "sms", "sequence", "input", "headline", "phrase"),
    ),
    "label": (
        *("label", "labels", "class", "category", "target", "sentiment", "intent", "topic"),
        *("polarity", "emotion", "y"),
    ),
    # Sentence pairs
    "source": ("source", "src", "input", "original", "instruction"),
    "target": ("target", "tgt", "trg", "output", "translation", "reference"),
    # A language model's data
    "document": ("text", "content", "document", "body", "story", "code"),
    "prompt": ("prompt", "instruction", "question", "problem", "query"),
    "context": ("input", "context"),  # It follows the prompt, as in Alpaca's and Dolly's data.
    "completion": ("completion", "response", "output", "answer", "solution", "target"),
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation"),
    # Series with a row a step
    "time": ("time", "timestamp", "step", "timestep", "t", "date", "datetime", "frame"),
    # What a row belongs to
    "split": ("split", "set", "subset", "partition", "usage", "phase", "stage", "dataset"),
    "group": (
        *("patient", "subject", "speaker", "participant", "person", "user", "author", "writer"),
        *("session", "lesion", "case", "study", "video", "conversation", "dialogue", "group"),
    ),
}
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
OTHER |= {"split", "bbox", "xmin", "ymin", "xmax", "ymax"}
# A first row that holds these is a header.
KNOWN = {name for role in ("text", "label", "source", "target") for name in ROLES[role]}
KNOWN |= BOOKKEEPING | OTHER | set(LANGUAGES)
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
