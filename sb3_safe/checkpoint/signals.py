"""Defers terminating signals until a checkpoint has been written."""

from __future__ import annotations

import _thread
import ctypes
import os
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# A scheduler follows SIGTERM with SIGKILL, often within 10 or 30 seconds.
_EMERGENCY_SAVE_DELAY_SECONDS = 5.0
_EXIT_TIMEOUT_SECONDS = 1.0
# These ask the process to stop, whatever their handler is. Windows sends SIGBREAK, and its SIGTERM cannot be caught.
_STOP_SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGBREAK")
# Schedulers send these before a time limit. With a user-defined handler, they do not terminate the process.
_SCHEDULER_SIGNAL_NAMES = ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
_INSTALLED: weakref.WeakSet[DeferredSignals] = weakref.WeakSet()


class DeferredSignals:
    """Records a signal, so that the main thread can deliver it at a consistent point. Inactive on other threads.

    If the main thread does not reach that point in time, it is suspended while a watchdog thread calls
    ``emergency_save``, and then the signal is delivered. That also works while the main thread blocks in C code.

    :param emergency_save: Receives whether the signal is certain to end the run
    :ivar pending: The number of the deferred signal, if any
    :ivar received_at: When it arrived, by ``time.monotonic``
    :ivar save_lock: No emergency save starts while this is held
    """

    def __init__(self, emergency_save: Callable[[bool], None]) -> None:
        self.pending: int | None = None
        self.received_at = 0.0
        self.save_lock = threading.RLock()
        self._emergency_save = emergency_save
        self._previous_handlers: dict[int, Any] = {}
        self._uninstalled = threading.Event()
        self._save_finished: threading.Event | None = None
        self._wakeup_writer: socket.socket | None = None
        self._owns_wakeup_fd = False

    def install(self) -> None:
        """Start to defer the signals."""
        if threading.current_thread() is not threading.main_thread():
            return
        # Python's C handler writes each signal's number here immediately, even if the main thread is blocked.
        wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        previous_fd = signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        self._owns_wakeup_fd = previous_fd == -1
        if not self._owns_wakeup_fd:
            signal.set_wakeup_fd(previous_fd)
        for number in _get_deferrable_signals():
            self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        self._uninstalled = threading.Event()
        threading.Thread(target=self._run_watchdog, args=(wakeup_reader, self._uninstalled), daemon=True).start()
        _INSTALLED.add(self)

    def _handle_signal(self, number: int, _: object) -> None:
        save_finished, self._save_finished = self._save_finished, None
        if save_finished is not None:
            self.pending = number
            save_finished.wait()
            self.deliver_pending()
        elif self.pending is None:
            self.pending, self.received_at = number, time.monotonic()
            if self._wakeup_writer and not self._owns_wakeup_fd:
                self._wakeup_writer.send(bytes([number]))
        elif number == signal.SIGINT:
            self.pending = number
            self.deliver_pending()
        elif self._previous_handlers.get(self.pending) != signal.SIG_DFL:
            # The pending signal's handler may return, and then this signal would be lost.
            self.pending = number

    def _run_watchdog(self, wakeup_reader: socket.socket, uninstalled: threading.Event) -> None:
        number = 0
        with wakeup_reader, suppress(OSError):
            while not (number and signal.getsignal(number) == self._handle_signal):
                if not (received := wakeup_reader.recv(1)):
                    return
                number = received[0]
            if not uninstalled.wait(_EMERGENCY_SAVE_DELAY_SECONDS):
                self._save_from_watchdog(self.pending or number, uninstalled)

    def _save_from_watchdog(self, number: int, uninstalled: threading.Event) -> None:
        with self.save_lock:
            if uninstalled.is_set():
                return
            previous_handler = self._previous_handlers.get(number)
            self._save_finished = save_finished = threading.Event()
            try:
                # The main thread blocks in _handle_signal before it executes another line of Python.
                if hasattr(signal, "pthread_kill"):
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
                else:
                    _thread.interrupt_main(signal.Signals(number))
                time.sleep(0.1)
                self._emergency_save(previous_handler in (signal.SIG_DFL, signal.default_int_handler))
            finally:
                save_finished.set()
        if previous_handler == signal.SIG_DFL and not uninstalled.wait(_EXIT_TIMEOUT_SECONDS):
            # Only the main thread can restore the default action.
            _flush_output()
            os._exit(128 + number)

    def uninstall(self) -> dict[int, Any]:
        """Restore the previous handlers, except where the user has set a new one, and return them."""
        previous_handlers, self._previous_handlers = self._previous_handlers, {}
        self._uninstalled.set()
        _INSTALLED.discard(self)
        for number, handler in previous_handlers.items():
            if signal.getsignal(number) == self._handle_signal:
                signal.signal(number, handler)
        wakeup_writer, self._wakeup_writer = self._wakeup_writer, None
        if wakeup_writer is not None:
            if self._owns_wakeup_fd and (current_fd := signal.set_wakeup_fd(-1)) != wakeup_writer.fileno():
                signal.set_wakeup_fd(current_fd)
            wakeup_writer.close()
        return previous_handlers

    def release(self) -> None:
        """Stop deferring, and raise the pending signal, if any, for its previous handler."""
        previous_handlers = self.uninstall()
        number, self.pending = self.pending, None
        if number is not None:
            _flush_output()
            signal.raise_signal(number)
            if previous_handlers.get(number) == signal.SIG_DFL:
                # The kernel applies no default action to a container's PID 1.
                raise SystemExit(128 + number)

    def deliver_pending(self) -> None:
        """Raise the pending signal. If its handler returns, continue to defer signals."""
        self.release()
        self.install()


def _get_deferrable_signals() -> list[int]:
    def get_numbers(names: tuple[str, ...]) -> list[int]:
        return [getattr(signal, name) for name in names if hasattr(signal, name)]

    # signal.getsignal does not show a handler that C code has installed, such as faulthandler.register's.
    get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    numbers = [each for each in get_numbers(_STOP_SIGNAL_NAMES) if signal.getsignal(each) not in (signal.SIG_IGN, None)]
    return numbers + [each for each in get_numbers(_SCHEDULER_SIGNAL_NAMES) if get_c_handler(each) is None]


def _flush_output() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError, RuntimeError):
            stream.flush()


def _uninstall_in_child() -> None:
    """A forked process must terminate on its own signals, and not write them to its parent's wakeup socket."""
    for signals in list(_INSTALLED):
        signals._uninstalled = threading.Event()
        signals.uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_uninstall_in_child)
