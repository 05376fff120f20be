"""Writes the tickets for agents_sdk.py, as JSON Lines.

python experiments/programs/tickets.py > tickets.jsonl
"""

import json
import random

THINGS = "lamp kettle chair jacket camera guitar tent watch printer bicycle mirror blanket"
COMPLAINTS = {
    "billing": [
        "I was charged twice for the {}.",
        "Please refund what I paid for the {}.",
        "The {} cost more than its listed price.",
        "My discount was not taken off the {}.",
        "The tax on the {} is too high.",
        "I paid for the {}, but you still ask for money.",
    ],
    "shipping": [
        "My {} has not arrived.",
        "The courier left the {} at the wrong house.",
        "When will the {} be delivered?",
        "The {} has been stuck at the depot for a week.",
        "The box with my {} got lost on the way.",
        "Can the driver bring the {} on Friday?",
    ],
    "accounts": [
        "I cannot log in to review the {}.",
        "I forgot my password after I chose the {}.",
        "Please change my user name before I rate the {}.",
        "My profile has been locked since I looked at the {}.",
        "Someone else signed in as me and saved a {}.",
        "Delete my profile and the {} on my wish list.",
    ],
}


def ticket(rng):
    desk = rng.choice(list(COMPLAINTS))
    complaint = rng.choice(COMPLAINTS[desk]).format(rng.choice(THINGS.split()))
    kinds = rng.sample(["invoice", "parcel", "customer"], 3)
    numbers = dict(zip(kinds, rng.sample(range(100, 1000), 3), strict=True))
    listed = ", ".join(f"{kind} {number}" for kind, number in numbers.items())
    return {"question": f"Ref: {listed}. {complaint}", "numbers": numbers, "answer": desk}


if __name__ == "__main__":
    rng = random.Random(0)
    for _ in range(2000):
        print(json.dumps(ticket(rng)))
