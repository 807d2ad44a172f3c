"""Messages between a loader and its own workers. Arrays travel as raw bytes, copied once."""

import pickle
import socket
import struct
from typing import Any

import numpy as np

_SIZE = struct.Struct("<Q")


def send(channel: socket.socket, message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    head = pickle.dumps((body, [view.nbytes for view in views]))
    channel.sendall(_SIZE.pack(len(head)) + head)
    for view in views:
        channel.sendall(view)


def receive(channel: socket.socket) -> Any:
    """Return the next message, or raise `EOFError`."""
    (size,) = _SIZE.unpack(_read(channel, _SIZE.size))
    body, sizes = pickle.loads(_read(channel, size))
    return pickle.loads(body, buffers=[_read(channel, size) for size in sizes])


def _read(channel: socket.socket, size: int) -> memoryview:
    left = whole = np.empty(size, np.uint8).data
    while left.nbytes:
        # One call for the lot, so that a busy main thread delays it once and not for each piece.
        received = channel.recv_into(left, 0, socket.MSG_WAITALL)
        if not received:
            raise EOFError
        left = left[received:]
    return whole
