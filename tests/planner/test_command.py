"""`splitserve plan`."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from fleets import Router, make_request, run_command
from made_up_costs import COSTS
from typer.testing import CliRunner

from splitserve.cli.main import app
from splitserve.cluster.local import count_workers
from splitserve.core.config.loading import load_settings
from splitserve.core.config.settings import DECODING_ROLES
from splitserve.core.utils.errors import SetupError
from splitserve.core.utils.machine import num_cores
from splitserve.planner.costs.model import read_profile, render_profile


@pytest.fixture
def profile(tmp_path):
    (path := tmp_path / "profile.json").write_text(render_profile(COSTS))
    return path


@pytest.mark.release
def test_it_measures_real_workers_and_saves_what_it_found(tiny_model, tmp_path):
    flags = ["--num-threads=1", "--max-num-tokens=8", "--requests=20", "--devices=2"]
    flags += ["--save-profile", tmp_path / "saved", "-o", tmp_path / "config"]
    done = run_command("plan", tiny_model, *flags, "--json", tmp_path / "json")
    assert done.returncode == 0, done.stderr
    assert "measured on a machine" in done.stdout
    assert re.search(r"^1P1D +8 +2 ", done.stdout, re.MULTILINE)
    costs, *borrowing = (saved := read_profile(tmp_path / "saved")).layouts
    assert saved.num_cores == num_cores() and saved.phase_cpu_s > 0
    assert [each.num_threads for each in borrowing] == [2] * (num_cores() == 2)
    assert costs.by_tokens.counts == (1, 2, 4, 8)
    assert costs.pull_s(8) > 0
    assert costs.jitters_s

    winner = json.loads((tmp_path / "json").read_text())["winner"]
    with Router("up", "-c", tmp_path / "config") as fleet:
        assert len(fleet.ready().generate(make_request([1] * 20, 3)).output_token_ids) == 3
        assert all(len(fleet.workers(role)) == winner[role] for role in DECODING_ROLES)


def test_a_plan_has_a_plot_and_a_config_with_the_users_own_settings(profile, tmp_path):
    flags = ["--profile", profile, "--devices=30", "--itl-ms=30", "--requests=500"]
    flags += ["--input-length=300-500", "--output-length=4", "--max-num-tokens=400"]
    flags += ["--set=port=9000", "--set=context_servers.router.type=round_robin"]
    flags += ["--json", tmp_path / "json"]
    done = run_command("plan", *flags, "-o", tmp_path / "config", "--plot", tmp_path / "plot")
    assert done.returncode == 0, done.stderr
    won = re.search(
        r"A split wins: (\d+)P(\d+)D serves [\d.]+ requests/s \(simulated\)", done.stdout
    )
    assert "Simulating each role's layouts: 2/3" in done.stderr
    assert all(f"\n{word} " in done.stdout for word in ("Bottleneck", "-30%", "+30%"))
    report = json.loads((tmp_path / "json").read_text())
    best = report["best_split"]
    assert (best["context"], best["generation"]) == (int(won[1]), int(won[2]))
    assert best["goodput"] > report["best_mixed"]["goodput"]
    assert [each["load"] for each in report["load_changes"]] == [0.7, 1, 1.3]
    settings = load_settings([tmp_path / "config"])
    assert list(count_workers(settings).values()) == [int(won[1]), int(won[2]), 0, 0]
    assert (settings.router.port, settings.fleets["context"].router.type) == (9000, "round_robin")
    assert settings.workers["generation"].model == "some/model"
    assert done.stdout.endswith((tmp_path / "config").read_text())
    assert "Best mixed fleet" in "".join(ElementTree.parse(tmp_path / "plot").getroot().itertext())


def plan(*flags):
    return CliRunner().invoke(
        app, ["plan", "--requests=20", *map(str, flags)], catch_exceptions=False
    )


def test_an_estimate_says_that_it_is_one_and_impossible_limits_give_no_config(tiny_model):
    done = plan(tiny_model, "--hardware=h100-sxm", "--devices=2", "--ttft-ms=0.01")
    assert done.exit_code == 1
    assert "an ESTIMATE" in done.stdout
    assert "No deployment meets these limits" in done.stdout
    assert "num_instances" not in done.stdout
    assert re.search(r"2M: Even at [\d.]+ requests/s, 100% miss --ttft-ms 0.01", done.stdout)


def test_a_batch_file_is_counted_by_the_models_tokenizer_and_sized_for_a_rate(tiny_model, tmp_path):
    (profile := tmp_path / "profile").write_text(
        render_profile(replace(COSTS, model=str(tiny_model)))
    )
    system = {"role": "system", "content": "All of them start with these words. " * 12}
    bodies = ({"messages": [system, {"role": "user", "content": str(n)}]} for n in range(20))
    rows = [{"url": "/v1/chat/completions", "body": body | {"max_tokens": 4}} for body in bodies]
    (batch := tmp_path / "batch").write_text(json.dumps(rows))
    flags = ["--rate=2", "--tpot-ms=50", "--max-batch-size=2", "--max-num-tokens=512"]
    done = plan("--profile", profile, "--prompts", batch, "--json", tmp_path / "json", *flags)
    assert "2 requests/s take 1 GPU, as 1M" in done.stdout
    report = json.loads((tmp_path / "json").read_text())
    assert (report["rate"], report["devices"], report["best_split"]["devices"]) == (2, 1, 2)
    assert report["limits"] == {"ttft_ms": 2000, "itl_ms": None, "tpot_ms": 50}
    assert 0.7 < report["load_changes"][1]["cached_share"] < 0.95


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--hardware=h100 --devices=1", "must be one of a100-sxm"),
        ("--hardware=l4", "need --devices"),
        ("--hardware=l4 --profile=PROFILE", "cannot be used with --profile"),
        ("other/model --profile=PROFILE --devices=1", "is a profile of some/model"),
        ("--profile=PROFILE --devices=1 --tp_size=2", "No worker with these settings"),
        ("--profile=PROFILE --devices=1 -o PROFILE", "--output"),
        ("--enable-attention-dp", "cannot be used with enable_attention_dp"),
        ("--set=context_servers.model=other", "for all fleets at once"),
        ("--rate=5 --devices=2", "--rate cannot be used with --devices"),
        ("--rate=nan", "--rate must be above 0"),
        ("--tpot-ms=-1", "--tpot-ms must be a number above 0"),
        ("--columns=prompt=text", "--columns needs --trace or --prompts"),
        ("--itl-ms=0", "must be a number above 0"),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(profile, flags, words):
    with pytest.raises(SetupError, match=words):
        plan(*flags.replace("PROFILE", str(profile)).split())
