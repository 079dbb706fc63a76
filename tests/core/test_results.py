import asyncio

import pytest

from splitserve.core.protocol.results import MAX_RESULT_BYTES, join_results, split_result
from splitserve.core.serving.output_queue import OutputBacklog, OutputQueue
from splitserve.core.utils.errors import RequestError, invalid, unavailable
from splitserve.core.utils.tensors import to_tensor
from splitserve.v1.inference_pb2 import Response, Result


def test_tokens_come_before_an_error_and_the_first_error_is_the_cause():
    async def read():
        output_queue = OutputQueue(OutputBacklog())
        output_queue.put(Response(result=Result(output_token_ids=[7])))
        output_queue.put(Response(error=invalid("top_p", "is wrong").to_proto()))
        output_queue.fail(unavailable("lost"))
        results = output_queue.results()
        assert (await anext(results)).output_token_ids == [7]
        with pytest.raises(RequestError, match="top_p is wrong"):
            await anext(results)

    asyncio.run(read())


def test_a_large_result_splits_into_small_parts_that_join_to_the_same():
    lines = [to_tensor([index] * 100_000) for index in range(13)]
    fields = {"context_logits": lines, "generation_logits": lines[:12], "prompt_log_probs": [-1]}
    fields |= {"output_token_ids": range(12), "sequence_index": 2, "text": "a", "is_final": True}
    parts = list(split_result(Result(**fields)))
    assert max(part.ByteSize() for part in parts) <= MAX_RESULT_BYTES
    assert [part.output_offset for part in parts if part.output_token_ids] == [0, 5, 10, 11]
    assert [part.is_final for part in parts].index(True) == len(parts) - 1
    assert join_results(parts) == Result(**fields)


def test_a_reader_that_catches_up_lets_other_tasks_run():
    async def count_read_before_a_turn():
        output_queue, has_had_turn = OutputQueue(OutputBacklog()), asyncio.Event()
        for index in range(1000):
            result = Result(sequence_index=index % 2, output_token_ids=[7], is_final=index == 999)
            output_queue.put(Response(result=result))
        asyncio.get_running_loop().call_soon(has_had_turn.set)
        return [has_had_turn.is_set() async for _ in output_queue.results()].count(False)

    assert asyncio.run(count_read_before_a_turn()) < 100
