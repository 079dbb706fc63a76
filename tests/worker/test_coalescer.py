"""Which outputs wait for the end of a round."""

import asyncio

from splitserve.engine.types.request import Job
from splitserve.engine.types.sequence import Output
from splitserve.v1.inference_pb2 import LENGTH, NOT_FINISHED
from splitserve.worker.requests.coalescer import OutputCoalescer


class Stream:
    def __init__(self, rounds, max_tokens=100):
        self._rounds, self._job, self._offset = rounds, Job([0], max_tokens), 0
        self.received = []
        self.has_news = asyncio.Event()

    def step(self, count=1):
        for _ in range(count):
            offset, self._offset = self._offset, self._offset + 1
            is_last = self._offset == self._job.max_tokens
            reason = LENGTH if is_last else NOT_FINISHED
            output = Output(self._job, 0, offset, [offset], [-offset], reason, is_last)
            self._rounds.pass_on(self._receive, output)

    def _receive(self, output):
        assert output.offset == output.token_ids[0]
        assert output.log_probs == [-token_id for token_id in output.token_ids]
        self.received.append(output.token_ids)
        self.has_news.set()


def test_nothing_waits_unless_the_router_asks():
    stream = Stream(OutputCoalescer())
    stream.step(3)
    assert stream.received == [[0], [1], [2]]


def test_a_round_joins_tokens_but_holds_neither_the_first_nor_the_last():
    async def run():
        rounds = OutputCoalescer()
        rounds.round_ms = 1
        short, long = Stream(rounds, max_tokens=4), Stream(rounds)
        short.step(4)
        long.step(3)
        assert (short.received, long.received) == ([[0], [1, 2, 3]], [[0]])

        long.has_news.clear()
        await long.has_news.wait()  # the round ends though no step follows
        assert (short.received, long.received) == ([[0], [1, 2, 3]], [[0], [1, 2]])

        long.step()
        rounds.round_ms = 0
        long.step()
        assert long.received[2:] == [[3, 4]]

    asyncio.run(run())
