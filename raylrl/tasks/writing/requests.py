"""Builds what each of the two agents is asked.

The texts are joined, and never filled into a template, so that no character in them has a special meaning.

`prompts` holds the task's instructions by name. Each agent has one under its own name. "draft" introduces the agent's
own earlier text, "partner" introduces the other agent's, and "revise" asks for the rewrite.
"""

from collections.abc import Mapping

AGENTS = ("agent_0", "agent_1")


def first_requests(source: str, prompts: Mapping[str, str]) -> list[str]:
    """Returns each agent's request for the first turn: the text to write about, and then that agent's instruction."""
    return [f"{source}\n\n{prompts[agent]}" for agent in AGENTS]


def revision_requests(source: str, drafts: list[str], prompts: Mapping[str, str]) -> list[str]:
    """Returns each agent's request for a later turn, which shows it both `drafts` and asks it to rewrite its own."""
    partners_drafts = reversed(drafts)
    requests = []
    for request, draft, partners_draft in zip(first_requests(source, prompts), drafts, partners_drafts, strict=True):
        paragraphs = [request, prompts["draft"], draft, prompts["partner"], partners_draft, prompts["revise"]]
        requests.append("\n\n".join(paragraphs))
    return requests
