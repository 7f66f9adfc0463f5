"""Messages between hlocc's own processes: a length, then a pickle."""

import os
import pickle
import socket
from typing import Any

_STDERR = 2


def reserve_standard_descriptors() -> None:
    """Opens the null device as any standard stream that the process has closed.

    Otherwise a socket or lock file takes that number, and is then replaced or written to as a stream.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(descriptor)


def new_channel() -> tuple[socket.socket, socket.socket]:
    """The two ends of a channel. Both block, whatever `socket.setdefaulttimeout` says."""
    reserve_standard_descriptors()
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)
    return ends


def send(channel: socket.socket, message: Any) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    channel.sendall(len(data).to_bytes(8, "little") + data, getattr(socket, "MSG_NOSIGNAL", 0))


def receive(channel: socket.socket) -> Any:
    """The next message. Raises EOFError if the other end is gone."""
    return pickle.loads(_read(channel, int.from_bytes(_read(channel, 8), "little")))


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        try:
            part = channel.recv(size - len(data))
        except ConnectionError:
            part = b""
        if not part:
            raise EOFError
        data += part
    return data
