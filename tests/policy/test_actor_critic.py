import math

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.distributions import (
    AffineTransform,
    SoftplusTransform,
    TransformedDistribution,
    kl_divergence,
)
from torchrl.collectors import MultiSyncCollector
from torchrl.data import Bounded, Categorical, MultiCategorical, Unbounded
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import TanhNormal
from torchrl.objectives import ClipPPOLoss

import graphrl as gr
from graphrl.runs.migrations import ClampedNormal
from graphrl.tasks import VertexCover
from tests.support import FLAG, LOCAL, PLAIN, Scripted, cast, plain, randomize, seen, steps, zero

MASKED = gr.GraphSpec(nodes={"x": 1, "ok": FLAG})


def single(action, spec=PLAIN):
    return Scripted(
        [gr.Observation({"x": [1, 2], "edge_index": [[0], [1]]})] * 451, spec=spec, action=action
    )


def flagged(*flags):
    return plain(range(len(flags))).set("ok", torch.tensor(flags).bool()[:, None])


def test_selecting_a_node_is_uniform_within_each_graph():
    actor = zero(gr.GraphActor(single(gr.SelectNode())))
    packed = gr.GraphBatcher(PLAIN).pack(steps([plain([0] * n) for n in (2, 3, 5)]))
    expected, order = torch.tensor([-0.6931, -1.0986, -1.6094]), [2, 0, 1]
    torch.testing.assert_close(actor(packed)["action_log_prob"], expected, atol=1e-4, rtol=0)
    again = actor.get_dist(packed[order]).log_prob(packed[order]["action"])
    torch.testing.assert_close(again, expected[order], atol=1e-4, rtol=0)


def test_masked_nodes_get_no_probability_and_gradients_stay_finite():
    actor = zero(gr.GraphActor(single(gr.SelectNode(mask="ok"), MASKED)))
    dist = actor.get_dist(steps([flagged(1, 0, 1)]))
    assert dist.probs.tolist() == [[0.5, 0, 0.5]]
    (dist.entropy() + dist.log_prob(torch.tensor([2]))).sum().backward()
    assert all(p.grad.isfinite().all() for p in actor.parameters() if p.grad is not None)
    with pytest.raises(ValueError, match="illegal value 1"):
        dist.log_prob(torch.tensor([1]))


def test_an_empty_mask_names_the_graph_except_in_a_final_state():
    actor = gr.GraphActor(single(gr.SelectNode(mask="ok"), MASKED))
    batch = steps([flagged(1), flagged(0, 0, 0)])
    with pytest.raises(ValueError, match="agent of graph 1 has no legal option"):
        actor(batch)
    batch["done"] = torch.tensor([[False], [True]])
    assert actor(batch)["action_log_prob"].tolist() == [0, 0]


def test_samples_follow_the_probabilities():
    actor = randomize(
        gr.GraphActor(single(gr.SelectNode()), encoder=gr.GraphEncoder(PLAIN, hidden=8))
    )
    actor.network.heads["action"].out.weight.data *= 30
    batch = gr.GraphBatcher(PLAIN).pack(steps([plain([-3, 0, 3])])).expand(4000)
    dist = actor.get_dist(batch)
    assert dist.probs[0].std() > 0.05
    torch.testing.assert_close(dist.sample().bincount() / 4000, dist.probs[0], atol=0.03, rtol=0)


def test_entropy_counts_only_a_junctions_own_phases():
    masks = {n: [i < n for i in range(4)] for n in (2, 3, 4)}
    env = cast([seen(dict.fromkeys(masks, 0), action_mask=masks)] * 2, None, 4, Categorical(4))
    entropy = zero(gr.GraphActor(env)).get_dist(env.reset()).entropy()
    torch.testing.assert_close(entropy, torch.tensor([2.0, 3, 4, 1]).log())


def test_a_bounded_action_equals_tanh_normal():
    actor = randomize(
        gr.GraphActor(single(Bounded(-1, 3, (2,))), encoder=gr.GraphEncoder(PLAIN, hidden=8))
    )
    dist = actor.get_dist(steps([plain([1, 2])]))
    (normal,) = (choice.distribution.normal for choice in dist.flat.independent.values())
    reference = TanhNormal(normal.loc, normal.scale, low=-1, high=3)
    action = torch.tensor([[0.3, 2.5]])
    torch.testing.assert_close(
        dist.log_prob(action), reference.log_prob(action), atol=1e-4, rtol=1e-4
    )
    estimate = -reference.log_prob(reference.sample((50_000,))).mean()
    assert dist.entropy().item() == pytest.approx(estimate.item(), abs=0.03)


def test_a_mixed_action_has_one_number_per_step():
    action = {
        "a": Bounded(-1, 1, (10, 1)),
        "b": Unbounded((5, 1)),
        "go": FLAG,
        "gears": MultiCategorical([2, 3]),
        "where": {"node": gr.SelectNode(), "edge": gr.SelectEdge()},
        "tolls": gr.PerEdge(Bounded(0, 1, (1,))),
    }
    env = single(action)
    actor, other = (gr.GraphActor(env, encoder=gr.GraphEncoder(PLAIN, depth=0)) for _ in range(2))
    rollout = gr.GraphBatcher(PLAIN).pack(env.rollout(9, actor)).repeat(50)
    dist = actor.get_dist(rollout)
    divergence = kl_divergence(dist, randomize(other).get_dist(rollout))
    assert dist.entropy().shape == divergence.shape == (450,)
    assert (divergence > 0).all()
    torch.testing.assert_close(dist.log_prob(rollout["action"]), rollout["action_log_prob"])


def test_a_per_node_action_sums_its_log_probabilities():
    actor = zero(gr.GraphActor(single(gr.PerNode(Categorical(3)))))
    out = actor(gr.GraphBatcher(PLAIN).pack(steps([plain([0] * n) for n in (2, 0, 5)])))
    assert out["action"].lengths().tolist() == [2, 0, 5]
    torch.testing.assert_close(out["action_log_prob"], -math.log(3) * torch.tensor([2.0, 0, 5]))


def test_the_joint_ratio_is_clipped_once():
    env = single({"a": Categorical(2), "b": Categorical(2)})
    actor = zero(gr.GraphActor(env))
    batch = env.rollout(2, actor)
    batch["action_log_prob"] -= 2 * math.log(1.15)
    batch["advantage"] = batch["value_target"] = torch.ones(2, 1)
    out = ClipPPOLoss(actor, gr.GraphCritic(env), clip_epsilon=0.2)(batch)
    assert out["loss_objective"].item() == pytest.approx(-1.2)


@pytest.mark.parametrize("pooling", ["mean", "sum"])
def test_a_value_does_not_depend_on_the_batch_and_empty_graphs_have_one(pooling):
    critic = gr.GraphCritic(single(Categorical(2)), pooling=pooling)
    critic.terms[0][-1].reset_parameters()
    alone = critic(TensorDict(graph=plain([1, 3])))["state_value"]
    values = critic(steps([plain([]), plain([1, 3]), plain([101, 103]), plain([])]))["state_value"]
    torch.testing.assert_close(values[1], alone, atol=1e-5, rtol=0)
    assert values.shape == (4, 1)
    assert values.isfinite().all()
    assert values[0] == values[3] != values[1]


def test_an_agent_receives_messages_from_its_neighbour_in_any_order():
    values = {2: 1.0, 10: 2.0, 1: 3.0, 15: 4.0}
    states = [
        seen({i: values[i] for i in order}, [(2, 10)]) for order in ([2, 10, 1, 15], [15, 1, 10, 2])
    ]
    states += [seen(values | {2: -5.0}, [(2, 10)])] * 2
    env = cast(states, capacity=5, action=Unbounded((1,)))
    encoder = gr.GraphEncoder(PLAIN, hidden=8, **LOCAL)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        env.rollout(3, randomize(gr.GraphActor(env, encoder=encoder)))
    first, second, third = env.taken
    assert all(first[i] == pytest.approx(second[i], abs=1e-5) for i in values)
    assert {i for i in values if abs(first[i] - third[i]) > 1e-4} == {2, 10}


class Count(torch.nn.Module):
    def forward(self, inputs, state):
        return state + 1


def relay():
    return cast([seen(dict.fromkeys(names, 0)) for names in ("ab", "bc", "cb", "cb")], capacity=2)


def counts_by_name(steps):
    memory = steps["agents", "next_memory"][..., 0]
    return memory.gather(-1, steps["agents", "node"].argsort(-1)).tolist()


def test_memory_follows_each_trajectory_here_in_workers_and_in_replay():
    actor = gr.GraphActor(relay(), memory=True)
    actor.network.memory.cell.forward = Count().forward
    expected = [[1, 1], [2, 1], [2, 3]]
    rollout = gr.vectorize(relay, 1).rollout(6, actor, break_when_any_done=False)
    assert counts_by_name(rollout) == [expected * 2]
    assert counts_by_name(actor(rollout.clone())) == [expected * 2]
    assert counts_by_name(actor(rollout[0, [2, 0, 1]])) == [[2, 3], [1, 1], [2, 1]]
    collector = MultiSyncCollector(
        [packed_relay], actor, frames_per_batch=6, total_frames=6, use_buffers=False
    )
    try:
        assert [counts_by_name(batch.reshape(-1)) for batch in collector] == [expected * 2]
    finally:
        collector.shutdown()


def packed_relay():
    return gr.vectorize(relay, 1)


def test_memory_passes_gradients_back_through_one_trajectory_only():
    env = relay()
    actor = randomize(gr.GraphActor(env, memory=True, encoder=gr.GraphEncoder(PLAIN, hidden=8)))
    rollout = lazy_stack(list(env.rollout(3, actor)))
    inputs = []
    actor.network.memory.register_forward_pre_hook(lambda _, args: inputs.append(args[1]))
    last = actor.get_dist(rollout).entropy()[2]
    reached = [
        torch.autograd.grad(last[slot], inputs, retain_graph=True)[0].any(1) for slot in (0, 1)
    ]
    assert [r.view(3, 2).tolist() for r in reached] == [[[0, 0], [1, 0], [1, 0]], [[0, 1]] * 3]


@pytest.mark.parametrize(("low", "high"), [(1, math.inf), (-math.inf, -2), (0, torch.finfo().max)])
def test_the_density_past_one_bound_is_that_of_torchs_softplus_transform(low, high):
    env = single(Bounded(low, high, (1,)))
    dist = randomize(gr.GraphActor(env)).get_dist(env.reset().expand(4000))
    (choice,) = dist.flat.independent.values()
    sign, bound = (1, low) if low > -math.inf else (-1, high)
    transforms = [AffineTransform(0, sign), SoftplusTransform(), AffineTransform(bound, sign)]
    reference = TransformedDistribution(choice.distribution.normal, transforms)
    action, log_prob = dist.rsample_and_log_prob()
    assert ((low < action) & (action < high)).all()
    for found in (log_prob, dist.log_prob(action)):
        torch.testing.assert_close(found, reference.log_prob(action)[:, 0], atol=0.01, rtol=0.01)
    assert dist.entropy()[0].item() == pytest.approx(-log_prob.mean().item(), abs=0.05)


def test_a_policy_that_clamps_gives_its_bound_the_chance_of_all_beyond_it():
    env = single(Bounded(0, math.inf, (1,)))
    actor = zero(gr.GraphActor(env, normal=ClampedNormal))
    dist = actor.get_dist(env.reset())
    assert dist.mode.item() == 0
    assert dist.log_prob(dist.mode).exp().item() == pytest.approx(0.5)


@pytest.mark.parametrize("pooling", ["mean", "sum"])
def test_new_units_keep_the_critics_outputs(pooling):
    env = single(Categorical(2))
    critic, state = randomize(gr.GraphCritic(env, pooling=pooling)), env.reset()
    expected = critic(state)["state_value"]
    for shift, scale in [(50.0, 7.0), (-3.0, 0.1)]:
        critic.rescale(torch.tensor(shift), torch.tensor(scale))
        assert (critic.shift, critic.scale) == (shift, scale)
        torch.testing.assert_close(critic(state)["state_value"], expected, atol=1e-4, rtol=1e-4)


def test_a_centralized_value_sees_each_teammate_and_an_independent_one_does_not():
    envs = [
        cast([seen({"a": 0, "b": 0, "c": 0}, features={"a": 0, "b": 0, "c": own})], observation=1)
        for own in (0, 5)
    ]
    for centralized, changed in [(True, [True] * 3), (False, [False, False, True])]:
        critic = randomize(gr.GraphCritic(envs[0], centralized=centralized))
        first, second = (critic(env.reset())["agents", "state_value"][:, 0] for env in envs)
        assert ((first - second).abs() > 1e-5).tolist() == changed


@pytest.mark.parametrize("network", [gr.GraphActor, gr.GraphCritic, gr.GraphQ])
def test_a_network_refuses_the_settings_that_only_train_takes(network):
    with pytest.raises(TypeError, match="encoder must be a module"):
        network(VertexCover(), encoder={"depth": 1})
