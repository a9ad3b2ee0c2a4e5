"""Our losses over legal options against TorchRL's over padded tables."""

from functools import partial

import numpy as np
import pytest
import torch
from torchrl.data import Bounded
from torchrl.objectives import DiscreteSACLoss, DQNLoss, QMixerLoss

import graphrl as gr
from tests.puzzles import Patience, PickNode, Visitors
from tests.support import Churn, Scripted, allocations, learner_of, randomize

TEAM = partial(Churn, action=gr.SelectEdge(), reward="team")


@pytest.mark.parametrize(
    ("algorithm", "stock", "env"),
    [
        *((gr.DQN, DQNLoss, env) for env in (Patience, TEAM, Visitors)),
        *((gr.SAC, DiscreteSACLoss, env) for env in (Patience, TEAM, Visitors)),
        (gr.VDN, QMixerLoss, TEAM),
        (gr.QMIX, QMixerLoss, TEAM),
    ],
)
def test_the_values_gradients_and_priorities_are_the_stock_ones(algorithm, stock, env):
    env = gr.vectorize(env, 4)
    env.set_seed(0)
    learner = randomize(learner_of(algorithm(n_steps=2), env))
    (loss,) = learner.losses
    steps = learner.transitions(env.rollout(6, break_when_any_done=False))
    steps["priority_weight"] = torch.rand(24)
    trained = [weight for weight in loss.parameters() if weight.requires_grad]
    counted = steps.get(("agents", "mask"), torch.tensor(True))
    results = []
    for forward in (type(loss).forward, stock.forward):
        own = steps.copy()
        out = forward(loss, own)
        terms = [out[name] for name in ("loss", "loss_actor", "loss_qvalue") if name in out]
        error = own["td_error"].squeeze(-1)
        error = error * counted if error.shape == counted.shape else error
        gradients = torch.autograd.grad(sum(terms), trained, materialize_grads=True)
        results.append((terms, error, gradients))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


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
