import multiprocessing
import signal
import socket
import threading
import time

import pytest

from sb3_safe.checkpoint.signals import DeferredSignals


@pytest.fixture
def signals(monkeypatch):
    monkeypatch.setattr("sb3_safe.checkpoint.signals._EMERGENCY_SAVE_DELAY_SECONDS", 0.01)
    signals = DeferredSignals(lambda is_final: signals.saves.append((is_final, threading.current_thread())))
    signals.saves = []
    yield signals
    signals.uninstall()


def wait_for_interrupt(number=signal.SIGINT):
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(number)
        for _ in range(3000):
            time.sleep(0.01)


def test_sigbreak_saves_without_pthread_kill(signals, monkeypatch):
    monkeypatch.delattr("signal.pthread_kill")
    monkeypatch.setattr("signal.SIGBREAK", signal.SIGUSR1, raising=False)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    signals.install()
    wait_for_interrupt(signal.SIGBREAK)
    signal.signal(signal.SIGUSR1, previous)
    ((is_final, thread),) = signals.saves
    assert is_final and thread is not threading.main_thread()


def test_event_loop_keeps_its_wakeup_socket(signals):
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        signals.install()
        wait_for_interrupt()
        assert signal.set_wakeup_fd(-1) == writer.fileno()
        assert reader.recv(1) == bytes([signal.SIGINT]) and len(signals.saves) == 1


def test_handler_installed_meanwhile_is_kept(signals):
    signals.install()
    signal.signal(signal.SIGTERM, handler := lambda *_: None)
    signals.release()
    assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is handler and signal.set_wakeup_fd(-1) == -1


def test_forked_child_terminates_without_signaling_its_parent(signals):
    signals.install()
    child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
    child.start()
    child.join()
    time.sleep(0.2)
    assert child.exitcode == -signal.SIGTERM and not signals.saves and signals.pending is None
