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
        with pytest.raises(ValueError, match=r"(?s)one finite number.*checks=True"):
            train(checks=False, **options)


@pytest.mark.parametrize("change", [lambda batch: batch.flip(0), lambda batch: batch * 10**6])
def test_the_instance_of_each_node_is_still_checked(change):
    class Faulty(VertexCover):
        def observe(self):
            seen = super().observe()
            seen.graph["batch"] = change(seen.graph["batch"])
            return seen

    with pytest.raises(ValueError, match="must be sorted and within"):
        gr.vectorize(Faulty, 2, checks=False).reset()
