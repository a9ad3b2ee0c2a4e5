"""A user's module for a field, a head or the readout, and encoders with more embeddings."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import AffineTransform, Beta, Normal, TransformedDistribution
from torch_geometric.nn import MaxAggregation, MeanAggregation, SoftmaxAggregation
from torchrl.data import Bounded, Categorical
from torchrl.modules import TanhNormal

import graphrl as gr
from tests.formats.envs import Fleet
from tests.puzzles import Doors, Whisper
from tests.support import FLAG, PLAIN, Drift, Scripted, cast, randomize, seen

IMAGE = Bounded(0, 255, (2, 3), dtype=torch.uint8)
EDGES = [[0, 0, 1], [1, 2, 2]]


class Brightness(nn.Module):
    def __init__(self, spec):
        super().__init__()
        assert spec == IMAGE

    def forward(self, images):
        return images.float().mean((1, 2)).unsqueeze(-1) / 255


def with_image(place, image):
    fields = {"nodes": {"x": 1}, "edges": {}, "context": {}, "agents": {"speed": 1}}
    fields[place]["image"] = IMAGE
    graph, own = {"x": [0, 1, 2], "edge_index": EDGES}, {"speed": 1}
    (own if place == "agents" else graph)["image"] = (
        image if place in ("agents", "context") else [image] * 3
    )
    spec = gr.GraphSpec(fields["nodes"], fields["edges"], fields["context"])
    agents = gr.Agents(Categorical(2), 2, observation=fields["agents"])
    return Scripted(
        [gr.Observation(graph, {"a": 2}, features={"a": own})] * 2, spec=spec, agents=agents
    )


@pytest.mark.parametrize("place", ["nodes", "edges", "context", "agents"])
def test_a_field_is_seen_only_through_its_module(place):
    image = np.arange(6).reshape(2, 3) * 40
    envs = [with_image(place, own) for own in (image, image[::-1], image // 2)]
    fields = {"observation.image" if place == "agents" else "image": Brightness}
    encoder = gr.GraphEncoder(envs[0].observation_spec["graph"], hidden=8, fields=fields)
    critic = randomize(gr.GraphCritic(envs[0], encoder=encoder))
    first, flipped, darker = (critic(env.reset())["agents", "state_value"][0] for env in envs)
    assert first == flipped
    assert first != darker


def test_a_dict_of_features_reaches_steps_files_and_datasets(tmp_path):
    env = with_image("agents", np.full((2, 3), 9))
    gr.save_rollout(tmp_path / "steps.safetensors", env.rollout(1), env)
    (graph,) = gr.RolloutDataset(tmp_path / "steps.safetensors")
    assert graph.agents_observation_image.tolist() == [[[9] * 3] * 2]
    assert graph.agents_observation_speed.tolist() == [[1]]
    env.observations[0].features["a"].pop("speed")
    with pytest.raises(ValueError, match=r"needs a dict of the features \['speed', 'image'\]"):
        env.reset()


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"imgae": Brightness}, ValueError, r"'imgae', which is not one of \['x', 'image'"),
        ({"observation.imgae": Brightness}, ValueError, "'observation.speed'"),
        ({"image": Brightness(IMAGE)}, TypeError, r"a function from \(spec\) to a new module"),
        ({"image": lambda spec: nn.Identity()}, ValueError, r"must return \[rows, width\]"),
    ],
)
def test_a_field_module_that_does_not_fit_is_refused(fields, error, message):
    env = with_image("nodes", np.zeros((2, 3)))
    with pytest.raises(error, match=message):
        gr.GraphActor(env, encoder=gr.GraphEncoder(env.observation_spec["graph"], fields=fields))


class Echo(nn.Module):
    def forward(self, data):
        return data.x


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def head(function):
    return lambda spec, width: Function(function)


def single(action):
    graph = {
        "x": [math.log(1), math.log(5), math.log(3)],
        "ok": [True, False, True],
        "edge_index": EDGES,
    }
    return Scripted(
        [gr.Observation(graph)] * 2, spec=gr.GraphSpec({"x": 1, "ok": FLAG}), action=action
    )


def test_a_head_scores_only_the_legal_rows():
    env = single(gr.SelectNode(mask="ok"))
    heads = {"action": head(lambda rows: rows[:, -1:])}  # the last column is the node's feature
    probs = gr.GraphActor(env, encoder=Echo(), heads=heads).get_dist(env.reset()).probs
    assert probs.tolist() == pytest.approx([0.25, 0, 0.75])
    assert gr.GraphQ(env, encoder=Echo(), heads=heads)(env.reset())["action"] == 2


def test_heads_replace_only_their_own_parts_and_their_densities_add_up():
    action = {
        "dose": Bounded(0, 1, (1,)),
        "paint": gr.PerNode(Categorical(2)),
        "gear": Categorical(4),
    }
    heads = {
        "dose": head(lambda rows: Beta(rows[:, :1] * 0 + 2, rows[:, :1] * 0 + 1)),
        "paint": head(lambda rows: torch.tensor([0.25, 0.75]).log().expand(len(rows), 2)),
    }
    env = single(action)
    actor = gr.GraphActor(env, heads=heads)
    [*actor.network.heads.values()][2].out.weight.data.zero_()
    step = env.rollout(1, actor)[0]
    dose, ones = step["action", "dose"].item(), int(step["action", "paint"].concat().sum())
    expected = 2 * dose * 0.75**ones * 0.25 ** (3 - ones) / 4
    assert step["action_log_prob"].exp().item() == pytest.approx(expected, rel=1e-4)
    assert actor.get_dist(step).mode["dose"].item() == pytest.approx(2 / 3)


def test_a_head_may_be_for_one_group_alone():
    heads = {"pilots/action": head(lambda rows: Beta(rows[:, :2] * 0 + 1, rows[:, :2] * 0 + 3))}
    env = Doors()
    scouts, pilots = (gr.GraphActor(env, group=name, heads=heads) for name in ("scouts", "pilots"))
    assert pilots.get_dist(env.reset()).mode[:2].tolist() == [[0.25] * 2] * 2
    assert scouts.get_dist(env.reset()).probs.shape == (2, 6)


@pytest.mark.parametrize(
    ("action", "heads", "message"),
    [
        (Categorical(3), {"actoin": head(None)}, r"not one of \['action'\]"),
        (Categorical(3), {"action": head(lambda rows: rows[:, :2])}, r"\[rows, 3\] logits"),
        (Bounded(0, 1, (1,)), {"action": head(lambda rows: rows[:, :1])}, "a torch distribution"),
        (
            Bounded(0, 1, (2,)),
            {"action": head(lambda rows: Normal(rows[:, :1], 1))},
            r"shape \[2, 2\]",
        ),
        (Bounded(0, 1, (1,)), {"action": head(lambda rows: Normal(rows[:, :1] + 99, 1))}, "bounds"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(action, heads, message):
    env = single(action)
    with pytest.raises(ValueError, match=message):
        gr.GraphActor(env, heads=heads)(env.reset())


def test_the_mean_as_a_readout_is_the_default():
    env = gr.vectorize(Fleet, 3)
    default, own = gr.GraphCritic(env), gr.GraphCritic(env, readout=lambda width: MeanAggregation())
    own.load_state_dict(randomize(default).state_dict())
    state = env.reset()
    torch.testing.assert_close(own(state.clone())["agents"], default(state)["agents"])


def test_the_maximum_as_a_readout_is_blind_to_the_other_nodes():
    envs = [
        Scripted([gr.Observation({"x": x, "edge_index": []})], action=Categorical(2))
        for x in ([1, 5], [5, -3], [1, 4])
    ]
    critic = randomize(
        gr.GraphCritic(envs[0], encoder=Echo(), readout=lambda width: MaxAggregation())
    )
    first, same_maximum, other = (critic(env.reset())["state_value"] for env in envs)
    assert first == same_maximum != other


def test_edge_embeddings_reach_their_own_edges_in_a_batch():
    class Differences(nn.Module):
        def forward(self, data):
            source, target = data.x[data.edge_index]
            return gr.Embeddings(torch.zeros_like(data.x), edges=target - source)

    values = iter([[0, 1, 3], [0, 3, 1]])
    env = gr.vectorize(
        lambda: Scripted(
            [gr.Observation({"x": next(values), "edge_index": EDGES})], action=gr.SelectEdge()
        ),
        2,
    )
    actor = gr.GraphActor(
        env, encoder=Differences(), heads={"action": head(lambda rows: rows[:, -1])}
    )
    expected = torch.tensor([[1.0, 3, 2], [3, 1, -2]]).log_softmax(-1)
    torch.testing.assert_close(actor.get_dist(env.reset()).logits, expected)


def test_a_graph_embedding_reaches_each_agent_of_its_own_graph():
    class Total(nn.Module):
        def forward(self, data):
            total = torch.zeros(data.num_graphs, 1).index_add(0, data.batch, data.x)
            return gr.Embeddings(torch.zeros_like(data.x), graph=total)

    values = iter([{"a": 1, "b": 2}, {"a": 3}, {"a": 1, "b": 1}])
    env = gr.vectorize(lambda: cast([seen(next(values))]), 3)
    logits = randomize(gr.GraphActor(env, encoder=Total())).get_dist(env.reset()).logits
    torch.testing.assert_close(logits[0, :2], logits[1, :1].expand(2, -1))
    assert not torch.allclose(logits[0, 0], logits[2, 0])


def test_edge_embeddings_of_the_wrong_length_are_refused():
    encoder = Function(lambda data: gr.Embeddings(data.x, edges=data.x.new_zeros(99, 1)))
    with pytest.raises(ValueError, match=r"it gave \[99, 1\]"):
        gr.GraphActor(Scripted([], spec=PLAIN, action=gr.SelectEdge()), encoder=encoder)


def test_a_readout_that_no_network_uses_is_warned_of():
    options = {"frames": 4, "num_envs": 1, "validations": 0, "readout": lambda _: MaxAggregation()}
    with pytest.warns(UserWarning, match="readout has no effect"):
        gr.train(Whisper, gr.PPO(frames_per_batch=4, centralized=False), **options)


@pytest.mark.filterwarnings("error:readout has no effect")
def test_a_readout_that_only_a_mixer_uses_is_not_warned_of():
    algorithm = gr.QMIX(frames_per_batch=4, warmup_frames=0, updates=1)
    options = {"frames": 4, "num_envs": 1, "validations": 0}
    run = gr.train(Whisper, algorithm, readout=lambda _: MaxAggregation(), **options)
    assert run.metrics["train/grad_norm"][0][1] > 0


def test_an_edge_fields_module_tells_parallel_edges_apart():
    spec = gr.GraphSpec({"x": 1}, {"kind": Categorical(4)})
    graph = {"x": [0, 0], "edge_index": [[0, 0, 0], [1, 1, 1]], "kind": [2, 0, 2]}
    env = Scripted([gr.Observation(graph)], spec=spec, action=gr.SelectEdge())
    encoder = gr.GraphEncoder(spec, fields={"kind": lambda row: nn.Embedding(4, 3)})
    first, other, same = randomize(gr.GraphActor(env, encoder=encoder)).get_dist(env.reset()).probs
    assert first.item() == pytest.approx(same.item()) != other.item()


@pytest.mark.parametrize(
    ("make", "entropy"),
    [
        (lambda ones: TransformedDistribution(Beta(ones, ones), [AffineTransform(-1, 2)]), 0.693),
        (lambda ones: TanhNormal(0 * ones, ones / 100), -3.186),  # nearly that of its normal
    ],
)
def test_a_transformed_distribution_has_an_entropy_and_a_greedy_action(make, entropy):
    env = single(Bounded(-1, 1, (1,)))
    actor = gr.GraphActor(env, heads={"action": head(lambda rows: make(rows[:, :1] * 0 + 1))})
    dist = actor.get_dist(env.reset().expand(2000))
    assert dist.entropy().mean().item() == pytest.approx(entropy, abs=0.06)
    assert dist.mode[0].item() == 0


def test_dropout_in_a_head_is_off_while_learning():
    heads = {"action": lambda spec, width: nn.Sequential(nn.Dropout(), nn.Linear(width, 2))}
    env = single(Categorical(2))
    actor, state = gr.GraphActor(env, heads=heads).train(), env.reset()
    assert torch.equal(actor.get_dist(state).logits, actor.get_dist(state).logits)


def test_a_part_that_mixes_the_rows_of_a_batch_is_refused():
    def mixing(width):
        return nn.Sequential(nn.BatchNorm1d(width, track_running_stats=False), nn.Linear(width, 2))

    class Shares(SoftmaxAggregation):
        def forward(self, x, *args, **kwargs):
            return super().forward(x - x.mean(0), *args, **kwargs)

    env = single(Categorical(2))
    with pytest.raises(ValueError, match="head of 'action' depends on chance, or on the other"):
        gr.GraphActor(env, heads={"action": lambda spec, width: mixing(width)})
    with pytest.raises(ValueError, match="the readout depends on"):
        gr.GraphActor(env, readout=lambda width: Shares())
    with pytest.raises(ValueError, match="module of 'x' depends on"):
        gr.GraphEncoder(gr.GraphSpec({"x": 3}), fields={"x": lambda spec: mixing(3)})


def test_a_readout_with_another_setting_is_refused_when_saving(tmp_path):
    actor = randomize(gr.GraphActor(Drift(), readout=lambda width: SoftmaxAggregation(t=5)))
    with pytest.raises(ValueError, match="other outputs"):
        gr.save_run(tmp_path, actor, Drift, readout=lambda width: SoftmaxAggregation(t=1))


def test_a_factory_without_the_name_of_its_part_is_refused():
    env = Drift()
    with pytest.raises(TypeError, match="heads must be a dict such as"):
        gr.GraphActor(env, heads=torch.nn.Linear)
    with pytest.raises(TypeError, match="fields must be a dict such as"):
        gr.GraphEncoder(env.observation_spec["graph"], fields=torch.nn.Linear)
