import gc
import multiprocessing
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, suppress_health_check=HealthCheck
)
settings.load_profile("quick")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
# Workers and learners start from one process that has made the imports. As with spawn, which a few
# tests ask for, they inherit nothing from the test.
multiprocessing.set_start_method("forkserver", force=True)
multiprocessing.set_forkserver_preload(["graphrl.training.train", "torch._dynamo", "tests.faulty"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


# These start other programs or train for long. They go first, so that no core waits at the end.
SLOWEST = ["test_flower", "test_learners", "test_ray", "test_examples", "test_docs", "test_cli"]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks all that torch and the tests have imported
    gc.set_threshold(20_000)
