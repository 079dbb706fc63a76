"""Who waits for whom. Two pools in one process pull through the code that workers use."""

import asyncio
import contextlib
import threading

import media
import pytest
import torch
from fleets import HOST, wait_until
from pretend_cuda import clocks
from pretend_cuda.engines import load

from splitserve.context_server.leases import Lease, Leases
from splitserve.context_server.transfer_service import KvTransferService
from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.serving.rpc import RpcServer
from splitserve.core.utils.tensors import with_elements
from splitserve.engine.kv_cache.build import _Memory
from splitserve.generation_server.peers import Peers
from splitserve.generation_server.pull import Pull
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.selection import select_kernels
from splitserve.kvtransfer.layout.state import LocalPool
from splitserve.kvtransfer.transports import Transports
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.encoders.selection import open_encoder
from splitserve.v1.kv_transfer_pb2 import DataTransceiverState
from splitserve.v1.kv_transfer_pb2_grpc import add_KvTransferServicer_to_server
from splitserve.v1.media_pb2 import Media

NUM_TOKENS = 64


class Side:
    def __init__(self, name, backend, tokens_per_block=16):
        kernels = select_kernels("triton", 1, "cuda")
        group = CacheGroup(CacheSpec(1, 16, tokens_per_block, torch.float32, kernels.kv_layout))
        self.table = list(range(NUM_TOKENS // tokens_per_block))
        self.kv = PagedKv.allocate(group, len(self.table), kernels.device)
        self.transports = Transports(
            LocalPool(name, [self.kv], kernels, b"", 64), backend, ChannelFactory()
        )

    def contents(self):
        return torch.cat(self.kv.read(0, self.table)).cpu()


@pytest.fixture
def owner(card):
    side = Side("owner", "DEFAULT")
    side.kv.blocks.view(torch.float32).normal_()
    torch.cuda.synchronize()
    return side


def pull(owner, reader):
    """Returns the transport's name."""

    async def run():
        leases, server = Leases(60_000, lambda blocks, dp_rank: None), RpcServer(HOST, 0, {})
        add_KvTransferServicer_to_server(KvTransferService(leases, owner.transports), server.grpc)
        await server.start()
        leases.grant(lease := Lease(1, b"", NUM_TOKENS, [owner.table]))
        comm_state = owner.transports.pool.comm_state(f"{HOST}:{server.port}")
        state = DataTransceiverState(comm_state=comm_state, lease_id=lease.id)
        own, peers = Pull(state, reader.transports.pool, lambda: None), Peers(reader.transports, 20)
        own.start([reader.table])
        await own.run(peers, 20, print)
        await peers.close_all()
        await server.stop()
        return own.transport

    return asyncio.run(run())


@contextlib.contextmanager
def stuck_encoder(folder):
    """One that has queued its work, which does not end. Yields its stream."""
    encoder = open_encoder(find_checkpoint(str(folder)), load(folder)[0])
    encoder.load()
    encode, streams = encoder._encode, []
    with contextlib.ExitStack() as holds:

        def encode_for_long(*arguments):
            streams.append(holds.enter_context(torch.cuda.current_stream().held()))
            return encode(*arguments)

        encoder._encode = encode_for_long
        text = Media(token_ids=with_elements("int32", [1, 2]))
        (thread := threading.Thread(target=encoder.encode, args=[text])).start()
        wait_until(lambda: streams and streams[0].num_waiters)
        yield streams[0]
    thread.join()


@pytest.mark.parametrize(
    ("backend", "tokens_per_block"), [("NIXL", 16), ("NIXL", 32), ("UCXX", 16), ("GRPC", 16)]
)
def test_a_probe_a_pull_and_a_tier_wait_for_neither_the_encoder_nor_the_engine(
    owner, tmp_path, backend, tokens_per_block
):
    reader = Side("reader", backend, tokens_per_block)
    memory = _Memory([reader.kv])
    with stuck_encoder(media.write_t5(tmp_path)) as stream, clocks.default_stream.held():
        torch.zeros(1, device="cuda")  # a long step
        assert pull(owner, reader) == backend.lower()
        memory.write(0, 1, memory.read(0, 1))
        assert stream.num_waiters == 1
        assert stream.priority == clocks.default_stream.priority
    assert torch.equal(reader.contents(), owner.contents())


def test_a_probe_does_not_queue_behind_the_loops_other_threads(owner, monkeypatch):
    """It would miss its deadlines, and settle the pair on a slower transport."""
    calls, to_thread = [], asyncio.to_thread
    monkeypatch.setattr(
        asyncio, "to_thread", lambda *a: calls.append(a[0].__name__) or to_thread(*a)
    )
    assert pull(owner, Side("reader", "NIXL")) == "nixl"
    assert calls == ["connect", "return_free_heap"]  # after the probe, and with no deadline


def test_a_pull_straight_after_the_pool_is_zeroed_is_not_wiped(owner):
    reader = Side("reader", "NIXL")
    reader.kv.clear()
    assert pull(owner, reader) == "nixl"


@pytest.mark.parametrize("side", ["owner", "reader"])
def test_a_pull_beside_a_write_that_nobody_has_waited_for_is_a_fault(card, owner, side):
    reader = Side("reader", "NIXL")
    {"owner": owner, "reader": reader}[side].kv.blocks[2].zero_()
    assert pull(owner, reader) == ""
    what = "an offer of blocks" if side == "owner" else "a pull"
    assert card.faults.pop().startswith(f"No wait orders {what} on ")
