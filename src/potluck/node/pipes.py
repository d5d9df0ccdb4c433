"""Messages on the pipes between a node and its children."""

import os
import struct
from typing import IO

_LENGTH = struct.Struct("<I")


def write_message(pipe: IO[bytes], body: bytes) -> None:
    pipe.write(_LENGTH.pack(len(body)) + body)
    pipe.flush()


def read_message(pipe: IO[bytes]) -> bytes | None:
    """None once the other end has closed."""
    prefix = pipe.read(_LENGTH.size)
    if len(prefix) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(prefix)
    body = pipe.read(length)
    return body if len(body) == length else None


def take_standard_input() -> IO[bytes]:
    """For a thread to wait on. On Windows, a read of descriptor 0 can hold up loading a library."""
    private = os.fdopen(os.dup(0), "rb")
    empty = os.open(os.devnull, os.O_RDONLY)
    os.dup2(empty, 0)
    os.close(empty)
    return private
