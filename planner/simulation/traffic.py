"""A workload's requests in a simulation: their tokens, and when those come out."""

import functools
from dataclasses import dataclass, field

from splitserve.v1.inference_pb2 import Request

from ...engine.types.sequence import RequestState
from ...loadtest.load.prompts import RecordedPrompt, SyntheticPrompt
from ...loadtest.load.records import RequestRecord
from ...loadtest.load.workload import RequestSpec, Workload

TOKEN_ID = 1
"""What every step samples."""

_TELLING_LENGTH = 16  # the smallest block
_LEAST_BLOCKS_PER_REQUEST = 8
_LEAST_BLOCKS_PER_POOL = 128
_LARGEST_BLOCK = 512


class SimulatedRecord(RequestRecord):
    @functools.cached_property
    def p99_gap_s(self) -> float:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Read it only once the request has ended."""
        return super().p99_gap_s


@dataclass(eq=False)
class SimulatedState(RequestState):
    """A worker writes its tokens' times into the record, and tells the router only of its end."""

    record: RequestRecord = field(kw_only=True)
    attempt_id: int = field(kw_only=True)


def prompt_len(spec: RequestSpec) -> int:
    assert spec.prompt.num_tokens is not None, "a file's prompts must be tokenized first"
    return spec.prompt.num_tokens


def shares_prefixes(workload: Workload) -> bool:
    starts = set[object]()
    for spec in workload.requests:
        prompt, start = spec.prompt, None
        if isinstance(prompt, SyntheticPrompt):
            start = next((key for key, length in prompt.segments if length), None)
        elif isinstance(prompt, RecordedPrompt):
            start = (prompt.cache_scope, *prompt.token_ids[:_TELLING_LENGTH])
        if start in starts:
            return True
        starts.add(start)
    return False


def render(spec: RequestSpec, content_seed: int) -> tuple[Request, list[int]]:
    """With its prompt as a list, which is slow to read back from a message."""
    token_ids: list[int] = spec.prompt.render(content_seed, as_text=False)  # pyright: ignore[reportAssignmentType]
    request = Request(input_token_ids=token_ids, max_tokens=spec.max_tokens)
    if (settings := spec.settings(content_seed)) is not None:
        request.cache_salt = settings.cache_salt
    return request, token_ids


def render_blank(spec: RequestSpec) -> tuple[Request, list[int]]:
    """Quicker, where content does not matter."""
    length = prompt_len(spec)
    request = Request()
    request.CopyFrom(_blank(length))
    request.max_tokens = spec.max_tokens
    return request, [TOKEN_ID] * length


@functools.lru_cache(maxsize=2048)
def _blank(length: int) -> Request:
    return Request(input_token_ids=[TOKEN_ID] * length)


def enlarge_blocks(workload: Workload, size: int, least_kv_tokens: int) -> tuple[int, float]:
    """A block size of `size` or more, and by how much a pool must grow for what that wastes.

    Each block takes time to simulate, so long requests get fewer and larger ones.
    """
    lengths = [  # as they are over the time that each request decodes
        (prompt_len(spec) + spec.max_tokens * eighth // 8, spec.max_tokens)
        for spec in workload.requests[:: 1 + len(workload) // 500]
        for eighth in (1, 3, 5, 7)
    ]
    mean = sum(length for length, _ in lengths) / len(lengths)
    most = min(mean / _LEAST_BLOCKS_PER_REQUEST, least_kv_tokens / _LEAST_BLOCKS_PER_POOL)
    larger = max(size, min(_LARGEST_BLOCK, 1 << max(0, int(most).bit_length() - 1)))

    def held(size: int) -> int:
        return sum(-(-length // size) * size * weight for length, weight in lengths)

    return larger, held(larger) / held(size) if larger > size else 1.0
