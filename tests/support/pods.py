"""A release's commands, run as a kubelet would run them, but as processes with no container.

    python pods.py OBJECTS.json FINDINGS.json

Each worker has a network namespace for its pod, and a private /etc/hosts stands in for the DNS of
the headless Services. It is a program because only a process inside can reach them.
"""

import base64
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import fleets
import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from namespaces import OWN_PIDS
from traffic import Traffic

from splitserve.cluster.process import Site
from splitserve.core.utils.network import join_address
from splitserve.loadtest.chaos.network import enter_own_network, make_hosts
from splitserve.v1.admin_pb2 import UpdateWeightsFromDiskRequest
from splitserve.v1.admin_pb2_grpc import AdminStub


class Kubelet:
    def __init__(self, objects, folder, stack):
        self._folder, self._stack = folder, stack
        self._hosts = folder / "hosts"
        self._hosts.touch()
        subprocess.run(["mount", "--bind", self._hosts, "/etc/hosts"], check=True)
        self._records = {}
        self._secret = {k: base64.b64decode(v).decode() for k, v in objects["keys"]["data"].items()}
        self.keys = {name: text.split()[0] for name, text in self._secret.items()}
        self.follow(objects)

    def follow(self, objects):
        self._objects = objects
        for name, text in objects["settings"]["data"].items():
            (self._folder / name).write_text(text)

    def container(self, role):
        return self._objects["deployments"][role]["spec"]["template"]["spec"]["containers"][0]

    def start(self, role, site):
        container, env = self.container(role), {}
        for variable in container["env"]:
            if "fieldRef" in variable["valueFrom"]:
                env[variable["name"]] = site.host
            elif key := self._secret.get(variable["valueFrom"]["secretKeyRef"]["key"]):
                env[variable["name"]] = key
        arguments = [argument.replace("$(POD_IP)", env["POD_IP"]) for argument in container["args"]]
        root = self._folder / site.host
        for mount in container["volumeMounts"]:
            path = mount["mountPath"]
            place = self._folder if mount["name"] == "settings" else self._mount(root, mount)
            arguments = [argument.replace(f"={path}", f"={place}") for argument in arguments]
        assert container["command"] == ["splitserve"]
        place = site._replace(host=f"[{site.host}]") if ":" in site.host else site
        server = fleets.Server(arguments, self.port(role, "grpc"), env, site=place)
        self.publish(site.host, self._objects["services"][role]["metadata"]["name"])
        return self._stack.enter_context(server)

    def _mount(self, root, mount):
        (place := root / mount["mountPath"].lstrip("/")).mkdir(parents=True)
        if mount.get("readOnly"):
            subprocess.run(["mount", "--types=tmpfs", "--read-only", "none", place], check=True)
            self._stack.callback(subprocess.run, ["umount", place], check=True)
        return place

    def port(self, role, name):
        return next(p["containerPort"] for p in self.container(role)["ports"] if p["name"] == name)

    def publish(self, ip, name):
        self._records[ip] = name
        with self._hosts.open("r+") as file:  # never empty, as it would be after a truncation
            file.write("".join(f"{a} {n}\n" for a, n in self._records.items() if n).ljust(400))

    def get(self, host, port, path, key=None):
        headers = {"authorization": self.keys[key]} if key else {}
        request = urllib.request.Request(
            f"http://{join_address(host, port)}{path}", headers=headers
        )
        with contextlib.suppress(OSError), urllib.request.urlopen(request, timeout=30) as response:
            return response.read().decode()

    def passes(self, role, host, probe_name):
        probe = self.container(role)[probe_name]
        if http := probe.get("httpGet"):
            return self.get(host, self.port(role, http["port"]), http["path"]) is not None
        if tcp := probe.get("tcpSocket"):
            address = host, self.port(role, tcp["port"])
            with contextlib.suppress(OSError), socket.create_connection(address, 30):
                return True
            return False
        with grpc.insecure_channel(join_address(host, probe["grpc"]["port"])) as channel:
            status = HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status
        return status == HealthCheckResponse.SERVING


def roll_a_worker(kubelet, sites):
    host, port = "10.77.0.1", kubelet.port("router", "http")

    def decoders():
        info = json.loads(kubelet.get(host, port, "/cluster_info", "api-key"))
        return {w["address"]: w["state"] for w in info["current_workers"]["generation_servers"]}

    def send(request):
        key = [("authorization", kubelet.keys["api-key"])]
        (response,) = router.inference.Generate(request, metadata=key, timeout=60)
        return response.result

    router = kubelet.start("router", Site(host, 0))
    fleets.wait_until(lambda: kubelet.passes("router", host, "livenessProbe"), 120)
    assert not kubelet.passes("router", host, "readinessProbe")
    assert kubelet.get(host, port, "/cluster_info") is None  # it takes the Secret's key
    kubelet.start("context", sites[0])
    old = kubelet.start("generation", sites[1])
    fleets.wait_until(lambda: kubelet.passes("router", host, "readinessProbe"), 120)
    assert kubelet.passes("generation", sites[1].host, "readinessProbe")
    fleets.wait_until(lambda: kubelet.passes("generation", sites[1].host, "startupProbe"))

    with Traffic(send, shape=(40, 100), num_clients=1) as traffic:
        new = kubelet.start("generation", sites[2])
        fleets.wait_until(lambda: decoders() == {old.address: "ready", new.address: "ready"}, 120)
        old.process.terminate()
        assert old.process.wait(60) == 0
        kubelet.publish(sites[1].host, None)
        fleets.wait_until(lambda: decoders() == {new.address: "ready"})
        traffic.wait_for_more()
    places = {
        "router": (host, port),
        "context": (sites[0].host, kubelet.port("context", "metrics")),
    }
    metrics = {role: kubelet.get(*at, "/metrics", "api-key") for role, at in places.items()}
    update = UpdateWeightsFromDiskRequest(model_path=kubelet.container("context")["args"][1])
    key = [("authorization", kubelet.keys["admin-key"])]
    with pytest.raises(grpc.RpcError, match=r"Nothing was changed.*Read-only.*store_fleet_state"):
        AdminStub(router.channel).UpdateWeightsFromDisk(update, metadata=key, timeout=60)
    return {"answers": traffic.answers, "metrics": metrics}


def main(objects_file, findings_file):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sites = stack.enter_context(make_hosts(3))
        kubelet = Kubelet(json.loads(Path(objects_file).read_text()), folder, stack)
        Path(findings_file).write_text(json.dumps(roll_a_worker(kubelet, sites)))


if __name__ == "__main__":
    enter_own_network(sys.argv[1:], (*OWN_PIDS, sys.executable, __file__))
    os.environ.pop("UCX_NET_DEVICES", None)  # in here, there is only what we make
    main(*sys.argv[1:])
