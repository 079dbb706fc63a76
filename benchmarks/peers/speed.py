"""Tokens a second: one stream's decode, one prompt's prefill, and many clients at once."""

import functools
import statistics

from report import Targets

from splitserve.core.utils.machine import usable_cpus
from splitserve.loadtest.load.summary import summarize
from splitserve.loadtest.targets.http_target import HttpTarget

from .contenders import MIXED, MIXED_PAIR, OPENVINO, SPLIT, Contender, Servers, run_clients
from .limits import MachineLimits, ModelCosts
from .rows import Row, median_ratio, show_rounds

_DECODE_PROMPT, _DECODE_TOKENS = 32, 64
_INT8 = Contender("1M:quantization=int8")


def decode(servers: Servers, num_rounds: int, targets: Targets) -> list[Row]:
    costs, cores = ModelCosts.of(servers.checkpoint), usable_cpus()
    machine = MachineLimits(costs.weight_bytes)
    step_bytes = costs.weight_bytes + (_DECODE_PROMPT + _DECODE_TOKENS // 2) * costs.kv_bytes
    ours, bandwidths = servers.target(MIXED), []

    def tokens_per_s(target: HttpTarget) -> float:
        (record,) = run_clients(target, 1, 1, _DECODE_PROMPT, 1 + _DECODE_TOKENS).records
        if target is ours:  # right beside it, as the machine changes by the second
            bandwidths.append(machine.read_bytes_per_s(cores))
        return 1 / statistics.mean(record.gaps_s[1:])  # the first holds the hand-off

    contenders = [OPENVINO, MIXED, _INT8, SPLIT, *servers.guests]
    rounds = servers.take_turns(contenders, 5 * num_rounds, tokens_per_s)
    row = show_rounds("Decode, one stream", rounds)
    limits = [bandwidth / step_bytes for bandwidth in bandwidths]
    print(f"  Memory reads at {statistics.median(bandwidths) / 1e9:.1f} GB/s", end="")
    print(f", which allows {statistics.median(limits):.0f} tokens/s.")
    share = 100 * median_ratio(rounds[MIXED], limits)
    targets.at_least("Decode, of the bandwidth limit", share, 80, "%")
    for name, a, b, target in (("OpenVINO", MIXED, OPENVINO, 2.5), ("bfloat16", _INT8, MIXED, 1.6)):
        ratio = median_ratio(rounds[a], rounds[b])
        targets.at_least(f"Decode, {a.name} against {name}", ratio, target, "times")
    return [row]


def prefill(servers: Servers, num_rounds: int, targets: Targets) -> list[Row]:
    costs, cores = ModelCosts.of(servers.checkpoint), usable_cpus()
    machine, rows = MachineLimits(costs.weight_bytes), []
    flop_rates: list[float] = []

    def tokens_per_s(length: int, target: HttpTarget) -> float:
        flop_rates.append(machine.flop_per_s(cores))
        return length / run_clients(target, 1, 1, length, 1).records[0].ttft_s

    for length, count in ((512, 3 * num_rounds), (4096, num_rounds)):
        flop_rates.clear()
        peers = OPENVINO.with_chunks(*sorted({512, length}))
        contenders = [*peers, MIXED, SPLIT, *servers.guests]
        rounds = servers.take_turns(contenders, count, functools.partial(tokens_per_s, length))
        rows.append(show_rounds(f"Prefill of {length}", rounds))
        flop_per_s = statistics.median(flop_rates)
        limit = length * flop_per_s / costs.prefill_flop(length)
        print(f"  The cores do {flop_per_s / 1e9:.0f} GFLOP/s, which allows {limit:.0f} tokens/s.")
        ratio = min(median_ratio(rounds[MIXED], rounds[peer]) for peer in peers)
        targets.at_least(f"Prefill of {length}, against OpenVINO", ratio, 1.2, "times")
    return rows


def throughput(servers: Servers, num_rounds: int, targets: Targets) -> list[Row]:
    """A short trial of each chunk size and mixed fleet decides which go on."""

    def tokens_per_s(num_clients: int, target: HttpTarget, requests_each: int = 2) -> float:
        run = run_clients(target, num_clients, requests_each * num_clients, 256, 128)
        return summarize(run).output_tokens_per_s

    def best_of(candidates: list[Contender]) -> Contender:
        trial = servers.take_turns(candidates, 1, lambda target: tokens_per_s(8, target, 1))
        show_rounds("Trial, 8 clients", trial)
        *others, best = sorted(candidates, key=trial.__getitem__)
        servers.stop(others)
        return best

    peer = best_of(OPENVINO.with_chunks(128, 512))
    fleets = [best_of([*MIXED.with_chunks(96, 512), *MIXED_PAIR.with_chunks(512)]), SPLIT]
    rows = []
    for num_clients in (8, 32):
        measure = functools.partial(tokens_per_s, num_clients)
        rounds = servers.take_turns([peer, *fleets, *servers.guests], num_rounds, measure)
        rows.append(show_rounds(f"Output, {num_clients} clients", rounds))
        ratio = max(median_ratio(rounds[fleet], rounds[peer]) for fleet in fleets)
        targets.at_least(f"{num_clients} clients, best fleet against OpenVINO", ratio, 1.4, "times")
    return rows
