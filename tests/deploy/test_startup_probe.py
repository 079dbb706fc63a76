"""`--probe-port`, by which a new pod may replace an old one."""

import asyncio
import shutil
import socket
from types import SimpleNamespace

from fleets import HOST, wait_until
from inner_fleet import InnerFleet
from ports import free_port
from rolls import write_next_checkpoints

from splitserve.worker.rpc.startup_probe import open_once_accepted


def test_the_startup_probe_opens_only_for_a_worker_that_routers_would_send_requests_to(
    tiny_model, tmp_path
):
    old, new, other = (
        SimpleNamespace(folder=folder) for folder in (tiny_model, *write_next_checkpoints(tmp_path))
    )

    def replace_with(weights, is_settled):
        """Returns whether the new worker's port is open."""
        workers.append(fleet.restart(workers[-1], weights))
        probe = open_once_accepted(workers[-1].worker, HOST, port := free_port(HOST), "")
        asyncio.run_coroutine_threadsafe(probe, fleet.loop)

        def is_open():
            with socket.socket() as client:
                return client.connect_ex((HOST, port)) == 0

        wait_until(lambda: is_open() or is_settled(router.column("problem")[0] or ""), 60)
        return is_open()

    with InnerFleet(tmp_path) as fleet:
        workers = [fleet.worker("mixed", old)]
        router = fleet.router(workers).wait_for("ready")
        assert not replace_with(other, lambda problem: "different models" in problem)
        assert replace_with(old, lambda problem: False)

        gone = shutil.copytree(new.folder, tmp_path / "gone")
        router.admin("update_weights_from_disk", model_path=str(gone))
        shutil.rmtree(gone)
        assert not replace_with(old, lambda problem: "could not fetch" in problem)
        assert replace_with(new, lambda problem: False)
