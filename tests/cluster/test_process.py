"""A router tries a worker as soon as the supervisor has heard that it listens."""

import asyncio
import sys
from unittest import mock

import pytest

from splitserve.cluster.process import WorkerProcess
from splitserve.core.config.loading import load_settings
from splitserve.core.serving.channels import ChannelFactory
from splitserve.router.registry import connection
from splitserve.router.registry.remote_worker import RemoteWorker

LISTEN = """
import signal
from splitserve.cluster.supervisor import SupervisorChannel
SupervisorChannel.inherit().send(is_listening=True)
signal.pause()
"""


@pytest.mark.timeout(120)
def test_a_worker_that_listens_is_tried_again_at_once(monkeypatch):
    async def run():
        process = WorkerProcess("mixed", load_settings().workers["mixed"], {})
        process.command = [sys.executable, "-P", "-c", LISTEN]
        worker, tries = RemoteWorker("mixed", process.address, *[mock.Mock()] * 2), asyncio.Queue()

        async def fail(self, stub):
            tries.put_nowait(worker.has_started.is_set())
            raise connection.WorkerDown("it is loading")

        monkeypatch.setattr(connection.WorkerConnection, "_exchange", fail)
        retries = connection.WorkerConnection(worker, ChannelFactory(), *[mock.Mock()] * 6)
        tasks = [asyncio.create_task(retries.run())]
        await tries.get()
        notify = {process.address: worker.has_started}
        tasks.append(asyncio.create_task(process.run(print, lambda at: notify[at].set())))
        is_still_set = await tries.get()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert not is_still_set and tries.empty()

    monkeypatch.setattr(connection, "_RETRY_S", 3600)
    asyncio.run(run())
