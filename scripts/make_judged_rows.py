"""Writes the synthetic rows of reflection, RLAIF and GSM8K into their folders. The templates are model-written."""

import itertools
import json
import random
from pathlib import Path

from raylrl.tasks.reflection.notes import REFLECTION_KEYS, reflection_prompt
from raylrl.tasks.reflection.rows import CORRECTIONS_COLUMN

TASKS = Path(__file__).parents[1] / "raylrl/tasks"

# Replies must be short, as one that is cut off loses its pair whatever its style.
REQUESTS = [f"Give one short title for a {it} about {{}}." for it in ("song", "film", "book", "painting")]
REQUESTS += ["Write a five-word headline about {}.", "Write a short slogan for {}."]
SUBJECTS = itertools.product(
    ["a quiet", "an old", "a distant", "a new", "a busy"],
    ["morning", "town", "road", "friend", "house", "garden", "journey", "song", "evening", "dream"],
)

# A preference, as the user demands it and as the notes should have it.
PREFERENCES = [
    (["Put it in bullet points.", "I want a bulleted list."], "Use bullet points."),
    (["That is too long.", "Far fewer words, please."], "Keep replies short."),
    (["Give me an example.", "I need to see an example."], "Include an example."),
    (["Drop the pleasantries.", "No small talk, please."], "Skip small talk."),
    (["Go one step at a time.", "Break it into steps."], "Explain step by step."),
    (["Do not use jargon.", "Those words are too technical."], "Use plain words."),
    (["Start with the answer.", "Tell me the result first."], "Give the answer first."),
    (["Say where that comes from.", "What is your source?"], "Cite sources."),
    (["Please be kinder.", "That sounded rude."], "Be polite and warm."),
    (["Show it as a table.", "I would like a table."], "Use tables."),
]
TOPICS = ["fractions", "taxes", "tides", "vaccines", "chess", "magnets", "bread", "verbs", "loans", "rainbows"]
TOPICS += ["volcanoes", "batteries", "maps", "sleep", "compost"]
PERSONAS = ["A nurse who studies at night", "A retired carpenter"]

NAMES = ["Ava", "Ben", "Chen", "Dara", "Eli"]
THINGS = ["apples", "coins", "books", "shells"]


def chats():
    for request, words in itertools.product(REQUESTS, list(SUBJECTS)):
        yield {"conversation": [{"role": "user", "content": request.format(" ".join(words))}]}


def reflections():
    instruction = (TASKS / "reflection/prompts/reflection.txt").read_text().strip()
    for (demands, note), topic in itertools.product(PREFERENCES, TOPICS):
        for demand in demands:
            turns = [f"Explain {topic}.", "Sure, here is an overview.", demand]
            conversation = [{"role": ("user", "assistant")[n % 2], "content": it} for n, it in enumerate(turns)]
            answer = {
                "role": "assistant",
                "content": json.dumps(dict(zip(REFLECTION_KEYS, ["A correction.", note], strict=True))),
            }
            yield {
                "messages": [*reflection_prompt(instruction, "", conversation), answer],
                CORRECTIONS_COLUMN: [demand],
            }


def users(rng):
    for number, persona in enumerate(PERSONAS):
        wishes = [f"You insist on this: {note}" for _, note in rng.sample(PREFERENCES, 3)]
        yield {"i": number, "persona": persona, "preferences": wishes}


def sums(rng, count):
    cases = list(itertools.product(NAMES, THINGS, range(3, 13), range(2, 9), "+-"))
    for name, things, start, change, sign in rng.sample([it for it in cases if it[2] > it[3]], count):
        verb, result = ("gets", start + change) if sign == "+" else ("loses", start - change)
        question = f"{name} has {start} {things} and {verb} {change}. How many {things} does {name} have now?"
        yield {"question": question, "answer": f"{start} {sign} {change} = {result}\n#### {result}"}


if __name__ == "__main__":
    rng = random.Random(0)
    files = {
        "rlaif/chats": chats(),
        "reflection/reflections": reflections(),
        "reflection/users": users(rng),
        "reflection/problems": (
            {"problem": it["question"], "solution": it["answer"].split()[-1]} for it in sums(rng, 3)
        ),
        "gsm8k/problems": sums(rng, 200),
    }
    for name, rows in files.items():
        (TASKS / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
