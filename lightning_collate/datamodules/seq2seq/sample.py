"""Generated English-French pairs, from a small grammar that keeps both sides correct."""

import random
from pathlib import Path
from typing import NamedTuple

PAIRS = 4000


class Noun(NamedTuple):
    english: str
    french: str
    feminine: bool


class Adjective(NamedTuple):
    english: str
    masculine: str
    feminine: str
    comes_first: bool


class Verb(NamedTuple):
    english: str
    french: tuple[str, str, str, str]  # je, il, nous, ils


class Phrase(NamedTuple):
    english: str
    french: str
    person: int = 1  # a position in `Verb.french`


BEINGS = [
    *(Noun("cat", "chat", False), Noun("dog", "chien", False), Noun("boy", "garçon", False)),
    *(Noun("girl", "fille", True), Noun("cow", "vache", True), Noun("turtle", "tortue", True)),
    *(Noun("elephant", "éléphant", False), Noun("bee", "abeille", True)),
]
THINGS = [
    *(Noun("book", "livre", False), Noun("bicycle", "vélo", False), Noun("key", "clé", True)),
    *(Noun("house", "maison", True), Noun("car", "voiture", True), Noun("apple", "pomme", True)),
    *(Noun("tree", "arbre", False), Noun("ladder", "échelle", True)),
]
QUALITIES = [
    Adjective("small", "petit", "petite", True),
    Adjective("big", "grand", "grande", True),
    Adjective("pretty", "joli", "jolie", True),
]
MOODS = [
    Adjective("tired", "fatigué", "fatiguée", False),
    Adjective("sad", "triste", "triste", False),
    Adjective("clever", "intelligent", "intelligente", False),
]
COLOURS = [
    Adjective("red", "rouge", "rouge", False),
    Adjective("green", "vert", "verte", False),
    Adjective("black", "noir", "noire", False),
    Adjective("white", "blanc", "blanche", False),
]
TRANSITIVE = [
    Verb("see", ("vois", "voit", "voyons", "voient")),
    Verb("like", ("aime", "aime", "aimons", "aiment")),
    Verb("find", ("trouve", "trouve", "trouvons", "trouvent")),
    Verb("draw", ("dessine", "dessine", "dessinons", "dessinent")),
    Verb("want", ("veux", "veut", "voulons", "veulent")),
]
INTRANSITIVE = [
    Verb("sleep", ("dors", "dort", "dormons", "dorment")),
    Verb("sing", ("chante", "chante", "chantons", "chantent")),
    Verb("wait", ("attends", "attend", "attendons", "attendent")),
    Verb("play", ("joue", "joue", "jouons", "jouent")),
]
PRONOUNS = [
    Phrase("I", "je", 0),
    Phrase("he", "il"),
    Phrase("she", "elle"),
    Phrase("we", "nous", 2),
    Phrase("they", "ils", 3),
]
PLACES = [
    Phrase("in the garden", "dans le jardin"),
    Phrase("near the river", "près de la rivière"),
    Phrase("behind the school", "derrière l'école"),
    Phrase("at the beach", "à la plage"),
]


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
    subject = rng.choice(PRONOUNS) if rng.random() < 0.4 else _noun_phrase(rng, BEINGS, MOODS)
    negated, transitive = rng.random() < 0.3, rng.random() < 0.7
    verb = rng.choice(TRANSITIVE if transitive else INTRANSITIVE)
    singular, form = subject.person == 1, verb.french[subject.person]
    if negated:
        english = f"{subject.english} {'does' if singular else 'do'} not {verb.english}"
        french = _join(subject.french, _join("ne", form)) + " pas"
    else:
        english = f"{subject.english} {verb.english}{'s' * singular}"
        french = _join(subject.french, form)
    rest = []
    if transitive:
        nouns, adjectives = rng.choice([(THINGS, COLOURS), (THINGS, COLOURS), (BEINGS, MOODS)])
        indefinite = verb.english != "like" and rng.random() < 0.4
        rest.append(_noun_phrase(rng, nouns, adjectives, indefinite, negated))
    if rng.random() < 0.3:
        rest.append(rng.choice(PLACES))
    return (
        " ".join([english, *(phrase.english for phrase in rest)]),
        " ".join([french, *(phrase.french for phrase in rest)]),
    )


def _noun_phrase(
    rng: random.Random,
    nouns: list[Noun],
    adjectives: list[Adjective],
    indefinite: bool = False,
    negated: bool = False,
) -> Phrase:
    noun = rng.choice(nouns)
    ending = "s" if not indefinite and rng.random() < 0.3 else ""
    english, french = noun.english + ending, noun.french + ending
    if rng.random() < 0.5:
        adjective = rng.choice(QUALITIES + adjectives)
        agreed = (adjective.feminine if noun.feminine else adjective.masculine) + ending
        english = f"{adjective.english} {english}"
        french = f"{agreed} {french}" if adjective.comes_first else f"{french} {agreed}"
    if indefinite:
        article = "de" if negated else "une" if noun.feminine else "un"
        return Phrase(f"{'an' if english[0] in 'aeiou' else 'a'} {english}", _join(article, french))
    article = "les" if ending else "la" if noun.feminine else "le"
    return Phrase(f"the {english}", _join(article, french), 3 if ending else 1)


def _join(word: str, rest: str) -> str:
    """With elision: `le` and `arbre` give `l'arbre`."""
    if word in ("je", "ne", "le", "la", "de") and rest[0] in "aeéiou":
        return f"{word[0]}'{rest}"
    return f"{word} {rest}"
