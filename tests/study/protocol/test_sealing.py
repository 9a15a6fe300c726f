"""A sealed message opens only whole, and only where and when it was meant to."""

import math
import random
import secrets

import pytest
import torch

from pyrofed import MessageError
from pyrofed.io.records import encode
from pyrofed.study.protocol.payloads import pack, unpack
from pyrofed.study.protocol.sealing import Direction, Kind, Message, Seal

SEAL = Seal("ab" * 16, 2, bytes(range(32)))
MESSAGE = Message(Kind.ANSWER, 7, "cd" * 32, b"sums of many rows")


def reason(message, seal=SEAL, direction=Direction.REPLY, **limits):
    with pytest.raises(MessageError) as refusal:
        seal.decrypt(message, direction, **limits)
    assert refusal.value.reason in str(refusal.value)
    return refusal.value.reason


def test_a_message_comes_back_and_is_unreadable_on_the_way():
    message = SEAL.encrypt(MESSAGE)
    assert SEAL.decrypt(message, Direction.REPLY) == MESSAGE
    assert MESSAGE.payload not in message
    assert message[-40:] != SEAL.encrypt(MESSAGE)[-40:]


def test_no_bit_can_change():
    message = SEAL.encrypt(MESSAGE)
    for position in range(8 * len(message)):
        changed = bytearray(message)
        changed[position // 8] ^= 1 << position % 8
        reason(bytes(changed))


def test_every_shorter_message_is_truncated_and_a_longer_one_forged():
    message = SEAL.encrypt(MESSAGE)
    assert {reason(message[:length]) for length in range(len(message))} == {"truncated"}
    assert reason(message + b"\n") == "forged"


def test_each_refusal_has_its_name():
    message = SEAL.encrypt(MESSAGE)
    assert reason(message, Seal(SEAL.study, 2, secrets.token_bytes(32))) == "forged"
    assert reason(random.Random(0).randbytes(200)) == "forged"
    assert reason(message, Seal("ba" * 16, 2, SEAL.key)) == "misdirected"
    assert reason(message, Seal(SEAL.study, 3, SEAL.key)) == "misdirected"
    assert reason(message, direction=Direction.REQUEST) == "misdirected"
    assert reason(message, since=8) == "replayed"
    assert reason(message, most=len(MESSAGE.payload) - 1) == "oversized"


def test_an_overflow_travels_as_finite_numbers_and_comes_back():
    tree = {"losses": torch.tensor([1.5, math.inf, -math.inf, math.nan]), "rows": torch.tensor(3)}
    torch.testing.assert_close(unpack(pack(tree)), tree, equal_nan=True, rtol=0, atol=0)
    with pytest.raises(MessageError, match="non-finite"):
        unpack(pack(tree), overflows=False)


@pytest.mark.parametrize("value", [torch.tensor([0.0, math.nan]), math.inf])
def test_an_undeclared_overflow_is_refused(value):
    with pytest.raises(MessageError, match="non-finite"):
        unpack(encode((value, None)))


def test_a_damaged_payload_is_read_or_refused_but_never_crashes():
    payload, rng = pack({"a": torch.ones(2, 3), "b": (1, "text")}), random.Random(0)
    refused = 0
    for _ in range(500):
        damaged = bytearray(payload)
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            unpack(bytes(damaged[: rng.choice([None, rng.randrange(len(damaged))])]))
        except MessageError:
            refused += 1
    assert refused > 250
