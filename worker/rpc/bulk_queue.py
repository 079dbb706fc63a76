"""Results that may be large, on their way to one router."""

from collections import Counter, deque
from collections.abc import Callable

from splitserve.v1.inference_pb2 import Response
from splitserve.v1.worker_pb2 import ExchangeResponse

from ...core.config.limits import MAX_BACKLOG_BYTES

_MESSAGE_BYTES = 1 << 20  # about the most that a heartbeat waits behind
_MAX_BYTES = 4 * MAX_BACKLOG_BYTES  # of all requests together


class BulkQueue:
    """Requests are served round robin, and each one's results stay in order.

    One that has too much waiting is held back until all of that is sent.
    """

    def __init__(self, hold_back: Callable[[int, bool], None]) -> None:
        self._hold_back = hold_back
        self._waiting: dict[int, deque[bytes]] = {}  # by request, the next to be served first
        self._sizes = Counter[int]()
        self._size_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def put(self, response: Response) -> None:
        request_id, data = response.request_id, response.SerializeToString()
        self._waiting.setdefault(request_id, deque()).append(data)
        self._count(request_id, len(data))
        if self._sizes[request_id] > MAX_BACKLOG_BYTES or self._size_bytes > _MAX_BYTES:
            self._hold_back(request_id, True)

    def take(self) -> ExchangeResponse:
        message, size_bytes = ExchangeResponse(), 0
        while self._waiting and size_bytes < _MESSAGE_BYTES:
            request_id = next(iter(self._waiting))
            data = (own := self._waiting.pop(request_id)).popleft()
            message.responses.add().MergeFromString(data)
            size_bytes += len(data)
            self._count(request_id, -len(data))
            if own:
                self._waiting[request_id] = own
            else:
                del self._sizes[request_id]
                self._hold_back(request_id, False)
        return message

    def drop(self, request_id: int) -> None:
        if self._waiting.pop(request_id, None):
            self._size_bytes -= self._sizes.pop(request_id)

    def _count(self, request_id: int, size_bytes: int) -> None:
        self._sizes[request_id] += size_bytes
        self._size_bytes += size_bytes
