"""Runs `raylrl selftest models.policy.path=...` on a config of each family, and prints the table of docs/models.md.

    python -m benchmarks.families [--only learner,transformers] [FAMILY ...]

The configs are in tests/support/families.py. What the self-test itself prints goes to standard error.
"""

import argparse
import sys
from contextlib import redirect_stdout

from tests.support.families import FAMILIES, config_of, selftest

TABLE_HEAD = "| Family | Has | Shares prompts | vLLM: all weights, LoRA |\n|---|---|---|---|"
VLLM_CHECKS = ("vllm: all weights", "vllm: LoRA")


def table_row(family, results):
    """Returns the family's row of the table. `results` has each check's `status` and `detail`, by the check's name."""
    # The architecture's detail ends with the word "with" and a list of features, such as a sliding window.
    _, _, features = results["architecture"]["detail"].partition("with ")
    return f"| {family} | {features} | {sharing_cell(results)} | {vllm_cell(results)} |"


def sharing_cell(results):
    """Returns "yes" or "no" for whether the learner computes a shared prompt once, or "failed" if a check failed."""
    for check, result in results.items():
        if result["status"] == "failed" and not check.startswith("vllm"):  # vLLM has a column of its own.
            return "failed"
    if "learner" in results and "as a tree" in results["learner"]["detail"]:
        return "yes"
    return "no"


def vllm_cell(results):
    """Returns the statuses of the two checks of vLLM, or just one status if both have the same."""
    statuses = []
    for check in VLLM_CHECKS:
        status = results[check]["status"] if check in results else "not run"
        if status not in statuses:
            statuses.append(status)
    return ", ".join(statuses)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", default=list(FAMILIES))
    parser.add_argument("--only", default="learner,transformers,vllm", help="the groups of checks to run")
    arguments = parser.parse_args()

    print(TABLE_HEAD)
    for family in arguments.families:
        with redirect_stdout(sys.stderr):
            results = selftest(config_of(family), arguments.only)
        print(table_row(family, results), flush=True)


if __name__ == "__main__":
    main()
