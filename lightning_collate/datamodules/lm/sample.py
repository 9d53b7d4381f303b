"""The generated sample: short notes on who keeps what where, each with a question."""

import json
from pathlib import Path
from random import Random

KEEPERS = ("baker", "sailor", "teacher", "farmer", "doctor", "painter", "miller", "tailor")
COLOURS = ("red", "green", "blue", "black", "white", "yellow")
THINGS = ("key", "lamp", "book", "coin", "map", "bell", "cup", "rope")
PLACES = ("attic", "cellar", "garden", "kitchen", "barn", "tower")
ASIDES = ("It is raining.", "The door is open.", "Nobody else is at home.", "It is getting late.")
ROWS = 3000


def write_questions(folder: Path) -> Path:
    rng, path = Random(0), folder / "questions.jsonl"
    with open(path, "w", encoding="utf-8") as file:
        for _ in range(ROWS):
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
