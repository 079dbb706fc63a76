"""Which workers have which KV blocks, by their cache events. It is only a hint for routing."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from splitserve.v1.cache_pb2 import CacheEvent
from splitserve.v1.inference_pb2 import Request
from splitserve.v1.kv_transfer_pb2 import CACHE_KIND_CHUNKED_ATTENTION
from splitserve.v1.worker_pb2 import WorkerInfo

from ...core.adapters.embeddings import Embeddings
from ...core.config.window import NO_WINDOW, Window
from ...core.protocol.cache_state import has_states
from ...core.protocol.media_spans import mix_into, spans_of
from ...core.protocol.requests import adapter_of, has_begun, has_media, reads_prompt
from ...core.tenancy.tenants import salt_of
from ...core.utils.hashing import salted, short_hashes


class HashScheme(NamedTuple):
    """How a worker hashes blocks. It reports this itself, so a router has no setting for it."""

    root_hash: bytes
    tokens_per_block: int
    vocab_size: int = 0
    has_states: bool = False  # then a hit must end at a snapshot, whose hash is its block's XOR 1


class Prompt:
    """A request's prompt, hashed at most once for each scheme."""

    def __init__(self, request: Request) -> None:
        self.length = len(request.input_token_ids)
        self.adapter_digest = adapter_of(request)
        self._request = request
        self._hashes: dict[HashScheme, list[int]] = {}

    def hashes(self, scheme: HashScheme) -> list[int]:
        """Empty if the prefix cache would be of little use to the request."""
        if scheme not in self._hashes:
            request, (root, size, vocab_size, _) = self._request, scheme
            is_read = reads_prompt(request.output_config) and not has_begun(request)
            token_ids = [] if is_read or request.position_ids else request.input_token_ids[:]
            root = salted(root, salt_of(request), self.adapter_digest)
            spans = spans_of(request) if has_media(request) else None
            embeddings = Embeddings.of(request, vocab_size)
            is_plain = spans is None and embeddings is None

            def mix(parent: bytes, start: int, end: int) -> bytes:
                if spans is not None:
                    return mix_into(parent, spans, start, end)
                return embeddings.mix_into(parent, token_ids[start:end]) if embeddings else parent

            self._hashes[scheme] = short_hashes(root, token_ids, size, None if is_plain else mix)
        return self._hashes[scheme]


class CacheIndex:
    """One look-up for each block answers for all workers, however many there are."""

    def __init__(self) -> None:
        self.holders: dict[int, int] = {}  # by a block's hash, a bit for each view that has it
        self.views: list[CacheView] = []  # by number. A closed one stays until that is reused.
        self.free_numbers: list[int] = []
        self.schemes: set[HashScheme] = set()

    def match(self, prompt: Prompt) -> list[int]:
        """For each view's number, the tokens up to the last block that it has or expects.

        Earlier blocks are not checked, since a sliding window needs few of them. With recurrent
        layers, those after its last snapshot count half: the request recomputes them, but leaves a
        snapshot there for the next.
        """
        matched = [0] * len(self.views)
        for scheme in self.schemes:
            hashes, size = prompt.hashes(scheme), scheme.tokens_per_block
            if scheme.has_states:
                self._add_last_held(matched, [each ^ 1 for each in hashes], size := size // 2)
            self._add_last_held(matched, hashes, size)
        return matched

    def _add_last_held(self, matched: list[int], hashes: list[int], size: int) -> None:
        holders_of, seen = self.holders.get, 0
        for count in range(len(hashes), 0, -1):
            if (bits := holders_of(hashes[count - 1])) and (bits := bits & ~seen):
                seen |= bits
                _add(matched, bits, count * size)


class CacheView:
    """One worker's part of an index."""

    def __init__(self, index: CacheIndex) -> None:
        self.number = index.free_numbers.pop() if index.free_numbers else len(index.views)
        self.is_watched = False  # or else it stays empty, and costs nothing
        index.views[self.number : self.number + 1] = [self]
        self._index = index
        self._bit = 1 << self.number
        self._scheme: HashScheme | None = None
        self._window = NO_WINDOW
        self._blocks: set[int] = set()
        self._expected: dict[int, list[int]] = {}  # by request

    def set_info(self, info: WorkerInfo) -> None:
        """Take the hash scheme and window from the worker's info."""
        self._scheme = None
        if self.is_watched and info.cache_root_hash:
            group = info.cache_state.groups[0]
            shape = group.tokens_per_block, info.model.vocab_size, has_states(info.cache_state)
            self._scheme = HashScheme(info.cache_root_hash, *shape)
            is_chunked = group.kind == CACHE_KIND_CHUNKED_ATTENTION
            self._window = Window(group.window, group.num_sink_tokens, is_chunked)
        self._index.schemes = {view._scheme for view in self._index.views if view._scheme}

    def close(self) -> None:
        """The worker has left for good."""
        self.clear()
        for request_id in list(self._expected):
            self.stop_expecting(request_id)
        self.is_watched = False
        self.set_info(WorkerInfo())
        self._index.free_numbers.append(self.number)

    def apply_update(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            match event.WhichOneof("data"):
                case "created":
                    self.clear()
                case "stored":
                    self._blocks.update(hashes := event.stored.block_hashes[:])
                    self._mark(hashes)
                case "removed":
                    self._blocks.difference_update(hashes := event.removed.block_hashes[:])
                    self._unmark(hashes)

    def clear(self) -> None:
        self._unmark(self._blocks)
        self._blocks = set()

    def count_stored(self, prompt: Prompt) -> int:
        """The prompt tokens that the worker can skip, since it has all that its layers read."""
        if self._scheme is None:
            return 0
        hashes, size = prompt.hashes(self._scheme), self._scheme.tokens_per_block
        count = len(list(itertools.takewhile(self._blocks.__contains__, hashes)))
        first_gap = last_gap = count
        for index in range(count + 1, len(hashes) if self._window.size else 0):
            hidden = self._window.hidden_blocks((index + 1) * size, size)
            if hashes[index] not in self._blocks:
                last_gap = index
            elif first_gap in hidden and last_gap in hidden:
                count = index + 1
        while self._scheme.has_states and count and hashes[count - 1] ^ 1 not in self._blocks:
            count -= 1
        return count * size

    def expect(self, request_id: int, prompt: Prompt, num_stored: int) -> None:
        """Mark the blocks that it will compute, so that a burst of similar prompts follows."""
        if self._scheme is not None:
            hashes = prompt.hashes(self._scheme)[num_stored // self._scheme.tokens_per_block :]
            self._expected[request_id] = hashes
            self._mark(hashes)

    def stop_expecting(self, request_id: int) -> None:
        if hashes := self._expected.pop(request_id, None):
            self._unmark(each for each in hashes if each not in self._blocks)

    def _mark(self, hashes: Iterable[int]) -> None:
        holders, bit = self._index.holders, self._bit
        for each in hashes:
            if (bits := holders.setdefault(each, bit)) != bit:  # most share the one int
                holders[each] = bits | bit

    def _unmark(self, hashes: Iterable[int]) -> None:
        holders, others = self._index.holders, ~self._bit
        for each in hashes:
            if bits := holders.pop(each, 0) & others:
                holders[each] = bits


def _add(values: list[int], bits: int, value: int) -> None:
    """Add to the items whose bits are set. Digits are faster to scan than a long int."""
    if bits.bit_count() == 1:
        values[bits.bit_length() - 1] += value
        return
    for number, digit in enumerate(reversed(f"{bits:b}")):
        if digit == "1":
            values[number] += value
