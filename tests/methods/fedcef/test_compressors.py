"""Compressors contract, their codes round-trip, and malformed messages are refused."""

import contextlib
import math
import struct
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sparse_tools import Regression, watched
from torch.testing import assert_close

from pyrofed import (
    Box,
    Compressor,
    FedCEF,
    GroupLasso,
    NoCompression,
    Quantise,
    RandomK,
    SettingsError,
    Sign,
    TopK,
)
from pyrofed.federation.clients import Envelope
from pyrofed.io.records import decode, encode, flatten, same_form, tensors_in, unflatten
from pyrofed.methods.fedcef import wire


class Unbiased(Compressor):
    """Keeps a share at random and scales it up, which on its own would not contract."""

    def __init__(self, share):
        self.share = share

    def compress(self, vector, seed):
        draws = torch.rand(len(vector), generator=torch.Generator().manual_seed(seed))
        return vector * (draws < self.share) / self.share


@dataclass(frozen=True)
class Largest(Compressor):
    count: int

    def compress(self, vector, seed):
        return vector * (vector.abs() >= vector.abs().topk(self.count).values[-1])


def vectors(count=25):
    """Of many lengths and scales, light-tailed, heavy-tailed and mostly zero."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        dim = int(rng.choice([1, 2, 7, 255, 256, 257, 1000, 5000]))
        values = rng.standard_t([30, 1.5][seed % 2], dim) * 10 ** rng.uniform(-12, 12)
        values[1:] *= rng.random(dim - 1) < [1, 1, 0.05][seed % 3]
        yield torch.from_numpy(values).to([torch.float64, torch.float32][seed % 4 == 0])


#: Each with the δ that it guarantees for a vector, and whether only on average.
CONTRACTIONS = [
    (NoCompression(), lambda v: 1, False),
    (TopK(0.01), lambda v: math.ceil(len(v) / 100) / len(v), False),
    (TopK(1.0), lambda v: 1, False),
    (Sign(), lambda v: float(v.norm(1) ** 2 / (len(v) * v.norm() ** 2)), False),
    (RandomK(0.25), lambda v: 0.25, True),
    (Unbiased(0.25), lambda v: 0.25, True),
    # Rounding to levels h apart has a variance of at most h² / 4 in each entry.
    (Quantise(2), lambda v: float(1 / (1 + len(v) * (v.abs().max() / v.norm()) ** 2 / 4)), True),
    (
        Quantise(8),
        lambda v: float(1 / (1 + len(v) * (v.abs().max() / v.norm() / 127) ** 2 / 4)),
        True,
    ),
]


@pytest.mark.parametrize("compressor, share, is_random", CONTRACTIONS, ids=lambda x: repr(x)[:20])
def test_each_compressor_contracts(compressor, share, is_random):
    for vector in vectors():
        seeds, exact = range(40 if is_random else 1), vector.double()
        left = (
            torch.stack([(compressor(vector, s) - exact).norm() / exact.norm() for s in seeds]) ** 2
        )
        assert left.max() <= 1 + 1e-6
        # Four standard errors of the mean, and float32's rounding.
        slack = 4 * left.std() / len(seeds) ** 0.5 if is_random else 0
        assert left.mean() <= 1 - share(exact) + slack + 1e-6


@pytest.mark.parametrize("compressor", [entry[0] for entry in CONTRACTIONS], ids=repr)
def test_zero_stays_zero_and_a_seed_fixes_the_message(compressor):
    assert not compressor(torch.zeros(300)).any()
    vector = torch.arange(300.0).sin()
    assert compressor.encode(vector, 5) == compressor.encode(vector, 5)


def test_top_k_keeps_the_largest_entries_and_at_least_one():
    vector = torch.tensor([1.0, -5.0, 3.0, 0.5])
    assert TopK(0.5)(vector).tolist() == [0, -5, 3, 0]
    assert TopK(0.01)(vector).tolist() == [0, -5, 0, 0]


def test_messages_have_the_lengths_that_their_codes_promise():
    vector = torch.arange(1.0, 100_001).sin()
    compressors = NoCompression(), TopK(1.0), TopK(0.01), Sign(), Quantise(3)
    lengths = [len(compressor.encode(vector, 0)) for compressor in compressors]
    assert lengths == [400_000, 400_004, 4 + 1000 * 5 + (1000 + 390 + 7) // 8, 12_508, 37_508]


def test_each_encoding_round_trips():
    for seed, vector in enumerate(vectors()):
        dim, dtype, exact = len(vector), vector.dtype, vector.double()
        for pack in (wire.pack_vector, wire.pack_dense):
            assert torch.equal(wire.unpack_vector(pack(vector), dim, dtype), vector)
        assert len(wire.pack_vector(vector)) <= len(wire.pack_dense(vector))
        bits = 1 + seed % 8
        codes = np.random.default_rng(seed).integers(2**bits, size=dim)
        assert (wire.unpack_codes(wire.pack_codes(codes, bits), dim, bits) == codes).all()
        # Half a step of each of the two lossy codes.
        found = wire.unpack_magnitudes(wire.pack_magnitudes(exact.abs()), dim)
        assert_close(found, exact.abs(), rtol=2**0.25 - 1, atol=0)
        found = wire.unpack_fixed(wire.pack_fixed(exact), dim)
        assert_close(found, exact, rtol=0, atol=float(exact.abs().max()) / 65_533)


@pytest.mark.parametrize(
    "message",
    [
        b"",
        struct.pack("<I", 2**32 - 1),
        wire.pack_index(np.array([3, 3]), 10) + bytes(8),
        wire.pack_index(np.array([4, 2]), 10) + bytes(8),
        wire.pack_index(np.array([10]), 10) + bytes(4),
        wire.pack_index(np.array([1]), 10) + bytes(5),
        wire.pack_index(np.array([1]), 10) + struct.pack("<f", math.nan),
        wire.pack_dense(torch.full((10,), math.inf)),
    ],
)
def test_a_malformed_vector_is_refused(message):
    with pytest.raises(ValueError, match="malformed"):
        wire.unpack_vector(message, 10, torch.float32)


@pytest.mark.parametrize(
    "method", [FedCEF(TopK(0.1)), FedCEF(Sign(), local_steps=1), FedCEF(Quantise(3), lr=0.01)]
)
def test_a_damaged_reply_is_refused_or_has_the_right_form(method):
    problem, rng = Regression(), np.random.default_rng(0)
    for run in watched(problem.model, problem.clients, method, rounds=3):
        request, number = run.state.rounds.request, len(run.history)
        state = run.clients.states[str(number - 1 - run.state.rounds.undo)]
        message = request.answer(run.clients.party, state)[1][0]
        for wrong in (message[:-1], message + b"\0", torch.zeros(3), None):
            with pytest.raises(ValueError):
                request.expand(method, wrong)
        for _ in range(100):
            damaged = np.frombuffer(message, np.uint8).copy()
            damaged[rng.integers(len(damaged), size=3)] = rng.choice([0, 127, 240, 255], 3)
            with contextlib.suppress(ValueError):
                reply = request.expand(method, damaged.tobytes())
                assert same_form(reply, request.reply_form(run.server))
                assert all(tensor.isfinite().all() for tensor in tensors_in(reply))


def test_trees_with_bytes_round_trip_and_carry_little_framing():
    slim = Envelope(12, 11, (), (b"ab\n", {"empty": b""}, 0.5))
    assert decode(encode(slim)) == slim and len(encode(slim)) < 90
    assert decode(encode(b"\x03x")) == b"\x03x" and len(encode(b"abc")) == 4
    mixed = decode(encode((b"abc", b"", torch.ones(2))))
    assert mixed[:2] == (b"abc", b"") and mixed[2].tolist() == [1, 1]


@pytest.mark.parametrize("compressor", [TopK(0.2), Sign(), Unbiased(0.5), Largest(3)], ids=repr)
def test_settings_can_be_sent_to_a_site(compressor):
    penalties = {"a": [GroupLasso(torch.ones(2), np.array([0, 0, 1]))], "b*": Box(lower=0)}
    method = FedCEF(compressor, penalties=penalties)
    outline, tensors = flatten(method)
    assert "Infinity" not in outline
    assert repr(unflatten(outline, tensors)) == repr(method)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TopK(0),
        lambda: TopK(5),
        lambda: Quantise(1),
        lambda: FedCEF(TopK),
        lambda: FedCEF(lambda vector: vector),
        lambda: FedCEF(Compressor()),
        lambda: FedCEF(batch_size=0),
        lambda: FedCEF(batch_size="some"),
        lambda: FedCEF(momentum=2),
        lambda: FedCEF(server_lr=1.0),
        lambda: FedCEF(downlink="sparse"),
        lambda: FedCEF(penalties=GroupLasso(1.0)),
        lambda: GroupLasso(-1.0),
        lambda: GroupLasso(1.0, [0.5]),
        lambda: Box("low"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(SettingsError):
        make()


def test_a_subclass_of_ours_keeps_its_own_arguments_when_encoded():
    class Floored(TopK):
        def __init__(self, fraction, floor=1):
            super().__init__(fraction)
            self.floor = floor

    again = decode(encode(Floored(0.1, floor=7)))
    assert (again.fraction, again.floor) == (0.1, 7)
