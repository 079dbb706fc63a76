"""Two versions of the weights in one fleet: no request fails, and no answer has tokens of both."""

import functools
import json
import shutil
import threading
from types import SimpleNamespace

import adapters
import grpc
import media
import pytest
from fleets import answer, context_only, generation_only, make_request, wait_until
from inner_fleet import LONG, PROMPT
from safetensors.torch import load_file, save


def under_load(fleet, routers):
    """Returns what ends it, and gives the answers."""
    is_done, answers = threading.Event(), []

    def ask(router):
        while not is_done.wait(0.03):
            answers.append(router.ask()[0])

    def end():
        is_done.set()
        assert [load.result() for load in loads] == [None] * len(routers)
        return answers

    loads = [fleet.beside.submit(ask, router) for router in routers]
    return end


def test_a_fleet_rolls_on_and_back_in_either_order_through_several_routers(
    fleet, pair, router, old, new
):
    routers, digests = [router], [old.digest] * 2
    for before, after, order in ((old, new, (1, 0)), (new, old, (0, 1))):
        end_load = under_load(fleet, routers)
        for index in order:
            # A stream that the first to go has can move. The last to go must finish its own.
            stream = router.stream()
            pair[index].terminate()
            wait_until(lambda i=index: router.column("state")[i] != "ready")
            fleet.hurry.set()
            assert stream.result() in (before.answer(LONG), after.answer(LONG))
            pair[index].wait_for_exit()
            pair[index], digests[index] = fleet.restart(pair[index], after), after.digest
            if len(routers) == 1:
                routers = [router, fleet.router(pair[::-1])]
            for each in routers:
                wait_until(lambda r=each: r.column("weights_digest") == digests, 60)
                each.wait_for("ready", "ready")
        answers, versions = end_load(), (before.answer(), after.answer())
        assert answers and all(each in versions for each in answers)
        assert [each.ask() for each in routers] == [(after.answer(), "grpc")] * 2
    for each in routers:
        for name in (old.folder, new.folder):
            assert each.http("/v1/completions", {"model": str(name), "prompt": [1]})[0] == 200


def test_beside_new_workers_old_ones_keep_their_hand_offs_and_finish_their_streams(
    fleet, pair, old, new
):
    surge = [fleet.worker(role, new) for role in ("context", "generation")]
    router = fleet.router(pair + surge, "router.type=round_robin").wait_for(*["ready"] * 4)
    served = [router.ask() for _ in range(4)]
    assert sorted(served) == sorted([(old.answer(), "grpc"), (new.answer(), "grpc")] * 2)

    streams = [router.stream() for _ in range(2)]
    assert router.column("num_running")[2:] == [1, 1]
    for worker in pair:
        worker.terminate()
    wait_until(lambda: router.column("state")[2] == "draining")
    assert not router.router._dispatcher._should_move(
        next(j for j in router.router.routed_requests if j.weights_digest.hex() == old.digest)
    )
    fleet.hurry.set()
    assert sorted(each.result() for each in streams) == sorted([old.answer(LONG), new.answer(LONG)])


def test_an_encoder_server_encodes_only_for_its_own_version(fleet, tmp_path):
    old = SimpleNamespace(folder=media.write_t5(tmp_path / "old"))
    new = SimpleNamespace(folder=shutil.copytree(old.folder, tmp_path / "new"))
    weights = load_file(old.folder / "model.safetensors")
    weights["shared.weight"] = -weights["shared.weight"]  # which the encoder reads too
    (new.folder / "model.safetensors").write_bytes(save(weights))
    decoder, encoder = fleet.worker("mixed", new), fleet.worker("encoder", old)
    router = fleet.router([decoder, encoder]).wait_for("ready", "ready")
    across = router.ask(cache_salt="across")
    fleet.restart(encoder, new)
    wait_until(lambda: len(set(router.column("weights_digest"))) == 1, 60)
    assert router.wait_for("ready", "ready").ask() == across
    wait_until(lambda: router.column("num_encoded") == [1, 1])


def test_a_stream_moves_only_within_its_version(fleet, pair, router, old, new):
    context, generation = pair
    router.admin("update_weights_from_disk", model_path=str(new.folder), worker=generation.address)
    stream = router.stream()
    generation.kill()
    with pytest.raises(grpc.RpcError, match="No ready worker has the weights that began"):
        stream.result()

    generation = fleet.restart(generation, old)
    other = fleet.worker("generation", new)
    router = fleet.router([context, generation, other]).wait_for(*["ready"] * 3)
    router.admin("drain", worker=other.address)
    stream = router.stream()
    router.admin("resume", worker=other.address)
    generation.kill()
    fleet.hurry.set()
    assert stream.result() == old.answer(LONG)  # on the context server


def test_a_clients_params_go_on_only_with_the_weights_that_made_them(fleet, old, new):
    context, generation = fleet.worker("context", old), fleet.worker("generation", new)
    router = fleet.router([context, generation]).wait_for("ready", "ready")
    request = make_request(PROMPT, 8)
    rest = generation_only(request, router.generate(context_only(request)).context_phase_params)
    assert answer(router.generate(rest))[:2] == old.answer()

    router.admin("update_weights_from_disk", model_path=str(new.folder))
    for server, words in ((router, "Run the context phase again"), (context, "different versions")):
        with pytest.raises(grpc.RpcError, match=words) as refusal:
            server.generate(rest)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_only_weights_that_the_fleet_has_left_catch_up(fleet, pair, router, old, new, third):
    def restart(index, weights, *expected):
        pair[index] = fleet.restart(pair[index], weights)
        wait_until(lambda: pair[index].worker.info.id in router.column("id"), 60)
        router.wait_for("ready", "ready")
        assert router.column("weights_digest") == [each.digest for each in expected]

    router.admin("update_weights_from_disk", model_path=str(new.folder))
    restart(1, old, new, new)
    restart(1, third, new, third)
    name = "model.norm.weight"
    some = save({name: load_file(old.folder / "model.safetensors")[name]})
    assert "in a roll" in str(router.http("/admin/update_weights_from_tensor", some)[1])
    restart(0, third, third, third)
    restart(0, old, new, third)  # the others may only have outlived those that had the update


def test_an_update_waits_for_the_requests_of_every_router(fleet, pair, router, old, new):
    other = fleet.router(pair).wait_for("ready", "ready")
    stream, end_load = other.stream(), under_load(fleet, [router, other])
    update = fleet.beside.submit(
        router.admin, "update_weights_from_disk", model_path=str(new.folder)
    )
    other.wait_for("paused", "paused")
    fleet.hurry.set()
    assert (stream.result(), update.result()["ok"]) == (old.answer(LONG), True)
    for weights in (old, new) * 3:
        router.admin("update_weights_from_disk", model_path=str(weights.folder))
    versions = old.answer(), new.answer()
    assert all(each in versions for each in end_load())


def test_requests_that_a_pause_kept_are_mixed_only_if_someone_says_keep(fleet, router, old, new):
    stream, body = router.stream(), {"model_path": str(new.folder)}
    router.admin("pause")
    assert "would mix two versions" in str(router.http("/admin/update_weights_from_disk", body)[1])
    assert router.column("weights_digest") == [old.digest] * 2
    router.admin("update_weights_from_disk", body | {"mode": "keep"})
    router.admin("resume")
    fleet.hurry.set()
    tokens, _ = stream.result()
    assert tokens[:2] == old.answer()[0][:2] and tokens != old.answer(LONG)[0]


def edited(weights, tmp_path, file, change):
    folder = shutil.copytree(weights.folder, tmp_path / f"{len(list(tmp_path.iterdir()))}")
    text = (folder / file).read_text()
    text = json.dumps(change(json.loads(text))) if file.endswith("json") else change(text)
    (folder / file).write_text(text)
    return SimpleNamespace(folder=folder)


def test_a_checkpoint_that_would_read_requests_otherwise_is_refused_by_name(
    fleet, pair, router, new, tmp_path
):
    changed = functools.partial(edited, new, tmp_path)
    for words, file, change in (
        ("different models", "config.json", lambda x: x | {"rms_norm_eps": 0.1}),
        ("chat templates", "chat_template.jinja", lambda text: text + "!"),
        ("normalizer", "tokenizer.json", lambda x: x | {"normalizer": {"type": "Lowercase"}}),
        ("end tokens", "generation_config.json", lambda x: x | {"eos_token_id": 7}),
        ("sampling defaults", "generation_config.json", lambda x: x | {"temperature": 0.5}),
    ):
        pair[1] = fleet.restart(pair[1], changed(file, change))
        wait_until(lambda w=words: w in str(router.column("problem")[1]), 60)
        assert router.column("state") == ["ready", "down"]
    fleet.restart(pair[1], changed("tokenizer.json", lambda x: x))  # only its spaces differ
    router.wait_for("ready", "ready")


def test_an_update_from_a_checkpoint_with_other_tokens_is_refused(router, new, tmp_path):
    folder = shutil.copytree(new.folder, tmp_path / "swapped")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    reply = router.admin("update_weights_from_disk", status=502, model_path=str(folder))
    assert all("has another tokenizer" in worker["error"] for worker in reply["workers"])


def test_an_update_that_needs_another_template_or_other_defaults_is_refused(router, new, tmp_path):
    for words, file, change in (
        ("another chat template", "chat_template.jinja", lambda text: text + "!"),
        ("other end tokens", "generation_config.json", lambda x: x | {"eos_token_id": 7}),
        ("(temperature in", "generation_config.json", lambda x: x | {"temperature": 0.5}),
    ):
        folder = edited(new, tmp_path, file, change).folder
        reply = router.admin("update_weights_from_disk", status=502, model_path=str(folder))
        assert all(words in worker["error"] for worker in reply["workers"])
        (folder / file).unlink()
        router.admin("update_weights_from_disk", model_path=str(folder))
    assert router.ask()[0] == new.answer()


def test_an_adapter_may_be_for_the_checkpoint_of_the_last_update(router, new, third, tmp_path):
    for_new, for_third = (
        {"lora_name": name, "lora_path": str(adapters.write_lora(each.folder, tmp_path / name))}
        for name, each in (("new", new), ("third", third))
    )
    router.admin("load_lora_adapter", for_new, 400)
    router.admin("update_weights_from_disk", model_path=str(new.folder))
    router.admin("load_lora_adapter", for_new)
    assert "another base model" in str(router.admin("load_lora_adapter", for_third, 400))
