import pytest
import tiny
import torch
from inner_fleet import InnerFleet, Weights


@pytest.fixture(scope="session")
def old(tiny_model):
    return Weights(tiny_model)


def another(tmp_path_factory, seed):
    folder = tiny.write_model(tmp_path_factory.mktemp("weights"), seed=seed, dtype=torch.bfloat16)
    return Weights(tiny.write_tokenizer(folder))


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    return another(tmp_path_factory, 1)


@pytest.fixture(scope="session")
def third(tmp_path_factory):
    return another(tmp_path_factory, 2)


@pytest.fixture
def fleet(tmp_path):
    with InnerFleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture
def pair(fleet, old):
    return [fleet.worker(role, old) for role in ("context", "generation")]


@pytest.fixture
def router(fleet, pair):
    return fleet.router(pair).wait_for("ready", "ready")
