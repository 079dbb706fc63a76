"""Which LoRA is in which of the device's slots. Plain data: the runner has the memory."""

from ...core.adapters.adapter import Adapter
from ..types.scheduler_output import LoraLoad, SchedulerOutput


class LoraSlots:
    """A running sequence holds its LoRA's slot. Of the rest, the longest unused is filled anew."""

    def __init__(self, count: int) -> None:
        self._digests = dict.fromkeys(range(count), b"")  # by slot, the longest unused first
        self._num_holders = [0] * count
        self._unfilled = set[int]()

    def has_room(self, lora: Adapter) -> bool:
        return 0 in self._num_holders or lora.digest in self._digests.values()

    def take(self, lora: Adapter) -> int:
        slot = next((s for s, digest in self._digests.items() if digest == lora.digest), None)
        if slot is None:
            slot = next(s for s in self._digests if not self._num_holders[s])
            self._digests[slot] = lora.digest
            self._unfilled.add(slot)
        self._num_holders[slot] += 1
        return slot

    def fill(self, slot: int, lora: Adapter, step: SchedulerOutput) -> None:
        """Have a step that uses the slot load it, unless an earlier one has."""
        if slot in self._unfilled:
            self._unfilled.remove(slot)
            step.lora_loads.append(LoraLoad(slot, lora.data))

    def release(self, slot: int) -> None:
        self._num_holders[slot] -= 1
        self._digests[slot] = self._digests.pop(slot)
