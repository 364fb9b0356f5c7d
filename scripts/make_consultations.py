"""Writes the synthetic Learn2Ask rows that the `cpu` profile trains on.

    python scripts/make_consultations.py > raylrl/tasks/learn2ask/consultations.jsonl

The templates are model-written and are no medical advice. Each consultation needs one question, after which the
patient closes the interview. That makes when to stop plain enough for a 135M model to learn in a few steps.
"""

import json
import random
from collections.abc import Iterator

CONSULTATIONS = 260

# Each diagnosis, with its symptom and then two options each for the symptom's nature, location and trigger.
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
SEVERITIES = ["mild", "severe"]
OPENINGS = ["I have {}.", "I've had {} since Monday.", "Hello, I woke up with {}.", "I need something for {}."]
CLOSINGS = ["Please recommend a medicine.", "That is all.", "Nothing else.", "Just name a medicine."]
# Each aspect of a symptom, with the doctor's question, which offers both options, and the patient's answer.
EXCHANGES = {
    "nature": ("Does it feel {} or {}?", "It feels {}."),
    "location": ("Is it in the {} or the {}?", "In the {}."),
    "trigger": ("Is it worse with {} or {}?", "Worse with {}."),
    "severity": ("Is it {} or {}?", "It is {}."),
}


def make_consultation(session_id: int, rng: random.Random) -> Iterator[dict]:
    """Yields the two rows of one consultation. In the first the doctor should ask, and in the second should stop."""
    diagnosis = rng.choice(list(CASES))
    symptom, natures, locations, triggers = CASES[diagnosis]
    options = {"nature": natures, "location": locations, "trigger": triggers, "severity": SEVERITIES}

    # The doctor asks about one aspect of the symptom, and the patient may volunteer another.
    asked_aspect, volunteered_aspect = rng.sample(list(EXCHANGES), 2)
    question_template, answer_template = EXCHANGES[asked_aspect]
    asked_fact = rng.choice(options[asked_aspect])
    _, volunteered_template = EXCHANGES[volunteered_aspect]
    volunteered_fact = rng.choice(options[volunteered_aspect])
    does_volunteer = rng.choice([False, True])

    opening = rng.choice(OPENINGS).format(symptom)
    if does_volunteer:
        opening += " " + volunteered_template.format(volunteered_fact)
    closing = rng.choice(CLOSINGS)
    messages = [
        {"role": "user", "content": opening},
        {"role": "assistant", "content": question_template.format(*options[asked_aspect])},
        {"role": "user", "content": f"{answer_template.format(asked_fact)} {closing}"},
    ]

    # `info_truth` is what the patient has yet to disclose, and so what a good question would ask for.
    yield {
        "cid": f"{session_id}_1",
        "session_id": session_id,
        "diagn": diagnosis,
        "messages": messages[:1],
        "decision_truth": "continue",
        "info_truth": f"symptom {asked_aspect}: {asked_fact}",
    }
    yield {
        "cid": f"{session_id}_2",
        "session_id": session_id,
        "diagn": diagnosis,
        "messages": messages,
        "decision_truth": "stop",
        "info_truth": "",
    }


if __name__ == "__main__":
    generator = random.Random(0)
    for number in range(CONSULTATIONS):
        for row in make_consultation(number, generator):
            print(json.dumps(row))
