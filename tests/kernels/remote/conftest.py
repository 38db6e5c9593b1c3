import functools

import pytest
import torch

from twins import Twins


@pytest.fixture
def make_twins(client, device):
    torch.manual_seed(0)
    return functools.partial(Twins, client, device)
