"""Writes the problems of the example programs, as JSON Lines.

python experiments/programs/questions.py > questions.jsonl
"""

import json
import random

PEOPLE = "Ana Ben Carl Dora Emma Finn Gina Hugo Ida Jon Kate Leo Mia Nick Olga Paul Rosa Sam"
CITIES = "Athens Berlin Boston Cairo Delhi Dublin Lima Lisbon London Madrid Oslo Paris Prague Rome Tokyo"


def question(rng):
    homes = list(zip(rng.sample(PEOPLE.split(), 4), rng.sample(CITIES.split(), 4), strict=True))
    person, city = rng.choice(homes)
    notes = [f"{name} lives in {home}." for name, home in homes]
    return {"notes": notes, "question": f"Where does {person} live?", "answer": city}


if __name__ == "__main__":
    rng = random.Random(0)
    for _ in range(3000):
        print(json.dumps(question(rng)))
