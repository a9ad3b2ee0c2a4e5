import importlib
import sys
from itertools import permutations

import pytest
import torch
from torchrl.envs import VmasEnv, check_env_specs

import graphrl as gr
from graphrl.integrations.vmas import navigation


@pytest.mark.parametrize(
    ("radius", "k"), [(None, None), (0.9, None), (None, 2), (0.9, 2), (None, 0)]
)
def test_the_graph_equals_a_plain_loop_and_the_env_is_unchanged(radius, k):
    bare, inner = (VmasEnv("navigation", num_envs=3, n_agents=5, max_steps=2) for _ in range(2))
    env = inner.append_transform(gr.ProximityGraph(radius=radius, k=k))
    check_env_specs(env, return_contiguous=False)
    rollouts = []
    for own in (bare, env):
        own.set_seed(0)
        torch.manual_seed(0)
        rollouts.append(own.rollout(3, break_when_any_done=False))
    for key, value in rollouts[0].items(True, True):
        assert "info" in key or torch.equal(value, rollouts[1][key]), key
    assert rollouts[1]["agents", "is_init"][0, :, 0, 0].tolist() == [True, False, True]
    graphs = gr.GraphBatcher(env.observation_spec)(rollouts[1]).data.to_data_list()
    for graph, seen in zip(graphs, rollouts[0]["agents", "observation"].flatten(0, 1), strict=True):
        far = {
            (s, t): (seen[s, :2] - seen[t, :2]).norm().item() for s, t in permutations(range(5), 2)
        }
        expected = {
            (s, t)
            for (s, t), d in far.items()
            if d <= (radius or 9)
            and (k is None or sum(o < d for (_, u), o in far.items() if u == t) < k)
        }
        assert set(map(tuple, graph.edge_index.T.tolist())) == expected
        assert torch.equal(graph.x, seen)
        assert torch.equal(
            graph.edge_attr[:, :2], seen[graph.edge_index[0], :2] - seen[graph.edge_index[1], :2]
        )


def test_unlike_groups_become_node_types_and_train():
    def make_env(num_envs):
        return VmasEnv("simple_tag", num_envs=num_envs, max_steps=4).append_transform(
            gr.ProximityGraph((2, 3))
        )

    edges = make_env(2).reset()["graph", "adversary__near__agent", "edge_index"]
    assert edges.to_list()[1].tolist() == [[0, 1, 2], [0, 0, 0]]
    run = gr.train(
        make_env, gr.PPO(frames_per_batch=16, memory=True), frames=16, num_envs=2, validations=1
    )
    assert run.metrics["validation/length"] == [(16, 4)]


def test_a_policy_fits_more_agents():
    steps = navigation(7, num_envs=2).rollout(2, gr.GraphActor(navigation(3)))
    assert steps["agents", "action"].shape == (2, 2, 7, 2)


@pytest.mark.parametrize(
    ("package", "module", "extra"),
    [
        ("gymnasium", "integrations.gymnasium", "gymnasium"),
        ("pettingzoo", "integrations.pettingzoo", "pettingzoo"),
        ("mpe2", "integrations.mpe", "pettingzoo"),
        ("vmas", "integrations.vmas", "vmas"),
        ("sumolib", "integrations.traffic.env", "sumo"),
        ("flwr", "integrations.flower", "flower"),
        ("matplotlib", "plots", "plot"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(package, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"graphrl.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install '\.\[{extra}\]'"):
        importlib.import_module(f"graphrl.{module}")


def test_an_envs_own_slots_are_not_replaced():
    with pytest.raises(ValueError, match="would replace"):
        navigation().append_transform(gr.ProximityGraph()).reset()


def test_check_env_takes_a_factory_that_requires_num_envs():
    def make_env(num_envs):
        env = VmasEnv("navigation", num_envs=num_envs, max_steps=2, n_agents=2)
        return env.append_transform(gr.ProximityGraph(position=(0, 1), radius=0.6))

    assert gr.check_env(make_env, episodes=1) is None
