"""Writes the synthetic rows of reflection, RLAIF and GSM8K into their folders. The templates are model-written."""

import itertools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

from raylrl.tasks.reflection.notes import REFLECTION_KEYS, reflection_prompt
from raylrl.tasks.reflection.rows import CORRECTIONS_COLUMN

TASKS = Path(__file__).parents[1] / "raylrl/tasks"
PREFERENCES_PER_USER = 3
REFLECTION_PROBLEMS = 3
GSM8K_PROBLEMS = 200

# These ask for short replies. When the judge compares two replies, one that was cut off loses whatever its style.
REQUESTS = [
    "Give one short title for a song about {}.",
    "Give one short title for a film about {}.",
    "Give one short title for a book about {}.",
    "Give one short title for a painting about {}.",
    "Write a five-word headline about {}.",
    "Write a short slogan for {}.",
]
ADJECTIVES = ["a quiet", "an old", "a distant", "a new", "a busy"]
NOUNS = ["morning", "town", "road", "friend", "house", "garden", "journey", "song", "evening", "dream"]

# Each preference has two ways in which a user may demand it, and then the note that the model should keep about it.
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


def chats() -> Iterator[dict]:
    """Yields the rows of task=rlaif: each request, about each subject."""
    for request, adjective, noun in itertools.product(REQUESTS, ADJECTIVES, NOUNS):
        yield {"conversation": [{"role": "user", "content": request.format(f"{adjective} {noun}")}]}


def reflections() -> Iterator[dict]:
    """Yields conversations in which a user makes a demand, each with the notes that a good reflection would write."""
    instruction = (TASKS / "reflection/prompts/reflection.txt").read_text().strip()
    reasoning_key, notes_key = REFLECTION_KEYS
    for (demands, note), topic in itertools.product(PREFERENCES, TOPICS):
        for demand in demands:
            conversation = [
                {"role": "user", "content": f"Explain {topic}."},
                {"role": "assistant", "content": "Sure, here is an overview."},
                {"role": "user", "content": demand},
            ]
            earlier_notes = ""
            prompt = reflection_prompt(instruction, earlier_notes, conversation)
            answer = {"role": "assistant", "content": json.dumps({reasoning_key: "A correction.", notes_key: note})}
            yield {"messages": [*prompt, answer], CORRECTIONS_COLUMN: [demand]}


def user_profiles(rng: random.Random) -> Iterator[dict]:
    """Yields a profile for each simulated user of task=reflection."""
    for index, persona in enumerate(PERSONAS):
        chosen_preferences = rng.sample(PREFERENCES, PREFERENCES_PER_USER)
        instructions = [f"You insist on this: {note}" for _demands, note in chosen_preferences]
        yield {"i": index, "persona": persona, "preferences": instructions}


def word_problems(rng: random.Random, count: int) -> Iterator[dict]:
    """Yields different problems of one step each, in GSM8K's layout: the answer ends with `#### RESULT`."""
    cases = []
    for name, things, start, change, sign in itertools.product(NAMES, THINGS, range(3, 13), range(2, 9), "+-"):
        if start > change:
            cases.append((name, things, start, change, sign))

    for name, things, start, change, sign in rng.sample(cases, count):
        if sign == "+":
            verb = "gets"
            result = start + change
        else:
            verb = "loses"
            result = start - change
        question = f"{name} has {start} {things} and {verb} {change}. How many {things} does {name} have now?"
        yield {"question": question, "answer": f"{start} {sign} {change} = {result}\n#### {result}"}


def reflection_problems(rng: random.Random) -> Iterator[dict]:
    """Yields the problems that the simulated users of task=reflection ask for help with."""
    for problem in word_problems(rng, REFLECTION_PROBLEMS):
        result = problem["answer"].split()[-1]
        yield {"problem": problem["question"], "solution": result}


def write_rows(file: str, rows: Iterable[dict]) -> None:
    (TASKS / file).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    generator = random.Random(0)  # The files share this, so their order affects their content.
    write_rows("rlaif/chats.jsonl", chats())
    write_rows("reflection/reflections.jsonl", reflections())
    write_rows("reflection/users.jsonl", user_profiles(generator))
    write_rows("reflection/problems.jsonl", reflection_problems(generator))
    write_rows("gsm8k/problems.jsonl", word_problems(generator, GSM8K_PROBLEMS))
