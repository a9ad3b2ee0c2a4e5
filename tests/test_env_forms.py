"""Law 7: every form of env works with every entry point, or is refused before any work starts."""

from functools import partial

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch_geometric.nn import GCN
from torchrl.data import Binary, Bounded, Unbounded
from torchrl.envs import (
    ActionMask,
    ExplorationType,
    RenameTransform,
    RewardScaling,
    SerialEnv,
    StepCounter,
    VecNormV2,
    set_exploration_type,
)

import graphrl as gr
from graphrl.agents.schema import EnvSchema
from graphrl.batching.packer import unpack
from graphrl.tasks import VertexCover
from tests import users_envs
from tests.puzzles import Visitors
from tests.support import PLAIN, RICH, Drift, as_lists, starting_workers_by

FORMS = {
    "GraphEnv": Visitors,
    "BatchedGraphEnv": partial(VertexCover, nodes=12),
    "graph tensors": users_envs.GraphTensors,
    "Data objects": lambda: users_envs.DataObjects().append_transform(gr.PackGraphs(PLAIN)),
    "dense groups": lambda: users_envs.DenseGroups().append_transform(gr.ProximityGraph(None)),
    "Gymnasium": lambda: gr.from_gymnasium(users_envs.OneDial()),
    "PettingZoo": lambda: gr.from_pettingzoo(users_envs.Lights(), users_envs.Lights.edge_index),
}
PPO = gr.PPO(frames_per_batch=8, epochs=1)
SAC = gr.SAC(frames_per_batch=8, warmup_frames=0, updates=1, buffer_size=16, minibatch_size=4)
TINY = {"num_envs": 2, "encoder": {"hidden": 4, "depth": 1}, "validations": 0}


def cut_after_two_steps(form):
    if form == "BatchedGraphEnv":
        return lambda num_envs=1: FORMS[form](num_envs=num_envs).append_transform(StepCounter(2))
    return lambda: FORMS[form]().append_transform(StepCounter(2))


def random_policy(env):
    return gr.RandomPolicy(gr.vectorize(env, 1))


def check_env(env, folder, transformed):
    gr.check_env(env, episodes=1)
    with pytest.raises(ValueError, match="did not end in 1 steps"):
        gr.check_env(env, episodes=1, max_steps=1)


def train_and_resume(env, folder, transformed, algorithm):
    options = TINY | {"validations": 1, "validation_episodes": 1, "out": folder, "resume": True}
    gr.train(env, algorithm, frames=8, **options)
    before = gr.load_run(folder, checkpoint="last").policy.state_dict()
    run = gr.train(env, algorithm, frames=16, **options)
    after = gr.load_run(folder, checkpoint="last").policy.state_dict()
    assert [frames for frames, _ in run.metrics["validation/return"]] == [8, 16]
    assert not all(map(torch.equal, before.values(), after.values()))


def whole_episodes_and_imitation(env, folder, transformed):
    algorithm = gr.REINFORCE(frames_per_batch=1, samples=2, entropy_coeff=0.1)
    first = gr.train(env, algorithm, frames=1, **TINY)
    assert first.frames == 2 * first.metrics["train/length"][0][1]
    vector = gr.vectorize(env, 2)
    gr.save_rollout(folder / "steps", vector.rollout(3, first.policy), vector)
    for source in ({"expert": first.policy}, {"rollout": folder / "steps"}):
        run = gr.train(env, gr.Imitation(frames_per_batch=8, **source), frames=8, **TINY)
        assert run.metrics["train/grad_norm"][0][1] > 0


def worker(env, folder, transformed):
    with starting_workers_by("forkserver" if transformed else "fork"):
        run = gr.train(env, PPO, frames=16, workers=1, **TINY)
    assert all(norm > 0 for _, norm in run.metrics["train/grad_norm"])
    assert not transformed or {length for _, length in run.metrics["train/length"]} == {2}


def evaluate(env, folder, transformed):
    policy = gr.GraphActor(gr.vectorize(env, 1), group=first_group(env))
    policy = TensorDictSequential(random_policy(env), policy)
    few, many = (gr.evaluate(policy, env, episodes=3, num_envs=count) for count in (1, 3))
    assert few.lengths == many.lengths
    assert (set(few.lengths) == {2}) == transformed


def first_group(env):
    return EnvSchema.of(gr.vectorize(env, 1)).groups[0].name


def save_and_open(env, folder, transformed):
    vector = gr.vectorize(env, 2)
    steps = vector.rollout(5, random_policy(env), break_when_any_done=False)
    gr.save_rollout(folder / "steps.safetensors", steps, vector)
    assert as_lists(gr.load_rollout(folder / "steps.safetensors").steps) == as_lists(steps)
    dataset = gr.RolloutDataset(folder / "steps.safetensors")
    graphs = gr.GraphBatcher(vector.observation_spec)(steps).data.to_data_list()
    assert [graph.num_nodes for graph in dataset] == [graph.num_nodes for graph in graphs]


ENTRY_POINTS = {
    "check_env": check_env,
    "PPO and resume": partial(train_and_resume, algorithm=PPO),
    "SAC and resume": partial(train_and_resume, algorithm=SAC),
    "REINFORCE and Imitation": whole_episodes_and_imitation,
    "worker": worker,
    "evaluate": evaluate,
    "save_rollout and RolloutDataset": save_and_open,
}


# Like a chessboard: each form meets each entry point, and each of both runs bare and transformed.
PAIRS = [
    (form, (row + column) % 2 == 1, entry_point)
    for row, form in enumerate(FORMS)
    for column, entry_point in enumerate(ENTRY_POINTS)
]


@pytest.mark.parametrize(("form", "transformed", "entry_point"), PAIRS)
def test_each_form_of_env_works_with_each_entry_point(form, transformed, entry_point, tmp_path):
    env = cut_after_two_steps(form) if transformed else FORMS[form]
    ENTRY_POINTS[entry_point](env, tmp_path, transformed)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_env_takes_a_warm_start_and_its_policy_a_controller(form):
    first = gr.train(FORMS[form], PPO, frames=8, **TINY)
    still = gr.PPO(frames_per_batch=8, epochs=1, lr=0)
    policy = gr.train(cut_after_two_steps(form), still, frames=8, init=first, **TINY).policy
    torch.testing.assert_close(policy.state_dict(), first.policy.state_dict())

    env = gr.vectorize(FORMS[form], 1)
    schema, state = EnvSchema.of(env), env.reset()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        step = policy(state)[0].detach()
    graph, rows, features, expected = unpack(step[schema.key]).to_dict(), {}, {}, {}
    for group in schema.slot_groups:
        agents = step[group.name][step[group.name, "mask"]]
        rows[group.name] = dict(enumerate(agents["node"].tolist()))
        features[group.name] = dict(enumerate(agents.get("observation", [])))
        expected[group.name] = dict(enumerate(agents["action"]))
    seen = gr.Observation(graph, rows, features=features) if rows else graph
    np.testing.assert_equal(
        rounded(gr.Controller(policy)(seen)), rounded(expected or step["action"])
    )
    if form not in ("GraphEnv", "BatchedGraphEnv"):
        with pytest.raises(TypeError, match=r"takes (no )?instances"):
            gr.train(FORMS[form], PPO, frames=8, instances=[1], **TINY)


def rounded(actions):
    if isinstance(actions, dict):
        return {key: rounded(own) for key, own in actions.items()}
    return np.asarray(actions, float).round(4)


@pytest.mark.parametrize("form", FORMS)
def test_memory_works_with_each_form_of_env(form):
    env, algorithm = cut_after_two_steps(form), gr.PPO(frames_per_batch=8, epochs=1, memory=True)
    run = gr.train(env, algorithm, frames=8, **TINY)
    assert run.metrics["train/grad_norm"][0][1] > 0
    assert gr.evaluate(run.policy, env, episodes=2).lengths == [2, 2]


@pytest.mark.parametrize(
    ("env", "advice"),
    [(users_envs.DataObjects, "gr.PackGraphs"), (users_envs.DenseGroups, "gr.ProximityGraph")],
)
def test_an_env_without_a_graph_spec_is_refused_before_anything_is_written(env, advice, tmp_path):
    for call in (
        partial(gr.train, env, PPO, frames=8, out=tmp_path / "run"),
        partial(gr.check_env, env),
    ):
        with pytest.raises(ValueError, match=advice):
            call()
    assert not (tmp_path / "run").exists()


class OwnBounds(users_envs.DenseGroups):
    def __init__(self):
        super().__init__()
        low, actions = torch.tensor([[0.0], [10]]), self.full_action_spec.clone()
        actions["clients", "action"] = Bounded(low, low + 1, (2, 1))
        self.action_spec = actions


class MasksItsSpec(users_envs.GraphTensors):
    def draw(self):
        self.action_spec.update_mask(torch.tensor([True, False]))
        return super().draw()


class Legal(users_envs.GraphTensors):
    def __init__(self, key):
        super().__init__()
        self.key, observed = key, self.observation_spec.clone()
        self.observation_spec = observed.update({key: Binary(2, dtype=torch.bool)})

    def draw(self):
        return super().draw().set(self.key, torch.tensor([False, True]))

    def rewards(self, step):
        return {"reward": step["action"].float().view(1)}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: OwnBounds().append_transform(gr.ProximityGraph(None)), "differ between agents"),
        (MasksItsSpec, "also observe it, as 'action_mask'"),
        (lambda: Legal("ok").append_transform(ActionMask(mask_key="ok")), "Rename it"),
    ],
)
def test_limits_of_an_action_that_a_policy_would_miss_are_refused(env, message):
    for call in (partial(gr.train, env, PPO, frames=8, **TINY), partial(gr.check_env, env)):
        with pytest.raises(ValueError, match=message):
            call()


def test_torchrls_action_mask_is_obeyed():
    run = gr.train(
        lambda: Legal("action_mask").append_transform(ActionMask()), PPO, frames=8, **TINY
    )
    assert run.metrics["train/return"] == [(8, 4)]


def test_a_serial_env_trains_and_evaluates():
    def env(num_envs):
        return SerialEnv(
            num_envs,
            lambda: Drift().append_transform(StepCounter(1)).append_transform(gr.PackGraphs(RICH)),
        )

    assert gr.evaluate(gr.train(env, PPO, frames=8, **TINY).policy, env).lengths == [1] * 20


def test_a_transform_of_the_rewards_reaches_the_evaluation():
    def scaled():
        return users_envs.GraphTensors().append_transform(RewardScaling(0, 10))

    policy = gr.GraphActor(users_envs.GraphTensors())
    plain = gr.evaluate(policy, users_envs.GraphTensors).returns
    assert gr.evaluate(policy, scaled).returns == [10 * value for value in plain]


def test_a_transform_of_a_teams_reward_reaches_the_copies_that_agents_learn_from():
    def scaled(*keys):
        return lambda: Visitors("team").append_transform(RewardScaling(0, 10, in_keys=list(keys)))

    def rewards(make):
        env = gr.vectorize(make, 2)
        env.set_seed(0)
        torch.manual_seed(0)
        steps = env.rollout(4, break_when_any_done=False)
        return steps["next", "agents", "reward"][steps["agents", "mask"]]

    plain = rewards(scaled())
    assert plain.any()
    for keys in (["reward"], ["reward", ("agents", "reward")]):
        assert rewards(scaled(*keys)).equal(10 * plain)
    with pytest.raises(ValueError, match="The team's reward differs"):
        gr.train(scaled(("agents", "reward")), PPO, frames=8, **TINY)


def test_an_observation_beside_the_graph_is_refused():
    class Both(users_envs.GraphTensors):
        def __init__(self):
            super().__init__()
            self.observation_spec = self.observation_spec.clone().update(
                {"observation": Unbounded((1,))}
            )

        def draw(self):
            return super().draw().set("observation", torch.ones(1))

    with pytest.raises(ValueError, match="would not see the 'observation'"):
        gr.train(Both, PPO, frames=8, **TINY)
    gr.train(
        lambda: Both().append_transform(RenameTransform(["observation"], ["unused"])),
        PPO,
        frames=8,
        **TINY,
    )


def test_statistics_that_no_run_would_store_are_refused():
    def make():
        return users_envs.GraphTensors().append_transform(VecNormV2(in_keys=["reward"]))

    with pytest.raises(ValueError, match="Each env keeps its own VecNormV2"):
        gr.train(make, PPO, frames=8, **TINY)


def learned_return(env, frames, **options):
    algorithm = gr.PPO(frames_per_batch=128, minibatch_size=64, lr=0.01, gamma=0.1)
    options = {"encoder": {"hidden": 16, "depth": 1}, "validations": 0, "num_envs": 16} | options
    run = gr.train(env, algorithm, frames=frames, **options)
    return gr.evaluate(run.policy, env, episodes=32, seed=99).mean_return


@pytest.mark.parametrize(
    ("env", "frames", "best"),
    [
        (FORMS["graph tensors"], 768, 4),
        (FORMS["dense groups"], 1024, 12),
        (lambda: gr.from_gymnasium(users_envs.Dials()), 3072, 4),
    ],
)
def test_users_envs_are_learned(env, frames, best):
    assert learned_return(env, frames) > 0.85 * best


def test_data_objects_give_the_steps_that_graph_tensors_do():
    def rollout(form):
        env = gr.vectorize(FORMS[form], 2)
        env.set_seed(0)
        torch.manual_seed(0)
        return as_lists(env.rollout(9, break_when_any_done=False))

    assert rollout("Data objects") == rollout("graph tensors")


def test_a_pyg_model_learns_a_pettingzoo_env_on_an_edge_index():
    model = {"encoder": lambda spec: GCN(3, 16, 1, add_self_loops=False)}
    assert learned_return(FORMS["PettingZoo"], 768, **model) > 15
