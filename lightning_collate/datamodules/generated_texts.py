"""The generated data that the text tasks run on when they are given none."""

import csv
import json
import random
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

TEXTS_A_CLASS = 400
PAIRS = 4000
KEEPERS = ("baker", "sailor", "teacher", "farmer", "doctor", "painter", "miller", "tailor")
COLOURS = ("red", "green", "blue", "black", "white", "yellow")
THINGS = ("key", "lamp", "book", "coin", "map", "bell", "cup", "rope")
PLACES = ("attic", "cellar", "garden", "kitchen", "barn", "tower")
ASIDES = ("It is raining.", "The door is open.", "Nobody else is at home.", "It is getting late.")
QUESTIONS = 3000


def write_requests(folder: Path) -> Path:
    """Requests to a voice assistant, labelled by intent."""
    words = _words("requests")
    rng = random.Random(0)
    rows: dict[str, str] = {}
    for label, templates in words["templates"].items():
        wanted = len(rows) + TEXTS_A_CLASS
        while len(rows) < wanted:
            template = rng.choice(templates)
            core = template.format(**{k: rng.choice(v) for k, v in words["slots"].items()})
            before, time, after = (rng.choice(words[k]) for k in ("openings", "times", "closings"))
            rows[before + core + time + after] = label
    path = folder / "requests.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rng.sample(list(rows.items()), len(rows))])
    return path


class Phrase(NamedTuple):
    english: str
    french: str
    person: int = 1  # which form of a verb follows


def write_translations(folder: Path) -> Path:
    """English-French pairs, from a small grammar that keeps both sides correct."""
    rng = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < PAIRS:
        english, french = (side[0].upper() + side[1:] + "." for side in _sentence(rng))
        if max(len(english.split()), len(french.split())) <= 14:
            pairs[english] = french
    path = folder / "english_french.tsv"
    rows = [("english", "french"), *pairs.items()]
    path.write_bytes("".join(f"{left}\t{right}\n" for left, right in rows).encode())
    return path


def _sentence(rng: random.Random) -> tuple[str, str]:
    if rng.random() < 0.4:
        subject = Phrase(*rng.choice(_words("translations")["pronouns"]))
    else:
        subject = _noun_phrase(rng, "beings")
    negated, transitive = rng.random() < 0.3, rng.random() < 0.7
    verb, forms = rng.choice(_words("translations")["transitive" if transitive else "intransitive"])
    singular, form = subject.person == 1, forms[subject.person]
    if negated:
        english = f"{subject.english} {'does' if singular else 'do'} not {verb}"
        french = _join(subject.french, _join("ne", form)) + " pas"
    else:
        english = f"{subject.english} {verb}{'s' if singular else ''}"
        french = _join(subject.french, form)
    phrases = [Phrase(english, french)]
    if transitive:
        kind = rng.choice(["things", "things", "beings"])
        phrases.append(_noun_phrase(rng, kind, verb != "like" and rng.random() < 0.4, negated))
    if rng.random() < 0.3:
        phrases.append(Phrase(*rng.choice(_words("translations")["places"])))
    return " ".join(each.english for each in phrases), " ".join(each.french for each in phrases)


def _noun_phrase(
    rng: random.Random, kind: str, indefinite: bool = False, negated: bool = False
) -> Phrase:
    english, french, is_feminine = rng.choice(_words("translations")[kind])
    ending = "s" if not indefinite and rng.random() < 0.3 else ""
    english, french = english + ending, french + ending
    if rng.random() < 0.5:
        adjectives = (
            _words("translations")["qualities"]
            + _words("translations")["moods" if kind == "beings" else "colours"]
        )
        adjective, masculine, feminine, comes_first = rng.choice(adjectives)
        agreed = (feminine if is_feminine else masculine) + ending
        english = f"{adjective} {english}"
        french = f"{agreed} {french}" if comes_first else f"{french} {agreed}"
    if indefinite:
        article = "de" if negated else "une" if is_feminine else "un"
        return Phrase(f"{'an' if english[0] in 'aeiou' else 'a'} {english}", _join(article, french))
    article = "les" if ending else "la" if is_feminine else "le"
    return Phrase(f"the {english}", _join(article, french), 3 if ending else 1)


def _join(word: str, rest: str) -> str:
    """With elision: `le` and `arbre` give `l'arbre`."""
    if word in ("je", "ne", "le", "la", "de") and rest[0] in "aeéiou":
        return f"{word[0]}'{rest}"
    return f"{word} {rest}"


def write_questions(folder: Path) -> Path:
    """Short notes on who keeps what where, each with a question."""
    rng, path = random.Random(0), folder / "questions.jsonl"
    with open(path, "w", encoding="utf-8") as file:
        for _ in range(QUESTIONS):
            keeper, colour, thing, place = map(rng.choice, (KEEPERS, COLOURS, THINGS, PLACES))
            notes = rng.sample(ASIDES, rng.randrange(len(ASIDES)))
            fact = f"The {keeper} keeps a {colour} {thing} in the {place}."
            notes.insert(rng.randint(0, len(notes)), fact)
            question, answer = rng.choice(
                [
                    (f"Where is the {thing}?", f"The {thing} is in the {place}."),
                    (f"Who keeps the {thing}?", f"The {keeper} does."),
                    (f"What is in the {place}?", f"A {colour} {thing}."),
                ]
            )
            row = {"prompt": " ".join([*notes, question]), "completion": answer}
            file.write(json.dumps(row) + "\n")
    return path


@cache
def _words(name: str) -> Any:
    return yaml.safe_load(Path(__file__).with_name(f"generated_{name}.yaml").read_bytes())
