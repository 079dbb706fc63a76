"""Each kind of vision tower through real processes and a real pull, against transformers."""

import os
import signal

import media
import pytest
import towers
from encoder_engines import IMAGES
from fleets import (
    TRANSPORT,
    Router,
    context_only,
    generation_only,
    make_request,
    wait_until,
)
from phases import serving

from splitserve.client import RequestError
from splitserve.v1.media_pb2 import Media

STEP = "max_num_tokens=72"  # which one of Gemma 4's images fits in


def assert_as_transformers(folder, inputs, token_ids, log_probs):
    expected = media.greedy(folder, inputs, len(token_ids), eos_token_id=None)
    assert (list(token_ids), list(log_probs)) == (expected[0], pytest.approx(expected[1], abs=1e-4))


@pytest.fixture(scope="module")
def generate():
    with serving({name: towers.folder_of(name) for name in towers.CONFIGS}, STEP) as generate:
        yield generate


@pytest.mark.parametrize("name", towers.CONFIGS)
def test_images_match_transformers_through_a_hand_off(generate, name):
    """The generation server is sent no image."""
    inputs = towers.inputs_for(folder := towers.folder_of(name), IMAGES)
    request = make_request(inputs["input_ids"][0].tolist(), 6)
    first = context_only(request)
    first.media.extend(Media(data=media.file_of(image)) for image in IMAGES)
    params = generate("context", name, first).context_phase_params
    result = generate("generation", name, generation_only(request, params))
    assert result.perf_metrics.transport == TRANSPORT
    assert_as_transformers(folder, inputs, result.output_token_ids, result.log_probs)


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "context"),
    [
        *((name, ["pipeline_parallel_size=2"]) for name in ("qwen3_vl", "qwen3_5", "gemma4")),
        ("gemma3", ["tensor_parallel_size=2", "enable_attention_dp=true"]),
    ],
)
def test_a_chat_crosses_an_encoder_server_unlike_layouts_and_a_failover(name, context):
    layouts = (
        *(f"context_servers.{pair}" for pair in context),
        "generation_servers.tensor_parallel_size=2",
    )
    sets = (f"--set={pair}" for pair in (STEP, "dtype=float32", *layouts))
    folder = towers.folder_of(name)

    def ask(images):
        options = {"return_log_probs": True, "return_perf_metrics": True, "ignore_eos": True}
        return fleet.client.generate(media.chat(towers.TEXT, *images), max_tokens=6, **options)

    def check(images, result):
        (output,) = result.result().outputs
        log_probs = [each.logprob for each in output.logprobs]
        inputs = towers.inputs_for(folder, images)
        assert_as_transformers(folder, inputs, output.token_ids, log_probs)
        return output.perf_metrics

    with Router("up", folder, "--encoder=1", *sets) as fleet:
        fleet.ready()
        assert check(IMAGES, ask(IMAGES)).transport == TRANSPORT
        wait_until(lambda: [worker["num_encoded"] for worker in fleet.workers()] == [0, 0, 2])
        os.kill(pid := fleet.workers("generation")[0]["pid"], signal.SIGSTOP)
        next(iter(result := ask(IMAGES[::-1])))
        os.kill(pid, signal.SIGKILL)
        fleet.num_killed_workers += 1
        assert check(IMAGES[::-1], result).migrations == 1
        fleet.wait_until_clean()


@pytest.mark.system
def test_a_wrapper_that_is_served_for_text_tells_a_client_why():
    with Router("up", towers.folder_of("gemma3"), "--set=media_config.max_images=0") as fleet:
        assert fleet.ready().complete(messages=media.chat("Hi"), max_tokens=2)["choices"]
        status, reply = fleet.http("/v1/chat/completions", {"messages": media.chat("", *IMAGES)})
        assert status == 400
        assert reply["error"]["message"].endswith("vision tower: media_config.max_images is 0")
        with pytest.raises(RequestError, match=r"only a prompt: media_config\.max_images is 0"):
            fleet.client.generate([5], media=IMAGES).result()
