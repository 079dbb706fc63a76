"""One session's requests, as a tree in which each holds only the tokens that it added."""

from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from splitserve.v1.inference_pb2 import Request, Result

from ...core.protocol.requests import num_returned
from ...core.utils.errors import invalid
from ...core.utils.hashing import TOKEN_BYTES

_SEQUENCE_BYTES = 1024  # about what Python takes for one, besides its tokens and its name


def rid_of(name: str, sequence_index: int) -> str:
    """The name by which a later request continues this sequence."""
    return f"{name}_{sequence_index}" if sequence_index else name


class Turn:
    """A request. Its prompt is the first `num_shared` tokens of its `parent`, and then `added`."""

    def __init__(
        self, name: str, request: Request, parent: "Branch | None", abort: Callable[[], None]
    ) -> None:
        prompt = np.array(request.input_token_ids[:], np.int32)
        self.name = name
        self.salt = request.cache_salt
        self.parent = parent
        self.num_shared = _shared_length(prompt, parent.token_ids()) if parent else 0
        self.added = array("i", prompt[self.num_shared :].tobytes())
        self.outputs = [array("i") for _ in range(num_returned(request))]
        self.running = set(range(len(self.outputs)))
        self.children: list[Turn] = []
        self.abort = abort
        self._max_tokens = request.max_tokens

    @property
    def prompt_length(self) -> int:
        return self.num_shared + len(self.added)

    @property
    def size_bytes(self) -> int:
        """A running sequence counts as all that it may become."""
        num_tokens = len(self.added) + sum(
            self._max_tokens if index in self.running else len(output)
            for index, output in enumerate(self.outputs)
        )
        each_bytes = _SEQUENCE_BYTES + len(self.name.encode()) + len(self.salt.encode())
        return TOKEN_BYTES * num_tokens + len(self.outputs) * each_bytes

    def add(self, result: Result) -> None:
        self.outputs[result.sequence_index].extend(result.output_token_ids)
        if result.is_sequence_final:
            self.running.discard(result.sequence_index)


class Branch(NamedTuple):
    """One of a turn's sequences."""

    turn: Turn
    sequence_index: int

    @property
    def is_running(self) -> bool:
        return self.sequence_index in self.turn.running

    def token_ids(self) -> "array[int]":
        """Its prompt, and its output so far."""
        path, branch = list[Branch](), self
        while branch is not None:
            path.append(branch)
            branch = branch.turn.parent
        token_ids = array("i")
        for turn, index in reversed(path):
            del token_ids[turn.num_shared :]
            token_ids += turn.added
            token_ids += turn.outputs[index]
        return token_ids


class TurnTree:
    def __init__(self) -> None:
        self._roots: list[Turn] = []
        self._sizes: dict[Turn, int] = {}  # in bytes, as they were last counted
        self._by_rid: dict[str, list[Branch]] = {}  # a name that is used again means the latest

    def find(self, rid: str) -> Branch | None:
        return self._by_rid[rid][-1] if rid in self._by_rid else None

    def add(self, turn: Turn, replaces: bool, max_bytes: int) -> None:
        """With `replaces`, abort its parent and forget all other turns that continue that.

        A turn that does not fit changes nothing.
        """
        parent, siblings = turn.parent, self._siblings_of(turn)
        replaced = _with_descendants(t for t in siblings if replaces and t.parent == parent)
        size_bytes = turn.size_bytes + sum(self._sizes.values())
        size_bytes -= sum(self._sizes[each] for each in replaced)
        if size_bytes > max_bytes:
            raise invalid(
                "session_params.id",
                f"names a session that would hold {size_bytes} bytes, and the limit is "
                f"{max_bytes}. Lower max_tokens, drop requests with replace, or open another",
                reason="session_full",
            )
        self._forget(replaced)
        for each in replaced:
            if each.running:
                each.abort()
        if replaces and parent is not None and parent.is_running:
            parent.turn.abort()
        siblings.append(turn)
        self._sizes[turn] = turn.size_bytes
        for index in range(len(turn.outputs)):
            self._by_rid.setdefault(rid_of(turn.name, index), []).append(Branch(turn, index))

    def end(self, turn: Turn, was_answered: bool) -> None:
        """A turn with no answer is forgotten, or retries would fill the session."""
        turn.running.clear()
        turn.abort = _do_nothing  # or the turn would keep all of its request alive
        if turn not in self._sizes:
            return
        self._sizes[turn] = turn.size_bytes
        if not was_answered and not turn.children:
            self._forget([turn])

    def clear(self) -> None:
        """Break the tree's reference cycles, so that its memory is freed at once."""
        self._forget(list(self._sizes))

    def _siblings_of(self, turn: Turn) -> list[Turn]:
        return turn.parent.turn.children if turn.parent else self._roots

    def _forget(self, turns: list[Turn]) -> None:
        for turn in turns:
            del self._sizes[turn]
            self._siblings_of(turn).remove(turn)
            for index in range(len(turn.outputs)):
                rid = rid_of(turn.name, index)
                self._by_rid[rid].remove(Branch(turn, index))
                if not self._by_rid[rid]:
                    del self._by_rid[rid]


def _with_descendants(turns: Iterable[Turn]) -> list[Turn]:
    """Not recursive, since a conversation can be deeper than Python's stack."""
    found, unvisited = list[Turn](), list(turns)[::-1]
    while unvisited:
        found.append(unvisited.pop())
        unvisited += reversed(found[-1].children)
    return found


def _shared_length(prompt: np.ndarray, earlier: "array[int]") -> int:
    length = min(len(prompt), len(earlier))
    differences = np.flatnonzero(prompt[:length] != np.frombuffer(earlier, np.int32)[:length])
    return int(differences[0]) if len(differences) else length


def _do_nothing() -> None:
    """Shared by all ended turns, where a lambda would cost each of them memory."""
