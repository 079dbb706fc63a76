"""Two GPU workers that stage through the host say so. Triton's interpreter plays the GPUs."""

import json
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml
from fleets import Router, Worker, make_request, run_command, wait_until
from prometheus_client.parser import text_string_to_metric_families
from tiny import random_prompt

from splitserve.cli.fleet_doctor import run_fleet_doctor
from splitserve.cli.status import show_status

pytestmark = pytest.mark.platform("linux")

ALERTS = Path(__file__).parents[3] / "deploy" / "alerts.yml"
METRIC = "splitserve_worker_host_staged_pulls_total"
CAUSE = "the owner's blocks have 32 tokens and the reader's 16"
HINT = "Give both workers the same kv_cache_config.tokens_per_block."
TRITON = ["kernels=triton", "device=cpu", "dtype=float16", "kv_cache_config.max_tokens=64"]


def staged_pulls(router):
    with urllib.request.urlopen(f"{router.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [s for family in families for s in family.samples if s.name == METRIC and s.value]
    return [(s.labels["role"], s.labels["cause"], s.labels["mend"], s.value) for s in samples]


def test_the_cause_and_the_hint_reach_the_log_status_doctor_and_a_metric(tiny_model, capsys):
    with (
        Worker("context", tiny_model, *TRITON) as source,
        Worker(
            "generation", tiny_model, *TRITON, "kv_cache_config.tokens_per_block=16"
        ) as destination,
        Router(
            "router", f"--context={source.address}", f"--generation={destination.address}"
        ) as router,
    ):
        names = {"owner": source.ready().info.id, "reader": destination.ready().info.id}
        result = router.ready().generate(make_request(random_prompt(5, seed=0), 2))
        assert result.perf_metrics.transport == "nixl"
        assert run_fleet_doctor(router.url)
        advice = capsys.readouterr().out.splitlines()[1]
        assert advice == f"  -> Staged through the host, because {CAUSE}. {HINT}"

        assert show_status(router.url)
        pair = "{reader} pulls from {owner}".format(**names)
        line = f"Staged through the host: {pair}, because {CAUSE}. {HINT}"
        assert line in capsys.readouterr().out.splitlines()

        why = {"cause": CAUSE, "mend": HINT}
        assert router.http("/cluster_info")[1]["host_staging"] == [why | {"pairs": [names]}]
        assert router.workers("generation")[0]["kv_paths"][0]["host_staging"] == why
        wait_until(lambda: staged_pulls(router) == [("generation", CAUSE, HINT, 2)])

        (warning,) = [line for line in destination.log.splitlines() if "staged" in line]
        assert " WARNING " in warning
        assert f"KV from {names['owner']} " in warning
        assert warning.endswith(f"because {CAUSE}. {HINT}")

        source.process.kill()
        wait_until(lambda: router.http("/cluster_info")[1]["host_staging"] == [])


@pytest.mark.requires("prometheus")
def test_the_alert_passes_them_on_and_ends_with_the_pulls(tmp_path):
    labels = {"job": "j", "role": "generation", "address": "a:1", "cause": CAUSE, "mend": HINT}
    series = METRIC + "{" + ",".join(f"{k}={json.dumps(v)}" for k, v in labels.items()) + "}"
    summary = f"a:1 pulls from a GPU through host memory, because {CAUSE}."
    firing = {
        "exp_labels": labels | {"severity": "warning"},
        "exp_annotations": {"summary": summary, "description": HINT},
    }
    checks = [
        {"alertname": "SplitservePullsStagedThroughHost", "eval_time": time, "exp_alerts": alerts}
        for time, alerts in (("15m", [firing]), ("30m", []))
    ]
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": "1+1x20 21+0x20"}],
        "alert_rule_test": checks,
    }
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


# For `doctor` and the KV source that it starts: a torch for CUDA 13, with pools on a device.
_AS_IF_ON_A_GPU = """
import sys
if "resource_tracker" not in sys.orig_argv[-1]:  # which would only waste seconds
    import torch
    from splitserve.kvtransfer.layout.state import LocalPool
    sys.modules["nixl_cu13"], torch.version.cuda = None, "13.0"
    LocalPool.is_on_host = property(lambda pool: False, lambda pool, value: None)
"""


def test_doctor_names_the_wrong_build_and_why_this_machines_gpus_would_stage(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_AS_IF_ON_A_GPU)
    run = run_command("doctor", env={"PYTHONPATH": str(tmp_path), "UCX_TLS": "tcp"})
    lines = [" ".join(line.split()) for line in run.stdout.splitlines()]
    mismatch = lines.index("builds NIXL is built for CUDA 12 and torch for CUDA 13.0")
    assert lines[mismatch + 1] == "-> Run `pip install nixl-cu13==1.5.1`."
    (nixl,) = [index for index, line in enumerate(lines) if line.startswith("NIXL ")]
    assert lines[nixl + 1] == (
        "-> Staged through the host, because on both sides, UCX_TLS is tcp, which leaves out "
        "cuda_ipc. Unset UCX_TLS, or let it allow cuda_copy and cuda_ipc."
    )
    assert run.returncode == 0
