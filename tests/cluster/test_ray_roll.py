"""The order of a roll on Ray, with stand-ins for its servers. test_ray.py rolls real ones."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from splitserve.cluster.ray import fleet
from splitserve.cluster.ray.roles import WorkerStatus
from splitserve.cluster.ray.server import FleetOptions
from splitserve.core.config.loading import load_settings
from splitserve.core.utils.errors import SetupError

NODE = {"CPU": 8}


class Router(SimpleNamespace):
    __hash__ = object.__hash__


class Cluster:
    """It holds `capacity` workers and one router, which refuses the checkpoint `other`."""

    def __init__(self, monkeypatch, capacity, counts):
        self.capacity, self.counts, self.events = capacity, counts, []
        self.router = Router(address="router", has_loaded=True, workers={}, set_urls=len)
        cluster, numbers, placed = self, itertools.count(), set()

        class Worker:
            def __init__(self, role, spec, shared):
                self.role, self.kind, self.address = role, f"{role} server", str(next(numbers))
                self.spec, self.bundles, self.model = spec, spec.bundles, spec.settings.model
                self.has_loaded = self.is_listed = False

            async def wait_for_place(self):
                if len(placed) == cluster.capacity:
                    await asyncio.Future()
                placed.add(self)

            def start(self):
                self.has_loaded, is_good = True, self.model != "other"
                status = self.role, is_good, is_good, "it differs", self.model == "left"
                cluster.router.workers[self.address] = WorkerStatus(*status)
                if self.model in ("slow", "stuck"):
                    cluster.fall_behind(self, is_catching_up=self.model == "slow")
                cluster.events.append(f"+{self.role} {self.model}")
                return asyncio.create_task(asyncio.Event().wait())

            async def drain(self):
                cluster.events.append(f"-{self.role} {self.model}")

            async def remove(self):
                placed.discard(self)
                cluster.router.workers.pop(self.address, None)

        monkeypatch.setattr(fleet, "WorkerServer", Worker)
        monkeypatch.setattr(fleet, "live_nodes", lambda: {"node": NODE})
        monkeypatch.setattr(fleet.ray, "available_resources", dict)
        shared = FleetOptions({}, "", print, 0.05, insecure=False)
        self.fleet = fleet.RayFleet(load_settings(sets=["model=old"]), counts, shared)
        self.fleet.routers.append(self.router)
        self.runner = asyncio.Runner()
        self.scale()
        self.events.clear()

    def fall_behind(self, worker, is_catching_up):
        """For four times the timeout."""
        workers, address = self.router.workers, worker.address

        def end(accepted):
            workers[address] = accepted
            worker.on_change()

        asyncio.get_running_loop().call_later(0.2, end, workers[address])
        workers[address] = WorkerStatus(worker.role, False, False, "", False, True, is_catching_up)

    def scale(self, **counts):
        self.runner.run(self.fleet.scale(self.counts | counts, 1, lambda name: print))

    def roll(self, model):
        self.runner.run(self.fleet.roll(model))

    def models(self):
        return [worker.model for worker in self.fleet.workers]


@pytest.fixture
def start(monkeypatch):
    clusters = []

    def start(capacity, **counts):
        clusters.append(Cluster(monkeypatch, capacity, counts or {"context": 1, "generation": 1}))
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.runner.close()


def test_each_successor_joins_before_its_worker_drains_and_later_ones_start_on_the_new(start):
    cluster = start(capacity=3)
    cluster.roll("new")
    assert cluster.events == ["+context new", "-context old", "+generation new", "-generation old"]
    cluster.scale(generation=2)
    assert cluster.models() == ["new"] * 3


def test_a_revision_goes_with_the_checkpoint_that_it_was_given_for(start):
    cluster = start(capacity=3)
    for model, revision in (("old", "v2"), ("new", None)):
        cluster.runner.run(cluster.fleet.roll(model, revision))
        assert [worker.spec.settings.revision for worker in cluster.fleet.workers] == [revision] * 2


def test_on_a_full_cluster_each_worker_leaves_first(start):
    cluster = start(capacity=2)
    cluster.roll("new")
    assert cluster.events == ["-context old", "+context new", "-generation old", "+generation new"]


@pytest.mark.parametrize("capacity", [2, 3])
@pytest.mark.parametrize(("model", "words"), [("other", "it differs"), ("left", "An update took")])
def test_a_checkpoint_that_cannot_serve_leaves_the_fleet_as_it_was(start, capacity, model, words):
    cluster = start(capacity)
    with pytest.raises(SetupError, match=f"stopped after 0 of 2 workers.*{words}"):
        cluster.roll(model)
    assert cluster.models() == ["old"] * 2
    cluster.capacity = 3
    cluster.scale(generation=2)
    assert cluster.models() == ["old"] * 3


def test_the_only_ready_worker_never_leaves_first(start):
    cluster = start(capacity=2, mixed=2)
    status = cluster.router.workers
    status["1"] = status["1"]._replace(is_ready=False)
    with pytest.raises(SetupError, match="Ray found no room for 1 mixed server"):
        cluster.roll("new")
    assert not cluster.events


def test_the_clock_stops_while_a_worker_catches_up(start):
    cluster = start(capacity=2, mixed=1)
    cluster.roll("slow")
    with pytest.raises(SetupError, match="--ray-timeout"):
        cluster.roll("stuck")
    assert cluster.models() == ["slow"]


def test_the_first_start_waits_for_an_update_to_state_that_cannot_be_restored(start):
    cluster = start(capacity=2, mixed=1)
    router, ray_fleet = cluster.router, cluster.fleet

    async def nothing():
        pass

    vars(router).update(url="", is_ready=True, wait_for_place=nothing, remove=nothing)
    router.start = lambda: asyncio.create_task(nothing())
    worker = ray_fleet._add_worker("mixed", ray_fleet.workers[0].spec.with_settings(model="stuck"))
    cluster.runner.run(ray_fleet._start([router, worker], lambda name: print))
    assert worker.is_in_service
