"""Which worker has a request now, so that it can be cut short wherever it is."""

from collections.abc import AsyncGenerator

from splitserve.v1.inference_pb2 import Request, Result

from ..core.results import read_results
from ..core.tickets import Ticket
from .remote_worker import RemoteWorker


class Journey:
    def __init__(self, ticket: Ticket, request: Request) -> None:
        """The request must be valid, be fit for a worker, and be the journey's to change."""
        self.ticket = ticket
        self.request = request
        self._allotted_time_ms = request.allotted_time_ms
        self._worker: RemoteWorker | None = None

    @property
    def time_left_ms(self) -> int | None:
        return self.ticket.time_left_ms(self._allotted_time_ms) if self._allotted_time_ms else None

    def submit(self, worker: RemoteWorker) -> AsyncGenerator[Result]:
        """Send it now, with the time that it has left. The caller must release it there."""
        if (time_left_ms := self.time_left_ms) is not None:
            self.request.allotted_time_ms = max(1, time_left_ms)
        request_id, self._worker = self.ticket.request_id, worker
        inbox = worker.submit(request_id, self.request)
        self.ticket.on_cancel(lambda: worker.cancel(request_id))
        return read_results(inbox)

    def drop_sequence(self, index: int) -> None:
        if self._worker is not None:
            self._worker.cancel(self.ticket.request_id, index)
