"""Agents that wait for their turn."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import StepCounter
from torchrl.objectives import DQNLoss
from torchrl.objectives.value import GAE

import graphrl as gr
from graphrl.inference.episode_stats import EpisodeStats
from tests import puzzles
from tests.puzzles import score
from tests.support import (
    PLAIN,
    Churn,
    Scripted,
    as_lists,
    cast,
    learner_of,
    randomize,
    seeds,
    seen,
    zero,
)
from tests.users_envs import Seeded

BOTH = {"a": 1.0, "b": 2.0}
TINY = {"num_envs": 2, "encoder": {"hidden": 4, "depth": 1}, "validations": 0}


def back_and_forth():
    observations = [seen(BOTH, acting={turn}) for turn in "abaa"]
    outcomes = [gr.Outcome(), gr.Outcome({"a": 4}), gr.Outcome({"a": 2}, terminated=True)]
    return cast(observations, outcomes, capacity=2)


def test_who_waits_keeps_a_slot_gets_rewards_and_takes_no_action():
    env = back_and_forth()
    steps = env.rollout(3)
    assert [list(action) for action in env.taken] == [["a"], ["b"], ["a"]]
    assert steps["agents", "mask"].tolist() == [[True, False], [False, True], [True, False]]
    assert (steps["agents", "id"] == steps["agents", "id"][0]).all()
    assert steps["next", "agents", "reward"][:, 0, 0].tolist() == [0, 4, 2]
    assert steps["next", "agents", "terminated"][:, 1, 0].tolist() == [False, False, True]
    result = gr.evaluate(gr.RandomPolicy(env), back_and_forth, episodes=1)
    assert result.agent_returns == {"agents": [4 + 2, 0]}


def estimated(make_env, algorithm, steps, prepare):
    env = gr.vectorize(make_env, 1)
    learner = prepare(learner_of(algorithm, env))
    env.set_seed(int(torch.randint(1000, ())))
    with torch.no_grad():
        batch = env.rollout(steps, learner.explorer, break_when_any_done=False)
    learner.add_advantages(batch, 0)
    return batch, learner


def test_a_reward_counts_for_the_last_action_and_is_discounted_by_env_steps():
    batch, _ = estimated(back_and_forth, gr.PPO(gamma=0.5, lmbda=1), 3, zero)
    assert batch["agents", "advantage"][0, [0, 2], 0, 0].tolist() == [2.5, 2]


class Queue(Churn):
    """As ``Churn``, and a random few act."""

    def observe(self):
        observation = super().observe()
        observation.acting = {name for name in self.alive if self.rng.random() < 0.4}
        self.turn = observation.acting
        return observation

    def act(self, action):
        assert set(action) == self.turn
        return super().act(dict.fromkeys(self.alive))


def trajectories(steps):
    """For each agent, its ``(time, slot)`` from birth until it ends or the batch does."""
    going, ended = {}, []
    for time, step in enumerate(steps.unbind(0)):
        agents, after = step["agents"], step["next", "agents"]
        for slot, agent in enumerate(agents["id"].tolist()):
            if agent in going or agents["is_init"][slot]:
                going.setdefault(agent, []).append((time, slot))
                if after["done"][slot]:
                    ended.append(going.pop(agent))
    return ended + list(going.values())


@settings(max_examples=12)
@given(seeds)
def test_advantages_match_a_reference_that_jumps_from_action_to_action(seed):
    torch.manual_seed(seed)
    gamma, lmbda = 0.8, 0.6
    batch, learner = estimated(Queue, gr.PPO(gamma=gamma, lmbda=lmbda), 25, randomize)
    steps, critic = batch[0], learner.critics[0]
    now, after = steps["agents"], steps["next", "agents"]
    following = critic(steps["next"].copy())["agents", "state_value"]
    checked = 0
    for places in trajectories(steps):
        last = places[-1]
        value = 0 if after["terminated"][last] else following[last].item()
        earned, discount, advantage = 0, 1, 0
        for place in reversed(places):
            earned, discount = after["reward"][place].item() + gamma * earned, gamma * discount
            if now["mask"][place]:
                own = now["state_value"][place].item()
                advantage = earned + discount * (value + lmbda * advantage) - own
                assert now["advantage"][place].item() == pytest.approx(advantage, abs=1e-3)
                earned, discount, value, checked = 0, 1, own, checked + 1
    assert checked == now["mask"].sum()


@settings(max_examples=8)
@given(seeds)
def test_the_returns_of_agents_count_the_steps_on_which_they_wait(seed):
    env = gr.vectorize(Queue, 1)
    env.set_seed(seed)
    batch, stats = env.rollout(25, break_when_any_done=False), EpisodeStats(env)
    stats.add_batch(batch)
    after = batch[0]["next", "agents"]
    expected = [
        sum(after["reward"][place].item() for place in places)
        for places in trajectories(batch[0])
        if after["done"][places[-1]]
    ]
    assert stats.take().agent_returns["agents"] == pytest.approx(expected, abs=1e-5)


def test_a_waiting_step_adds_nothing_to_the_policy_loss_or_its_statistics():
    batch, learner = estimated(Queue, gr.PPO(recenter=False), 25, randomize)
    randomize(learner.policy.network.heads)
    idle, results = ~batch["agents", "mask"], []

    def statistics(steps):
        """Of one step that changes no weight."""
        learner.optimizers[0].param_groups[0]["lr"] = 0
        reported = learner.learn(steps, 1)
        return {
            key: reported[f"agents/{key}"] for key in ("loss_objective", "kl_approx", "entropy")
        }

    for noise in (0, 1):
        changed = batch.clone()
        changed["agents", "action_log_prob"][idle] += 50 * noise
        changed["agents", "action"][idle] = noise
        results.append(statistics(changed))
    assert results[0] == pytest.approx(results[1], abs=1e-4)
    zero(learner.policy)
    assert statistics(batch)["entropy"] == pytest.approx(0.693, abs=1e-3)


@pytest.mark.parametrize(
    ("env", "algorithm", "frames"),
    [
        (partial(puzzles.Turns, True), gr.PPO(frames_per_batch=320, lr=0.01, memory=True), 5000),
        (
            puzzles.Turns,
            gr.DQN(frames_per_batch=128, updates=8, warmup_frames=128, lr=0.01, tau=0.2, n_steps=1),
            2000,
        ),
        (
            puzzles.Turns,
            gr.DQN(frames_per_batch=128, updates=8, warmup_frames=128, lr=0.01, tau=0.2),
            1500,
        ),
    ],
)
def test_turns_are_learned(env, algorithm, frames):
    assert score(env, algorithm, frames, num_envs=16) > 0.9


@pytest.mark.parametrize("algorithm", [gr.SAC, gr.VDN, gr.QMIX])
def test_an_algorithm_that_would_lose_the_rewards_of_waiting_refuses(algorithm):
    with pytest.raises(ValueError, match="wait for their turn"):
        gr.train(puzzles.Turns, algorithm(frames_per_batch=8), frames=2000, **TINY)


def truncated_just_before_a_step_limit():
    observations = [seen(BOTH), seen(BOTH), seen({"a": 1}), seen({"a": 1})]
    outcomes = [gr.Outcome({"a": 1, "b": 1}, truncated={"b"}), gr.Outcome({"a": 1})]
    return cast(observations, outcomes).append_transform(StepCounter(2))


class KeepsItsDead(Seeded):
    """A TorchRL env in which two agents earn 1 a step, for four steps and for one."""

    def __init__(self):
        super().__init__()

        def group(**specs):
            return Composite(agents=Composite(specs, shape=(2,)))

        flag = Categorical(2, (2, 1), dtype=torch.bool)
        self.observation_spec = group(observation=Unbounded((2, 1)))
        self.action_spec = group(action=Categorical(2, (2,)))
        self.reward_spec = group(reward=Unbounded((2, 1)))
        self.done_spec = group(done=flag, terminated=flag).update({"done": flag[0]})

    def _reset(self, tensordict):
        self.t = 0
        return self.emit()

    def _step(self, tensordict):
        self.t += 1
        return self.emit().set(("agents", "reward"), torch.ones(2, 1))

    def emit(self):
        done = self.t >= torch.tensor([[4], [1]])
        agents = {"observation": torch.zeros(2, 1), "done": done, "terminated": done.clone()}
        return TensorDict(agents=TensorDict(agents, [2]), done=done[0], terminated=done[0].clone())


@pytest.mark.parametrize(
    ("env", "returns"),
    [
        (truncated_just_before_a_step_limit, [1, 2]),
        (lambda: KeepsItsDead().append_transform(gr.ProximityGraph(None)), [1, 4]),
    ],
)
def test_an_agent_that_has_ended_does_not_wait(env, returns):
    assert gr.evaluate(gr.RandomPolicy(env()), env, episodes=1).agent_returns["agents"] == returns
    algorithm = gr.SAC(frames_per_batch=16, warmup_frames=0, updates=1)
    assert gr.train(env, algorithm, frames=16, **TINY).frames == 16


def test_a_central_critic_reads_the_features_of_an_agent_that_waits():
    def values(hand):
        env = cast([seen(BOTH, acting={"a"}, features={"a": 0, "b": hand})], observation=1)
        torch.manual_seed(0)
        return randomize(gr.GraphCritic(env))(env.reset())["agents", "state_value"]

    assert values(0)[0] != values(5)[0]


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_a_stock_estimate_of_values_is_refused():
    env = gr.vectorize(puzzles.Turns, 1)
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=gr.GraphCritic(env), deactivate_vmap=True)
    for module in (gae, DQNLoss(gr.GraphQ(env), action_space="categorical")):
        gr.set_keys(env, module)
        with pytest.raises(ValueError, match="wait for their turn"):
            module(env.rollout(3))


@pytest.mark.parametrize(
    "algorithm",
    [
        gr.PPO(frames_per_batch=16, memory=True),
        gr.DQN(frames_per_batch=16, warmup_frames=0, updates=1, prioritized=True),
    ],
)
def test_turns_go_with_births_deaths_and_resuming(algorithm, tmp_path):
    for frames in (32, 64):
        run = gr.train(Queue, algorithm, frames=frames, out=tmp_path, resume=True, **TINY)
    assert all(norm > 0 for _, norm in run.metrics["train/grad_norm"])
    gr.check_env(Queue)


def test_a_controller_remembers_what_an_agent_saw_while_it_waited():
    env = puzzles.Turns(forgetful=True)
    actor = randomize(gr.GraphActor(env, memory=True))
    control = gr.Controller(actor)
    env.set_seed(0)
    steps = env.rollout(5, actor)
    for step in steps.unbind(0):
        agents = step["agents"]
        graph = {"x": step["graph", "x"], "edge_index": []}
        turn = agents["id"][agents["mask"]].tolist()
        action = control(
            gr.Observation(graph, dict(enumerate(agents["node"].tolist())), acting=turn)
        )
        assert list(action) == turn
    kept = torch.stack(list(control._memories["agents"].values()))
    assert torch.allclose(kept, steps[-1]["agents", "next_memory"], atol=1e-5)


def test_the_dataset_counts_later_rewards_for_an_action(tmp_path):
    env = back_and_forth()
    steps = env.rollout(3)
    gr.save_rollout(tmp_path / "steps.safetensors", steps, env)
    assert as_lists(gr.load_rollout(tmp_path / "steps.safetensors").steps) == as_lists(steps)
    dataset = gr.RolloutDataset(tmp_path / "steps.safetensors", gamma=0.5)
    assert [graph.agents_returns.flatten().tolist() for graph in dataset] == [[2.5], [0], [2]]


@pytest.mark.parametrize(
    ("acting", "message"),
    [({"c"}, "no node in Observation.agents"), ("a", "set of ids"), ([True, False], "not flags")],
)
def test_a_turn_that_names_no_agent_is_refused(acting, message):
    with pytest.raises(ValueError, match=message):
        cast([seen(BOTH, acting=acting)]).reset()


def test_a_single_agent_takes_no_turns():
    observation = gr.Observation({"x": [0], "edge_index": []}, acting={0})
    with pytest.raises(ValueError, match="single agent"):
        Scripted([observation], spec=PLAIN, action=Categorical(2)).reset()
