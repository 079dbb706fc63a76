"""Which outputs wait for the end of an interval."""

import asyncio

from engines import new_request

from splitserve.engine.types.sequence import SequenceOutput
from splitserve.v1.inference_pb2 import LENGTH, NOT_FINISHED
from splitserve.worker.requests.coalescer import OutputCoalescer


class Stream:
    def __init__(self, coalescer, max_tokens=100):
        self._coalescer, self._state, self._offset = coalescer, new_request([0], max_tokens), 0
        self.received = []
        self.has_output = asyncio.Event()

    def step(self, count=1):
        for _ in range(count):
            offset, self._offset = self._offset, self._offset + 1
            is_last = self._offset == self._state.request.max_tokens
            reason = LENGTH if is_last else NOT_FINISHED
            output = SequenceOutput(self._state, 0, offset, [offset], [-offset], reason, is_last)
            self._coalescer.add(self._receive, output)

    def _receive(self, output):
        assert output.offset == output.token_ids[0]
        assert output.log_probs == [-token_id for token_id in output.token_ids]
        self.received.append(output.token_ids)
        self.has_output.set()


def test_nothing_waits_unless_the_router_asks():
    stream = Stream(OutputCoalescer())
    stream.step(3)
    assert stream.received == [[0], [1], [2]]


def test_an_interval_joins_tokens_but_holds_neither_the_first_nor_the_last():
    async def run():
        coalescer = OutputCoalescer()
        coalescer.interval_ms = 1
        short, long = Stream(coalescer, max_tokens=4), Stream(coalescer)
        short.step(4)
        long.step(3)
        assert (short.received, long.received) == ([[0], [1, 2, 3]], [[0]])

        long.has_output.clear()
        await long.has_output.wait()  # the interval ends though no step follows
        assert (short.received, long.received) == ([[0], [1, 2, 3]], [[0], [1, 2]])

        long.step()
        coalescer.interval_ms = 0
        long.step()
        assert long.received[2:] == [[3, 4]]

    asyncio.run(run())
