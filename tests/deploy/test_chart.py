"""The Helm chart: what a real API server makes of it, and its commands as processes."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pods
import pytest
import rollout
import yaml
from kube_api import KubeApi
from rolls import check_roll, write_next_checkpoints
from traffic import check_answers

from splitserve.core.config.loading import load_settings
from splitserve.core.config.settings import DEFAULT_MODEL

HELM = Path(__file__).parents[2] / "deploy" / "helm"
CHART = HELM / "splitserve"
IMAGE = "--set=image.repository=splitserve"
RULES = yaml.safe_load((HELM / "prometheus-adapter.yaml").read_text())["rules"]["custom"]

pytestmark = pytest.mark.requires("helm", "kubernetes")

STATE = {"persistentVolumeClaim": {"claimName": "state"}}
LARGE = {
    "config": "model: a/b\ngeneration_servers: {num_instances: 3, tensor_parallel_size: 4}",
    "settings": {
        "drain_timeout_s": 300,
        "allowed_hosts": "llm.example",
        "kv_cache_config": {"max_tokens": 10_000_000},
        "pipeline_parallel_size": 2,
        "mixed_servers": {"num_instances": 1, "device": "cpu"},
    },
    "keysSecret": "ours",
    "rdma": {"resource": "rdma/hca"},
    "cacheVolume": {"persistentVolumeClaim": {"claimName": "models"}},
    "networkPolicy": {"scrapers": [{"namespaceSelector": {"matchLabels": {"team": "metrics"}}}]},
    "router": {"autoscaling": {"enabled": True}, "insecure": True, "stateVolume": STATE},
    "workers": {"placement": {"nodeSelector": {"gpu": "h100"}}, "autoscaling": {"enabled": True}},
    "generation": {"autoscaling": {"enabled": False}, "loadTimeoutSeconds": 3600},
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield KubeApi(tmp_path_factory.mktemp("kube"), stack)


def install(api, folder, release, values):
    (file := folder / "values.json").write_text(json.dumps(values))
    api.helm("upgrade", "--install", release, CHART, IMAGE, "--values", file)
    return {
        "deployments": api.objects("apis/apps/v1", "deployments", release),
        "services": api.objects("api/v1", "services", release),
        **api.objects("api/v1", "configmaps", release),
        **api.objects("api/v1", "secrets", release),
    }


def test_a_large_release_is_accepted_and_asks_for_what_its_settings_need(api, tmp_path):
    objects = install(api, tmp_path, "large", LARGE)
    specs = {
        role: each["spec"]["template"]["spec"] for role, each in objects["deployments"].items()
    }
    assert {role: s["containers"][0]["resources"].get("limits") for role, s in specs.items()} == {
        "router": None,
        "context": {"nvidia.com/gpu": "2", "rdma/hca": "1"},
        "generation": {"nvidia.com/gpu": "8", "rdma/hca": "1"},
        "mixed": {"rdma/hca": "1"},
    }
    assert {spec["terminationGracePeriodSeconds"] for spec in specs.values()} == {315}
    deadlines = {r: d["spec"]["progressDeadlineSeconds"] for r, d in objects["deployments"].items()}
    assert deadlines == {"router": 4515, "generation": 4515, "context": 2715, "mixed": 2715}
    (router,) = specs["router"]["containers"]
    assert {"--host=::", "--insecure", "--set=output_dir=/output"} <= set(router["args"])
    assert router["volumeMounts"][-1] == {"name": "output", "mountPath": "/output"}
    assert specs["router"]["volumes"][-1] == {"name": "output"} | STATE
    assert objects["services"]["router"]["spec"]["ipFamilyPolicy"] == "PreferDualStack"
    assert objects["services"]["router"]["spec"]["sessionAffinity"] == "ClientIP"
    assert router["readinessProbe"]["httpGet"]["path"] == "/ready"
    assert objects["deployments"]["generation"]["spec"]["replicas"] == 3
    assert objects["services"]["context"]["spec"]["clusterIP"] == "None"
    assert "keys" not in objects
    assert api.objects("apis/policy/v1", "poddisruptionbudgets", "large").keys() == specs.keys()
    assert len(api.objects("apis/networking.k8s.io/v1", "networkpolicies", "large")) == 2
    scalers = api.objects("apis/autoscaling/v2", "horizontalpodautoscalers", "large")
    assert scalers.keys() == {"router", "context", "mixed"}
    used = {scaler["spec"]["metrics"][0]["pods"]["metric"]["name"] for scaler in scalers.values()}
    assert used == {rule["name"]["as"] for rule in RULES}

    (file := tmp_path / "settings.yaml").write_text(objects["settings"]["data"]["settings.yaml"])
    settings = load_settings([file])
    assert settings.fleets["generation"].urls == ("large-generation:8200",)
    assert settings.workers["generation"].kv_cache_config.max_tokens == 10_000_000
    assert specs["context"]["containers"][0]["args"][:2] == ["context", "a/b"]
    assert settings.router.fleet_name == "default/large"
    assert {"llm.example", "large-router.default.svc"} <= set(settings.router.allowed_hosts)


@pytest.mark.requires("namespaces")
def test_the_rendered_commands_serve_through_a_rolling_update(api, tiny_model, oracle, tmp_path):
    settings = {"model": str(tiny_model), "device": "cpu", "num_threads": 1}
    first = install(api, tmp_path, "tiny", {"settings": settings})
    tenants = "one tenant=ann weight=2\ntwo tenant=bob\n"
    secret = "/api/v1/namespaces/default/secrets/tiny-keys"
    keys = api.patch(secret, {"stringData": {"api-key": tenants}})["data"]
    more = settings | {"generation_servers": {"num_instances": 2}}
    objects = install(api, tmp_path, "tiny", {"settings": more})
    assert objects["keys"]["data"] == keys
    for role, deployment in objects["deployments"].items():  # or scaling would restart every pod
        assert deployment["spec"]["template"] == first["deployments"][role]["spec"]["template"]

    (given := tmp_path / "objects.json").write_text(json.dumps(objects))
    subprocess.run([sys.executable, pods.__file__, given, tmp_path / "found"], check=True)
    findings = json.loads((tmp_path / "found").read_text())
    check_answers(oracle, findings["answers"])
    assert 'tenant="ann"' in findings["metrics"]["router"]
    for name in re.findall(r"splitserve_\w+", " ".join(rule["metricsQuery"] for rule in RULES)):
        assert f"\n{name}{{" in findings["metrics"]["context" if "_worker_" in name else "router"]


def test_a_new_checkpoint_replaces_only_workers_and_never_a_fleets_last(api, tmp_path):
    def install_with(settings, **values):
        settings = settings | {"context_servers": {"num_instances": 2}}
        objects = install(api, tmp_path, "roll", {"settings": settings} | values)
        specs = {role: each["spec"] for role, each in objects["deployments"].items()}
        return specs, yaml.safe_load(objects["settings"]["data"]["settings.yaml"])

    def spare_pods(specs):
        return {r: spec["strategy"]["rollingUpdate"]["maxUnavailable"] for r, spec in specs.items()}

    (old, old_file), (new, new_file) = install_with({}), install_with({"model": "a/new"})
    assert {r for r in new if new[r]["template"] != old[r]["template"]} == {"context", "generation"}
    assert new_file == old_file  # which an old pod reads if it restarts
    assert new_file["served_model_name"] == DEFAULT_MODEL
    assert spare_pods(new) == {"router": 0, "context": 1, "generation": 0}

    revised, revised_file = install_with({"revision": "v2", "mixed_servers": {"revision": "v3"}})
    assert (revised_file, revised["router"]) == (old_file, old["router"])
    for role in ("context", "generation"):
        assert "--revision=v2" in revised[role]["template"]["spec"]["containers"][0]["args"]

    named = {"model": "a/new", "served_model_name": "llm"}
    last, last_file = install_with(named, generation={"maxUnavailable": "100%"})
    assert (spare_pods(last)["generation"], last_file["served_model_name"]) == ("100%", "llm")
    assert last["router"]["template"] != new["router"]["template"]


@pytest.mark.release
@pytest.mark.requires("namespaces")
def test_an_upgrade_rolls_an_ipv6_fleet_with_no_failed_or_mixed_answer(
    tiny_model, oracle, tmp_path
):
    new, other = write_next_checkpoints(tmp_path)
    command = [sys.executable, rollout.__file__, CHART, tiny_model, new, other, tmp_path / "found"]
    subprocess.run(command, check=True)
    check_roll(oracle, new, json.loads((tmp_path / "found").read_text()))


@pytest.mark.requires("prometheus")
def test_the_autoscalers_queries_give_what_they_are_named_for(tmp_path):
    series = {
        "worker_busy_seconds_total{": "0+30x4",
        'worker_sequences{state="running",': "2x4",
        "worker_max_sequences{": "8x4",
        'worker_kv_blocks{state="in_use",': "6x4",
        'worker_kv_blocks{state="cached",': "2x4",
        'open_requests{state="queued",': "5x4",
    }
    queries = [
        rule["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'pod="a"')
        for rule in RULES
    ]
    test = {
        "input_series": [
            {"series": f'splitserve_{k}pod="a"}}', "values": v} for k, v in series.items()
        ],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": "4m",
                "exp_samples": [{"labels": '{pod="a"}', "value": value}],
            }
            for query, value in zip(queries, (0.5, 0.75, 5), strict=True)
        ],
    }
    (file := tmp_path / "test.yaml").write_text(yaml.dump({"tests": [test | {"interval": "1m"}]}))
    subprocess.run(["promtool", "test", "rules", file], check=True)


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        ("image.repository=", "Set image.repository"),
        ("router.replica=2", "replica"),
        ("settings.ranks_per_host=8", "a worker is one pod"),
        ("settings.context_servers.num_instances=0", "needs a context server"),
        (
            "settings.auto_balance_config.enable=true,context.autoscaling.enabled=true",
            "autoscaling",
        ),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(sets, words):
    command = ["helm", "template", CHART, IMAGE, f"--set={sets}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode
    assert words in done.stderr
