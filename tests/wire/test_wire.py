import os
import socket
import struct
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.errors import AuthenticationError, DeadlineError, PeerError, ProtocolError
from gradwire.wire import Connection, Limits, Listener, SharedMemory, connect, frames

SECRET = b"the secret"


@pytest.fixture(params=["unix", "tcp"])
def pair(request):
    with (
        Listener(SECRET) as listener,
        connect(listener.endpoint, SECRET, force_tcp=request.param == "tcp") as near,
        listener.accept(30) as far,
    ):
        assert near.is_local == far.is_local == (request.param == "unix")
        yield near, far


def test_frames_arrive_whole_and_in_order(pair):
    near, far = pair
    payloads = [np.arange(3_000_000, dtype=np.float32), b"", np.zeros((0, 3)), *[b"abc"] * 2000]
    sender = threading.Thread(target=lambda: [near.send({"n": n}, payloads) for n in range(3)])
    sender.start()
    for n in range(3):
        frame = far.receive(30)
        assert frame.header == {"n": n}
        assert [bytes(got) for got in frame.payloads] == [bytes(memoryview(sent)) for sent in payloads]
    sender.join()


def test_a_timeout_between_frames_leaves_the_connection_usable(pair):
    near, far = pair
    with pytest.raises(DeadlineError):
        far.receive(0.01)
    assert far.receive_nowait() is None
    near.send("later")
    assert far.receive(30).header == "later"


def test_frames_sent_before_closing_arrive_and_then_the_end(pair):
    near, far = pair
    near.send("last")
    near.close()
    assert far.receive(30).header == "last"
    with pytest.raises(PeerError):
        far.receive(30)


def test_an_oversized_frame_is_refused(pair):
    near, far = pair
    far.limits = Limits(payload_bytes=10)
    near.send(None, [bytes(11)])
    with pytest.raises(ProtocolError, match="over the limit"):
        far.receive(30)


def test_a_forked_child_does_not_keep_a_connection_open(pair):
    near, far = pair
    child = os.fork()
    if child == 0:
        os._exit(0 if near.fileno() == -1 else 1)
    assert os.waitpid(child, 0)[1] == 0
    near.send("still here")
    assert far.receive(30).header == "still here"


def test_wrong_secret_stale_generation_and_silence_stop_only_that_caller():
    with Listener(SECRET, generation=2) as listener, socket.create_connection(listener.endpoint[:2]):
        with pytest.raises(AuthenticationError):
            connect(listener.endpoint, b"another", generation=2)
        with pytest.raises(ProtocolError, match="generation 2"):
            connect(listener.endpoint, SECRET, generation=1)
        with connect(listener.endpoint, SECRET, generation=2) as near, listener.accept(30) as far:
            near.send(1)
            assert far.receive(30).header == 1


def test_shared_memory_travels_as_a_descriptor():
    with Listener(SECRET) as listener, connect(listener.endpoint, SECRET) as near, listener.accept(30) as far:
        mine = SharedMemory.create(4096, "test")
        near.send("segment", descriptors=[mine.descriptor])
        theirs = SharedMemory(far.receive(30).descriptors[0])
        mine.view[:2] = b"hi"
        assert theirs.view[:3] == b"hi\0"


plausible_frames = st.builds(
    lambda body, payloads, descriptors: struct.pack("<III", len(body), payloads, descriptors) + body,
    st.binary(max_size=60),
    st.integers(0, 2),
    st.integers(0, 1),
)


@given(st.lists(st.binary(max_size=40) | plausible_frames | st.just(frames.encode_head({"a": 1}))))
def test_any_bytes_give_frames_or_one_of_our_errors(chunks):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(b"".join(chunks))
    with Connection(ours, "fuzz", Limits(1000, 4, 1000)) as far, pytest.raises((ProtocolError, PeerError)):
        while True:
            assert sum(map(len, far.receive(30).payloads)) <= 1000


def test_shared_memory_works_in_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    memory = SharedMemory.create(8, "test")
    assert bytes(memory.view) == bytes(8) and not os.get_inheritable(memory.descriptor)
