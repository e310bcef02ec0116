import os
from multiprocessing import Pipe

import pytest

from sb3_safe.envs.channel import Channel


@pytest.mark.parametrize("write_size", [3, 10, 99])
def test_messages_arrive_intact_and_in_order_after_partial_writes(write_size, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda descriptor, parts: os.write(descriptor, b"".join(parts)[:write_size]))
    sender, receiver = (Channel(end, use_descriptor=True) for end in Pipe())
    for message in (b"first", b"second"):
        sender.send(message)
    assert [receiver.receive(0) for _ in range(3)] == [b"first", b"second", None]
    sender.close()
    with pytest.raises(EOFError):
        receiver.receive()
    with pytest.raises(OSError, match="closed"):
        sender.send(b"late")
