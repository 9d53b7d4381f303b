"""Generated English-French pairs, from a small grammar that keeps both sides correct."""

import random
from pathlib import Path
from typing import NamedTuple

import yaml

PAIRS = 4000
WORDS = yaml.safe_load(Path(__file__).with_name("sample_words.yaml").read_bytes())


class Phrase(NamedTuple):
    english: str
    french: str
    person: int = 1  # which form of a verb follows


def write_translations(folder: Path) -> Path:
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
        subject = Phrase(*rng.choice(WORDS["pronouns"]))
    else:
        subject = _noun_phrase(rng, "beings")
    negated, transitive = rng.random() < 0.3, rng.random() < 0.7
    verb, forms = rng.choice(WORDS["transitive" if transitive else "intransitive"])
    singular, form = subject.person == 1, forms[subject.person]
    if negated:
        english = f"{subject.english} {'does' if singular else 'do'} not {verb}"
        french = _join(subject.french, _join("ne", form)) + " pas"
    else:
        english, french = f"{subject.english} {verb}{'s' * singular}", _join(subject.french, form)
    phrases = [Phrase(english, french)]
    if transitive:
        kind = rng.choice(["things", "things", "beings"])
        phrases.append(_noun_phrase(rng, kind, verb != "like" and rng.random() < 0.4, negated))
    if rng.random() < 0.3:
        phrases.append(Phrase(*rng.choice(WORDS["places"])))
    return " ".join(each.english for each in phrases), " ".join(each.french for each in phrases)


def _noun_phrase(
    rng: random.Random, kind: str, indefinite: bool = False, negated: bool = False
) -> Phrase:
    english, french, is_feminine = rng.choice(WORDS[kind])
    ending = "s" if not indefinite and rng.random() < 0.3 else ""
    english, french = english + ending, french + ending
    if rng.random() < 0.5:
        adjectives = WORDS["qualities"] + WORDS["moods" if kind == "beings" else "colours"]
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
