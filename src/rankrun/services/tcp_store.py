"""Serves torch's TCPStore on an existing listening socket, because by default it listens on every interface."""

import logging
import socket
from typing import Any

logger = logging.getLogger(__name__)


def start_store_server(listener: int, host: str, port: int, **options: Any) -> Any:
    """Return a TCPStore server that owns the descriptor `listener`.

    On failure, close `listener`, so that workers get a refused connection instead of waiting for a timeout.
    """
    with socket.socket(fileno=listener) as listening_socket:
        from torch.distributed import TCPStore

        options.update(is_master=True, wait_for_workers=False, master_listen_fd=listener)
        try:
            store = TCPStore(host, port, **options)
        except RuntimeError as error:  # older libuv servers reject master_listen_fd, and some builds lack libuv
            logger.debug("Failed to start the TCPStore, retrying with use_libuv=False: %r", error)
            store = TCPStore(host, port, use_libuv=False, **options)
        listening_socket.detach()
        return store
