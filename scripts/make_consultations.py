"""Writes the synthetic Learn2Ask rows that the `cpu` profile trains on.

    python scripts/make_consultations.py > raylrl/tasks/learn2ask/consultations.jsonl

The templates are model-written and are no medical advice. A patient's last message says that there is nothing to add,
and asks for a medicine: a cue for when to stop that a 135M model can learn in minutes. Real logs have no such cue.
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
CLOSINGS = [
    f"{ending} {request}"
    for ending in ("That is all.", "Nothing else.", "That's everything.")
    for request in ("Please recommend a medicine.", "I am ready for a medicine.", "Just name a medicine, thanks.")
]
ASIDES = ["", "", "It worries me.", "It keeps me awake.", "It is getting worse."]
QUESTIONS_NEEDED = [1, 1, 1, 1, 2]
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
    facts = {field: rng.choice(options[field]) for field in rng.sample(list(EXCHANGES), rng.choice(QUESTIONS_NEEDED))}
    volunteered = [field for field in EXCHANGES if field not in facts][: rng.choice([0, 1])]
    said = [rng.choice(OPENINGS).format(symptom)]
    said += [EXCHANGES[field][1].format(rng.choice(options[field])) for field in volunteered]

    messages: list[dict] = []
    for cut in range(len(facts) + 1):
        to_come = list(facts)[cut:]
        said.append(rng.choice(ASIDES if to_come else CLOSINGS))
        messages.append({"role": "user", "content": " ".join(said).strip()})
        yield {
            "cid": f"{session}_{cut + 1}",
            "session_id": session,
            "diagn": diagnosis,
            "messages": list(messages),
            "decision_truth": "continue" if to_come else "stop",
            "info_truth": ", ".join(f"symptom {field}: {facts[field]}" for field in to_come),
        }
        if to_come:
            question, answer = EXCHANGES[to_come[0]]
            messages.append({"role": "assistant", "content": question.format(*options[to_come[0]])})
            said = [answer.format(facts[to_come[0]])]


if __name__ == "__main__":
    generator = random.Random(0)
    for number in range(CONSULTATIONS):
        for row in consultation(number, generator):
            print(json.dumps(row))
