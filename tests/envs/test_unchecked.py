"""``checks=False``."""

import pytest
import torch

import graphrl as gr
from graphrl.tasks import JobShop, MaxCut, Routing, Swarm, VertexCover
from tests.faulty import train
from tests.support import Churn, as_lists, starting_workers_by


@pytest.mark.parametrize("make_env", [JobShop, MaxCut, Routing, Swarm, VertexCover, Churn])
def test_a_sound_env_gives_the_same_rollout(make_env):
    def rollout(checks):
        env = gr.vectorize(make_env, 2, checks=checks)
        torch.manual_seed(0)
        env.set_seed(0)
        return as_lists(env.rollout(25, break_when_any_done=False))

    assert rollout(False) == rollout(True)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("workers", [0, 1])
def test_training_leaves_the_checks_out_where_it_collects(workers):
    options = {"fault": "nan", "workers": workers, "normalize": False}
    with starting_workers_by("fork"):
        with pytest.raises(ValueError, match="expected finite values"):
            train(**options)
        with pytest.raises(FloatingPointError, match="before the weights changed"):
            train(checks=False, **options)
