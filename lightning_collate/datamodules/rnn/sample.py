"""Generated requests to a voice assistant, labelled by intent."""

import csv
import random
from pathlib import Path

TEXTS_A_CLASS = 400
TEMPLATES = {
    "weather": [
        "will it {fall} in {city}",
        "what is the forecast for {city}",
        "how {warmth} is it in {city}",
        "is it going to {fall}",
        "do I need {wear} in {city}",
    ],
    "music": [
        "play some {genre}",
        "put on my {genre} playlist",
        "I want to hear {genre} from {city}",
        "find a {genre} song",
        "turn up the {genre} music",
    ],
    "travel": [
        "book a {ride} to {city}",
        "when does the {ride} leave for {city}",
        "I need a {ride} ticket",
        "find a cheap {ride} to {city}",
        "how long is the {ride} trip",
    ],
    "food": [
        "order some {dish}",
        "find a recipe for {dish}",
        "where can I eat {dish} in {city}",
        "book a table for dinner in {city}",
        "I want to cook {dish}",
    ],
    "reminder": [
        "remind me to {chore}",
        "set an alarm so I {chore}",
        "do not let me forget to {chore}",
        "make a note to {chore}",
        "wake me up in time to {chore}",
    ],
}
SLOTS = {
    "city": ["Paris", "Lagos", "Lima", "Oslo", "Tokyo", "Cairo", "Delhi", "Quito", "Perth", "Rome"],
    "fall": ["rain", "snow", "hail", "freeze"],
    "warmth": ["hot", "cold", "windy", "humid"],
    "wear": ["an umbrella", "a coat", "sunscreen"],
    "genre": ["jazz", "rock", "folk", "piano", "reggae", "blues"],
    "ride": ["train", "flight", "bus", "ferry"],
    "dish": ["pizza", "noodles", "soup", "curry", "tacos", "sushi"],
    "chore": ["call the bank", "water the plants", "pay the rent", "walk the dog", "buy stamps"],
}
# Shared by all classes, so that the telling words lie anywhere in texts of any length.
OPENINGS = ["", "", "", "hey, ", "okay, ", "sorry, ", "one more thing, ", "before I go out, "]
TIMES = ["", "", " today", " tonight", " tomorrow", " on Friday", " this weekend", " at noon"]
CLOSINGS = ["", "", "", ", please", ", thanks", ", if you can", ", when you have a moment"]


def write_requests(folder: Path) -> Path:
    rng = random.Random(0)
    rows: dict[str, str] = {}
    for label, templates in TEMPLATES.items():
        wanted = len(rows) + TEXTS_A_CLASS
        while len(rows) < wanted:
            core = rng.choice(templates).format(**{k: rng.choice(v) for k, v in SLOTS.items()})
            rows[rng.choice(OPENINGS) + core + rng.choice(TIMES) + rng.choice(CLOSINGS)] = label
    path = folder / "requests.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rng.sample(list(rows.items()), len(rows))])
    return path
