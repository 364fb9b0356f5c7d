"""Seeds and digests that come out the same in every process, which Python's own `hash` does not."""

import hashlib
import json

SEED_BYTES = 4
DIGEST_BYTES = 16


def derive_seed(*parts: object) -> int:
    """Returns a 31-bit seed that depends on the `repr` of every part."""
    hashed = hashlib.blake2b(repr(parts).encode(), digest_size=SEED_BYTES).digest()
    return int.from_bytes(hashed) >> 1  # One bit is dropped, so that the seed fits a signed 32-bit integer.


def digest(value: object) -> str:
    """Returns 32 hexadecimal digits that identify a JSON value, whatever the order of its keys.

    Run folders store these digests, so the result must stay the same from release to release.
    """
    as_json = json.dumps(value, sort_keys=True)
    return hashlib.blake2b(as_json.encode(), digest_size=DIGEST_BYTES).hexdigest()
