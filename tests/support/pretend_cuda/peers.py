"""Other processes' work on the device: NIXL's reads, and the collectives. The bytes really move."""

import functools
from unittest import mock

import numpy as np
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from splitserve.context_server.transfer_service import KvTransferService
from splitserve.kvtransfer.backends.nixl_agent import NixlAgent
from splitserve.kvtransfer.layout.state import LocalPool

from . import clocks
from .card import fail, process, thread
from .memory import DEVICE, Spans, place_of, spans_of, touch
from .tensors import modes_off, submit, tensors_in

_reads = {}  # the stream of each, by its agent and handle
_pools = {}  # by the id of the `CacheState` that describes each


def _post_read(post, agent, remote, destination, pieces):
    """A read is a stream of its own. The probe watches its bytes arrive, and never waits."""
    if destination.is_cuda:  # on one host, posting blocks for the whole copy
        clocks.check_may_wait("a NIXL read")
    stream, size = clocks.Stream(name="a NIXL read"), destination.shape[1]
    stream.advance()
    spans = np.array(
        sorted((p.destination_block * size + p.destination_offset, p.size_bytes) for p in pieces)
    )
    starts = spans[:, 0] + destination.storage_offset()
    with modes_off():
        touch(destination, stream, True, "a pull", Spans(starts, starts + spans[:, 1]))
    handle = post(agent, remote, destination, pieces)
    if remote.name.startswith("probe-"):
        clocks.learn(stream.clock)
    _reads[id(agent), handle] = stream
    return handle


def _in_context(method, agent, *args, **kwargs):
    """UCX calls the driver, which gives a thread no context by itself."""
    result = method(agent, *args, **kwargs)
    if any(region.is_cuda for region in agent.regions) and not thread.has_context:
        fail(f"NIXL's {method.__name__} runs on a thread with no CUDA context")
    return result


def _is_done(is_done, agent, handle):
    if has_ended := is_done(agent, handle):
        clocks.learn(_reads[id(agent), handle].clock)
    return has_ended


def _make_pool(make, pool, *args, **kwargs):
    make(pool, *args, **kwargs)
    _pools[id(pool.cache_state)] = pool


def _describe_lease(describe, claims, lease):
    """The reader may read blocks as soon as it hears of them, and waits for no stream of ours."""
    offer, pool = describe(claims, lease), _pools.get(id(claims._cache_state))
    for group, region in zip(offer.groups, pool.regions, strict=True) if pool else ():
        ready = group.block_ids[: -(-offer.num_tokens // group.tokens_per_block)]
        with modes_off():
            spans = spans_of(region, np.array([block for block in ready if block >= 0], int))
            touch(region, None, False, "an offer of blocks", spans)
    return offer


class _Collective:
    """NCCL's, over gloo. All tensors count as written."""

    def __init__(self, function):
        self.name, self._function = function.__name__, function

    def shapes(self, args, kwargs):
        return None

    def __call__(self, stream, args, kwargs):
        for tensor in tensors_in(args):
            touch(tensor, stream, True, self.name)
        if not process.card.has_data:
            return mock.Mock()
        result = self._function(*args, **kwargs)
        # Rank 0 waits for a step, and so for every rank's part in it, before it gives an order
        # that needs the step to have ended. No clock crosses between processes to show that.
        if dist.get_rank():
            clocks.learn(stream.clock)
        return result


def _collective(function, *args, **kwargs):
    with modes_off():
        if any(place_of(x) != DEVICE for x in tensors_in(tree_leaves(args))):
            fail(f"NCCL's {function.__name__} is given a tensor on the host")
        return submit(_Collective(function), args, kwargs)


def _init_group(init, backend, **options):
    if backend != "nccl":
        fail(f"The ranks on a GPU use {backend}")
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        init("gloo", **options)


def _around(owner, name, wrapper):
    original = getattr(owner, name)
    wrapped = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    return mock.patch.object(owner, name, wrapped)


def patches():
    """Enter each before taking the next, since two may wrap one method."""
    # UCX has to be told the truth, which is that this is host memory.
    yield mock.patch.object(NixlAgent, "_segment", lambda agent, region: agent._nixl.DRAM_SEG)
    yield _around(NixlAgent, "post_read", _post_read)
    yield _around(NixlAgent, "is_done", _is_done)
    for name in ("__init__", "connect", "disconnect", "make_progress", "post_read", "close"):
        yield _around(NixlAgent, name, _in_context)
    yield _around(LocalPool, "__init__", _make_pool)
    yield _around(KvTransferService, "_describe", _describe_lease)
    yield _around(dist, "init_process_group", _init_group)
    for name in ("all_reduce", "all_gather", "broadcast", "gather", "isend", "recv"):
        yield _around(dist, name, _collective)
