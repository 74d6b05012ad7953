"""The RPC wire format and its typing. Workers and the fork server import this, so it uses only the standard library.

An interface is a `Protocol` class whose public methods can be called remotely. `bind` turns one of those methods and
its arguments into a `Call`, so mypy checks the arguments and the result type of each remote call:

    port = await connection.request(bind(FollowerApi.open_store), timeout_seconds=60)

Each message is one JSON object:

    request        {"id": 1, "method": "open_store", "params": {}}
    response       {"id": 1, "result": 29500}  or  {"id": 1, "error": "text", "error_type": "ValueError"}
    notification   {"method": "report_ready", "params": {"state": {}}}
"""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

_P = ParamSpec("_P")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)

JsonObject = dict[str, Any]


class RpcError(Exception):
    """The peer is gone, did not respond in time, or raised an exception."""

    def __init__(self, text: str, error_type: str = "") -> None:
        super().__init__(text)
        self.error_type = error_type
        """The class name of the exception that the peer raised; empty if it raised none."""


class RpcTimeoutError(RpcError):
    """The peer did not respond within the request's timeout."""


class FileDescriptor(int):
    """A descriptor that is passed to a child process with a call. Such parameters come first in a method."""


class Call(Generic[_R_co]):
    """An interface method with its arguments, ready to be sent."""

    def __init__(self, method: Callable[..., Any], params: JsonObject) -> None:
        self.method = method
        self.params = params

    def to_message(self, request_id: int | None = None) -> JsonObject:
        """Build a request, or a notification if `request_id` is None."""
        params = {name: value for name, value in self.params.items() if not isinstance(value, FileDescriptor)}
        return {"id": request_id, "method": self.method.__name__, "params": params}

    @property
    def descriptors(self) -> list[int]:
        return [value for value in self.params.values() if isinstance(value, FileDescriptor)]


@overload
def bind(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]], /, *args: _P.args, **kwargs: _P.kwargs
) -> Call[_R]: ...
@overload
def bind(method: Callable[Concatenate[Any, _P], _R], /, *args: _P.args, **kwargs: _P.kwargs) -> Call[_R]: ...
def bind(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any]:
    """Combine an interface's method with arguments, omitting `self`."""
    return Call(method, dict(zip(method.__code__.co_varnames[1:], args, strict=False), **kwargs))


def find_method(interface: type, name: str) -> Callable[..., Any]:
    """Return the public method `name` of `interface`. Raises ValueError for any other name."""
    method: Callable[..., Any] | None = getattr(interface, name, None)
    if name.startswith("_") or method is None or not hasattr(method, "__code__"):
        raise ValueError(f"{interface.__name__} has no method {name!r}")
    return method


def dispatch_request(handler: object, request: JsonObject, descriptors: Sequence[int] = ()) -> JsonObject:
    """Call the requested method of `handler` synchronously, with plain JSON values, and build the response."""
    try:
        result = find_method(type(handler), request["method"])(handler, *descriptors, **request["params"])
    except Exception as error:  # the caller logs it
        return build_error_response(request["id"], error)
    return {"id": request["id"], "result": result}


def build_error_response(request_id: int, error: Exception) -> JsonObject:
    error_type = type(error).__name__
    return {"id": request_id, "error": str(error).partition("\n")[0] or error_type, "error_type": error_type}
