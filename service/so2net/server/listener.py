"""The listening socket, which the supervisor opens and its workers share."""

import ctypes
import socket
import struct
import sys

import uvicorn

_MAX_UNSENT_BYTES = 128 * 1024
_SO_ATTACH_FILTER = 26
_TCP_FLAGS_OFFSET, _SYN = 13, 2
# A classic BPF program: load the TCP flags; if SYN is set, drop the packet; else accept it.
_DROP_SYN = (0x30, 0, 0, _TCP_FLAGS_OFFSET), (0x45, 0, 1, _SYN), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFFFFFF)


def open_listener(host: str, port: int) -> socket.socket:
    listener = uvicorn.Config("", host, port, log_config=None).bind_socket()
    # Without this limit the kernel buffers megabytes of a response, so a slow reader looks like a stalled one.
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
    return listener


def stop_new_connections(listener: socket.socket) -> None:
    """On Linux, drops new connection attempts while the workers accept those already in the backlog.

    Closing the listener would reset the backlog's connections, which have sent their requests. A dropped client retries
    after a second, and its connection is then refused.
    """
    if sys.platform == "linux":
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in _DROP_SYN))
        descriptor = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, descriptor)
