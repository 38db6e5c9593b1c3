import functools

import pytest

from paged_engine import PagedRig


@pytest.fixture
def make_rig(device):
    return functools.partial(PagedRig, device)
