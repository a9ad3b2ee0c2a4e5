"""These run in an environment of their own, as RLlib pins an older Gymnasium."""

import dataclasses
from unittest.mock import patch

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.tune import register_env

import graphrl as gr
from examples import rllib_ring
from graphrl.integrations.rllib import GraphRLModule
from graphrl.training.ray import running_ray
from tests import puzzles
from tests.formats.envs import EveryPart, Fleet
from tests.support import Drift, randomize

LIMITS = {"max_nodes": 9, "max_edges": 40}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True, scope="module")
def _ray(tmp_path_factory):
    logs = str(tmp_path_factory.mktemp("logs"))
    with patch("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", logs), running_ray(1):
        yield


class NoEdges(rllib_ring.Ring):
    def observe(self):
        seen = super().observe()
        return dataclasses.replace(seen, graph=seen.graph | {"edge_index": []})


def test_the_ring_is_learned():
    assert rllib_ring.main() > 0.9


def test_without_its_edges_it_stays_at_chance():
    assert rllib_ring.main(NoEdges) == pytest.approx(0.5, abs=0.08)


def batch_of(observations):
    names = observations[0]
    return {"obs": {n: torch.from_numpy(np.stack([own[n] for own in observations])) for n in names}}


@pytest.mark.filterwarnings("error:An illegal action")
@pytest.mark.parametrize("env", [puzzles.PickNode, puzzles.Aim])
def test_a_single_agent_trains_with_legal_actions_and_its_module_loads(env, tmp_path):
    register_env("own", lambda _: gr.to_gymnasium(env(), **LIMITS))
    network = {"env": env, "encoder": {"hidden": 8, "depth": 1}}
    config = (
        PPOConfig().environment("own", disable_env_checking=True).env_runners(num_env_runners=0)
    )
    config.rl_module(rl_module_spec=RLModuleSpec(GraphRLModule, model_config=network))
    config.training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
    algorithm = config.build_algo()
    assert np.isfinite(algorithm.train()["learners"]["default_policy"]["total_loss"])
    algorithm.get_module().save_to_path(tmp_path / "module")
    seen = batch_of([gr.to_gymnasium(env(), **LIMITS).reset(seed=0)[0]])
    loaded = RLModule.from_checkpoint(tmp_path / "module").forward_inference(seen)
    torch.testing.assert_close(loaded, algorithm.get_module().forward_inference(seen))
    algorithm.stop()


def config_for(config):
    view = gr.to_gymnasium(puzzles.PickNode(), replace_illegal=False, **LIMITS)
    register_env("own", lambda _: view)
    network = {"env": puzzles.PickNode, "encoder": {"hidden": 8, "depth": 1}}
    config.environment("own", disable_env_checking=True).env_runners(num_env_runners=0)
    return config.rl_module(rl_module_spec=RLModuleSpec(GraphRLModule, model_config=network))


def test_appo_trains_against_a_target_that_obeys_the_mask():
    config = config_for(APPOConfig()).learners(num_learners=0).reporting(min_time_s_per_iteration=0)
    config.env_runners(rollout_fragment_length=8).training(train_batch_size_per_learner=8)
    algorithm = config.build_algo()
    module = algorithm.learner_group._learner.module["default_policy"]
    before = [weight.detach().clone() for weight in module.network.parameters()]
    for _ in range(200):  # it learns on a thread of its own
        algorithm.train()
        if has_learned := not all(map(torch.equal, before, module.network.parameters())):
            break
    algorithm.stop()
    assert has_learned
    seen = batch_of([gr.to_gymnasium(puzzles.PickNode(), **LIMITS).reset(seed=0)[0]])
    (logits,) = module.forward_target(seen).values()
    assert torch.equal(logits > -1e8, seen["obs"]["action_mask"].bool())


def test_dqn_is_refused_with_the_algorithms_that_train():
    with pytest.raises(ValueError, match="trains with PPO, APPO and IMPALA"):
        config_for(DQNConfig()).build_algo()


def module_for(env, view, *agent, **config):
    spaces = [own(*agent) if agent else own for own in (view.observation_space, view.action_space)]
    return GraphRLModule(
        observation_space=spaces[0], action_space=spaces[1], model_config={"env": env, **config}
    )


def test_each_agent_gets_its_own_legal_edges_in_any_order_of_the_batch():
    view = gr.to_pettingzoo(Fleet(), **LIMITS)
    seen = list(view.reset(seed=0)[0].values())
    module = randomize(module_for(Fleet, view, view.agents[0]))
    logits = module.forward_inference(batch_of(seen))["action_dist_inputs"]
    assert (logits > -1e8).tolist() == [own["action_mask"].astype(bool).tolist() for own in seen]
    flipped = module.forward_inference(batch_of(seen[::-1]))["action_dist_inputs"]
    torch.testing.assert_close(flipped.flip(0), logits)


def test_each_of_several_groups_gets_a_module_for_its_own_action():
    view = gr.to_pettingzoo(puzzles.Doors(), **LIMITS)
    seen, _ = view.reset(seed=0)

    def outputs(agent, group):
        module = module_for(puzzles.Doors, view, agent, group=group)
        return module.forward_inference(batch_of([seen[agent]]))["action_dist_inputs"]

    assert (outputs("a", "scouts") > -1e8).sum() == 3  # a scout sees three rooms
    assert outputs("pilots_0", "pilots").shape == (1, 4)  # two means and two deviations
    with pytest.raises(ValueError, match="observations must be those"):
        outputs("a", "pilots")


def test_an_action_of_several_parts_is_refused():
    with pytest.raises(ValueError, match="takes one selection"):
        module_for(EveryPart, gr.to_gymnasium(EveryPart(), **LIMITS))


def test_a_misspelt_key_is_refused():
    view = gr.to_gymnasium(puzzles.Aim(), **LIMITS)
    spaces = {"observation_space": view.observation_space, "action_space": view.action_space}
    with pytest.raises(ValueError, match="encodr"):
        GraphRLModule(**spaces, model_config={"env": puzzles.Aim, "encodr": {}})


def test_a_graph_space_that_this_gymnasium_lacks_is_named():
    with pytest.raises(ValueError, match=r"needs Gymnasium 1\.4"):
        gr.to_gymnasium(Drift(), max_options=9)
