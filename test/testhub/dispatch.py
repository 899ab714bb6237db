"""Takes each request through the log, the hooks, the faults and its handler."""

import traceback
from collections.abc import Callable

from .connection import BadHttp, ClientLeft, Connection, format_head
from .failures import RandomFailures
from .messages import Fault, Origin, Refusal, Reply, Request, origin_error
from .routes import BULK_KINDS, Route, find_route, handle, leaked_credentials
from .state import Call, State


class Dispatcher:
    def __init__(self, state: State) -> None:
        self.requests: list[Request] = []
        self.intercept: Callable[[Request], Reply | Fault | None] | None = None
        self.after: Callable[[Request], object] | None = None
        self._state = state
        self._failures = RandomFailures()
        self._errors: list[BaseException] = []

    def _serve(self, origin: Origin, connection: Connection) -> None:
        try:
            while self._serve_request(origin, connection):
                pass
        except BadHttp as error:
            self._state.violations.append(f"http: {error}")
            connection.write(format_head(Reply(400, headers={"Connection": "close"}), 0))
        except ClientLeft:
            raise
        except BaseException as error:  # A client would take it for a network fault, retry, and hide it.
            traceback.print_exc()
            self._errors.append(error)

    def _serve_request(self, origin: Origin, connection: Connection) -> bool:
        """Returns whether the connection stays open."""
        request = connection.read_request()
        route, arguments = find_route(origin, request)
        if route:
            request.kind = route.kind
        call = Call(self._state, request, connection, arguments)
        self.requests.append(request)
        # Recorded before any fault, because the secret has left the client either way.
        if leak := leaked_credentials(origin, call):
            self._record(request, leak)

        intercept = self.intercept
        outcome = (intercept and intercept(request)) or self._failures.draw(call.settings, origin)
        connection.throttle.start_request(call.settings, is_bulk=request.kind in BULK_KINDS)
        if connection.throttle.is_active:
            connection.shrink_receive_buffer()
        if outcome is Fault.STALL:
            connection.wait_for_departure()
            return False
        if outcome is Fault.RESET:
            connection.skip_body(request.length // 2)
            connection.reset_on_close()
            return False

        if isinstance(outcome, Reply):
            reply, fault = outcome, None
        else:
            reply, fault = leak.reply if leak else self._take_effect(origin, route, call), outcome
        connection.skip_body()
        if fault is Fault.LOSE_REPLY:
            return False
        if fault is Fault.ERROR_AFTER_EFFECT:
            reply = origin_error(origin, 500, "Internal Error")
        connection.write_reply(reply, fault)
        return fault is not Fault.CUT_REPLY and request.headers.get("Connection", "").lower() != "close"

    def _take_effect(self, origin: Origin, route: Route | None, call: Call) -> Reply:
        try:
            reply = handle(origin, route, call)
        except Refusal as refusal:
            self._record(call.request, refusal)
            return refusal.reply
        if after := self.after:
            after(call.request)
        return reply

    def _record(self, request: Request, refusal: Refusal) -> None:
        if refusal.violation:
            self._state.record_violation(request, refusal.violation)
