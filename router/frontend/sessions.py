"""Sessions, as in SGLang. They only rebuild a prompt's tokens: the prefix cache does the rest."""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator

from grpc import StatusCode

from splitserve.v1.inference_pb2 import OpenSessionRequest, Request, Result

from ...core.config.limits import MAX_SESSION_BYTES, SESSION_CONTEXTS, Limits
from ...core.config.settings import RouterSettings
from ...core.protocol.checks import check_strings, refuse_beside
from ...core.protocol.requests import phases_of
from ...core.serving.request_context import RequestContext
from ...core.tenancy.shares import Shares
from ...core.tenancy.tenants import Tenant, current_tenant
from ...core.utils.errors import RequestError, invalid, overloaded
from ...core.utils.hashing import TOKEN_BYTES
from ..text.prompts import put_before_prompt
from ..text.tokenizer import Tokenizer
from .turns import Branch, Turn, TurnTree


class _Session:
    def __init__(self, timeout_s: float, expire: Callable[[], None]) -> None:
        self.turns = TurnTree()
        self._timeout_s = timeout_s
        self._expire: Callable[[], None] | None = expire
        self._timer: asyncio.TimerHandle | None = None
        self._num_requests = 0
        self._reset_timer()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._num_requests += 1
        self._reset_timer()
        try:
            yield
        finally:
            self._num_requests -= 1
            self._reset_timer()

    def close(self) -> None:
        self._expire = None
        self._reset_timer()
        self.turns.clear()

    def _reset_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._expire is not None and not self._num_requests:
            self._timer = asyncio.get_running_loop().call_later(self._timeout_s, self._expire)


class Sessions:
    """Each tenant has ids of its own, and to the others its sessions do not exist."""

    def __init__(self, settings: RouterSettings) -> None:
        self._max_sessions = settings.max_sessions
        self._timeout_s = settings.session_timeout_s
        self._by_id: dict[tuple[Tenant, str], _Session] = {}
        self._shares = Shares()

    def open(self, request: OpenSessionRequest) -> str:
        id_ = request.session_id if request.HasField("session_id") else secrets.token_hex(16)
        timeout_s = request.timeout_s if request.HasField("timeout_s") else self._timeout_s
        check_strings("session_id", [id_], maximum=1)
        if not 0 < timeout_s <= self._timeout_s:
            limit = f"{self._timeout_s:g} (the session_timeout_s setting)"
            raise invalid("timeout_s", f"must be above 0 and at most {limit}, not {timeout_s:g}")
        tenant = current_tenant.get()
        if (tenant, id_) in self._by_id:
            raise invalid("session_id", f"is {id_[:100]!r}, which is open already")
        if not self._shares.has_room(tenant, self._max_sessions):
            raise overloaded(f"The open sessions are at max_sessions ({self._max_sessions}).")
        self._by_id[tenant, id_] = _Session(timeout_s, lambda: self._end(tenant, id_))
        self._shares.add(tenant)
        return id_

    def close(self, session_id: str) -> None:
        """Its running requests go on."""
        self._find("session_id", session_id)
        self._end(current_tenant.get(), session_id)

    @contextlib.contextmanager
    def preparing(self, request: Request) -> Iterator[None]:
        """Check a request before it is tokenized, and keep its session open meanwhile."""
        refuse_beside(
            "session_params",
            request_type=phases_of(request) != "mixed",
            resume=request.resume,
            position_ids=request.position_ids,
        )
        with self._session_of(request).in_use():
            yield

    def complete_prompt(self, request: Request, tokenizer: Tokenizer) -> None:
        """Prepend the tokens of the turn that it continues. The session does not change yet."""
        params = request.session_params
        if (parent := _parent_of(request, self._session_of(request))) is not None:
            earlier = parent.token_ids()
            if params.drop_previous_output:
                del earlier[parent.turn.prompt_length :]
            put_before_prompt(request, earlier[: params.offset or None].tolist(), tokenizer)

    async def record(
        self,
        request_context: RequestContext,
        request: Request,
        limits: Limits,
        results: AsyncGenerator[Result],
    ) -> AsyncGenerator[Result]:
        """Make a prepared request a turn of its session, and pass its results on."""
        async with contextlib.aclosing(results):
            session = self._session_of(request)
            name = request.label or str(request_context.request_id)
            turn = Turn(name, request, _parent_of(request, session), request_context.cancel)
            max_bytes = max(MAX_SESSION_BYTES, SESSION_CONTEXTS * TOKEN_BYTES * limits.max_seq_len)
            session.turns.add(turn, request.session_params.replace, max_bytes)
            was_answered = False
            try:
                with session.in_use():
                    async for result in results:
                        turn.add(result)  # first, since the client may go on from it at once
                        was_answered = True
                        yield result
            finally:
                session.turns.end(turn, was_answered)

    def _end(self, tenant: Tenant, session_id: str) -> None:
        self._by_id.pop((tenant, session_id)).close()
        self._shares.remove(tenant)

    def _session_of(self, request: Request) -> _Session:
        return self._find("session_params.id", request.session_params.id)

    def _find(self, param: str, session_id: str) -> _Session:
        if (key := (current_tenant.get(), session_id)) not in self._by_id:
            message = (
                f"{param} is {session_id[:100]!r}, which is no open session of this router. One "
                f"ends when it is closed, or idle for up to session_timeout_s ({self._timeout_s:g})"
            )
            raise RequestError(StatusCode.NOT_FOUND, message, param, "session_not_found")
        return self._by_id[key]


def _parent_of(request: Request, session: _Session) -> Branch | None:
    params, param = request.session_params, "session_params.rid"
    if not params.HasField("rid"):
        return None
    shown = repr(params.rid[:100])
    if (parent := session.turns.find(params.rid)) is None:
        message = f"{param} is {shown}, which is no request of this session, or was replaced"
        raise RequestError(StatusCode.NOT_FOUND, message, param, "rid_not_found")
    if not hmac.compare_digest(request.cache_salt.encode(), parent.turn.salt.encode()):
        raise invalid("cache_salt", f"must be that of {shown}, the request that it goes on from")
    if parent.is_running and not params.replace:
        raise invalid(param, f"is {shown}, which still runs. Wait for it, or set replace")
    return parent
