"""Adapters and embeddings through 1P1D in real processes, against peft."""

import base64
import contextlib
import itertools
import shutil

import adapters
import numpy as np
import pytest
import tiny
from fleets import TRANSPORT, Router, Worker, concurrently, wait_until

from splitserve.client import RequestError

SETS = ("lora_config.max_loras=2", "lora_config.max_cpu_loras=6", "lora_config.max_lora_rank=16")
seeds = itertools.count()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_tokenizer(tiny.write_model(tmp_path_factory.mktemp("base")))


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        "small": adapters.write_lora(base, root / "small", 1, r=2, target_modules=["v_proj"]),
        "large": adapters.write_lora(base, root / "large", 2, r=16, **adapters.EVERYWHERE),
        "other": adapters.write_lora(base, root / "other", 3),
        "prompt": adapters.write_prompt(base, root / "prompt"),
    }


@pytest.fixture(scope="module")
def fleet(base, folders):
    """Only the context server is told of adapters at its start."""
    at_start = f"lora_config.lora_dir=[{folders['small']}, tuned={folders['prompt']}]"
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(Worker("context", base, *SETS, at_start))
        decoder = stack.enter_context(Worker("generation", base, *SETS))
        flags = [f"--context={context.ready().address}", f"--generation={decoder.ready().address}"]
        router = stack.enter_context(Router("router", *flags, "--served-model-name=base")).ready()
        router.context, router.decoder, router.flags = context, decoder, flags
        yield router


def load(fleet, name, path):
    return fleet.http("/admin/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})


def new_prompt():
    return tiny.random_prompt(70, next(seeds))


def generate(server, prompt, max_tokens=8, **options):
    options |= {"return_log_probs": True, "return_perf_metrics": True, "ignore_eos": True}
    return server.client.generate(prompt, max_tokens=max_tokens, **options).result().outputs[0]


def check(base, folder, prompt, output):
    log_probs = [each.logprob for each in output.logprobs]
    adapters.assert_as_peft(base, folder, prompt, output.token_ids, log_probs)


def test_a_batch_of_adapters_of_different_ranks_and_none_matches_peft(fleet, base, folders):
    assert load(fleet, "large", folders["large"])[1]["ok"]
    prompt, inline = new_prompt(), adapters.as_inline(folders["other"], 7)
    cases = [
        (None, {}),
        (folders["small"], {"adapter": "small"}),
        (folders["large"], {"adapter": "large"}),
        (folders["prompt"], {"adapter": "tuned"}),
        (folders["other"], {"lora_config": inline}),
    ]
    outputs = concurrently(lambda case: generate(fleet, prompt, **case[1]), cases)
    for (folder, _), output in zip(cases, outputs, strict=True):
        check(base, folder, prompt, output)
        assert (output.perf_metrics.transport, output.perf_metrics.num_reused_blocks) == (
            TRANSPORT,
            0,
        )
    by_id = generate(fleet, prompt, lora_config={"task_id": 7})
    assert (by_id.logprobs, by_id.perf_metrics.num_reused_blocks) == (outputs[-1].logprobs, 2)
    fleet.wait_until_clean()


def test_every_route_takes_an_adapters_name(fleet, base, folders):
    listed = {model.id: model.parent for model in fleet.openai.models.list()}
    assert listed.items() >= {"base": None, "small": "base", "tuned": "base"}.items()
    assert {"small", "tuned"} <= set(fleet.client.model_info().adapter_names)
    prompt = new_prompt()
    expected = generate(fleet, prompt, adapter="small").token_ids
    reply = fleet.complete(model="small", prompt=prompt, max_tokens=8, ignore_eos=True)
    assert (reply["model"], reply["choices"][0]["token_ids"]) == ("small", expected)
    params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    body = {"input_ids": [prompt] * 2, "lora_path": ["small", None], "sampling_params": params}
    adapted, plain = (each["output_ids"] for each in fleet.http("/generate", body)[1])
    assert adapted == expected != plain
    vectors = [fleet.openai.embeddings.create(model=m, input="Hi").data for m in ("small", "base")]
    assert vectors[0] != vectors[1]

    chat = {"model": "tuned", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}
    chat |= {"repetition_penalty": 1.2, "no_repeat_ngram_size": 1}
    first = fleet.complete(**chat, disaggregated_params={"request_type": "context_only"})
    params = first["choices"][0]["disaggregated_params"] | {"request_type": "generation_only"}
    rest = fleet.complete(
        **chat, disaggregated_params=params, prompt_token_ids=first["prompt_token_ids"]
    )
    assert rest["choices"] == fleet.complete(**chat)["choices"]
    status, refusal = fleet.http("/v1/completions", {"model": "absent", "prompt": "Hi"})
    assert status == 404
    assert "Served models: base, " in refusal["error"]["message"]


def test_a_name_that_is_loaded_again_never_hits_the_old_cache(fleet, base, folders):
    prompt = new_prompt()
    for name in ("large", "other"):
        assert load(fleet, "changing", folders[name])[1]["ok"]
        check(base, folders[name], prompt, cold := generate(fleet, prompt, adapter="changing"))
        assert cold.perf_metrics.num_reused_blocks == 0
        assert generate(fleet, prompt, adapter="changing").perf_metrics.num_reused_blocks == 2

    params = generate(fleet, prompt, adapter="changing", request_type="context_only")
    for other in ({"adapter": "small"}, {}):
        with pytest.raises(
            RequestError, match="was made for another prompt, salt, adapter or media"
        ):
            generate(fleet, prompt, disaggregated_params=params.disaggregated_params, **other)
    generate(fleet, prompt, adapter="changing", disaggregated_params=params.disaggregated_params)

    assert fleet.http("/admin/unload_lora_adapter", {"lora_name": "changing"})[1]["ok"]
    assert fleet.http("/admin/unload_lora_adapter", {"lora_name": "changing"})[0] == 404
    for server in (fleet, fleet.context):
        with pytest.raises(RequestError, match="'changing' is not loaded"):
            generate(server, prompt, adapter="changing")


def test_embeddings_match_transformers_and_are_cached_by_their_content(fleet, base):
    rows = np.random.default_rng(0).normal(0, 0.3, (70, 64)).astype(np.float32)
    check(base, None, rows, output := generate(fleet, [], input_embeds=rows))
    assert output.perf_metrics.transport == TRANSPORT
    changed = rows.copy()
    changed[40, 3] += 1
    check(base, None, changed, second := generate(fleet, [], input_embeds=changed))
    assert second.perf_metrics.num_reused_blocks == 1
    params = generate(
        fleet, [], input_embeds=rows, request_type="context_only"
    ).disaggregated_params
    with pytest.raises(RequestError, match="was made for another prompt"):
        generate(fleet, [], input_embeds=changed, disaggregated_params=params)
    generate(fleet, [], input_embeds=rows, disaggregated_params=params)

    encoded = {"shape": rows.shape, "data": base64.b64encode(rows.tobytes()).decode()}
    reply = fleet.complete(input_embeds=encoded, max_tokens=8, ignore_eos=True)
    assert reply["choices"][0]["token_ids"] == output.token_ids
    params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    body = {"input_embeds": [rows.tolist(), changed.tolist()], "sampling_params": params}
    replies = fleet.http("/generate", body)[1]
    assert [reply["output_ids"] for reply in replies] == [output.token_ids, second.token_ids]
    assert (
        fleet.http("/generate", body | {"input_embeds": rows.tolist()})[1]["output_ids"]
        == output.token_ids
    )


def test_a_table_goes_where_the_prompt_names_it_or_else_in_front(fleet):
    config = {"embedding_table": np.random.default_rng(1).normal(size=(3, 64))}
    outputs = [
        generate(fleet, prompt, prompt_tuning_config=config).logprobs
        for prompt in ([5, 6], [300, 301, 302, 5, 6], [5, 302, 6])
    ]
    assert outputs[0] == outputs[1] != outputs[2]
    last = {"embedding_table": config["embedding_table"][2:]}
    assert generate(fleet, [5, 300, 6], prompt_tuning_config=last).logprobs == outputs[2]


def test_caches_are_bounded_and_what_was_evicted_comes_back(fleet, base, folders):
    inline, prompt = adapters.as_inline(folders["other"], 0), new_prompt()
    firsts = [
        generate(
            fleet, prompt, lora_config=inline | {"task_id": i, "weights": inline["weights"] / i}
        )
        for i in range(1, 7)
    ]
    held = fleet.decoder.info.adapter_digests
    assert len(held) == 6
    assert 1 not in fleet.workers("generation")[0]["adapters"]
    assert "small" in fleet.workers("context")[0]["adapters"]
    assert generate(fleet, prompt, lora_config={"task_id": 1}).logprobs == firsts[0].logprobs
    with Router("router", *fleet.flags) as second:  # it learns all from the workers
        assert (
            generate(second.ready(), prompt, lora_config={"task_id": 6}).logprobs
            == firsts[5].logprobs
        )
        check(base, folders["small"], prompt, generate(second, prompt, adapter="small"))
        with pytest.raises(RequestError, match="no server has any more"):
            generate(second, prompt, lora_config={"task_id": 2})
    fleet.wait_until_clean()


def test_a_worker_that_restarts_is_given_its_adapter_and_holders_are_preferred(
    base, folders, tmp_path
):
    with Worker("mixed", base) as first, Worker("mixed", base) as second:
        flags = [f"--mixed={worker.ready().address}" for worker in (first, second)]
        with Router("router", *flags, "--set=router.type=round_robin") as router:
            inline, prompt = adapters.as_inline(folders["other"], 1), new_prompt()
            outputs = [generate(router.ready(), prompt, lora_config=inline) for _ in range(4)]
            assert len({output.perf_metrics.generation_server for output in outputs}) == 1

            assert load(router, "kept", shutil.copytree(folders["large"], tmp_path / "a"))[1]["ok"]
            shutil.rmtree(tmp_path / "a")
            second.process.kill()
            wait_until(lambda: router.workers()[1]["state"] == "down")
            options = {"adapter": "kept", "max_tokens": 1500, "ignore_eos": True}
            expected = router.client.generate(prompt, **options).result().outputs[0].token_ids
            port = int(second.address.rpartition(":")[2])
            with Worker("mixed", base, port=port) as restarted:
                restarted.ready()
                router.ready()
                result = router.client.generate(prompt, return_perf_metrics=True, **options)
                next(itertools.islice(result, 2, None))
                first.process.kill()
                output = result.result().outputs[0]
                assert (output.token_ids, output.perf_metrics.migrations) == (expected, 1)
                assert restarted.client.model_info().adapter_names == ["kept"]


ROW = {"task_id": 1, "config": [[1, 0, 1]], "weights": np.ones((1, 128))}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_config": {"task_id": 99}}, "task_id 99 is not cached"),
        ({"lora_config": {}}, "needs a task_id or a name"),
        ({"lora_config": {"name": "small", "entry": {}}}, "entry is for servers"),
        ({"lora_config": ROW | {"weights": np.ones((1, 100))}}, "row 0 needs 128"),
        ({"lora_config": ROW | {"weights": np.ones((1, 192))}}, "more than zeros after"),
        ({"lora_config": ROW | {"weights": np.ones((2, 128))}}, r"and must be \[1, n\]"),
        ({"lora_config": ROW | {"weights": np.full((1, 128), np.nan)}}, "cannot have NaN"),
        ({"lora_config": ROW | {"weights": np.ones((1, 9 << 20))}}, "over the limit of 32 MiB"),
        ({"lora_config": ROW | {"weights": None}}, "lora_config.weights has dtype ''"),
        ({"lora_config": ROW | {"config": [[1, 2, 1]]}}, "attn_q of layer 2"),
        ({"lora_config": ROW | {"config": [[13, 0, 1]]}}, "module 13 of layer 0"),
        ({"lora_config": ROW | {"config": [[1, 0, 1, 1]]}}, "DoRA"),
        ({"lora_config": ROW | {"config": [[1, 0, 17]], "weights": np.ones((1, 2176))}}, "rank 17"),
        ({"prompt_tuning_config": {"embedding_table": np.ones((2, 63))}}, r"must be \[n, 64\]"),
        ({"input_embeds": np.ones((2, 64))}, "cannot be used with input_embeds"),
        ({"adapter": "tuned", "echo": True}, "virtual tokens have no text"),
        ({"adapter": "tuned", "input_token_ids": [305]}, "has token id 305"),
    ],
)
def test_a_bad_tensor_is_refused_by_name_and_serving_goes_on(fleet, options, words):
    with pytest.raises(RequestError, match=words):
        generate(fleet, [1, 2], **options)
    assert len(generate(fleet, [1, 2], adapter="small").token_ids) == 8


def test_an_adapter_that_cannot_be_loaded_is_refused_and_changes_nothing(fleet, base, tmp_path):
    other = adapters.write_lora(tiny.write_model(tmp_path / "base", seed=1), tmp_path / "lora")
    before = generate(fleet, [1, 2], adapter="small").logprobs
    for name, path, words in [
        ("small", other, "it is for another base model"),
        ("small", adapters.write_lora(base, tmp_path / "wide", r=17), "max_lora_rank is 16"),
        ("small", tmp_path / "absent", "it is not a folder"),
        ("base", other, "which is the base model's"),
        ("a\nb", other, "printable"),
    ]:
        status, reply = load(fleet, name, path)
        assert status == 400
        assert words in reply["error"]["message"]
    assert generate(fleet, [1, 2], adapter="small").logprobs == before
