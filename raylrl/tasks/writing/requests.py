"""What each of the two agents is asked. Texts are joined, never formatted, so nothing in them has a meaning."""

from collections.abc import Mapping

AGENTS = ("agent_0", "agent_1")


def first_requests(source: str, prompts: Mapping[str, str]) -> list[str]:
    return [f"{source}\n\n{prompts[agent]}" for agent in AGENTS]


def revision_requests(source: str, drafts: list[str], prompts: Mapping[str, str]) -> list[str]:
    return [
        "\n\n".join([request, prompts["draft"], own, prompts["partner"], partners, prompts["revise"]])
        for request, own, partners in zip(first_requests(source, prompts), drafts, reversed(drafts), strict=True)
    ]
