"""Which cause and hint are named when two GPUs stage through the host."""

import sys

import pytest
import torch

from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.utils.errors import SetupError
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.reference import ReferenceKernels
from splitserve.kvtransfer import obstacles, transports
from splitserve.kvtransfer.layout.staging import BlockForm
from splitserve.kvtransfer.layout.state import LocalPool
from splitserve.kvtransfer.layout.transport import TransferError
from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_PACKED, KV_LAYOUT_TOKEN_MAJOR

pytestmark = pytest.mark.platform("linux")

FORM = BlockForm(KV_LAYOUT_TOKEN_MAJOR, 32)
NO_PATH = "UCX has no one-sided path"
SEGMENTS = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"}
FAR, RDMA = {"host": "far"}, {"rdma": True}


@pytest.fixture
def side(monkeypatch, tmp_path):
    (tmp_path / "uverbs0").touch()

    def describe(host="near", rdma=False, **variables):
        monkeypatch.setattr(obstacles.os, "environ", variables)
        monkeypatch.setattr(obstacles, "_RDMA_DEVICES", tmp_path if rdma else tmp_path / "none")
        state = obstacles.describe_gpu(None)
        assert state.host_id
        state.host_id = host
        return state

    return describe


@pytest.mark.parametrize(
    ("dst", "src", "cause", "hint"),
    [
        ({}, SEGMENTS, "on the owner's side, PYTORCH_CUDA_ALLOC_CONF has exp", "Take expandable_"),
        ({}, {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, "cudaMallocAsync", "Take backend"),
        (SEGMENTS, {}, NO_PATH, "peer access"),  # only the source's memory is mapped by another
        ({"UCX_TLS": "tcp,cuda_copy"}, {}, "on the reader's side, UCX_TLS is", "and cuda_ipc"),
        ({"UCX_TLS": "^cuda_ipc"}, {"UCX_TLS": "^cuda_ipc"}, "on both sides", "Unset UCX_TLS"),
        ({"UCX_TLS": "tcp,cuda"}, {"UCX_TLS": "^ib"}, NO_PATH, "peer access"),
        ({"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "auto"}, {}, "ZCOPY is auto", "Unset UCX_CUDA_IPC"),
        (RDMA, FAR | SEGMENTS, "on the owner's side, there is no RDMA device", "on one host"),
        (RDMA | {"UCX_TLS": "tcp,cuda"}, FAR | RDMA, "leaves out RDMA", "allow rc and"),
        (RDMA | {"UCX_TLS": "rc,cuda"}, FAR | RDMA, NO_PATH, "nvidia-peermem"),
    ],
)
def test_a_failed_probe_is_explained_by_what_either_side_can_see(side, dst, src, cause, hint):
    why = obstacles.explain_staging(side(**dst), side(**src), [(FORM, FORM)], NO_PATH)
    assert cause in why.cause
    assert ", and " not in why.cause
    assert hint in why.mend


def test_other_blocks_are_the_cause_even_if_a_read_into_staging_is_not_one_sided(side):
    forms = [(FORM, BlockForm(KV_LAYOUT_PACKED, 64))] * 2
    why = obstacles.explain_staging(side(), side(), forms, NO_PATH)
    assert why.cause == (
        "the owner's blocks have 64 tokens and the reader's 32, and their kernels order a block's "
        "elements differently"
    )


@pytest.mark.parametrize(
    ("hidden", "variables", "cause", "hint"),
    [
        ([12, 13], {}, "NIXL is not installed", "pip install nixl-cu13=="),
        ([13], {}, "built for CUDA 12 and torch for CUDA 13.0", "pip install nixl-cu13=="),
        ([13], {"UCX_TLS": "tcp,sm"}, "leaves out cuda_copy", "Unset UCX_TLS"),
        ([], SEGMENTS, "expandable_segments:True", "out of PYTORCH_CUDA_ALLOC_CONF"),
        ([], {}, "cannot register GPU memory: NIXL failed: NIXL_ERR_BACKEND", "UCX_LOG_LEVEL"),
    ],
)
def test_a_gpu_worker_whose_nixl_cannot_register_says_how_to_fix_it(
    monkeypatch, caplog, side, hidden, variables, cause, hint
):
    def refuse(*arguments, **options):
        raise TransferError("NIXL failed: NIXL_ERR_BACKEND")  # as under the stub driver

    dst = side()
    kv = [PagedKv.allocate(CacheGroup(CacheSpec(1, 8, 16, torch.float32)), 2)]
    pool = LocalPool("owner", kv, ReferenceKernels(), b"", 64)
    pool.is_on_host = False
    monkeypatch.setattr(transports, "NixlAgent", refuse)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(obstacles.os, "environ", variables)
    for major in hidden:
        monkeypatch.setitem(sys.modules, f"nixl_cu{major}", None)

    src = transports.Transports(pool, "DEFAULT", ChannelFactory()).gpu_state
    why = obstacles.explain_staging(dst, src, [(FORM, FORM)], "it refused")
    with pytest.raises(SetupError) as refusal:
        transports.Transports(pool, "NIXL", ChannelFactory())
    assert why.cause.startswith("on the owner's side, NIXL")
    for text in (caplog.text, f"{why.cause} {why.mend}", str(refusal.value)):
        assert cause in text
        assert hint in text
