import pytest

from pyrofed.disclosure import precision


@pytest.fixture
def unrounded_losses(monkeypatch):
    """Clients round their losses to about 0.003 nats, which would hide any smaller error."""
    monkeypatch.setattr(precision, "TOTAL_STEP", 2.0**-36)
    monkeypatch.setattr(precision, "FINEST_STEP", 2.0**-36)
