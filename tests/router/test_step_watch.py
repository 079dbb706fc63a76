from types import SimpleNamespace

from splitserve.router.admin.watches import _StepCursor
from splitserve.v1.stats_pb2 import WatchIterationStatsRequest, WatchIterationStatsResponse


def test_after_a_break_it_goes_on_and_after_a_restart_it_has_every_step():
    cursor = _StepCursor(WatchIterationStatsRequest(after_iters={"old": 3, "other": 9}))
    stub = SimpleNamespace(WatchIterationStats=lambda request: dict(request.after_iters))
    assert cursor.call(stub, "old") == {"old": 3}
    cursor.advance(WatchIterationStatsResponse(worker_id="old", last_iter=8))
    assert cursor.call(stub, "old") == {"old": 8}
    assert cursor.call(stub, "new")["new"] == 0
