import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch_geometric.nn import GCN

import graphrl as gr
from graphrl.integrations.sb3 import GraphExtractor
from graphrl.tasks import JobShop, VertexCover
from tests import puzzles
from tests.formats.envs import Everything
from tests.support import randomize
from tests.training.test_normalize import Waiting

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def model_for(env, algorithm=PPO, encoder=None, **settings):
    extractor = {"env": env, "encoder": encoder or {"hidden": 16, "depth": 1}}
    policy = {"features_extractor_class": GraphExtractor, "features_extractor_kwargs": extractor}
    policy |= {"net_arch": [], "ortho_init": False}
    view = gr.to_gymnasium(env(), max_nodes=12, max_edges=100)
    return algorithm("MultiInputPolicy", view, policy_kwargs=policy, seed=0, **settings)


def test_its_ppo_learns_to_pick_a_node_and_the_model_loads(tmp_path):
    model = model_for(puzzles.PickNode, n_steps=128, n_epochs=4, learning_rate=0.01)
    torch.nn.init.eye_(model.policy.action_net.weight)
    torch.nn.init.zeros_(model.policy.action_net.bias)
    model.policy.action_net.requires_grad_(False)
    model.learn(768).save(tmp_path / "model")
    assert evaluate_policy(PPO.load(tmp_path / "model"), model.get_env(), 50)[0] > 0.9


@pytest.mark.filterwarnings("error:An illegal action")
@pytest.mark.parametrize(
    ("env", "encoder"),
    [(lambda: JobShop(3, 3), None), (lambda: VertexCover(8), lambda spec: GCN(-1, 8, 2))],
)
def test_maskable_ppo_trains_our_encoder_or_the_users(env, encoder):
    model = model_for(env, MaskablePPO, encoder, n_steps=16, batch_size=16, n_epochs=2)
    weight = next(model.policy.features_extractor.network.policy.trunk.encoder.parameters())
    before = weight.detach().clone()
    model.learn(16)
    assert not torch.equal(weight, before)


def test_the_features_are_graphrls_own_whatever_the_padding_holds():
    view, env = gr.to_gymnasium(Everything(), max_nodes=7, max_edges=15), Everything()
    check_env(view)
    extractor = randomize(GraphExtractor(view.observation_space, env))
    observed = [view.reset(seed=seed)[0] for seed in range(3)]
    batch = {n: torch.tensor(np.stack([own[n] for own in observed])).float() for n in observed[0]}
    for name in ("x", "kind", "link"):
        batch[name][batch["masks/node"] == 0] = batch[f"edge_{name}"][batch["masks/edge"] == 0] = 77
    batch["edge_index"].transpose(1, 2)[batch["masks/edge"] == 0] = 1
    actor = gr.GraphActor(env)
    actor.network = extractor.network.policy
    for seed, features in enumerate(extractor(batch)):
        env.set_seed(seed)
        logits = actor.get_dist(env.reset()).logits
        torch.testing.assert_close(
            features[: len(logits)].log_softmax(0), logits, atol=1e-4, rtol=0
        )
        assert not features[len(logits) : 7].any()


def test_the_features_are_the_same_in_any_units_and_mode_and_a_copy_keeps_the_scaling():
    def built(env):
        view = gr.to_gymnasium(env, max_nodes=12, max_edges=100)
        torch.manual_seed(0)
        extractor = GraphExtractor(view.observation_space, env, {"hidden": 8, "depth": 1})
        observed = view.reset(seed=0)[0]
        return extractor, {
            name: torch.tensor(rows)[None].float() for name, rows in observed.items()
        }

    (plain, small), (other, large) = built(Waiting()), built(Waiting(now=4096))
    expected = plain.eval()(small)
    torch.testing.assert_close(other.train()(large), expected, atol=1e-3, rtol=0)
    plain.load_state_dict(other.state_dict())
    torch.testing.assert_close(plain(large), expected, atol=1e-3, rtol=0)


def test_the_observations_of_another_env_are_refused():
    view = gr.to_gymnasium(Everything(), max_nodes=7, max_edges=15)
    with pytest.raises(ValueError, match="for this env and group"):
        GraphExtractor(view.observation_space, VertexCover)


def test_a_normaliser_may_scale_only_the_floats():
    view = gr.to_gymnasium(puzzles.PickNode(), max_nodes=7, max_edges=15)
    encoder = {"hidden": 4, "depth": 1}
    extractor = GraphExtractor(view.observation_space, puzzles.PickNode, encoder, normalize=False)

    def features(**options):
        observed = VecNormalize(DummyVecEnv([lambda: view]), **options).reset()
        return extractor({name: torch.tensor(value).float() for name, value in observed.items()})

    with pytest.raises(ValueError, match=r"whole numbers.*norm_obs_keys=\['x', 'w'\]"):
        features()
    assert features(norm_obs_keys=["x", "w"]).isfinite().all()
