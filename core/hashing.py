"""Digests that name a prompt, and the KV in a block."""

import hashlib
from array import array
from collections.abc import Iterable


def hash_block(parent: bytes, token_ids: Iterable[int], position_ids: Iterable[int] = ()) -> bytes:
    """The next link of a chain whose root is the model's digest.

    Equal hashes mean equal KV, so anything else that comes to shape KV must be hashed here too.
    """
    words = array("i", token_ids)
    words.extend(~position for position in position_ids)  # negative, so none passes for a token
    return hashlib.sha256(parent + words.tobytes()).digest()


def hash_prompt(token_ids: Iterable[int], position_ids: Iterable[int] = ()) -> bytes:
    """What ties a lease to its prompt. It is the same for any model and block size."""
    return hash_block(b"prompt", token_ids, position_ids)
