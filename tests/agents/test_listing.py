"""``all_actions`` against lists that are worked out by hand."""

import pytest
import torch
from torchrl.data import Bounded, Categorical, MultiCategorical

import graphrl as gr
from tests.support import FLAG, Scripted, cast, seen

SPEC = gr.GraphSpec(nodes={"x": 1, "free": FLAG})
PATH = {"x": [0, 0, 0], "free": [1, 0, 1], "edge_index": [[0, 1, 1], [1, 0, 2]]}


def single(action, mask=None):
    return Scripted([gr.Observation(PATH, action_mask=mask)] * 2, spec=SPEC, action=action)


def taken_by_env(env):
    """What ``act`` gets for each listed action, which the env checks."""
    taken = []
    for action in env.all_actions(env.reset()):
        env.step(env.reset().update(action))
        taken += env.taken
    return taken


def test_a_selection_lists_its_unmasked_rows_and_the_pass():
    assert taken_by_env(single(gr.SelectNode(mask="free", optional=True))) == [0, 2, None]


def test_parts_are_combined_as_they_depend_on_each_other():
    action = (
        gr.SelectNode(optional=True),
        gr.After(0, gr.SelectNode(), among="neighbors"),
        gr.After(0, Categorical(3)),
    )
    expected = [(a, b, c) for a, b in [(0, 1), (1, 0), (1, 2)] for c in (0, 2)]
    found = taken_by_env(single(action, mask=(None, None, [1, 0, 1])))
    assert found == [*expected, (None, None, None)]


def test_the_components_of_a_value_are_combined():
    found = taken_by_env(single(MultiCategorical([2, 3])))
    assert [value.tolist() for value in found] == [[a, b] for a in range(2) for b in range(3)]


def test_a_group_lists_the_joint_actions_of_those_who_act():
    observation = seen({"a": 0, "b": 0, "c": 0}, acting={"a", "c"}, action_mask={"c": [1, 0, 1]})
    found = taken_by_env(cast([observation] * 2, capacity=4, action=Categorical(3)))
    assert found == [{"a": a, "c": c} for a in range(3) for c in (0, 2)]


def test_a_vector_lists_those_of_one_step_and_a_final_state_has_none():
    env = gr.vectorize(lambda: single(gr.SelectEdge()), 2)
    steps = env.rollout(1)
    assert env.all_actions(steps[1, 0])["action"].equal(torch.arange(3))
    assert len(env.all_actions(steps[1, 0]["next"])) == 0
    with pytest.raises(ValueError, match=r"steps\[0\]"):
        env.all_actions()


@pytest.mark.parametrize(
    ("action", "fault"),
    [
        (Bounded(0, 1, (1,)), "cannot be listed"),
        (gr.PerNode(Categorical(2)), "cannot be listed"),
        (MultiCategorical([10] * 12), "too many"),
        ([Categorical(10)] * 12, "too many"),
    ],
)
def test_what_cannot_be_listed_is_refused(action, fault, monkeypatch):
    monkeypatch.setattr("graphrl.agents.listing.MOST_ACTIONS", 100)
    env = single(action)
    with pytest.raises(ValueError, match=fault):
        env.all_actions(env.reset())
