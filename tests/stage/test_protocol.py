"""The envelope, through a real pipe."""

import os
import random
import threading
import tracemalloc

import numpy as np
import pytest
import torch

from potluck.core.timing import StageTiming
from potluck.process.child import open_inbox, write_message
from potluck.scheduler.protocol import Batch, Copy, Trim
from potluck.stage import protocol
from potluck.stage.protocol import Destination, narrow, widen


@pytest.fixture
def pipe():
    """An outbox whose envelopes arrive at an inbox, and a function that takes the next one."""
    reading, writing = os.pipe()
    left = threading.Event()
    with os.fdopen(reading, "rb", buffering=0) as source:
        inbox = open_inbox(source, left.set)
        with os.fdopen(writing, "wb") as sink:

            def write(*parts):  # A large envelope doesn't fit in the pipe.
                threading.Thread(target=write_message, args=(sink, *parts)).start()

            yield protocol.Outbox(write), lambda: inbox.get()[1]
        assert left.wait(10)


def any_tensor(rng, sizes=(0, 1, 3, 7, 64)):
    shape = [rng.choice(sizes) for _ in range(rng.randint(0, 3))]
    values = np.random.default_rng(rng.getrandbits(32)).standard_normal(shape, np.float32)
    tensor = np.asarray(narrow(values, rng.choice(["f32", "bf16"])))
    return tensor.T if rng.random() < 0.2 else tensor


@pytest.mark.parametrize("seed", range(5))
def test_any_batch_arrives_whole_with_its_tensors_aligned_and_in_place(pipe, seed):
    (outbox, receive), rng = pipe, random.Random(seed)
    for _ in range(40):
        rows = [rng.getrandbits(rng.choice([3, 17])) for _ in range(rng.randint(0, 40))]
        edits = rng.sample([Trim(1, 300), Copy(0, 2, 9)], rng.randint(0, 2))
        batch = Batch(rng.getrandbits(20), edits, rows, rows, rows, rows[:3])
        timings = tuple(StageTiming(rng.random(), rng.random()) for _ in range(rng.randint(0, 4)))
        tensors = [any_tensor(rng) for _ in range(rng.randint(0, 4))]
        outbox.placement, position = rng.randbytes(rng.randint(0, 8)).hex(), rng.randrange(300)
        outbox.write(*protocol.pack_forward(outbox.placement, position, batch, timings, tensors))

        envelope = receive()
        to = protocol.read_destination(envelope)
        assert to == Destination(protocol.TO_STAGE, outbox.placement, position)
        forward = protocol.read_message(envelope, protocol.STAGE_INPUTS)
        assert (forward.batch, forward.timings) == (batch, timings)
        for sent, got in zip(
            tensors, protocol.read_tensors(envelope, forward.tensors), strict=True
        ):
            assert got.dtype == sent.dtype and np.array_equal(got, sent)
            if got.size:
                assert got.ctypes.data % 16 == 0
                assert np.shares_memory(got, np.frombuffer(envelope, np.uint8))


@pytest.mark.parametrize("seed", range(10))
def test_an_envelope_truncated_at_any_byte_is_refused(seed):
    rng, parts = random.Random(seed), []
    rows = [rng.getrandbits(17) for _ in range(rng.randint(0, 8))]
    tensors = [any_tensor(rng, sizes=[0, 1, 3, 7]) for _ in range(rng.randint(0, 3))]
    outbox = protocol.Outbox(lambda *written: parts.extend(written))
    outbox.write(
        *protocol.pack_forward(
            outbox.placement, 1, Batch(seed, [Trim(0, 5)], rows, rows, rows, []), (), tensors
        )
    )
    whole = b"".join(parts)

    def read(envelope):
        forward = protocol.read_message(envelope, protocol.STAGE_INPUTS)
        return protocol.read_tensors(envelope, forward.tensors)

    assert len(read(whole)) == len(tensors)
    for length in range(len(whole)):
        with pytest.raises(ValueError, match=f"truncated: it has {length} of"):
            read(whole[:length])
    for length in range(len(parts[0])):
        with pytest.raises(ValueError, match="truncated"):
            protocol.read_destination(whole[:length])


def test_a_hop_allocates_only_the_bytes_that_it_receives(pipe):
    outbox, receive = pipe
    hidden = np.ones((256, 8192), np.float32)
    tracemalloc.start()
    try:
        outbox.write(
            *protocol.pack_forward(
                outbox.placement, 1, Batch(0, [], [], [], [], []), (), [narrow(hidden, "f32")]
            )
        )
        envelope = receive()
        forward = protocol.read_message(envelope, protocol.STAGE_INPUTS)
        received = widen(*protocol.read_tensors(envelope, forward.tensors))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(received, hidden)
    assert hidden.nbytes < peak_bytes < 1.05 * hidden.nbytes


def test_a_response_has_the_same_header(pipe):
    outbox, receive = pipe
    outbox.placement, client = "0123456789ab", "0123456789abcdef"
    outbox.to_client(client, token := protocol.TokenOutput("r", 3, 17, b"\0\xff", False, None))
    envelope = receive()
    to = protocol.read_destination(envelope)
    assert to == Destination(protocol.TO_CLIENT, outbox.placement, client=client)
    assert protocol.read_message(envelope, protocol.RESPONSES) == token


def test_an_id_is_never_cut_to_fit_the_header():
    with pytest.raises(ValueError, match="more than 16 bytes"):
        protocol.to_stage("p" * 17, 0, protocol.StopRequest("r"))


def test_bf16_activations_round_as_torch_does():
    rows = (np.random.default_rng(0).normal(size=4096) * 1e5).astype(np.float32)
    expected = torch.from_numpy(rows).bfloat16().float().numpy()
    assert np.array_equal(widen(narrow(rows, "bf16")), expected)
    assert np.array_equal(widen(narrow(rows, "f32")), rows)
