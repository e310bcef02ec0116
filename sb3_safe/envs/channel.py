"""Length-prefixed messages over a pipe. ``Connection.send`` and ``poll`` take longer than a small env's step."""

from __future__ import annotations

import os
import select
from multiprocessing.connection import Connection
from time import perf_counter

_SPIN_SECONDS = 2e-4


class Channel:
    """One end of a pipe. Its methods raise ``EOFError`` or ``OSError`` after the other end has been closed.

    :param pipe: This process's end
    :param use_descriptor: Whether both ends use the file descriptor, which a pipe on Windows does not have
    """

    def __init__(self, pipe: Connection, use_descriptor: bool) -> None:
        self._pipe, self._use_descriptor, self._buffer = pipe, use_descriptor, bytearray()
        self._last_wait_was_short, self._no_spin_until = False, 0.0
        if use_descriptor:
            self._descriptor, self._poller = pipe.fileno(), select.poll()
            self._poller.register(pipe, select.POLLIN)

    def send(self, message: bytes) -> None:
        """Send one message."""
        if not self._use_descriptor:
            return self._pipe.send_bytes(message)
        header = len(message).to_bytes(8, "big")
        # A signal can cause a partial write.
        if (sent_count := os.writev(self._descriptor, (header, message))) < 8 + len(message):
            with open(self._descriptor, "wb", closefd=False) as file:
                file.write((header + message)[sent_count:])

    def receive(self, timeout: float | None = None) -> bytes | bytearray | None:
        """Return the next message, or None if no data arrives for ``timeout`` seconds."""
        if not self._use_descriptor:
            try:
                return self._pipe.recv_bytes() if self._pipe.poll(timeout) else None
            except InterruptedError:  # On Windows, Ctrl-C interrupts the wait even if its handler does not raise.
                return None
        buffer = self._buffer
        while len(buffer) < (end := 8 + int.from_bytes(buffer[:8], "big")):
            if not self._wait_until_readable(timeout):
                return None
            if not (chunk := os.read(self._descriptor, 2**16 if end < 2**16 else 2**18)):
                raise EOFError
            buffer += chunk
        self._buffer = buffer[end:]
        del buffer[end:], buffer[:8]
        return buffer

    def _wait_until_readable(self, timeout: float | None) -> bool:
        """While waits are short, spin for ``_SPIN_SECONDS`` before blocking, because waking an idle core is slow."""
        start = perf_counter()
        if self._last_wait_was_short and start > self._no_spin_until:
            while not self._poller.poll(0):
                os.sched_yield()
                if (elapsed := perf_counter() - start) > _SPIN_SECONDS:
                    # Back off, so that unsuccessful spinning takes at most 2% of the time.
                    self._no_spin_until = start + 50 * elapsed
                    break
            else:
                return True
        events = self._poller.poll(timeout and 1000 * timeout)
        self._last_wait_was_short = perf_counter() - start < _SPIN_SECONDS
        return bool(events)

    def close(self) -> None:
        """Close this end. The descriptor may be reused, so later calls go to the closed ``Connection`` and raise."""
        self._use_descriptor = False
        self._pipe.close()
