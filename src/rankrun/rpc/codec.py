"""Decodes RPC messages into the types that an interface's annotations declare."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast, get_type_hints

import msgspec

from rankrun.rpc.protocol import Call, RpcError

_R = TypeVar("_R")

DECODE_ERRORS = (ValueError, RecursionError, msgspec.DecodeError)


class Envelope(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Any message, with its payload still encoded. One with neither `id` nor `method` is a keepalive."""

    id: int | None = None
    method: str | None = None
    params: dict[str, msgspec.Raw] = {}
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    error_type: str = ""


decode_envelope = msgspec.json.Decoder(Envelope).decode


def decode_params(method: Callable[..., Any], envelope: Envelope) -> dict[str, Any]:
    """Decode the arguments of a call of `method`. Raises one of `DECODE_ERRORS` if they do not fit."""
    decoders = _build_decoders(method)
    if unknown := envelope.params.keys() - decoders.keys():
        raise ValueError(f"{method.__name__} has no parameter {min(unknown)!r}")
    return {name: decoders[name].decode(value) for name, value in envelope.params.items()}


def decode_result(call: Call[_R], response: Envelope) -> _R:
    """Return the result of `call`. Raises RpcError if the peer raised, or if the result has the wrong type."""
    if response.error is not None:
        raise RpcError(response.error, response.error_type)
    try:
        return cast(_R, _build_decoders(call.method)["return"].decode(response.result))
    except DECODE_ERRORS as error:
        raise RpcError(f"invalid result of {call.method.__name__}: {error}") from None


@cache
def _build_decoders(method: Callable[..., Any]) -> dict[str, msgspec.json.Decoder[Any]]:
    return {name: msgspec.json.Decoder(annotation) for name, annotation in get_type_hints(method).items()}
