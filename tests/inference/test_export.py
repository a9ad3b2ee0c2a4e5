"""ONNX Runtime against the policy itself, on graphs of other sizes than the export's."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from torch_geometric.nn import GCN, SAGEConv
from torchrl.data import Bounded, Categorical
from torchrl.envs import ExplorationType, InitTracker, set_exploration_type

import graphrl as gr
from examples.custom_parts import PARTS, Sprayers
from graphrl.agents.schema import EnvSchema
from graphrl.cli.main import main
from graphrl.tasks import FlexibleJobShop, Routing, VertexCover
from tests.formats.envs import EveryPart, Everything, Fleet, HalfOpen
from tests.support import Churn, Scripted, randomize

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:GCN.forward")


def small(env, **settings):
    spec = EnvSchema.of(env).spec
    return gr.GraphEncoder(spec, **{"hidden": 8, "depth": 1} | settings)


def actor(env, memory=False, **settings):
    return randomize(gr.GraphActor(env, encoder=small(env, **settings), memory=memory))


def plain(value):
    return (value.concat() if isinstance(value, gr.Ragged) else value).numpy()


def require_same_actions(policy, env, path, steps=8):
    session, schema = onnxruntime.InferenceSession(path), EnvSchema.of(env)
    env = env if schema.slot_groups else env.append_transform(InitTracker())
    env.set_seed(0)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        rollout = env.rollout(steps, policy.eval(), break_when_any_done=False)
    for step in rollout[0] if env.ndim else rollout:

        def read(name, step=step):
            key = tuple(name.split("/"))
            if key[0] in [group.name for group in schema.slot_groups]:
                return plain(step[key][step[key[0], "mask"]])
            return plain(step.get(("graph", *key), step.get(key, None)))

        found = session.run(None, {own.name: read(own.name) for own in session.get_inputs()})
        for output, value in zip(session.get_outputs(), found, strict=True):
            np.testing.assert_allclose(value, read(output.name), 1e-3, 1e-4, strict=True)
    return [own.name for own in session.get_inputs()], [own.name for own in session.get_outputs()]


def chain(among):
    return Everything(
        {
            "first": gr.SelectNode(optional=True),
            "second": gr.After("first", gr.SelectNode(mask="on", optional=True), among=among),
            "edge": gr.After("first", gr.SelectEdge(), among="neighbors"),
            "gear": gr.After("second", Bounded(2, 4, (1,), dtype=torch.int64)),
        }
    )


class Masked(gr.GraphEnv):
    """Random masks, on graphs that may have no nodes or no edges."""

    def __init__(self):
        action = {
            "edge": gr.SelectEdge(optional=True),
            "other": gr.After("edge", gr.SelectEdge(optional=True), among="others"),
            "gear": Categorical(4),
        }
        super().__init__(gr.GraphSpec(nodes={"x": 2}, edges={"w": 1}), action=action)

    def new_episode(self):
        self.steps = 0

    def observe(self):
        rng, nodes = self.rng, self.steps % 4
        edges = rng.integers(max(nodes, 1), size=(2, nodes * (self.steps % 3)))
        graph = {"x": rng.normal(size=(nodes, 2)), "w": rng.normal(size=edges.shape[1])}
        masks = {"edge": not edges.size, "gear": np.arange(4) == self.steps % 4}
        return gr.Observation(graph | {"edge_index": edges}, action_mask=masks)

    def act(self, action):
        self.steps += 1
        return gr.Outcome()


@pytest.mark.parametrize(
    ("make_env", "make_policy"),
    [
        (EveryPart, partial(actor, memory=True, conv="gatv2")),
        (HalfOpen, partial(actor, conv="gcn", static=["edge_index"])),
        (Fleet, partial(actor, conv="gin", reverse=True, memory=True)),
        (Churn, lambda env: randomize(gr.GraphQ(env, encoder=GCN(1, 8, 1))).policy(0.5)),
        (partial(chain, "non_neighbors"), partial(actor, depth=0)),
        (partial(FlexibleJobShop, 4, 3), partial(actor, depth=0)),
        (Masked, partial(actor, conv=SAGEConv)),
    ],
    ids=["parts", "bounds", "groups", "q", "chain", "after", "masks"],
)
def test_the_model_takes_the_policys_greedy_actions(make_env, make_policy, tmp_path):
    env = make_env()
    policy = make_policy(env)
    gr.export(policy, tmp_path / "model")
    assert policy.training
    require_same_actions(policy, env, tmp_path / "model", 12)


def test_a_users_image_module_and_head_are_exported_with_their_scaling(tmp_path):
    settings = {"frames": 16, "num_envs": 2, "validations": 0, "normalize": True, **PARTS}
    policy = gr.train(Sprayers, gr.PPO(frames_per_batch=16), **settings).policy
    gr.export(policy, tmp_path / "model")
    require_same_actions(policy, Sprayers(), tmp_path / "model")


def test_the_command_exports_a_run_with_its_scaling(tmp_path, capsys):
    short = ["frames=32", "algorithm.frames_per_batch=32", "num_envs=2", "validations=0"]
    assert main(["train", "routing", *short, "encoder.depth=1", f"--out={tmp_path}/run"]) == 0
    assert main(["export", f"{tmp_path}/run"]) == 0
    policy = gr.load_run(tmp_path / "run").policy
    env = Routing(25, link_state=True)
    inputs, outputs = require_same_actions(policy, env, tmp_path / "run" / "policy.onnx")
    assert {"router/x", "agents/node"} < set(inputs)
    assert outputs == ["agents/action"]
    assert main(["export", f"{tmp_path}/run"]) == 1
    assert "Pass --overwrite" in capsys.readouterr().err


class Branching(torch.nn.Linear):
    def forward(self, data):
        return super().forward(data.x) * (2 if data.x.shape[0] > 50 else 1)


class Adding(torch.nn.Linear):
    def forward(self, data):
        x, (sources, targets) = super().forward(data.x), data.edge_index
        return x.index_add(0, targets, x[sources])


@pytest.mark.parametrize(
    ("make_policy", "message"),
    [
        (gr.RandomPolicy, "It got a RandomPolicy"),
        (lambda env: gr.GraphActor(env, encoder=Branching(1, 4)), "must not branch on values"),
        (lambda env: gr.GraphActor(env, encoder=Adding(1, 4)), "Use scatter_add"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_writes_nothing(make_policy, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        gr.export(make_policy(VertexCover()), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_field_with_the_name_of_an_output_is_refused(tmp_path):
    env = Scripted([], [None], gr.GraphSpec(nodes={"action": 1}), action=gr.SelectNode())
    with pytest.raises(ValueError, match="own entry 'action'"):
        gr.export(gr.GraphActor(env), tmp_path / "model")
