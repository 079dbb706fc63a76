"""Asking llguidance what it makes of a JSON schema, before a worker has to follow it."""

import functools
import hashlib
from contextvars import ContextVar
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ....core.config.limits import MAX_GRAMMAR_BYTES
from ....core.tenancy.shared_threads import stop_if_cancelled
from ....core.tenancy.tenant_cache import TenantCache
from ....core.tenancy.tenants import current_tenant
from ....core.utils.errors import invalid
from ....core.utils.json_text import json_rule

_MOST_ANSWERS = 1 << 14
_LIMITS = LLParserLimits(verbose_errors=False)

_answers = TenantCache[bool](_MOST_ANSWERS)  # an agent sends the same tools at every turn
current_salt = ContextVar("current_salt", default="")
"""The `cache_salt` of the request whose schemas are being tried."""


def compiles(schema: dict[str, Any], start: bytes = b"") -> bool:
    """Whether it gives a grammar that can go on from `start`. A deep one needs a deep thread."""
    grammar = f"start: {json_rule(schema)}"  # as a worker gets it: even the order of keys matters
    check_grammar_size(len(grammar))
    stop_if_cancelled()
    key = hashlib.sha256(repr((current_salt.get(), start)).encode() + grammar.encode()).digest()
    if (answer := _answers.get(tenant := current_tenant.get(), key)) is None:
        matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=_LIMITS)
        matcher.consume_tokens(list(start))
        matcher.compute_bitmask()
        answer = _answers.put(tenant, key, not matcher.is_error())
    return answer


def check_grammar_size(size_bytes: int) -> None:
    if size_bytes > MAX_GRAMMAR_BYTES:
        limit = f"the limit of {MAX_GRAMMAR_BYTES >> 10} KiB"
        raise invalid("tools", f"has schemas to enforce that are over {limit}, annotations aside")


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
