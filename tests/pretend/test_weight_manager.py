"""Moving a worker's memory and weights: it has its graphs before it serves, and no step waits."""

import asyncio
from unittest import mock

import pytest
import torch
from pretend_cuda import clocks
from pretend_cuda.engines import load, start

from splitserve.core.utils.errors import RequestError
from splitserve.v1.admin_pb2 import InitWeightsUpdateGroupRequest, TensorHeader
from splitserve.worker.admin.weights import manager as module
from splitserve.worker.admin.weights import trainer_group


@pytest.fixture
def manager(card, llama):
    model, settings = load(llama, "max_batch_size=2")
    worker = mock.Mock(**{"engine.ask": asyncio.to_thread})
    made = module.WeightManager(worker, start(model, settings), model, [], settings)
    card.counts.clear()
    return made


def test_a_release_that_fails_records_them_again(card, manager, monkeypatch):
    monkeypatch.setattr(module, "TensorBackup", mock.Mock(side_effect=OSError(28, "No space left")))
    with pytest.raises(RequestError, match="No space left"):
        asyncio.run(manager.release(["weights"]))
    assert (manager.can_serve, card.counts["captures"]) == (True, 2)


def test_a_resume_with_no_room_for_them_can_be_tried_again(card, manager):
    weights = manager.model.parameters.tensors()
    weights_bytes = sum(-(-tensor.nbytes // 512) * 512 for tensor in weights)  # as torch rounds
    asyncio.run(manager.release(["weights"]))
    trainer_bytes = card.ledger.free_bytes - weights_bytes
    card.ledger.size_bytes -= trainer_bytes
    with pytest.raises(RequestError, match="could not be taken again: CUDA out of memory"):
        asyncio.run(manager.restore(["weights"]))
    manager.check_weights()
    assert not manager.can_serve
    card.ledger.size_bytes += trainer_bytes
    asyncio.run(manager.restore(["weights"]))
    assert manager.can_serve


def test_weights_are_read_beside_the_engines_stream(manager):
    parameters, before = manager.model.parameters, dict(clocks.default_stream.clock)
    value = asyncio.run(manager.read(lambda: parameters.read("model.embed_tokens.weight")))
    assert value.elements.is_cpu
    assert clocks.default_stream.clock == before


def test_a_trainers_broadcast_arrives_beside_the_engines_stream(card, monkeypatch):
    """NCCL and the trainer's store are stand-ins."""
    nccl = mock.Mock(**{"return_value.broadcast": lambda to, _: mock.Mock(wait=to[0].zero_)})
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.setattr(trainer_group, "_wait_for_store", mock.Mock())
    monkeypatch.setattr(trainer_group, "TCPStore", lambda *_: torch.distributed.HashStore())
    request, before = InitWeightsUpdateGroupRequest(), dict(clocks.default_stream.clock)
    with mock.patch.dict("os.environ"):
        group = trainer_group.TrainerGroup(request, torch.device("cuda", 0), "127.0.0.1")
    (tensor,) = group.receive([TensorHeader(dtype="float32", shape=[2])])
    assert (tensor.is_cpu, tensor.tolist(), card.counts["waits"]) == (True, [0, 0], 2)
    assert clocks.default_stream.clock == before
