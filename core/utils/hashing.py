"""Digests that name a prompt, and the KV in a block."""

import hashlib
from array import array
from collections.abc import Iterable


def salted(root: bytes, salt: str, adapter_digest: bytes = b"") -> bytes:
    """Where the chains of one tenant start, under one adapter."""
    root = with_content(root, adapter_digest)
    return hashlib.sha256(b"salt" + root + salt.encode()).digest() if salt else root


def with_content(parent: bytes, content: bytes) -> bytes:
    """A parent for tokens whose KV this shapes too."""
    return hashlib.sha256(b"with" + parent + content).digest() if content else parent


def pack_tokens(token_ids: Iterable[int]) -> bytes:
    return array("i", token_ids).tobytes()


TOKEN_BYTES = len(pack_tokens([0]))


def hash_block(parent: bytes, token_ids: Iterable[int], position_ids: Iterable[int] = ()) -> bytes:
    """The next link of a chain whose root is the model's digest.

    Equal hashes mean equal KV, so anything else that comes to shape KV must be hashed here too.
    """
    words = array("i", token_ids)
    words.extend(~position for position in position_ids)  # negative, so none passes for a token
    return hashlib.sha256(parent + words.tobytes()).digest()


def hash_prompt(
    token_ids: Iterable[int], position_ids: Iterable[int] = (), salt: str = "", content: bytes = b""
) -> bytes:
    """What ties a lease to its prompt. It is the same for any model and block size."""
    return hash_block(salted(b"prompt", salt, content), token_ids, position_ids)


def short_hash(block_hash: bytes) -> int:
    """A block's name in events: 53 bits, which JSON numbers hold. No KV is ever found by it."""
    return int.from_bytes(block_hash[:7]) >> 3


def short_hashes(root: bytes, token_ids: Iterable[int], tokens_per_block: int) -> list[int]:
    """Those of a prompt's full blocks, at the usual positions."""
    words, step, hashes = pack_tokens(token_ids), tokens_per_block * TOKEN_BYTES, []
    for end in range(step, len(words) + 1, step):
        root = hashlib.sha256(root + words[end - step : end]).digest()
        hashes.append(short_hash(root))
    return hashes
