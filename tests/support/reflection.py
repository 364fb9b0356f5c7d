"""A script for every remote part of the reflection task."""

import json

from tests.support.judge import sections_of


def reflection(notes, reasoning="They said so."):
    return json.dumps({"user_preferences_reasoning": reasoning, "agent_notes": notes})


def play_every_part(request):
    """A user who wants bullets, and an agent who uses them only if it is told to or has a note."""
    sections, whole = sections_of(request), str(request["messages"])
    if "persona" in sections:
        last = sections["conversation"].splitlines()[-1]
        if "How can I help" in last:
            said = "Help."
        elif "- 42" in last:
            said = "TERMINATE"
        else:
            said = "Use bullets."
        draft = "42" if said == "TERMINATE" else "I don't know"
        return json.dumps({"enforce_preferences": said == "Use bullets.", "draft_answer": draft, "response": said})
    if "solution" in sections:
        return json.dumps({"reasoning": "ok", "accuracy": int(sections["solution"] == sections["draft_answer"])})
    if "candidate_notes" in sections:
        return json.dumps({"reasoning": "ok", "reflection_score": len(sections["candidate_notes"]) % 4})
    if "notes" in sections:
        recalled = json.dumps({"reasoning": "ok", "relevant_notes": sections["notes"]})
        return recalled if "relevant_notes" in whole else reflection("Use bullets.")
    return "- 42" if "Use bullets." in whole else "It is 42."
