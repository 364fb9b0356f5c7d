"""Writes the synthetic Learn2Ask rows that the `cpu` profile trains on.

    python scripts/make_consultations.py > raylrl/tasks/learn2ask/consultations.jsonl

The templates are model-written and are no medical advice. Each consultation needs one question, after which the
patient closes the interview. That makes when to stop plain enough for a 135M model to learn in a few steps.
"""

import json
import random
from collections.abc import Iterator

CONSULTATIONS = 260

# diagnosis: (symptom, natures, locations, triggers)
CASES = {
    "Bronchitis": ("a cough", ["dry", "wet"], ["throat", "chest"], ["cold air", "exercise"]),
    "Migraine": ("a headache", ["throbbing", "pressing"], ["temples", "forehead"], ["bright light", "stress"]),
    "Gastritis": ("stomach pain", ["burning", "cramping"], ["upper belly", "lower belly"], ["meals", "coffee"]),
    "Dermatitis": ("a rash", ["itchy", "sore"], ["arms", "legs"], ["soap", "heat"]),
    "Muscle strain": ("back pain", ["sharp", "dull"], ["lower back", "upper back"], ["lifting", "sitting"]),
    "Pharyngitis": ("a sore throat", ["scratchy", "burning"], ["left side", "right side"], ["swallowing", "talking"]),
    "Arthritis": ("joint pain", ["stiff", "aching"], ["knees", "fingers"], ["walking", "damp weather"]),
    "Otitis": ("an earache", ["sharp", "dull"], ["left ear", "right ear"], ["chewing", "swimming"]),
    "Caries": ("a toothache", ["throbbing", "stabbing"], ["upper jaw", "lower jaw"], ["sweets", "cold drinks"]),
    "Conjunctivitis": ("sore eyes", ["itchy", "gritty"], ["left eye", "right eye"], ["pollen", "screens"]),
}
OPENINGS = ["I have {}.", "I've had {} since Monday.", "Hello, I woke up with {}.", "I need something for {}."]
CLOSINGS = ["Please recommend a medicine.", "That is all.", "Nothing else.", "Just name a medicine."]
# field: (question, answer)
EXCHANGES = {
    "nature": ("Does it feel {} or {}?", "It feels {}."),
    "location": ("Is it in the {} or the {}?", "In the {}."),
    "trigger": ("Is it worse with {} or {}?", "Worse with {}."),
    "severity": ("Is it {} or {}?", "It is {}."),
}


def consultation(session: int, rng: random.Random) -> Iterator[dict]:
    diagnosis = rng.choice(list(CASES))
    symptom, *choices = CASES[diagnosis]
    options = dict(zip(EXCHANGES, [*choices, ["mild", "severe"]], strict=True))
    asked, volunteered = rng.sample(list(EXCHANGES), 2)
    question, answer = EXCHANGES[asked]
    fact = rng.choice(options[asked])
    detail = rng.choice(["", EXCHANGES[volunteered][1].format(rng.choice(options[volunteered]))])
    opening = " ".join(filter(None, [rng.choice(OPENINGS).format(symptom), detail]))
    messages = [
        {"role": "user", "content": opening},
        {"role": "assistant", "content": question.format(*options[asked])},
        {"role": "user", "content": f"{answer.format(fact)} {rng.choice(CLOSINGS)}"},
    ]
    for cut, end, decision, info in [(1, 1, "continue", f"symptom {asked}: {fact}"), (2, 3, "stop", "")]:
        origin = {"cid": f"{session}_{cut}", "session_id": session, "diagn": diagnosis}
        yield origin | {"messages": messages[:end], "decision_truth": decision, "info_truth": info}


if __name__ == "__main__":
    generator = random.Random(0)
    for number in range(CONSULTATIONS):
        for row in consultation(number, generator):
            print(json.dumps(row))
