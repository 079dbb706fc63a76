"""What a grammar may cost other tenants, while it compiles and while it is followed."""

import asyncio
import queue
import subprocess
import types

import pytest
import tiny
from grpc import StatusCode

from splitserve.core.tenancy.tenants import Tenant
from splitserve.engine.sampling.logits_processors import grammar as following
from splitserve.engine.sampling.logits_processors.apply import collect_update
from splitserve.engine.types.heartbeat import Heartbeat
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.runner import RunnerRequest, RunnerSequence
from splitserve.v1.inference_pb2 import GuidedDecodingParams, ModelInfo
from splitserve.worker.requests import grammars as compiling

A, B = map(Tenant, "ab")
DIGITS = GuidedDecodingParams(regex="[0-9]+")


@pytest.fixture
def grammars(tiny_model):
    model = ModelInfo(vocab_size=tiny.VOCAB_SIZE, eos_token_ids=[tiny.EOS])
    return compiling.Grammars(tiny_model / "tokenizer.json", model)


def test_long_compiles_hold_up_no_other_tenant_and_end_at_a_hang_up(grammars, monkeypatch):
    children = queue.SimpleQueue()

    class Noted(subprocess.Popen):
        def communicate(self, *arguments):
            children.put(self)
            return super().communicate(*arguments)

    monkeypatch.setattr(subprocess, "Popen", Noted)
    monkeypatch.setattr(compiling, "_GBNF_TIMEOUT_S", 600)
    chain = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(12_000))

    async def main():
        texts = (f'root ::= r0\n{chain}r12000 ::= "{end}"' for end in "xyz")
        compiles = (grammars.compile("ebnf", GuidedDecodingParams(ebnf=t), B) for t in texts)
        tasks = list(map(asyncio.create_task, compiles))
        running = [await asyncio.to_thread(children.get, timeout=60) for _ in range(2)]
        await grammars.compile("regex", DIGITS, A)
        assert [child.poll() for child in running] == [None, None]
        for task in reversed(tasks):
            task.cancel()
            await asyncio.wait([task])
        await grammars.compile("regex", DIGITS, B)
        assert [child.wait(60) for child in running] == [-9, -9]
        assert children.empty()

    asyncio.run(main())


def test_a_compiled_grammar_is_reused_only_within_a_tenant_and_a_salt(grammars):
    def matcher(tenant, salt=""):
        request = EngineRequest([1], 1, tenant=tenant, cache_salt=salt)
        return asyncio.run(grammars.add_to("regex", DIGITS, request)).logits_processors[0].matcher

    first = matcher(A)
    assert matcher(A) is first
    assert matcher(B) is not first
    assert matcher(A, "another user") is not first


class Steps:
    """Follows real grammars, by a clock that says how long each mask takes."""

    def __init__(self, grammars, monkeypatch):
        self.now_s, self._grammars, self._sequences = 0.0, grammars, []
        clock = types.SimpleNamespace(thread_time=lambda: self.now_s)
        monkeypatch.setattr(following, "time", clock)

    def add(self, tenant, n, mask_s):
        """`mask_s` takes the length of the output."""
        request = EngineRequest([1], 1000, tenant=tenant)
        request = asyncio.run(self._grammars.add_to("regex", DIGITS, request))
        (grammar,), state = request.logits_processors, RunnerRequest(request)
        grammar.matcher = Timed(grammar.matcher, self, mask_s)
        self._sequences += [RunnerSequence(state, request, i, i, [1]) for i in range(n)]
        return state

    def run(self, count):
        """Returns the time of the longest."""
        longest_s = 0.0
        for _ in range(count):
            running, start = [s for s in self._sequences if not s.owner.failure], self.now_s
            update = collect_update(dict(enumerate(running)), tiny.VOCAB_SIZE, Heartbeat())
            for line, mask in update.masks.items():
                bits = int.from_bytes(mask, "little")
                running[line].token_ids.append((bits & -bits).bit_length() - 1)
            longest_s = max(longest_s, self.now_s - start)
        return longest_s


class Timed:
    def __init__(self, matcher, steps, mask_s):
        self._matcher, self._steps, self._mask_s, self._length = matcher, steps, mask_s, 0

    def __getattr__(self, name):
        return getattr(self._matcher, name)

    def deep_copy(self):
        return Timed(self._matcher.deep_copy(), self._steps, self._mask_s)

    def compute_bitmask(self):
        self._steps.now_s += self._mask_s(self._length)
        self._length += 1
        return self._matcher.compute_bitmask()


def ambiguous(length):
    return 5e-6 * length**3


@pytest.fixture
def steps(grammars, monkeypatch):
    return Steps(grammars, monkeypatch)


@pytest.mark.parametrize("n", [1, 32, 128])
def test_an_ambiguous_grammar_has_one_budget_for_all_its_sequences(steps, n):
    for count in (1, 2):  # the second finds its tenant's budget spent
        state = steps.add(B, n, ambiguous)
        assert steps.run(50) < 0.6
        assert state.failure.status == StatusCode.INVALID_ARGUMENT
        assert "regex is too ambiguous" in state.failure.message
        assert steps.now_s < 1.5 * count


def test_a_tenants_requests_share_a_budget_too_and_only_the_slow_ones_fail(steps):
    slow = [steps.add(B, 1, ambiguous) for _ in range(64)]
    others = [steps.add(B, 1, lambda length: 0.0005), steps.add(A, 1, lambda length: 0.015)]
    assert steps.run(50) < 0.6
    assert steps.now_s < 2.5
    statuses = [state.failure.status for state in slow]
    assert statuses.count(StatusCode.RESOURCE_EXHAUSTED) >= 63
    assert [state.failure for state in others] == [None, None]


def test_many_masks_that_are_all_slow_in_one_step_are_cut_short(steps):
    for _ in range(64):
        steps.add(B, 1, lambda length: 0.2 * (length == 3))
    assert steps.run(5) < 1.3


def test_ordinary_masks_pass_however_many_there_are(steps):
    states = [steps.add(B, 128, lambda length: 0.0009) for _ in range(2)]
    steps.run(20)
    assert [state.failure for state in states] == [None, None]
