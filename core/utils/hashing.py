"""Hashes of prompts and of KV blocks."""

import hashlib
from array import array
from collections.abc import Callable, Iterable
from itertools import pairwise


def salted(root: bytes, salt: str, adapter_digest: bytes = b"") -> bytes:
    """The root of the block hashes for one salt and adapter."""
    root = with_content(root, adapter_digest)
    return hashlib.sha256(b"salt" + root + salt.encode()).digest() if salt else root


def with_content(parent: bytes, content: bytes) -> bytes:
    """Mix into a parent hash some `content` that affects the KV of the tokens that follow."""
    return hashlib.sha256(b"with" + parent + content).digest() if content else parent


def pack_tokens(token_ids: Iterable[int]) -> bytes:
    """Token ids as int32 bytes, which take a ninth of a tuple's memory and compare faster."""
    return array("i", token_ids).tobytes()


TOKEN_BYTES = len(pack_tokens([0]))


def hash_block(parent: bytes, token_ids: Iterable[int], position_ids: Iterable[int] = ()) -> bytes:
    """A block's hash, chained to its parent's. The chain's root is the model's digest.

    Equal hashes must mean equal KV, so anything new that affects KV must be hashed here too.
    """
    words = array("i", token_ids)
    words.extend(~position for position in position_ids)  # negative, so none passes for a token
    return hashlib.sha256(parent + words.tobytes()).digest()


def hash_prompt(
    token_ids: Iterable[int], position_ids: Iterable[int] = (), salt: str = "", content: bytes = b""
) -> bytes:
    """The hash that ties a lease to its prompt. It is the same for any model and block size."""
    return hash_block(salted(b"prompt", salt, content), token_ids, position_ids)


def short_hash(block_hash: bytes) -> int:
    """A block's id in cache events: 53 bits, to fit a JSON number. KV is never looked up by it."""
    return int.from_bytes(block_hash[:7]) >> 3


def snapshot_hash(block_hash: bytes) -> bytes:
    """Names the recurrent state at a block's end. Its short hash is the block's, XOR 1."""
    return block_hash[:6] + bytes([block_hash[6] ^ 8]) + block_hash[7:]


def short_hashes(
    root: bytes,
    token_ids: Iterable[int],
    tokens_per_block: int,
    mix: Callable[[bytes, int, int], bytes] | None = None,
) -> list[int]:
    """The short hash of each full block of a prompt that has no `position_ids`.

    `mix(parent, start, end)` adds to a block's parent hash whatever else shapes its KV.
    """
    words, hashes = pack_tokens(token_ids), []
    for start, end in pairwise(range(0, len(words) // TOKEN_BYTES + 1, tokens_per_block)):
        parent = mix(root, start, end) if mix else root
        root = hashlib.sha256(parent + words[start * TOKEN_BYTES : end * TOKEN_BYTES]).digest()
        hashes.append(short_hash(root))
    return hashes
