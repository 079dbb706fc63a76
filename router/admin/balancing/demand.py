"""How many workers each phase could use, from what the workers say that they have done."""

from collections.abc import Sequence

from splitserve.v1.worker_pb2 import Work

from ....core.config.settings import AutoBalanceConfig, Role
from ...registry.remote_worker import RemoteWorker

Demand = dict[Role, float]
"""In workers, each at its latency limit."""

_SMOOTHING = 0.5  # the weight of the latest interval
_ITL_SHARE = 0.8  # a mean step may take this much of `itl_ms`, which is for the longest
_FULL_PRESSURE = 1.2  # the pressure on a fleet that has no room. How far over it is cannot be seen.


class DemandMeter:
    def __init__(self, limits: AutoBalanceConfig) -> None:
        self._limits = limits
        self._last: dict[str, Work] = {}  # by a worker's id
        self._last_time: float | None = None
        self._prefill_share = self._prompt_rate = self._decode_share = self._room = 0.0

    def measure(self, now: float, workers: Sequence[RemoteWorker], num_queued: int) -> Demand:
        """`num_queued` wait at the router for room on a generation server."""
        if self._last_time is not None and now > self._last_time:
            self._add_interval(workers, now - self._last_time)
        self._last, self._last_time = {w.info.id: w.work for w in workers}, now
        contexts = [worker for worker in workers if worker.duty == "context"]
        # A queue of prompts is work too, and is due within the limit.
        prompt_s = self._prefill_share / self._prompt_rate if self._prompt_rate else 0.0
        num_waiting = sum(worker.load.num_waiting for worker in contexts)
        prefill = self._prefill_share + prompt_s * num_waiting / (self._limits.ttft_ms / 1000)
        decoders = [worker for worker in workers if worker.duty == "generation"]
        room = _room_taken(decoders, contexts)
        # Waiting prompts hold room on generation servers, so a queue counts only if few wait.
        if num_queued and num_waiting < len(contexts):
            room = max(room, _FULL_PRESSURE * len(decoders))
        self._room += _SMOOTHING * (room - self._room)
        return {"context": prefill, "generation": max(self._decode_share, self._room)}

    def _add_interval(self, workers: Sequence[RemoteWorker], elapsed_s: float) -> None:
        prefill_s = decode_s = num_prompts = 0.0
        for worker in workers:
            if (last := self._last.get(worker.info.id)) is not None:
                prefill_s += worker.work.prefill_s - last.prefill_s
                num_prompts += worker.work.num_prompts - last.num_prompts
                decode_s += self._decode_need_s(worker.work, last)
        self._prefill_share += _SMOOTHING * (prefill_s / elapsed_s - self._prefill_share)
        self._prompt_rate += _SMOOTHING * (num_prompts / elapsed_s - self._prompt_rate)
        self._decode_share += _SMOOTHING * (decode_s / elapsed_s - self._decode_share)

    def _decode_need_s(self, work: Work, last: Work) -> float:
        """The time that its tokens would have taken, in steps as long as the limit allows.

        Being busy says nothing, since one stream keeps a worker busy. Only the time beyond each
        step's fixed cost grows with the tokens.
        """
        fixed_s, limit_s = work.shortest_decode_s, _ITL_SHARE * self._limits.itl_ms / 1000
        num_steps = work.num_decode_steps - last.num_decode_steps
        growing_s = work.decode_s - last.decode_s - num_steps * fixed_s
        return max(0.0, growing_s) / max(1 - fixed_s / limit_s, 1 - _ITL_SHARE)


def _room_taken(decoders: Sequence[RemoteWorker], contexts: Sequence[RemoteWorker]) -> float:
    """How many workers' batch slots or blocks are taken, whichever is more."""
    slots = blocks = 0.0
    if pool_size := max((worker.load.blocks.total for worker in decoders), default=0):
        # A prompt has its blocks there from before its prefill.
        loads = (worker.load for worker in contexts if not worker.num_streams)
        blocks = sum(load.blocks.in_use + load.blocks.leased for load in loads) / pool_size
    for load in (worker.load for worker in decoders):
        count = load.num_running + load.num_waiting
        slots += count / max(1, count + load.num_spare_sequences)
        blocks += 1 - load.num_spare_blocks / max(1, load.blocks.total)
    return max(slots, blocks)
