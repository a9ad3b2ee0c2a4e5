"""Our losses, with a row for each agent and option, against TorchRL's over padded tables."""

from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Bounded
from torchrl.objectives import ClipPPOLoss, DiscreteSACLoss, DQNLoss, QMixerLoss, SACLoss

import graphrl as gr
from graphrl.algorithms.off_policy import STEPS
from tests.puzzles import Mixed, Patience, PickNode, Visitors
from tests.support import Churn, Scripted, allocations, learner_of, randomize

TEAM = partial(Churn, action=gr.SelectEdge(), reward="team")
FLOATS = partial(Churn, action=Bounded(-1, 2, (2,)))
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


def prepared(algorithm, make_env):
    """A learner whose targets differ from its networks, and weighted two-step transitions."""
    env = gr.vectorize(make_env, 4)
    env.set_seed(0)
    learner = randomize(learner_of(algorithm(n_steps=2), env))
    steps = learner.transitions(env.rollout(6, break_when_any_done=False))
    return env, learner, steps.set("priority_weight", torch.rand(24))


def set_up(stock, env, learner, **targets):
    (group,) = learner.groups
    stock.make_value_estimator(gamma=learner.algorithm.gamma)
    if not isinstance(stock, QMixerLoss):
        gr.set_keys(env, stock)
        names = {name: group.key(name) for name in ("reward", "done", "terminated", STEPS)}
        stock.value_estimator.set_keys(**names)
    for name, modules in targets.items():
        weights = [TensorDict.from_module(module).data for module in modules]
        weights = torch.stack(weights) if len(weights) > 1 else weights[0]
        getattr(stock, f"target_{name}_params").data.update_(weights)
    return stock


def gradients(loss, module):
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    return torch.autograd.grad(loss, weights, materialize_grads=True, retain_graph=True)


def our_loss(learner, steps):
    return learner.loss(0, gr.FlatSteps(steps), gr.FlatSteps(steps["next"]))


def largest_errors(steps):
    errors = steps["td_error"].reshape(len(steps), -1)
    counted = steps.get(("agents", "mask"), None)
    return (errors if counted is None or errors.shape != counted.shape else errors * counted).amax(
        1
    )


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("make_env", [Patience, TEAM, Visitors])
def test_dqn(make_env):
    env, learner, steps = prepared(gr.DQN, make_env)
    (q,), (loss, errors) = learner.qs, our_loss(learner, steps)
    stock = DQNLoss(q, loss_function="smooth_l1", double_dqn=True, action_space="categorical")
    stock.set_keys(value=learner.groups[0].key("chosen_action_value"))
    set_up(stock, env, learner, value_network=learner.targets)
    expected = stock(steps)["loss"]
    torch.testing.assert_close(
        (loss, gradients(loss, q)), (expected, gradients(expected, q)), **CLOSE
    )
    torch.testing.assert_close(errors, largest_errors(steps).sqrt(), **CLOSE)


class InSlots(TensorDictModule):
    """One of our networks that take rows, as a module on the slots of a group."""

    def __init__(self, network, env, reads, writes):
        actor = gr.GraphActor(env)
        super().__init__(network, [*actor.in_keys, actor.group.key(reads)], [writes])
        self.read = lambda flat: flat.agents(actor.network.trunk)
        self.reads = reads

    def forward(self, steps):
        flat = gr.FlatSteps(steps)
        agents = self.read(flat)
        values = agents.read(steps, self.reads)
        out = self.module(flat, agents, values.reshape(-1))
        return steps.set(self.out_keys[0], out.unsqueeze(-1))


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("algorithm", [gr.VDN, gr.QMIX])
def test_a_team(algorithm):
    env, learner, steps = prepared(algorithm, TEAM)
    (q,), (loss, errors) = learner.qs, our_loss(learner, steps)
    mixer, target_mixer = (
        InSlots(network, env, "chosen_action_value", "chosen_action_value")
        for network in (learner.mixer, learner.target_mixer)
    )
    stock = QMixerLoss(q, mixer, loss_function="smooth_l1", action_space="categorical")
    set_up(stock, env, learner, local_value_network=learner.targets, mixer_network=[target_mixer])
    expected = stock(steps)["loss"]
    found = loss, gradients(loss, learner)
    torch.testing.assert_close(found, (expected, gradients(expected, learner)), **CLOSE)
    torch.testing.assert_close(errors, largest_errors(steps).sqrt(), **CLOSE)


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("make_env", [Patience, TEAM, Visitors, FLOATS])
def test_sac(make_env):
    env, learner, steps = prepared(gr.SAC, make_env)
    actor, critics, targets = learner.policy, learner.critics[0], learner.targets[0]
    learner.log_alphas[0].data.zero_()  # so that the entropy aimed at, which differs, adds nothing
    options = {"alpha_init": 1.0, "target_entropy": 0.0}
    if make_env is FLOATS:
        stock = SACLoss(actor, list(critics), **options)
    else:
        stock = DiscreteSACLoss(actor, list(critics), action_space="categorical", **options)
    set_up(stock, env, learner, qvalue_network=targets)
    torch.manual_seed(0)
    loss, errors = our_loss(learner, steps)
    torch.manual_seed(0)
    out = stock(steps)
    expected = out["loss_actor"] + out["loss_qvalue"]
    found = loss, gradients(loss, actor)
    torch.testing.assert_close(found, (expected, gradients(expected, actor)), **CLOSE)
    stacked = dict(stock.qvalue_network_params.named_parameters())
    of_stock = dict(zip(stacked, gradients(expected, stock.qvalue_network_params), strict=True))
    for row, critic in enumerate(critics):
        for (name, _), ours in zip(critic.named_parameters(), gradients(loss, critic), strict=True):
            theirs = of_stock[name][row]
            torch.testing.assert_close(ours, theirs, **CLOSE)
    torch.testing.assert_close(errors, largest_errors(steps), **CLOSE)


@pytest.mark.parametrize("make_env", [Patience, Churn, Mixed])
def test_ppo(make_env):
    env = gr.vectorize(make_env, 4)
    learner = randomize(learner_of(gr.PPO(), env))
    with torch.no_grad():
        batch = env.rollout(6, learner.explorer, break_when_any_done=False)
    learner.add_advantages(batch, 0)
    (group,), steps = learner.groups, batch.reshape(-1)
    old = steps[group.key("action_log_prob")]
    steps[group.key("action_log_prob")] = old + 0.3 * torch.randn_like(old)  # some are clipped
    acting = group.acts(steps)
    if group.name:  # one that is present only for its value would count for our critic alone
        steps["agents", "id"] = steps["agents", "id"].where(acting, -1)
    loss = learner.loss(gr.FlatSteps(steps), 0, *[int(acting.sum())] * 2)
    options = {"critic_coeff": 0.5, "loss_critic_type": "l2", "functional": False}
    stock = ClipPPOLoss(learner.policy, learner.critics[0], **options)
    gr.set_keys(env, stock)
    out = stock(steps)
    expected = out["loss_objective"] + out["loss_entropy"] + out["loss_critic"]
    assert out["clip_fraction"] > 0
    found = loss, gradients(loss, learner)
    torch.testing.assert_close(found, (expected, gradients(expected, learner)), **CLOSE)


@pytest.mark.parametrize("algorithm", [gr.DQN, gr.QMIX, gr.SAC])
def test_memory_is_linear_in_the_options(algorithm):
    sources = np.arange(2000).repeat(4)
    graph = {"x": np.zeros(2000), "edge_index": np.stack([sources, np.roll(sources, 9)])}
    observations = [gr.Observation(graph, {agent: agent for agent in range(2000)})] * 2
    env = gr.vectorize(lambda: Scripted(observations, agents=gr.Agents(gr.SelectEdge(), 2000)), 1)
    learner = learner_of(
        algorithm(warmup_frames=0, updates=1, minibatch_size=1, buffer_size=1), env
    )
    used = allocations(lambda: learner.learn(env.rollout(1, learner.explorer), 0))
    assert 0 < max(used) < 4e6  # a table of agents by edges takes 64 MB


@pytest.mark.parametrize("low", [-1, 5])
def test_the_values_of_an_integer_box_are_those_of_its_integers(low):
    class Highest(PickNode):
        action = Bounded(low, low + 2, (), dtype=torch.int64)

        def score(self, action):
            return action - low

    algorithm = gr.DQN(frames_per_batch=32, warmup_frames=0, lr=0.01)
    run = gr.train(Highest, algorithm, frames=96, validations=0, encoder={"hidden": 4})
    assert gr.evaluate(run.policy, Highest).mean_return == 2
    if low < 0:
        with pytest.raises(ValueError, match="must not be negative"):
            run.policy.q(Highest().reset())
    else:
        assert run.policy.q(Highest().reset())["action_value"].argmax() == 7
