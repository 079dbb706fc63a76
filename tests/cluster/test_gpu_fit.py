"""What `up` starts on made-up cards. The checkpoints are headers with no weights behind them."""

import json
import os
import subprocess
import sys

import pytest
import stub_driver
from fleets import run_command

from splitserve.cli import chaos
from splitserve.cli.bench import command as bench
from splitserve.cli.bench.options import BenchOptions
from splitserve.cli.plan import command as plan
from splitserve.cli.serve import gpu_memory
from splitserve.cluster.gpu_fit import place_fleet
from splitserve.core.config.loading import load_settings
from splitserve.core.utils.errors import SetupError
from splitserve.core.utils.gpus import Gpu
from splitserve.loadtest.chaos.run import ChaosPlan
from splitserve.loadtest.fleet import parse_fleet

GB = 10**9
SPLIT = ["context_servers.num_instances=1", "generation_servers.num_instances=1"]


@pytest.fixture
def model(tmp_path):
    def write(size_gb):
        """In bfloat16, with a layer for each GB."""
        config = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": size_gb}
        matrix = {"dtype": "BF16", "shape": [50_000, 10_000]}
        header = {
            f"model.layers.{i}.mlp.up_proj.weight": matrix | {"data_offsets": [i * GB, i * GB + GB]}
            for i in range(size_gb)
        }
        text = json.dumps(header).encode()
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
        return f"model={tmp_path}"

    return write


def place(cards_gb, *sets, is_usable=True):
    cards = [Gpu(str(index), size * GB, is_usable) for index, size in enumerate(cards_gb)]
    return [
        (role, environment.get("CUDA_VISIBLE_DEVICES"), settings.gpu_memory_share)
        for role, settings, environment in place_fleet(
            load_settings(sets=sets), cards, gpu_memory.weigh
        )
    ]


def test_two_copies_that_fit_share_the_card_and_it_says_so(model, caplog):
    assert place([80], model(33)) == [("context", "0", 0.5), ("generation", "0", 0.5)]
    assert caplog.messages == [
        "GPU 0 is shared by 2 workers (context, generation). They take turns on the chip, and "
        "their copies of the weights take 66.0 GB of its 80.0 GB."
    ]


def test_a_small_card_is_not_split_if_no_step_would_fit_beside_the_weights(model):
    assert place([12], model(4)) == [("mixed", "0", 1)]


def test_one_mixed_worker_serves_a_model_that_fits_only_once(model, caplog):
    assert place([80], model(34)) == [("mixed", "0", 1)]
    assert caplog.messages == [
        "The context server needs 34.0 GB for its weights and 6.1 GB beside them, but GPU 0 has "
        "80.0 GB for 2 workers, which leaves it 40.0 GB. So one mixed worker runs both phases, "
        "with no split."
    ]


@pytest.mark.parametrize(
    ("cards_gb", "size_gb", "sets", "placed"),
    [
        ([80], 60, ["quantization=int8"], ["0", "0"]),
        ([80], 20, ["dtype=float32"], ["0"]),
        ([80], 60, ["context_servers.device=cpu"], [None, "0"]),
        ([80], 38, ["gpu_memory_share=0.5"], ["0", "0"]),  # the user's own needs no more room
        ([80], 60, ["gpu_memory_share=0.9"], ["0"]),
        ([80], 60, ["max_batch_size=8", "mixed_servers.max_num_tokens=64"], ["0"]),
        ([80, 80], 78, [], ["0,1", "1,0"]),
        ([80, 80], 100, ["tensor_parallel_size=2"], ["0,1"]),
        ([16, 80], 30, [], ["1", "1"]),
        ([16, 80], 60, [], ["1,0"]),
        ([24, 80], 20, ["generation_servers.num_instances=2"], ["1,0", "0,1", "1,0"]),
    ],
)
def test_the_weights_count_as_they_will_lie_on_each_card(model, cards_gb, size_gb, sets, placed):
    assert [names for _, names, _ in place(cards_gb, model(size_gb), *sets)] == placed


def test_workers_with_cards_of_their_own_get_no_warning(model, caplog):
    assert len(place([80, 80], model(60))) == 2
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("size_gb", "sets", "words"),
    [
        (34, SPLIT, "leaves it 40.0 GB. Start one worker for both phases, with `--mixed 1`.$"),
        (34, ["mixed_servers.num_instances=2"], "`--mixed 1`"),
        (30, ["generation_servers.num_instances=2"], "for 3 workers, which leaves it 26.7 GB"),
        (34, ["context_servers.max_num_tokens=64"], "`--mixed 1`.*not context_servers.max_num_t"),
        (34, ["generation_servers.router.type=round_robin"], "not generation_servers.router.type"),
        (34, ["auto_balance_config.enable=true"], "not auto_balance_config"),
        (60, [*SPLIT, "gpu_memory_share=0.9"], "need 122.0 GB .* Change gpu_memory_share, or st"),
        (60, ["gpu_memory_share=0.5"], r"share \(0.5\) gives it 40.0 GB. Raise gpu_memory_share"),
        (80, [], "mixed server needs 80.0 GB .* but GPU 0 has 80.0 GB. Use a quantized"),
        (80, SPLIT, "40.0 GB. Use a quantized"),
    ],
)
def test_what_cannot_fit_as_it_was_asked_for_is_refused(model, size_gb, sets, words):
    with pytest.raises(SetupError, match=words):
        place([80], model(size_gb), *sets)


def test_a_card_that_workers_will_pass_over_limits_nothing(model, caplog):
    assert len(place([8], model(60), is_usable=False)) == 2
    assert caplog.messages == []


def test_bench_plan_and_chaos_refuse_before_they_start_anything(model, monkeypatch):
    monkeypatch.setattr(gpu_memory, "describe_gpus", lambda: [Gpu("0", 80 * GB)])
    monkeypatch.setattr(chaos.signal, "signal", lambda *arguments: None)
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: pytest.fail("it started a process"))
    sets = [model(60)]
    assert bench._check_fleet(parse_fleet("1M"), BenchOptions(), sets) == [None]
    with pytest.raises(SetupError, match=r"The fleet 1P1D: .* such as 1M"):
        bench._check_fleet(parse_fleet("1P1D"), BenchOptions(), sets)
    with pytest.raises(SetupError, match="Estimate with --hardware"):
        plan._find_costs(
            plan.PlanOptions(), load_settings(sets=sets), sets, None, bench.BenchProgress()
        )
    with pytest.raises(SetupError, match=r"for 4 workers.* Use a smaller model"):
        chaos.chaos(ChaosPlan(1, 1, 0, 1, 0), True, sets, None, None)


def test_plan_goes_on_if_a_wider_layout_has_room(model, monkeypatch):
    monkeypatch.setattr(
        gpu_memory, "describe_gpus", lambda: [Gpu(name, 80 * GB) for name in "0123"]
    )
    monkeypatch.setattr(plan, "visible_gpus", lambda: list("0123"))
    plan._check_memory_for_hand_offs(load_settings(sets=[model(100)]))
    with pytest.raises(SetupError, match=r"needs 50\.0 GB .* Estimate with --hardware"):
        plan._check_memory_for_hand_offs(load_settings(sets=[model(200)]))


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return stub_driver.build_driver(tmp_path_factory.mktemp("driver"), (80 * GB, 24 * GB))


@pytest.mark.platform("linux")
@pytest.mark.parametrize(
    ("cuda", "variables", "is_usable"),
    [
        ("13.0", {}, True),
        (None, {}, False),
        ("13.0", {"STUB_VERSION": "12080"}, False),
        ("12.8", {"STUB_CAPABILITY_MAJOR": "7"}, False),
    ],
)
def test_the_driver_gives_each_cards_memory(driver, tmp_path, cuda, variables, is_usable):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise ImportError('it takes seconds')")
    (tmp_path / "torch" / "version.py").write_text(f"cuda = {cuda!r}")
    env = os.environ | driver | variables | {"PYTHONPATH": str(tmp_path)}
    code = (
        "import json, splitserve.core.utils.gpus as gpus; print(json.dumps(gpus.describe_gpus()))"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-P", "-c", code], env=env))
    assert found == [["0", 80 * GB, is_usable], ["1", 24 * GB, is_usable]]


@pytest.mark.platform("linux")
def test_up_refuses_at_once(driver, model):
    flags = ["--context", 1, "--generation", 1, "--device", "cuda", "--port", 0, "--grpc-port", 0]
    run = run_command("up", "--set", model(60), *flags, env=driver)
    (message,) = run.stderr.splitlines()
    assert run.returncode == 1
    assert message.startswith("Error: The generation server needs 60.0 GB for its weights")
    assert message.endswith("`--mixed 1`.")
