"""TorchRL's estimators, losses and trainers with their default arguments."""

import copy
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch.testing import assert_close
from torchrl import data, envs, modules, objectives
from torchrl.collectors import Collector
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives.value import GAE
from torchrl.trainers.algorithms import DQNTrainer, PPOTrainer, SACTrainer

import graphrl as gr
from tests.puzzles import Aim, Doors, PickNode
from tests.support import PLAIN, Churn, Drift, randomize

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental/prototype")


def small(kind, env, **options):
    encoder = gr.GraphEncoder(env.observation_spec_unbatched["graph"], hidden=16, depth=1)
    return kind(env, encoder=encoder, **options)


def play(env, policy=None, length=8):
    env.set_seed(0)
    with torch.no_grad():
        return env.rollout(length, policy, break_when_any_done=False)


def advantages_by_hand(steps, critic, gamma=0.9, lmbda=0.8):
    with torch.no_grad():
        now, then = (critic(part.clone())["state_value"] for part in (steps, steps["next"]))
    found = steps["next", "reward"] + gamma * ~steps["next", "terminated"] * then - now
    for time in reversed(range(steps.shape[-1] - 1)):
        going = ~steps["next", "done"][..., time, :]
        found[..., time, :] += gamma * lmbda * going * found[..., time + 1, :]
    return found


@pytest.mark.parametrize(
    ("make", "shifted"),
    [
        (partial(gr.vectorize, Drift, 3), False),
        (partial(gr.vectorize, PickNode, 3), True),
        (lambda: Drift().append_transform(gr.PackGraphs(Drift().observation_spec["graph"])), False),
        (PickNode, False),
    ],
)
def test_gae_gives_the_advantages_of_the_formula(make, shifted):
    env = make()
    steps, critic = play(env), randomize(small(gr.GraphCritic, env))
    found = GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=shifted)(steps.clone())
    assert_close(found["advantage"], advantages_by_hand(steps, critic), atol=1e-4, rtol=1e-4)


def test_what_would_mix_up_agents_or_count_empty_slots_is_refused():
    env = Churn()
    actor, critic = small(gr.GraphActor, env), small(gr.GraphCritic, env)
    for module, fault in [
        (GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=True), "shifted=False"),
        (objectives.KLPENPPOLoss(actor, critic), "empty slots"),
        (
            objectives.MAPPOLoss(actor, critic, value_norm=modules.PopArtValueNorm(shape=1)),
            "gr.PPO",
        ),
    ]:
        with pytest.raises(TypeError, match=fault):
            gr.set_keys(env, module)


def continuous(kind, env, **options):
    actor, q = small(gr.GraphActor, env), randomize(small(gr.GraphContinuousQ, env))
    if kind is objectives.IQLLoss:
        return kind(actor, q, small(gr.GraphCritic, env), **options)
    if kind is objectives.TD3Loss:
        options["action_spec"] = actor.spec
    return kind(actor, q, **options)


def discrete(kind, env, **options):
    networks = [small(gr.GraphActor, env), randomize(small(gr.GraphQ, env))]
    if kind is objectives.DiscreteIQLLoss:
        loss = kind(*networks, small(gr.GraphCritic, env), action_space="categorical", **options)
        loss.set_keys(state_action_value="action_value")
        return loss
    return kind(*networks, action_space="categorical", target_entropy=0.1, **options)


def losses_and_gradients(loss, steps):
    objectives.SoftUpdate(loss, tau=0.1)
    torch.manual_seed(0)
    found = {name: value for name, value in loss(steps.clone()).items() if name.startswith("loss")}
    sum(found.values()).backward()
    return found, {name: p.grad for name, p in loss.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("build", "kind", "make"),
    [
        (continuous, objectives.SACLoss, Aim),
        (continuous, objectives.SACLoss, partial(Churn, action=data.Bounded(-1, 1, (2,)))),
        (continuous, objectives.TD3Loss, Aim),
        (continuous, objectives.IQLLoss, Aim),
        (continuous, objectives.CQLLoss, Aim),
        (discrete, objectives.DiscreteSACLoss, Drift),
        (discrete, objectives.DiscreteIQLLoss, Drift),
    ],
)
def test_twin_critics_under_vmap_equal_a_loop_over_them(build, kind, make):
    env = gr.vectorize(make, 2)
    steps, results = play(env).reshape(-1).exclude("note", ("next", "note")), []
    for deactivate_vmap in (False, True):
        torch.manual_seed(1)
        loss = build(kind, env)
        loss.deactivate_vmap = deactivate_vmap
        getattr(loss, "_make_vmap", lambda: None)()
        gr.set_keys(env, loss)
        results.append(losses_and_gradients(loss, steps))
    assert_close(*results, atol=1e-4, rtol=1e-3)
    for network in ("actor", "qvalue"):
        assert any(grad.any() for name, grad in results[0][1].items() if network in name)


def test_sac_takes_its_target_entropy_from_the_actors_spec():
    env = Churn(action=data.Bounded(-1, 1, (2,)))
    loss = continuous(objectives.SACLoss, env)
    gr.set_keys(env, loss)
    assert loss.target_entropy == -2


def test_ddpg_trains_the_actor_through_its_greedy_action():
    env = gr.vectorize(Aim, 4)
    loss, steps = continuous(objectives.DDPGLoss, env), play(env).reshape(-1)
    _, gradients = losses_and_gradients(loss, steps)
    assert any(grad.any() for name, grad in gradients.items() if "actor" in name)


@pytest.mark.parametrize("make", [Drift, Churn])
def test_behaviour_cloning_is_the_likelihood_of_the_stored_action(make):
    env = gr.vectorize(make, 3)
    actor, steps = randomize(small(gr.GraphActor, env)), play(env).reshape(-1)
    loss = objectives.BCLoss(actor)
    gr.set_keys(env, loss)
    log_prob = actor.get_dist(steps).log_prob(steps[env.action_key])
    assert_close(loss(steps)["loss_bc"], -log_prob[actor.group.acts(steps)].mean())


def test_the_kl_penalty_is_the_divergence_from_the_policy_that_collected():
    env = gr.vectorize(PickNode, 64)
    before = small(gr.GraphActor, env)
    steps, after = play(env, before, length=32).reshape(-1), copy.deepcopy(before)
    steps.update({name: torch.ones(len(steps), 1) for name in ("advantage", "value_target")})
    with torch.no_grad():
        after.network.heads["action"].out.weight *= 4
        exact = torch.distributions.kl_divergence(before.get_dist(steps), after.get_dist(steps))
        found = objectives.KLPENPPOLoss(after, small(gr.GraphCritic, env))(steps)["kl"]
    assert exact.mean() > 0.01
    assert found.mean() == pytest.approx(float(exact.mean()), rel=0.2)


def test_cql_pushes_down_only_the_legal_actions():
    env = gr.vectorize(Drift, 2)
    q, steps = randomize(small(gr.GraphQ, env)), play(env).reshape(-1)
    _, options, values = q.values(gr.FlatSteps(steps))
    rows = values.split(options.choices.lengths.tolist())
    expected = [row.logsumexp(0) - row[a] for row, a in zip(rows, steps["action"], strict=True)]
    found, _ = losses_and_gradients(objectives.DiscreteCQLLoss(q), steps)
    assert_close(found["loss_cql"], torch.stack(expected).mean())


@pytest.mark.parametrize("make", [Drift, Churn])
def test_padded_trajectories_give_the_loss_of_their_real_steps(make):
    env = gr.vectorize(make, 2)
    actor = randomize(small(gr.GraphActor, env))
    (batch,) = Collector(env, actor, frames_per_batch=24, total_frames=24)
    padded = split_trajectories(batch.exclude("note", ("next", "note")))
    real = padded["collector", "mask"]
    assert not real.all()
    found = actor.get_dist(padded).log_prob(padded[env.action_key])
    assert_close(found[real], batch[actor.log_prob_keys[0]].flatten(0, 1))
    assert not found[~real].any()
    gae = GAE(gamma=0.9, lmbda=0.8, value_network=randomize(small(gr.GraphCritic, env)))
    gr.set_keys(env, gae)
    key, acts = gae.tensor_keys.value, actor.group.acts(batch).flatten(0, 1)
    assert_close(
        gae(padded)[key][real][acts], gae(batch)[key].flatten(0, 1)[acts], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("make", [PickNode, partial(gr.vectorize, PickNode, 4)])
def test_epsilon_greedy_mixes_the_best_action_with_uniform_legal_ones(make):
    env = make()
    q = randomize(small(gr.GraphQ, env))
    explorer = TensorDictSequential(q, modules.EGreedyModule(env.action_spec, 0.5, 0.5))
    steps = gr.GraphBatcher(PLAIN).pack(play(env, explorer, 400 // env.numel())).reshape(-1)
    nodes, taken = steps["graph", "x"].lengths(), steps["action"].clone()
    assert ((taken >= 0) & (taken < nodes)).all()
    other = (q(steps)["action"] != taken).float().mean()
    assert other == pytest.approx(float((0.5 * (1 - 1 / nodes)).mean()), abs=0.08)


def test_networks_are_built_from_specs_alone():
    env = Doors()
    steps = play(env)
    specs = gr.EnvSpecs(env.observation_spec["graph"], agents=env._declared.agents)
    for source in (specs, env.specs):
        for group in env._declared.agents:
            actor, twin = (gr.GraphActor(each, group=group) for each in (env, source))
            twin.load_state_dict(randomize(actor).state_dict())
            assert twin.spec[group, "action"] == env.action_spec[group, "action"][0]
            assert_close(twin.get_dist(steps).entropy(), actor.get_dist(steps).entropy())
    with pytest.raises(TypeError, match="EnvSpecs"):
        gr.GraphActor(PLAIN)
    with pytest.raises(ValueError, match="only specs"):
        specs.reset()


def test_a_compiled_actor_gives_the_same_values():
    env = gr.vectorize(Drift, 2)
    actor = randomize(small(gr.GraphActor, env))
    steps = play(env, torch.compile(actor, backend="aot_eager"), 3).reshape(-1)
    assert_close(actor.get_dist(steps).log_prob(steps["action"]), steps["action_log_prob"])


def greedy_reward(policy, make):
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        return play(gr.vectorize(make, 16), policy)["next", "reward"].mean()


def test_the_ppo_trainer_learns():
    env = gr.vectorize(PickNode, 16)
    actor, critic = small(gr.GraphActor, env), small(gr.GraphCritic, env)
    sizes = {"total_frames": 512, "frames_per_batch": 128, "frame_skip": 1, "learning_rate": 0.01}
    PPOTrainer.from_env(env, actor=actor, critic=critic, progress_bar=False, **sizes).train()
    assert greedy_reward(actor, PickNode) > 0.95


@pytest.mark.parametrize("kind", ["epsilon", "own_policy", "sac"])
def test_the_off_policy_trainers_learn(kind):
    make = Aim if kind == "sac" else PickNode
    env = gr.vectorize(make, 16).append_transform(envs.RewardSum(["reward"], ["reward_sum"]))
    if kind == "sac":
        policy = small(gr.GraphActor, env)
        q = small(gr.GraphContinuousQ, env)
        trainer, loss = SACTrainer, objectives.SACLoss(policy, q, alpha_init=0.02)
    else:
        q = small(gr.GraphQ, env)
        trainer, loss, policy = DQNTrainer, objectives.DQNLoss(q), q.policy(0.5)
    if kind == "epsilon":
        policy = TensorDictSequential(q, modules.EGreedyModule(env.action_spec))
        trainer = partial(DQNTrainer, greedy_module=policy[1])
    before = greedy_reward(policy, make)
    trainer(
        collector=Collector(env, policy, frames_per_batch=64, total_frames=256),
        total_frames=256,
        frame_skip=1,
        optim_steps_per_batch=20 if kind == "sac" else 8,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 0.01),
        target_net_updater=objectives.SoftUpdate(loss, tau=0.1),
        replay_buffer=data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(256), batch_size=64
        ),
        progress_bar=False,
    ).train()
    assert greedy_reward(policy, make) > (before + 0.05 if kind == "sac" else 0.95)
