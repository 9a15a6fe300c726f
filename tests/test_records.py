"""A record's name in an encoding stands for one class."""

import pytest
import torch

import pyrofed
from pyrofed import baselines, public
from pyrofed.io.records import decode, encodable, encode
from pyrofed.methods.catalogue import METHODS
from pyrofed.methods.correction.importance import Draws
from pyrofed.methods.protocol import Method


@pytest.mark.parametrize("name", ["TopK", "Draws", "tensor"])
def test_a_users_compressor_takes_no_name_from_pyrofed(name):
    own = type(name, (pyrofed.Compressor,), {})
    found = decode(encode((own(), pyrofed.TopK(0.5), torch.ones(1))))
    assert list(map(type, found)) == [own, pyrofed.TopK, torch.Tensor]


def test_a_compressor_can_still_be_encoded_once_its_class_is_defined_again():
    old, new = (type("Mine", (pyrofed.Compressor,), {}) for _ in range(2))
    assert encode(old()) == encode(new())


def test_two_of_pyrofeds_own_records_cannot_share_a_name():
    with pytest.raises(TypeError, match=Draws.__module__):
        encodable(type("Draws", (), {"__module__": "pyrofed.other"}))


def test_the_catalogue_has_every_public_method():
    offered = [*vars(public).values(), *vars(baselines).values()]
    assert set(METHODS) == {k for k in offered if isinstance(k, type) and isinstance(k, Method)}
