import sys

import pytest


@pytest.fixture
def eager_threads():
    """Makes threads switch often enough to expose a missing lock."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
