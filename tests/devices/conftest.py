import pytest
import torch

from tests.devices import simulated

# torch has room for one accelerator.
_DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else simulated.install()


@pytest.fixture(scope="session")
def device():
    return _DEVICE
