"""When a router asks for its tokens in rounds."""

from splitserve.router.registry.overload import MIN_STREAMS, ROUND_MS, OverloadDetector, busy_time


class Router:
    def __init__(self, num_streams):
        self.num_streams, self.wall_s, self.busy_s = num_streams, 0.0, 0.0
        self.overload = OverloadDetector(
            lambda: self.num_streams, lambda: self.wall_s, lambda: self.busy_s
        )

    def after(self, wall_s, busy_share):
        self.wall_s += wall_s
        self.busy_s += wall_s * busy_share
        return self.overload.round_ms()


def test_no_token_waits_while_the_router_has_time_to_spare():
    router = Router(1000)
    assert router.after(0.05, busy_share=1) == 0  # a hiccup
    assert not any(router.after(0.01, busy_share=0.5) for _ in range(500))


def test_few_streams_never_wait():
    router = Router(MIN_STREAMS)
    assert router.after(1, busy_share=1) == ROUND_MS
    router.num_streams -= 1
    assert router.after(0.01, busy_share=1) == router.after(1, busy_share=1) == 0


def test_rounds_outlast_the_relief_that_they_bring_but_then_end():
    router = Router(1000)
    assert router.after(0.3, busy_share=0.9) == ROUND_MS
    assert router.after(0.3, busy_share=0.2) == ROUND_MS
    assert router.after(3, busy_share=0.2) == 0


def test_busy_time_never_runs_backwards():
    assert 0 < busy_time() <= busy_time()
