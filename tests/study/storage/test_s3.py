"""Buckets with few permissions, and credentials that expire."""

import logging

import pytest
from transport_tools import fetch, sides

import pyrofed
from pyrofed.study.protocol.transport import Polling


def test_a_study_needs_no_permission_to_list(s3, caplog):
    s3.may_list = False
    coordinator, site = sides(s3.address)
    with caplog.at_level(logging.INFO, "pyrofed"):
        assert fetch(site) is None and fetch(site) is None
    assert caplog.text.count("s3:ListBucket") == 1
    coordinator.send(1, b"hello")
    assert fetch(site) == b"hello"


def test_a_lack_of_permission_to_read_is_not_taken_for_an_empty_folder(s3):
    s3.may_read = False
    with pytest.raises(pyrofed.StudyError, match=r"AccessDenied.*s3:GetObject"):
        sides(s3.address)[0].send(1, b"hello")


def test_an_expired_token_ends_the_wait_under_its_name(s3):
    site = sides(s3.address)[1]
    polling = Polling(site)
    with pytest.raises(pyrofed.StudyError, match=r"ExpiredToken.*Renew them"):
        for _ in polling.looks(3):
            with polling.through_outages():
                fetch(site)
            s3.expired_token = "first"


def test_credentials_that_were_renewed_meanwhile_are_taken_up(s3, monkeypatch):
    coordinator, site = sides(s3.address)
    coordinator.send(1, b"hello")
    fetch(site)
    s3.expired_token = "first"
    monkeypatch.setenv("AWS_SESSION_TOKEN", "second")
    assert fetch(site) == b"hello"


def test_a_mistyped_bucket_is_named_and_a_prefix_is_optional(s3):
    with pytest.raises(pyrofed.StudyError, match=r"s3://studie/trial .NoSuchBucket"):
        fetch(sides("s3://studie/trial")[1])
    sides("s3://studies")[0].send(1, b"hello")
    assert fetch(sides("s3://studies/")[1]) == b"hello"
