import pytest
from servers import s3_server, sftp_server


@pytest.fixture
def sftp(tmp_path):
    with sftp_server(tmp_path) as server:
        yield server


@pytest.fixture
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def impatient(monkeypatch):
    """A server may be silent for a second."""
    for name in ("LEAST_PATIENCE", "MOST_PATIENCE"):
        monkeypatch.setattr(f"pyrofed.study.protocol.transport.{name}", 1.0)
