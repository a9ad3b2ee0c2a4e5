"""ONNX Runtime against the policy itself, on graphs of other sizes than the export's."""

import copy
import sys
from collections import Counter
from functools import cache, partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.nn import GCN, SAGEConv
from torchrl.data import Bounded, Categorical, Unbounded
from torchrl.envs import ExplorationType, InitTracker, set_exploration_type

import graphrl as gr
from examples.custom_parts import PARTS, Sprayers
from graphrl.agents.schema import EnvSchema
from graphrl.cli.main import main
from graphrl.inference.export import checked_model
from graphrl.inference.export_check import require_agreement
from graphrl.inference.plain_model import PlainModel
from graphrl.policy.gnn.derived import DERIVED
from graphrl.specs.fields import leaves
from graphrl.tasks import FlexibleJobShop, Routing, VertexCover
from tests.formats.envs import EveryPart, Everything, Fleet, HalfOpen
from tests.policy.towns import Drivers
from tests.support import FLAG, LOCAL, Churn, Scripted, randomize

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def small(env, **settings):
    spec = EnvSchema.of(env).spec
    return gr.GraphEncoder(spec, **{"hidden": 8, "depth": 1} | settings)


def actor(env, memory=False, **settings):
    """Without the default's extras unless they are asked for, as they are slow to trace."""
    settings = LOCAL | settings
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


def require_same_control(policy, env):
    in_torch, in_onnx = (gr.Controller(policy, runtime=name) for name in ("torch", "onnx"))
    in_onnx = copy.deepcopy(in_onnx)
    env.set_seed(0)
    env.new_episode()
    last = gr.Outcome()
    for _ in range(8):
        seen, ends = env.observe(), {"terminated": last.terminated, "truncated": last.truncated}
        action = in_torch(seen, **ends)
        expected, found = dict(leaves(action)), dict(leaves(in_onnx(seen, **ends)))
        assert found.keys() == expected.keys()
        for path, value in expected.items():
            assert type(found[path]) is type(value)
            assert found[path] == (value if value is None else pytest.approx(value, 1e-3, 1e-4))
        if (last := env.act(action)).terminated is True:
            break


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
        (Masked, partial(actor, conv=SAGEConv, whole="attention")),
        (
            partial(Drivers, 9, 3, gr.SelectNode(node_type="town")),
            partial(actor, depth=0, derived=DERIVED),
        ),
    ],
    ids=["parts", "bounds", "groups", "q", "chain", "after", "masks", "derived"],
)
def test_the_model_takes_the_policys_greedy_actions(make_env, make_policy, tmp_path, monkeypatch):
    env = make_env()
    policy = make_policy(env)
    once = cache(checked_model)  # exporting is slow
    monkeypatch.setattr("graphrl.inference.runtimes.checked_model", once)
    monkeypatch.setattr(sys.modules["graphrl.inference.export"], "checked_model", once)
    gr.export(policy, tmp_path / "model")
    assert policy.training
    require_same_actions(policy, env, tmp_path / "model", 12)
    if isinstance(env, gr.GraphEnv):
        require_same_control(policy, make_env())


def test_an_onnx_controller_refuses_a_pointer_that_leaves_the_graph():
    agents = gr.Agents(Categorical(2), 1, observation=gr.NodeIndex())
    seen = partial(gr.Observation, {"x": [1.0, 2.0], "edge_index": []}, {0: 0})
    env = Scripted([seen(features={0: 1})], spec=gr.GraphSpec({"x": 1}), agents=agents)
    control = gr.Controller(actor(env, depth=0), runtime="onnx")
    assert control(seen(features={0: 1}))[0] in (0, 1)
    with pytest.raises(ValueError, match=r"observes node \[2\], outside its graph"):
        control(seen(features={0: 2}))


def test_a_policy_that_validated_best_by_sampling_is_exported_with_its_probabilities(tmp_path):
    action = {
        "node": gr.SelectNode(mask="on", optional=True),
        "gear": Categorical(3),
        "turn": Categorical(3),
        "speed": Unbounded((1,)),
    }
    graph = {"x": np.float32([[1], [-2], [3]]), "on": np.array([[True], [True], [False]])}
    graph["edge_index"] = np.zeros((2, 0), np.int64)
    spec = gr.GraphSpec({"x": 1, "on": FLAG})
    env = Scripted([gr.Observation(graph)], spec=spec, action=action)
    policy, step = actor(env, depth=0), env.reset()
    policy.network.samples.fill_(True)
    assert PlainModel([policy], greedy=True).samples == [False]
    gr.export(policy, tmp_path / "model")
    session = onnxruntime.InferenceSession(tmp_path / "model")
    for name, options in {"node": 1, "gear": 3, "turn": 3}.items():
        graph[f"action_mask/{name}"] = np.ones(options, bool)
    assert {port.name for port in session.get_inputs()} == set(graph)
    names = [f"action/{name}" for name in action]
    *choices, speeds = map(
        np.array, zip(*(session.run(names, graph) for _ in range(4000)), strict=True)
    )

    parts = policy.get_dist(step).flat.independent
    offered = {part.name: choice.distribution for part, choice in parts.items()}
    options = [
        zip(offered[name].options.action.tolist(), offered[name].log_probs.tolist(), strict=True)
        for name in ("node", "gear", "turn")
    ]
    counts = Counter(zip(*choices, strict=True))
    for cell in product(*options):  # the parts must also be independent
        values, log_probs = zip(*cell, strict=True)
        expected = 4000 * np.exp(sum(log_probs))
        assert abs(counts.pop(values, 0) - expected) < 5 * expected**0.5 + 2
    assert not counts
    normal = offered["speed"].normal
    standard = (speeds - normal.loc.item()) / normal.scale.item()
    assert (standard.mean(), standard.std()) == pytest.approx((0, 1), abs=0.08)


def test_a_q_policy_is_not_exported_to_sample(tmp_path):
    with pytest.raises(ValueError, match="no probabilities"):
        gr.export(gr.GraphQ(VertexCover()), tmp_path / "model", greedy=False)


def test_the_commands_play_as_the_policy_validated_best_or_as_told(tmp_path, monkeypatch):
    short = ["frames=16", "algorithm.frames_per_batch=16", "num_envs=2", "validations=0"]
    run, calls = str(tmp_path / "run"), []
    assert main(["train", "vertex_cover", *short, "encoder.depth=0", f"--out={run}"]) == 0
    (tmp_path / "pair.csv").write_text("from,to\na,b\n")

    def noting(function, option):
        return lambda *given, **named: calls.append(named.get(option)) or function(*given, **named)

    def load_run(*given, **named):
        loaded = gr.load_run(*given, **named)
        loaded.policy.network.samples.fill_(True)
        return loaded

    monkeypatch.setattr("graphrl.cli.runs.load_run", load_run)
    monkeypatch.setattr("graphrl.cli.runs.export", noting(lambda *_, greedy: None, "greedy"))
    monkeypatch.setattr("graphrl.cli.evaluate.evaluate", noting(gr.evaluate, "greedy"))
    monkeypatch.setattr("graphrl.cli.evaluate.solve", noting(gr.solve, "samples"))
    for flags, greedy in [([], None), (["--greedy"], True), (["--no-greedy"], False)]:
        calls.clear()
        assert main(["export", run, *flags]) == 0
        assert main(["eval", run, "--episodes=1", "env_args.nodes=5", *flags]) == 0
        assert main(["eval", run, str(tmp_path / "pair.csv"), *flags]) == 0
        assert calls == [*[greedy] * 4, None if greedy else 1]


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


class Stock(torch.nn.Module):
    """Norms and pools without a size, and the sums that the exporter gets wrong by itself."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = torch.nn.Linear(2, 3), pyg.GraphNorm(3)

    def forward(self, sign, edge_index, batch):
        x, (sources, targets) = self.embed(sign.sign() * sign), edge_index
        index = targets.unsqueeze(1).expand(-1, 3)
        mean = x.scatter_reduce(0, index, x[sources], "mean", include_self=False)
        total = torch.zeros_like(x).index_add_(0, targets, x[sources], alpha=2)
        return torch.cat(
            [self.norm(x, batch), pyg.global_max_pool(x, batch)[batch], mean, total], 1
        )


def test_stock_layers_and_a_field_named_like_an_operation_are_exported(tmp_path):
    env = Scripted([], spec=gr.GraphSpec({"sign": 2}), action=gr.PerNode(Bounded(-9, 9, (1,))))
    policy = randomize(gr.GraphActor(env, encoder=Stock()))
    gr.export(policy, tmp_path / "model")
    graph = {
        "sign": np.float32([[1, 2], [-3, 0], [5, 1]]),
        "edge_index": np.int64([[1, 2], [0, 0]]),
    }
    (found,) = onnxruntime.InferenceSession(tmp_path / "model").run(None, graph)
    np.testing.assert_allclose(found, gr.Controller(policy)(graph), atol=1e-4)


class Drifting(torch.nn.Linear):
    """Is traced with another gain than it has afterwards, which only large values reveal."""

    def forward(self, data):
        gain = 2 if torch.compiler.is_exporting() else 1
        return super().forward(gain * (data.x - 900).relu())


def test_a_model_that_differs_at_the_scale_of_training_does_not_replace_the_file(tmp_path):
    env = Scripted([], spec=gr.GraphSpec({"x": 1}), action=Categorical(2))
    policy = randomize(gr.GraphActor(env, encoder=Drifting(1, 4)))
    policy.network.trunk.encoder_scaler.statistics(("x",))[:3, 0] = torch.tensor([50, 1000, 10])
    (tmp_path / "model").write_text("earlier")
    with pytest.raises(ValueError, match="its model differs from it"):
        gr.export(policy, tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_the_check_allows_a_near_tie_and_no_other_choice(monkeypatch):
    """A copy of the policy with other biases stands in for ONNX Runtime."""
    env = Scripted([], spec=gr.GraphSpec({"x": 1}), action=Categorical(2))
    policy = actor(env, depth=0).requires_grad_(False)
    policy.network.heads["action"].out.weight.zero_()

    def with_scores(*scores):
        policy.network.heads["action"].out.bias.copy_(torch.tensor(scores))
        return copy.deepcopy(PlainModel([policy]))

    def run(_, inputs):
        return [output.numpy() for output in prefers_first(*map(torch.from_numpy, inputs.values()))]

    prefers_first = with_scores(1.0, 0.0)
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *_: SimpleNamespace(run=run))
    require_agreement(with_scores(1.0, 1.000001), b"")
    with pytest.raises(ValueError, match="differs from it in 'action'"):
        require_agreement(with_scores(1.0, 1.1), b"")


@pytest.mark.parametrize(
    ("make_policy", "message"),
    [
        (gr.RandomPolicy, "It got a RandomPolicy"),
        (lambda env: gr.GraphActor(env, encoder=Branching(1, 4)), "must not branch on values"),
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
