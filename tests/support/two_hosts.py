"""A context server and a generation server on two "hosts", each killed during a transfer.

    python two_hosts.py MODEL FINDINGS.json [ROUNDS]

It is a program because only a process inside the namespaces can reach them. It asserts what it can
see there, and writes down each request's answer to be compared with the oracle's.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fleets
import grpc
import psutil

from splitserve.loadtest.chaos.network import enter_own_network, make_hosts

NUM_TOKENS = 4000
KV_BYTES = NUM_TOKENS * 256  # of the tiny model
CABLE = "worker1"  # which leads to the generation server
SLOW = ("tbf", "rate", "4mbit", "burst", "16kb", "latency", "100ms")  # two seconds for a pull
SETS = ("freeze_timeout_s=5", "kv_cache_config.max_tokens=16384")


class TwoHosts:
    def __init__(self, model, sites, stack):
        self.findings = []
        self._model, self._stack = model, stack
        self._sites = dict(zip(("context", "generation"), sites, strict=True))
        for site in sites:  # or the whole transfer would fit in the kernel's buffers at once
            small = "echo 4096 32768 65536 > /proc/sys/net/ipv4/tcp_wmem"
            subprocess.run([*site.launcher, "sh", "-c", small], check=False)
        self.source, self.destination = self.start("context"), self.start("generation")

    def start(self, role):
        # Namespaces share a kernel, through which NIXL could still read the other's memory.
        site, env = self._sites[role], {"UCX_TLS": "tcp"}
        worker = fleets.Worker(role, self._model, *SETS, env=env, site=site)
        return self._stack.enter_context(worker)

    def hand_off(self):
        """Runs the context phase, and returns the call that runs the other."""
        prompt = random.choices(range(256), k=NUM_TOKENS)
        request = fleets.make_request(prompt, 8)
        params = self.source.ready().generate(fleets.context_only(request)).context_phase_params
        destination = self.destination.ready()

        def finish(case):
            result = destination.generate(fleets.generation_only(request, params))
            transport = result.perf_metrics.transport
            self.findings.append([case, transport, prompt, fleets.answer(result)])

        return finish

    @contextlib.contextmanager
    def during_a_transfer(self, case):
        """Yields the generation phase's future, once some of its KV has crossed, but not most."""
        finish = self.hand_off()
        subprocess.run(["tc", "qdisc", "add", "dev", CABLE, "root", *SLOW], check=True)
        with ThreadPoolExecutor(1) as thread:
            start, share = _bytes_sent(), random.uniform(0.1, 0.4)
            future = thread.submit(finish, case)
            fleets.wait_until(lambda: _bytes_sent() - start > share * KV_BYTES)
            yield future
            assert _bytes_sent() - start < 0.9 * KV_BYTES, "the fault came after the transfer"
        subprocess.run(["tc", "qdisc", "del", "dev", CABLE, "root"], check=True)

    def check_survivor(self, worker):
        worker.wait_until_clean()
        assert worker.process.poll() is None
        request = fleets.make_request(prompt := random.choices(range(256), k=50), 8)
        self.findings.append(["survivor", "", prompt, fleets.answer(worker.generate(request))])

    def kill_destination(self):
        with self.during_a_transfer("destination killed") as future:
            self.destination.process.kill()
            assert future.exception().code() == grpc.StatusCode.UNAVAILABLE
        self.destination = self.start("generation")
        self.check_survivor(self.source)
        self.hand_off()("new destination")

    def kill_source(self):
        with self.during_a_transfer("source killed") as future:
            self.source.process.kill()
            future.result()
        self.source = self.start("context")
        self.check_survivor(self.destination)
        self.hand_off()("new source")

    def check_listeners(self):
        """UCX listens on the worker's own address, and on no wildcard. NIXL also takes `lo`."""
        for worker in (self.source, self.destination):
            sockets = Path(f"/proc/{worker.process.pid}/net/tcp").read_text().splitlines()[1:]
            listening = [row[1] for row in map(str.split, sockets) if row[3] == "0A"]
            assert listening
            assert not any(address.startswith("00000000") for address in listening)


def _bytes_sent():
    return psutil.net_io_counters(pernic=True)[CABLE].bytes_sent


def main(model, findings_file, num_rounds=1):
    with contextlib.ExitStack() as stack:
        hosts = TwoHosts(model, stack.enter_context(make_hosts(2)), stack)
        hosts.hand_off()("plain")
        hosts.check_listeners()
        for _ in range(int(num_rounds)):
            start = time.monotonic()
            hosts.kill_destination()
            hosts.kill_source()
            print(f"A round took {time.monotonic() - start:.0f} s.", file=sys.stderr)
        hosts.source.wait_until_clean()
        hosts.destination.wait_until_clean()
    Path(findings_file).write_text(json.dumps(hosts.findings))


if __name__ == "__main__":
    enter_own_network(sys.argv[1:], (sys.executable, __file__))
    os.environ.pop("UCX_NET_DEVICES", None)  # in here, there is only what we make
    main(*sys.argv[1:])
