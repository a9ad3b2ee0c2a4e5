"""What one thread does with a policy is not seen by another."""

import threading

import pytest
import torch
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch_geometric.data import Data

import graphrl as gr
from tests.support import Drift


def in_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


class Watched(TensorDictModuleBase):
    """A user's policy, which notes its modes as it sees them and as another thread does."""

    def __init__(self, actor):
        super().__init__()
        self.actor, self.dropout, self.calls = actor, torch.nn.Dropout(), 0
        self.in_keys, self.out_keys = actor.in_keys, actor.out_keys
        self.outside = lambda: (interaction_type(), self.training, self.dropout.training)

    def forward(self, step):
        self.calls += 1
        self.inside = interaction_type(), self.training, self.dropout.training
        self.seen_outside = in_another_thread(self.outside)
        return self.actor(step)


@pytest.mark.parametrize("greedy", [True, False])
def test_a_controller_sets_no_mode_for_other_threads(greedy):
    env = Drift()
    policy, graph = Watched(gr.GraphActor(env)), env.reset()["graph"].to_dict()
    control = gr.Controller(policy, greedy=greedy)
    for _ in range(2):
        control(graph)
    mode = InteractionType.DETERMINISTIC if greedy else InteractionType.RANDOM
    assert policy.inside == (mode, False, False)
    assert policy.seen_outside == (None, True, True)
    assert policy.calls == 2


def test_a_large_graph_is_encoded_after_the_main_thread_has_returned(monkeypatch):
    encoder = gr.GraphEncoder(gr.GraphSpec({"x": 1}), hidden=8, depth=1)
    data = Data(x=torch.randn(9, 1), edge_index=torch.randint(9, (2, 30)))
    expected = encoder(data)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    monkeypatch.setattr("graphrl.policy.gnn.messages._WORK_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(encoder(data), expected)
