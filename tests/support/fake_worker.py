"""What a worker puts around its engine, with no threads or sockets, and a watch on its blocks."""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

from fake_model import GARBAGE, FakeEngine, FakeRunner, kv_of

from splitserve.context_server.leases import Leases
from splitserve.engine.kv_cache.blocks.pool import BlockPool
from splitserve.engine.types.kv_connector import NO_BLOCK, LoadState

LEASE_S = 10


class VirtualLoop:
    """As much of an event loop as `Leases` uses."""

    def __init__(self):
        self.now, self._timers = 0, {}

    def call_later(self, delay_s, callback, *arguments):
        key = object()
        self._timers[key] = (self.now + delay_s, callback, arguments)
        return SimpleNamespace(cancel=lambda: self._timers.pop(key, None))

    def advance(self, seconds):
        self.now += seconds
        for key, (when, callback, arguments) in list(self._timers.items()):
            if when <= self.now and self._timers.pop(key, None):
                callback(*arguments)


class WatchedPool(BlockPool):
    def __init__(self, num_blocks):
        super().__init__(num_blocks)
        self.times_freed = Counter()

    def release(self, blocks):
        super().release(blocks)
        self.times_freed.update(b for b in blocks if b != NO_BLOCK and not self.num_holders(b))


class Use:
    """Blocks that something reads or writes for a while, and that must be held throughout."""

    def __init__(self, what, pools, blocks):
        self.what, self.blocks, self._pools = what, list(blocks), pools
        self._times_freed = [pools[group].times_freed[block] for group, block in self.blocks]

    def check(self):
        for (group, block), times_freed in zip(self.blocks, self._times_freed, strict=True):
            pool = self._pools[group]
            is_held = pool.num_holders(block) and pool.times_freed[block] == times_freed
            assert is_held, f"block {block} was freed under {self.what}"


def blocks_of(tables):
    return [(group, b) for group, table in enumerate(tables) for b in table if b != NO_BLOCK]


@dataclass
class Fault:
    state: object
    stage: str
    num_strikes: int = 0


class InjectedError(Exception):
    pass


class WatchedRunner(FakeRunner):
    """A step uses its blocks until it is waited for. One that raises leaves garbage in them."""

    def __init__(self, windows, block_sizes):
        super().__init__(windows, block_sizes)
        self.scheduler = self.fault = None
        self.in_flight = {}  # by the step's id: the step, and its uses
        self.own_errors = []  # which the engine would take for a request's

    def forward(self, step):
        try:
            contexts = super().forward(step)
        except Exception as error:
            self.own_errors.append(error)
            raise
        pools = self.scheduler.cache.pools
        read = {slot[:2] for slot in self._slots(step, with_context=True)}
        copied = [(c.group, b) for c in step.block_copies for b in (c.source, c.destination)]
        uses = [Use("a step", pools, read), Use("a step's copy", pools, copied)]
        self.in_flight[id(step)] = step, uses
        self._strike("forward", step)
        return contexts

    def sample(self, step, contexts):
        try:
            wait_for_output = super().sample(step, contexts)
        except Exception as error:
            self.own_errors.append(error)
            raise
        self._strike("sample", step)

        def wait():
            for use in self.in_flight.pop(id(step))[1]:
                use.check()
            return wait_for_output()

        return wait

    def _strike(self, stage, step):
        fault, states = self.fault, [self.scheduler.owner_of(c.row).state for c in step.chunks]
        if fault and fault.stage == stage and fault.state in states:
            fault.num_strikes += 1
            del self.in_flight[id(step)]
            for group, block, offset in self._slots(step):
                self.memory[group][block, offset] = GARBAGE
            raise InjectedError

    def _slots(self, step, with_context=False):
        for chunk in step.chunks:
            end = chunk.position + len(chunk.token_ids)
            if states := chunk.states:
                read = [states.source] if with_context and chunk.position else []
                yield from (
                    (self.state_group, b, 0) for b in (*read, *states.destinations.values())
                )
            for position in range(0 if with_context else chunk.position, end):
                for group in range(self.state_group or len(self.tables)):
                    if position not in self.windows[group].hidden(chunk.position):
                        yield group, *self.slot(group, chunk.row, position)


class FakeWorker(FakeEngine):
    pool_type, runner_type = WatchedPool, WatchedRunner

    def __init__(self, *sets, **options):
        super().__init__(*sets, **options)
        self.runner.scheduler = self.scheduler
        self.pools = self.scheduler.cache.pools
        self.leases = Leases(1000 * LEASE_S, lambda blocks, _: self.cache.end_lease(blocks))


class FakePull:
    """A `KvSource` that does what a `Pull` and the source's `Claim` do, a call at a time."""

    def __init__(self, destination, source, lease, prompt):
        self.destination, self._source, self._lease, self._kv = (
            destination,
            source,
            lease,
            kv_of(prompt),
        )
        self.state = LoadState.RUNNING
        self.read = self.written = None  # the `Use`s, from the claim and from the start
        self.is_seen_to_end = False

    def match(self):
        if self.state is not LoadState.RUNNING:
            return 0
        return self._lease.num_tokens if self.read else None

    def start(self, block_tables, dp_rank):
        self._tables = block_tables
        self.written = Use("a pull", self.destination.pools, blocks_of(block_tables))

    def has_gaps(self, group, index):
        return False

    def poll(self):
        self.is_seen_to_end = self.is_over
        return self.state

    @property
    def is_over(self):
        return self.state in (LoadState.DONE, LoadState.FAILED)

    def claim(self):
        leases, lease = self._source.leases, self._lease
        if leases.find(lease.id) is None or lease.is_claimed:
            self.state = LoadState.FAILED
            return
        lease.is_claimed = True
        leases.renew(lease)
        self.read = Use("a confirmed read", self._source.pools, blocks_of(lease.blocks))

    def finish(self):
        """The bytes move whether or not the lease still holds. Only then is the source asked."""
        for group, table in enumerate(self._lease.blocks):
            self._write(group, self._source.runner.read(group, table, len(self._kv)))
        is_confirmed = self._source.leases.holds(self._lease)
        if is_confirmed:
            self.read.check()
        self._end(LoadState.DONE if is_confirmed else LoadState.FAILED)

    def fail(self, is_overdue=False):
        self.write_garbage()
        self._end(LoadState.OVERDUE if is_overdue and self.written else LoadState.FAILED)

    def abandon(self):
        """Its request has ended. A transfer that has begun goes on."""
        if self.state is LoadState.RUNNING and not self.written:
            if not self.read:
                self.claim()
            self.fail()

    def write_garbage(self):
        for group in range(len(self.destination.pools) if self.written else 0):
            self._write(group, [GARBAGE] * len(self._kv))

    def _write(self, group, kv):
        self.written.check()
        self.destination.runner.write(group, self._tables[group], kv)

    def _end(self, state):
        self.state = state
        if self.read:
            self._source.leases.end(self._lease)
