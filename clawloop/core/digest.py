"""Hashes that are the same in every process and on every machine."""

import hashlib
import json


def digest(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def seed_from(*parts: object) -> int:
    """Return a 63-bit seed, so that each random choice has its own stream and needs no saved state."""
    return int(digest(*parts), 16) >> 1
