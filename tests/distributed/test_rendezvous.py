"""Ranks finding one another, and what is refused before they try."""

import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from engines import worker_settings
from fleets import HOST

from splitserve.core.security.keys import Key
from splitserve.core.utils.errors import SetupError
from splitserve.distributed import hosts, rank_group, rendezvous
from splitserve.distributed.connection import RankConnection

KEY, TERMS = Key("cluster", ("new", "old")), {"dtype": "auto"}


def test_only_a_missing_rank_with_the_key_and_the_same_settings_is_admitted():
    listener, address = hosts.open_rendezvous(worker_settings(), HOST, None)
    with listener, ThreadPoolExecutor() as threads:
        gathering = threads.submit(rendezvous.gather, listener, 2, TERMS, KEY, lambda: None)
        with socket.create_connection(listener.getsockname()) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        for rank, terms, key, problem in (
            (1, TERMS, Key("cluster"), "does not have rank 0's SPLITSERVE_CLUSTER_KEY"),
            (1, {"dtype": "float32"}, KEY, "its dtype is 'float32', and rank 0's is 'auto'"),
            (2, TERMS, KEY, r"it is rank 2, and only ranks \[1\] are missing"),
        ):
            with pytest.raises(SetupError, match=problem):
                rendezvous.join(address, rank, terms, key)
        joining = threads.submit(rendezvous.join, address, 1, TERMS, Key("cluster", ("old",)))
        (connection,) = gathering.result(20)
        connection.send(secret="shared")
        assert joining.result(20)[1] == {"secret": "shared"}


@pytest.mark.parametrize(
    ("sets", "rank", "leader", "message"),
    [
        ("", 4, "a:1", "--rank is 4, but .* is 4"),
        ("ranks_per_host=2", 0, None, "needs --leader"),
        ("ranks_per_host=2", 3, "a:1", r"first ranks are \[0, 2\]"),
        ("ranks_per_host=2", 2, "a", "--leader: 'a' is not HOST:PORT"),
        ("", 0, "a:1", "Set ranks_per_host"),
        ("moe_expert_parallel_size=3", 0, None, "These do: 1, 2, 4"),
        ("moe_expert_parallel_size=4 moe_tensor_parallel_size=2", 0, None, r"must be .* \(4\)"),
        ("pp_partition=[1,2]", 0, None, "has 2 stages, but pipeline_parallel_size is 1"),
    ],
)
def test_an_impossible_rank_or_leader_is_refused(sets, rank, leader, message):
    with pytest.raises(SetupError, match=message):
        settings = worker_settings("tensor_parallel_size=4", *sets.split())
        hosts.check_rank_flags(settings, rank, leader, is_started_by_hand=True)


@pytest.mark.parametrize(("dies", "cause"), [(True, "has died"), (False, "has been silent")])
def test_a_start_that_is_stuck_behind_a_lost_rank_is_abandoned(monkeypatch, dies, cause):
    monkeypatch.setattr(rank_group, "_NOTICE_S", 0)
    causes = queue.SimpleQueue()

    def abandon(cause):
        causes.put(cause)
        threading.Event().wait()  # the real one never returns

    with (
        socket.create_server((HOST, 0)) as listener,
        socket.create_connection(listener.getsockname()) as far,
    ):
        rank_group.RankGroup(
            [RankConnection(listener.accept()[0])], freeze_timeout_s=0.1, abandon=abandon
        )
        if dies:
            far.close()
        assert causes.get(timeout=20).startswith(f"Rank 1 {cause}")


def test_ranks_on_a_host_share_its_cores_and_memory():
    sets = ("tensor_parallel_size=4", "ranks_per_host=2", "pinned_cores=[4,5,6]")
    shares = [hosts.settings_for_rank(worker_settings(*sets), rank) for rank in range(4)]
    assert [(s.pinned_cores, s.num_threads) for s in shares] == [((4,), 1), ((5, 6), 2)] * 2
    assert {s.kv_cache_config.cpu_memory_fraction for s in shares} == {0.15}
