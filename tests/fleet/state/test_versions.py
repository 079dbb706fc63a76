"""A reply has one version, even if it is a list, is read slowly, or runs beside a `keep` update."""

import asyncio

import pytest
from fleets import answer, context_only, generation_only, make_request, wait_until
from inner_fleet import LONG, PROMPT

from splitserve.core.protocol.results import join_sequences
from splitserve.core.serving.backend import run_list
from splitserve.core.serving.merged_streams import MergedStreams
from splitserve.core.utils.async_utils import until
from splitserve.router.registry.remote_worker import Cause

NARROW = "max_batch_size=1"


def send_list(fleet, router, count=4, **fields):
    """A future for the answers. They crawl until `hurry`."""
    fields |= {"streaming": True, "logits_post_processor_name": "crawl"}
    requests = [make_request(PROMPT, 8, **fields) for _ in range(count)]

    async def run():
        results = [each async for each in run_list(router.router, 1000, requests)]
        joined = (join_sequences([r for i, r in results if i == n]) for n in range(count))
        return [answer(result)[:2] for (result,) in joined]

    return fleet.beside.submit(fleet.run, run())


def test_a_list_has_one_version_through_a_roll_and_an_update(fleet, old, new):
    workers = [fleet.worker("mixed", weights, NARROW) for weights in (old, new)]
    router = fleet.router(workers).wait_for("ready", "ready")
    fleet.hurry.set()
    assert send_list(fleet, router).result() in ([old.answer()] * 4, [new.answer()] * 4)

    def begin():
        """With a request ahead of its queued rest, which no worker has room for."""
        fleet.hurry.clear()
        answers = send_list(fleet, router)
        wait_until(lambda: any(each.pin.has_output for each in list(router.router.routed_requests)))
        single = fleet.beside.submit(router.ask, priority=1)
        wait_until(lambda: router.router.num_queued == 4)
        return answers, single

    router.admin("pause", worker=workers[1].address)
    answers, single = begin()
    workers[0].terminate()
    router.admin("resume", worker=workers[1].address)
    fleet.hurry.set()
    assert answers.result() == [old.answer()] * 4 and single.result()
    workers[0].wait_for_exit()

    answers, single = begin()
    body = {"model_path": str(old.folder), "mode": "wait"}
    update = fleet.beside.submit(router.admin, "update_weights_from_disk", body, 502)
    wait_until(lambda: router.router.registry.barrier.is_closed)
    fleet.hurry.set()
    assert (answers.result(), single.result()[0]) == ([new.answer()] * 4, old.answer())
    update.result()


def test_an_update_waits_for_the_part_of_a_list_that_came_after_it(fleet, old, new, monkeypatch):
    router = fleet.router([worker := fleet.worker("mixed", old, NARROW)]).wait_for("ready")
    barrier, start = router.router.registry.barrier, MergedStreams.start

    async def start_late(merged, streams):
        await start(merged, [next(streams)])
        await until(lambda: barrier.admits_started)
        for index, stream in enumerate(streams, 1):
            merged._tasks.append(asyncio.create_task(merged._pump(index, stream)))

    monkeypatch.setattr(MergedStreams, "start", start_late)
    worker.worker.engine.set_paused(True)
    answers = send_list(fleet, router)
    wait_until(lambda: router.router.registry.workers[0].has_requests)
    body = {"model_path": str(new.folder), "mode": "wait"}
    update = fleet.beside.submit(router.admin, "update_weights_from_disk", body)
    wait_until(lambda: sum(each.is_urgent for each in list(router.router.routed_requests)) == 3)
    fleet.hurry.set()
    worker.worker.engine.set_paused(False)
    assert answers.result() == [old.answer()] * 4
    update.result()
    assert router.ask()[0] == new.answer()


def test_a_list_with_no_output_starts_again_on_another_version(fleet, old, new):
    workers = [fleet.worker("mixed", weights, NARROW) for weights in (old, new)]
    router = fleet.router(workers).wait_for("ready", "ready")
    router.admin("drain", worker=workers[1].address)
    workers[0].worker.engine.set_paused(True)
    answers = send_list(fleet, router)
    wait_until(lambda: router.router.registry.workers[0].has_requests)
    router.admin("resume", worker=workers[1].address)
    fleet.hurry.set()
    workers[0].kill()
    assert answers.result() == [new.answer()] * 4


def test_a_keep_update_lets_no_later_answer_mix(fleet, pair, router, old, new):
    def first_phase():
        request = make_request(PROMPT, 8)
        return generation_only(request, router.generate(context_only(request)).context_phase_params)

    def keep(worker):
        body = {"model_path": str(new.folder), "mode": "keep", "worker": worker.address}
        router.admin("update_weights_from_disk", body)

    keep(pair[1])
    assert answer(router.generate(first_phase()))[:2] == old.answer()
    router.admin("drain", worker=pair[1].address)
    rest, stream = first_phase(), router.stream()
    router.admin("resume", worker=pair[1].address)
    remote, (routed,) = router.router.registry.workers[1], router.router.routed_requests
    assert not remote.may_continue(routed.pin)
    keep(pair[0])
    fleet.hurry.set()
    assert len(stream.result()[0]) == LONG
    assert router.generate(rest).output_token_ids[0] == old.answer()[0][0]


def test_an_update_waits_for_a_stream_that_is_set_aside(fleet, old, new):
    router = fleet.router([fleet.worker("mixed", old)]).wait_for("ready")
    request = make_request(PROMPT, 8, streaming=True, logits_post_processor_name="crawl")
    stream, (worker,) = run_list(router.router, 1000, [request]), router.router.registry.workers

    async def fall_behind():
        _, first = await anext(stream)
        (routed,) = router.router.routed_requests
        worker.interrupt(routed.attempt_id, Cause.SUSPENDED)  # as a full output queue does
        return first

    async def read_on():
        return [result async for _, result in stream]

    first, body = fleet.run(fall_behind()), {"model_path": str(new.folder)}
    fleet.hurry.set()
    wait_until(lambda: not worker.has_requests)
    update = fleet.beside.submit(router.admin, "update_weights_from_disk", body)
    wait_until(lambda: router.router.registry.barrier.is_closed or update.done())
    with pytest.raises(TimeoutError):
        update.result(0.2)
    (result,) = join_sequences([first, *fleet.run(read_on())])
    assert (answer(result)[:2], update.result()["ok"]) == (old.answer(), True)
