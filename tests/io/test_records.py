"""A record's name in an encoding stands for one class."""

import json
from pathlib import Path

import pytest
import torch

import pyrofed
from pyrofed import baselines, public
from pyrofed.io.records import decode, encodable, encode, flatten, record, stored_fields, unflatten
from pyrofed.methods.catalogue import METHODS
from pyrofed.methods.correction.requests import Draws
from pyrofed.methods.stages import Method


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
        encodable("Draws")(type("Draws", (), {"__module__": "pyrofed.other"}))


def test_the_catalogue_has_every_public_method():
    offered = [*vars(public).values(), *vars(baselines).values()]
    assert set(METHODS) == {k for k in offered if isinstance(k, type) and issubclass(k, Method)}


@record("Old", renamed={"size": "n"}, added=["unit"], dropped=["colour"])
class New:
    size: int
    unit: str = "cm"


def test_a_record_keeps_its_format_when_its_fields_change():
    assert flatten(New(3))[0] == '{"user.Old":{"n":3}}'
    assert unflatten('{"user.Old":{"n":3,"colour":"red"}}', {}) == New(3)
    assert decode(encode(New(3, "m"))) == New(3, "m")


def test_every_record_that_a_release_stored_can_still_be_read():
    released = json.loads((Path(__file__).parents[1] / "data/records-v1.json").read_text())
    known = stored_fields()
    unreadable = {
        name: sorted(set(fields) - set(known.get(name, ())))
        for name, fields in released.items()
        if name not in known or not set(fields) <= set(known[name])
    }
    assert not unreadable
