"""A read over several transports ends only when all of them have."""

import asyncio

import pytest

from splitserve.kvtransfer.backends.composite import StripedTransport
from splitserve.kvtransfer.layout.plan import Piece
from splitserve.kvtransfer.layout.transport import TransferError

MIB = 1 << 20


class FakeTransport:
    name = "fake"

    def __init__(self, failure=None):
        self.pieces, self._failure = [], failure
        self.may_end = asyncio.Future()

    async def read(self, lease_id, pieces):
        self.pieces += pieces
        try:
            await asyncio.shield(self.may_end)
        finally:
            await self.may_end  # like a UCX read, it cannot be called back
        if self._failure:
            raise self._failure


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def blocks(count):
    return [Piece(0, block, 0, block, 0, 100) for block in range(count)]


def divide(pieces):
    async def run():
        transports = [FakeTransport(), FakeTransport()]
        for transport in transports:
            transport.may_end.set_result(None)
        await StripedTransport(transports).read(b"", pieces)
        return [transport.pieces for transport in transports]

    return asyncio.run(run())


@pytest.mark.parametrize(("count", "shares"), [(1, [1, 0]), (2, [1, 1]), (7, [4, 3])])
def test_each_piece_is_read_once(count, shares):
    first, second = divide(blocks(count))
    assert [len(first), len(second)] == shares
    assert first + second == blocks(count)


def test_a_large_piece_is_shared():
    first, second = divide([Piece(1, 2, 30, 4, 50, 3 * MIB + 1)])
    assert first == [Piece(1, 2, 30, 4, 50, MIB), Piece(1, 2, 30 + MIB, 4, 50 + MIB, MIB)]
    assert [(p.source_offset, p.size_bytes) for p in second] == [
        (30 + 2 * MIB, MIB),
        (30 + 3 * MIB, 1),
    ]


@pytest.mark.parametrize("ending", [TransferError, asyncio.CancelledError])
def test_a_failed_or_cancelled_read_outlasts_the_transport_that_still_writes(ending):
    async def run():
        quick, slow = FakeTransport(TransferError("the owner died")), FakeTransport()
        read = asyncio.create_task(StripedTransport([quick, slow]).read(b"", blocks(2)))
        quick.may_end.set_result(None)
        await settle()
        if ending is asyncio.CancelledError:
            read.cancel()
        await settle()
        assert not read.done()
        slow.may_end.set_result(None)
        with pytest.raises(ending):
            await read

    asyncio.run(run())
