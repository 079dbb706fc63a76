"""A worker's metrics. They are read when somebody asks, so a step pays nothing for them."""

from splitserve.v1.metrics_pb2 import Metric

from ...core.observability.metrics import counter, gauge
from ..worker import Worker

_PREFIX = "splitserve_worker"


def collect_metrics(worker: Worker) -> list[Metric]:
    if worker.monitor.meters is None:
        return []
    load, totals = worker.load, worker.engine.totals
    sequences = {"running": load.num_running, "waiting": load.num_waiting}
    capacity = load.num_running + load.num_waiting + load.num_spare_sequences
    blocks, states = (
        {name: getattr(counts, name) for name in ("free", "cached", "in_use", "leased")}
        for counts in (load.blocks, load.states)
    )
    tiers = {"host": load.host_cache, "disk": load.disk_cache}
    sizes = {name: tier.size_bytes for name, tier in tiers.items()}
    hits = {name: tier.num_hits for name, tier in tiers.items()}
    metrics = [
        counter("busy_seconds_total", "Time spent in steps.", totals.busy_s),
        counter("steps_total", "Steps.", totals.num_steps),
        counter("computed_tokens_total", "Tokens that went through the model.", totals.num_tokens),
        counter("computed_prompt_tokens_total", "Those of prompts.", totals.num_prompt_tokens),
        counter("preemptions_total", "Sequences that lost their blocks.", totals.num_preemptions),
        counter("recomputes_total", "Pulls that failed.", load.num_recomputes),
        _staged_pulls(worker),
        gauge("sequences", "Sequences in the batch, and waiting for it.", ("state", sequences)),
        gauge("max_sequences", "Places in the batch.", capacity),
        gauge("kv_blocks", "The pool's blocks.", ("state", blocks)),
        gauge("recurrent_states", "The pool's blocks of recurrent state.", ("state", states)),
        gauge("cache_tier_bytes", "What the tiers behind the pool hold.", ("tier", sizes)),
        counter("cache_tier_hits_total", "Blocks that the tiers gave back.", ("tier", hits)),
    ]
    for metric in metrics:
        metric.name = f"{_PREFIX}_{metric.name}"
    return [*worker.monitor.meters.collect(_PREFIX), *metrics]


def _staged_pulls(worker: Worker) -> Metric:
    """Its series with no cause stays 0, so that a healthy worker has the metric too."""
    metric = counter("host_staged_pulls_total", "Pulls between GPUs through host memory.", 0)
    for (cause, hint), count in worker.transports.paths.num_staged_pulls.items():
        metric.series.add(labels={"cause": cause, "mend": hint}, value=count)
    return metric
