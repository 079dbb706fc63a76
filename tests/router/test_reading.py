"""Bodies that arrive in pieces."""

import asyncio

from splitserve.router.http.common.reading import Upload


async def read(chunks, on_chunk=lambda: None):
    async def receive():
        on_chunk()
        return {"type": "http.request", "body": waiting.pop(0), "more_body": bool(waiting)}

    waiting = list(chunks)
    return await Upload({"headers": []}, receive).read(lambda _: None)


def test_chunks_of_any_size_join_in_order():
    chunks = [bytes([i]) * size for i, size in enumerate([1, 70_000, 5, 40_000, 40_000, 0, 9])]
    assert asyncio.run(read(chunks)) == b"".join(chunks)


def test_large_bodies_take_turns_and_a_small_one_waits_for_none():
    async def count_between_passes():
        arrivals, chunks = [], [bytes(300_000)] * 4
        large = asyncio.gather(*(read(chunks, lambda: arrivals.append(1)) for _ in range(20)))
        await asyncio.sleep(0)
        assert len(arrivals) == 20  # each one's first chunk
        assert (await read([b"a", b"b"]), len(arrivals)) == (b"ab", 20)
        counts = []
        while not large.done():
            arrivals.clear()
            await asyncio.sleep(0)
            counts.append(len(arrivals))
        return counts

    counts = asyncio.run(count_between_passes())
    assert (max(counts), sum(counts)) == (1, 60)
