"""The RPC transport to a child process: one message per packet, with file descriptors. Standard library only."""

import json
import socket
from collections.abc import Sequence

from rankrun.rpc.protocol import JsonObject, dispatch_request

_MAX_PACKET_BYTES = 1 << 20
_MAX_DESCRIPTOR_COUNT = 8


def create_channel() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send_message(channel: socket.socket, message: JsonObject, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(channel, [json.dumps(message).encode()], descriptors)


def receive_packet(channel: socket.socket) -> tuple[bytes, list[int]]:
    """Return one encoded message and its descriptors. Raises EOFError once the peer has closed the channel."""
    try:
        data, descriptors, _, _ = socket.recv_fds(channel, _MAX_PACKET_BYTES, _MAX_DESCRIPTOR_COUNT)
    except ConnectionResetError:
        raise EOFError from None
    if not data:
        raise EOFError
    return data, descriptors


def serve_requests(channel: socket.socket, handler: object) -> None:
    """Answer requests with the public methods of `handler`, one at a time. Raises EOFError when the client exits."""
    while True:
        data, descriptors = receive_packet(channel)
        send_message(channel, dispatch_request(handler, json.loads(data), descriptors))
