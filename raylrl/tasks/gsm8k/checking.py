"""Compares answers with math-verify. It sets alarms and can spin, so it runs through `ctx.call`."""


def is_correct(reply: str, answer: str) -> bool:
    from math_verify import parse, verify

    if "####" in reply and "\\boxed" not in reply:  # The data set's own way to mark the answer.
        reply = next((line for line in reply.rpartition("####")[2].splitlines() if line.strip()), "")
    return bool(verify(parse(f"\\boxed{{{answer}}}"), parse(reply)))
