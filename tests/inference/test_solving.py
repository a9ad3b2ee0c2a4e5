import itertools
import json
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from PIL import Image
from torchrl.data import Categorical
from torchrl.envs import RewardScaling, StepCounter

import graphrl as gr
from graphrl.cli.main import main
from graphrl.envs.instances import give_in_turn
from graphrl.tasks import JobShop, MaxCut, Swarm, VertexCover
from tests.cli.envs import Plain
from tests.support import randomize

SPEC = gr.GraphSpec(nodes={"x": 1})
VALUES = [3.0, 9.0, 1.0, 7.0]
QUICK = ["frames=16", "num_envs=2", "algorithm.frames_per_batch=16", "validations=0"]


class Take(gr.GraphEnv):
    """Take two numbers out of a list. It changes its instance, and has no hooks."""

    baseline = solve = node_positions = read_instance = "the user's own"

    def __init__(self, takes=2):
        extras = {"note": str, "ends": 2, "left": 1}
        super().__init__(SPEC, action=gr.SelectNode(), extras=extras)
        self.takes = takes

    def new_episode(self, instance=None):
        self.x, self.taken = instance or self.rng.random(5).tolist(), []

    def observe(self):
        extras = {"note": str(self.taken), "ends": [self.x[0], self.x[-1]], "left": sum(self.x)}
        return gr.Observation({"x": self.x, "edge_index": []}, extras=extras)

    def act(self, action):
        self.taken.append(self.x.pop(action))
        return gr.Outcome(self.taken[-1], terminated=len(self.taken) == self.takes)


class TakeFromFile(Take, gr.Problem):
    def read_instance(self, path):
        return [float(word) for word in path.read_text().split()]

    def current_solution(self, index):
        return np.sort(self.taken)

    def check_solution(self, instance, solution):
        if not set(solution) <= set(instance):
            raise ValueError("That is not in the list.")
        return sum(solution)


class Drawn(TakeFromFile):
    def baseline_solution(self, instance, samples, seed):
        return instance[: self.takes]

    def draw_solution(self, instance, solution, axes):
        axes.plot(solution)


def wrapped():
    return Drawn().append_transform(StepCounter())


class Walk(gr.BatchedGraphEnv):
    """Earn a number on each step, until the action says stop."""

    def __init__(self, num_envs=1):
        action = (gr.SelectNode(), Categorical(2), gr.PerNode(Categorical(2)))
        super().__init__(SPEC, action=action, num_envs=num_envs)
        self.x = torch.zeros(num_envs, 4)

    def new_episodes(self, which, instances=None):
        self.x[which] = torch.tensor(instances)

    def observe(self):
        batch = torch.arange(self.num_envs).repeat_interleave(4)
        return gr.Observation({"x": self.x.flatten(), "edge_index": [], "batch": batch})

    def act(self, action):
        node, stop, _ = action
        return gr.Outcome(self.x.flatten()[node], terminated=stop)


class Teams(gr.GraphEnv):
    def __init__(self):
        red, blue = gr.Agents(gr.SelectNode(), 2), gr.Agents(Categorical(2), 2, reward="team")
        super().__init__(SPEC, agents={"red": red, "blue": blue})

    def new_episode(self, instance=None):
        self.x, self.time = instance, 0

    def observe(self):
        agents = {"red": {"a": 0, "b": 1}, "blue": {7: 2, 8: 3}}
        return gr.Observation({"x": self.x, "edge_index": []}, agents)

    def act(self, action):
        red = {agent: self.x[node] for agent, node in action["red"].items()}
        self.time += 1
        return gr.Outcome({"red": red, "blue": sum(action["blue"].values())}, self.time == 2)


def replay(env, instance, actions):
    env.new_episode(instance=list(instance))
    return [env.act(action).reward for action in actions]


def test_the_best_sample_is_the_optimum_and_its_actions_replay():
    found = gr.solve(gr.RandomPolicy(Take()), Take, VALUES, samples=70)
    taken = replay(Take(), VALUES, found.actions)
    assert (sorted(taken), found.episode_return) == ([7, 9], 16)
    assert (found.extras["left"], found.extras["note"]) == (4, str(taken))
    assert found.extras["ends"].tolist() == [3, 1]
    assert (VALUES, found.solution) == ([3, 9, 1, 7], None)


def test_a_seed_decides_the_samples_and_no_samples_is_greedy():
    actor = gr.GraphActor(Take())
    plays = partial(gr.solve, actor, Take, VALUES)
    before = torch.get_rng_state()
    sampled = [tuple(plays(samples=1, seed=seed).actions) for seed in (0, 0, 1, 2, 3, 4)]
    assert sampled[0] == sampled[1]
    assert len(set(sampled)) > 1
    assert len({tuple(plays(seed=seed).actions) for seed in range(4)}) == 1
    assert torch.equal(before, torch.get_rng_state())


def test_transforms_run_and_memory_acts_as_in_a_rollout():
    def scaled(kind=Take):
        return kind(3).append_transform(RewardScaling(0, 10))

    class Fixed(Take):
        def new_episode(self):
            super().new_episode(list(VALUES))

    actor = randomize(gr.GraphActor(Take(), memory=True))
    found = gr.solve(actor, scaled, VALUES)
    assert found.episode_return == 10 * sum(replay(Take(3), VALUES, found.actions))
    assert [found.episode_return] == gr.evaluate(actor, partial(scaled, Fixed), episodes=1).returns


@pytest.mark.parametrize("seed", range(3))
def test_a_batched_env_gives_the_actions_of_one_episode_in_its_own_rows(seed):
    def counted(num_envs):
        return Walk(num_envs).append_transform(StepCounter())

    found = gr.solve(gr.RandomPolicy(Walk()), counted, VALUES, samples=100, seed=seed)
    nodes, stops, flags = zip(*found.actions, strict=True)
    assert sum(VALUES[node] for node in nodes) == found.episode_return > 9
    assert stops == (0,) * (int(found.extras["step_count"]) - 1) + (1,)
    assert {own.shape for own in flags} == {(4,)}


def test_groups_get_their_actions_by_id_and_a_teams_reward_counts_once():
    found = gr.solve(gr.RandomPolicy(Teams()), Teams, VALUES, samples=8)
    rewards = replay(Teams(), VALUES, found.actions)
    assert len(rewards) == 2
    assert found.episode_return == sum(sum(own["red"].values()) + own["blue"] for own in rewards)


@pytest.mark.parametrize(
    ("env", "instance", "options", "message"),
    [
        (Swarm, VALUES, {}, r"Swarm takes no instances. Define new_episode\(self, instance=None"),
        (Plain, VALUES, {}, "not a Plain"),
        (type("Old", (Walk,), {"new_episodes": lambda self, which: None}), 1, {}, "instances=None"),
        (Take, None, {}, "needs an instance"),
        (Take, VALUES, {"samples": 0}, "samples must be positive"),
        (Take, VALUES, {"max_steps": 1}, "had not ended after 1 steps"),
        (VertexCover, [(0, 1)], {}, "must be a NetworkX graph"),
        (wrapped, "absent.txt", {}, "absent.txt"),
    ],
)
def test_what_cannot_be_solved_is_refused_with_the_reason(env, instance, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, OSError), match=message):
        gr.solve(gr.RandomPolicy(env()), env, instance, **options)


@pytest.mark.parametrize(
    ("task", "small", "large"),
    [
        (partial(VertexCover, 4), nx.cycle_graph(4), nx.petersen_graph()),
        (partial(MaxCut, 4), nx.cycle_graph(4), nx.petersen_graph()),
        (partial(JobShop, 2, 2), [[(0, 2), (1, 3)], [(0, 4)]], [[(3, 1), (0, 2), (3, 5)]] * 3),
    ],
)
def test_a_task_makes_room_for_a_larger_instance_beside_one_under_way(task, small, large):
    env = task(num_envs=2)
    give_in_turn(env, itertools.chain([small, small], itertools.repeat(large)))
    state = env.reset()
    before = state["graph"].clone()
    state = env.maybe_reset(state.set("done", torch.tensor([[True], [False]])))
    for key, old in before.items(True, True):
        assert torch.equal(old[1], state["graph"][key][1])
    objectives = {}
    while len(objectives) < 2:
        step = env.step(env.rand_action(state))
        for index in step["next", "done"][:, 0].nonzero()[:, 0].tolist():
            if index not in objectives:
                solution = env.current_solution(index)
                objectives[index] = env.check_solution([large, small][index], solution)
                (extra,) = set(env.observation_spec.keys()) - {"graph"}
                assert step["next", extra][index] == objectives[index]
        state = env.maybe_reset(env.step_mdp(step))


def test_loops_count_in_a_cover():
    found = gr.solve(gr.RandomPolicy(VertexCover()), VertexCover, nx.Graph(["ab", "cc", "cd"]))
    assert found.solution in (["a", "c"], ["b", "c"])
    assert found.objective == found.extras["cover"] == 2


def test_a_users_problem_solves_files_with_the_runs_arguments(tmp_path, monkeypatch, capsys):
    def cli(*arguments, code=0):
        assert main(list(arguments)) == code
        out, err = capsys.readouterr()
        return err if code else out

    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("3 9 1 7")
    Path("mine.yaml").write_text(f"env: {__name__}:Drawn\nenv_args: {{takes: 3}}")
    cli("train", "mine.yaml", *QUICK, "--out=run")
    solving = "eval", "run", "--trust", "a.txt", "--samples=60"
    found = json.loads(cli(*solving, "--json", "--render=a.png"))
    assert (found["solution"], found["objective"], found["baseline"]) == ([3, 7, 9], 19, 13)
    assert Image.open("a.png").width > 0
    bare = f"env={__name__}:TakeFromFile"
    assert cli(*solving, "a.txt", bare).strip().splitlines()[-2].split()[:2] == ["a", "19"]
    assert "draws no solutions" in cli(*solving, bare, "--render=b.png", code=1)
    assert "no gr.Problem" in cli(*solving, f"env={__name__}:Take", code=1)
    playing = "eval", "run", "--trust", "--episodes=1", "--json", "--render=a.gif"
    assert list(json.loads(cli(*playing))) == ["policy", "random"]

    Path("mine.yaml").write_text(f"env: {__name__}:wrapped")
    cli("train", "mine.yaml", *QUICK, "--out=run", "--overwrite")
    assert json.loads(cli(*solving, "--json"))["objective"] == 16
