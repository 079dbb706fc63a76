"""`ConfigureLogging` for one worker."""

from splitserve.v1.admin_pb2 import ConfigureLoggingResponse
from splitserve.v1.logging_pb2 import ConfigureLoggingRequest

from ...core.config.settings import WorkerSettings
from ...core.observability.records import RequestRecord
from ...core.observability.request_log import RequestLog
from ..worker import Worker
from .outcome import check_call, outcome_of


class WorkerLogging:
    def __init__(self, worker: Worker, settings: WorkerSettings) -> None:
        self._worker = worker
        self.log = RequestLog(settings, worker.info.id)
        worker.monitor.observers.append(self._observe)

    async def ConfigureLogging(
        self, request: ConfigureLoggingRequest, context: object
    ) -> ConfigureLoggingResponse:
        check_call(self._worker, request)
        state = await self.log.configure(request)
        return ConfigureLoggingResponse(workers=[outcome_of(self._worker, logging=state)])

    def _observe(self, record: RequestRecord) -> None:
        """A request is dumped once, by the server that its client called, which has its ticket."""
        self.log.observe(
            record, is_dumped_elsewhere=record.request_id not in self._worker.request_contexts
        )
