"""Which workers the balancer moves or lends, and when."""

from types import SimpleNamespace

from splitserve.core.config.roles import effective_role
from splitserve.core.config.settings import AutoBalanceConfig
from splitserve.router.admin.balancing.balancer import Balancer


class Worker(SimpleNamespace):
    @property
    def duty(self):
        return effective_role(self.role, self.is_lent)


class Fleet:
    """A worker is a letter: its role, in capitals, or in lower case while it is lent out."""

    def __init__(self, letters, num_requests=1, **config):
        roles = {"P": "context", "D": "generation"}
        self.workers = [
            Worker(role=roles[x], is_lent=False, num_requests=num_requests) for x in letters
        ]
        self._balancer, self._now = Balancer(AutoBalanceConfig(**config)), 0

    def after(self, seconds, context, generation):
        for _ in range(seconds):
            self._now += 1
            demand = {"context": context, "generation": generation}
            for worker, role, is_lent in self._balancer.decide(self._now, self.workers, demand):
                worker.role, worker.is_lent = role, is_lent
        letters = {"context": "Pp", "generation": "Dd"}
        return "".join(letters[worker.role][worker.is_lent] for worker in self.workers)


def test_busy_workers_move_after_a_wait_and_not_back_until_the_hold_is_over():
    fleet = Fleet("PPDDDD")
    assert fleet.after(2, context=4, generation=1) == "PPDDDD"
    assert fleet.after(1, context=4, generation=1) == "PPPPDD"
    assert fleet.after(9, context=0, generation=9) == "PPPPDD"
    assert fleet.after(1, context=0, generation=9) == "DDDPDD"


def test_an_idle_worker_is_lent_at_once_and_goes_back_when_it_is_not_needed():
    fleet = Fleet("PDD")
    fleet.workers[2].num_requests = 0
    assert fleet.after(1, context=1.2, generation=0.1) == "PDd"
    assert fleet.after(9, context=0.1, generation=0.1) == "PDd"
    assert fleet.after(1, context=0.1, generation=0.1) == "PDD"


def test_a_loan_is_called_in_at_once_and_one_that_lasts_becomes_a_move():
    recalled, lasting = Fleet("PDD", num_requests=0), Fleet("PDD", num_requests=0)
    assert recalled.after(1, context=1.2, generation=0) == "PdD"
    assert recalled.after(1, context=0.1, generation=1.2) == "PDD"
    assert lasting.after(12, context=1.2, generation=0) == "PPD"


def test_a_fleet_keeps_its_minimum_and_lends_all_but_one():
    assert Fleet("PDDD", min_generation_servers=2).after(30, context=9, generation=0) == "PPDD"
    idle = Fleet("PDDD", num_requests=0, min_generation_servers=3)
    assert idle.after(30, context=9, generation=0) == "PddD"


def test_nothing_moves_when_both_have_room_or_neither_has():
    assert Fleet("PPDD").after(30, context=1.2, generation=0) == "PPDD"
    assert Fleet("PPDD").after(30, context=3.3, generation=3) == "PPDD"


def test_a_fleet_that_has_lost_all_its_workers_is_given_one():
    assert Fleet("DDD").after(3, context=0, generation=0.5) == "PDD"
