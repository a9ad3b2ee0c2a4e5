"""Each kind of action gives one answer to what is legal, however it is asked."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, Unbounded

import graphrl as gr
from graphrl.agents.as_json import dump_env_schema, load_env_schema
from graphrl.agents.core import AgentRows
from graphrl.agents.kinds import KINDS
from graphrl.agents.schema import EnvSchema
from tests.support import FLAG, Scripted, seeds

SPEC = gr.GraphSpec({"ok": FLAG}, {"open": FLAG})
DISCRETE = [
    gr.SelectNode(),
    gr.SelectNode(mask="ok"),
    gr.SelectEdge(),
    gr.SelectEdge(mask="open"),
    gr.SelectNode(optional=True),
    gr.SelectEdge(mask="open", optional=True),
    Categorical(3),
    MultiCategorical([2, 3]),
    Binary(2),
    Bounded(-1, 1, (), dtype=torch.int64),
]
OTHERS = [
    Bounded(0, 1, (2,)),
    Unbounded((1,)),
    gr.PerNode(Categorical(2)),
    gr.PerEdge(Bounded(0, 1, (1,))),
]


def random_env(action, in_group, rng):
    """An env with one agent, on a random graph with random masks that leave it an option."""
    edges = np.hstack([[[0], [1]], rng.integers(3, size=(2, 3))])
    flags = {name: np.r_[True, rng.random(n) < 0.5] for name, n in (("ok", 2), ("open", 3))}
    declared = {"agents": gr.Agents(action, 2)} if in_group else {"action": action}
    (part,) = EnvSchema.of(Scripted([], spec=SPEC, **declared)).groups[0].parts
    mask = None
    if part.masked:
        mask = rng.random(part.mask_shape) < 0.5
        mask[..., 0] |= not part.optional
    seen = gr.Observation(flags | {"edge_index": edges}, action_mask=mask)
    if in_group:
        seen = gr.Observation(seen.graph, {7: 0}, action_mask={7: mask})
    return Scripted([seen] * 2, spec=SPEC, **declared)


@pytest.mark.parametrize("action", DISCRETE, ids=lambda action: type(action).__name__)
@settings(max_examples=16)
@given(in_group=st.booleans(), seed=seeds)
def test_the_list_the_check_and_the_env_agree_on_each_value(action, in_group, seed):
    env = random_env(action, in_group, np.random.default_rng(seed))
    env_schema, state = EnvSchema.of(env), env.reset()
    (group,) = env_schema.groups
    (part,), agents = group.parts, AgentRows.from_steps(state, env_schema.read_graphs(state), group)
    legal = part.options(agents)
    options = legal.action.split(legal.choices.lengths.tolist())
    listed = set(itertools.product(*(own.tolist() for own in options)))
    checked, decoded = set(), set()
    for value in itertools.product(range(-2, 5), repeat=len(options)):
        if part.is_legal(agents, torch.tensor([value])):
            checked.add(value)
        try:
            entry = torch.tensor(value).reshape(action.shape).expand(agents.shape + action.shape)
            env._last_observed.take_action(group.name, state.set(group.key("action"), entry))
        except ValueError:
            continue
        decoded.add(value)
    assert listed == checked == decoded
    assert tuple(part.draw(agents).tolist()) in listed


def test_each_kind_survives_json():
    env = Scripted([], spec=SPEC, action=DISCRETE + OTHERS)
    parts = EnvSchema.of(env).groups[0].parts
    loaded = load_env_schema(json.loads(json.dumps(dump_env_schema(EnvSchema.of(env)))))
    assert [part.spec for part in loaded.groups[0].parts] == [part.spec for part in parts]
    assert set(map(type, parts)) == set(KINDS)
