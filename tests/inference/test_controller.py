"""A controller takes the actions that the env would have got."""

import copy
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Categorical
from torchrl.envs import StepCounter

import graphrl as gr
from graphrl.policy.actor import join_actors
from graphrl.tasks import JobShop, Routing, Swarm, VertexCover
from tests import puzzles
from tests.formats.envs import EveryPart, Fleet
from tests.integrations.scripted import Still, labelled
from tests.integrations.shifts import Shifts, adapted
from tests.support import PLAIN, Churn, Drift, Scripted, randomize, seen


def policy_for(env, memory=True):
    groups = [None if name == "action" else name for name in env.full_action_spec.keys()]
    return randomize(join_actors([gr.GraphActor(env, group=own, memory=memory) for own in groups]))


def recording(kind, log):
    class Recorded(kind):
        def observe(self):
            observation = super().observe()
            log.append(copy.deepcopy(observation))
            return observation

        def act(self, action):
            log.append(copy.deepcopy(action))
            log.append(super().act(action))
            return log[-1]

    return Recorded


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in (Drift, Churn, Fleet, EveryPart, puzzles.Doors, puzzles.Recall)),
        (Churn, {"action": (Bounded(-1, 1, (2,)), Categorical(3))}),
        (Swarm, {"robots": 3}),
        (Routing, {"routers": 6, "ticks": 3}),
    ],
)
def test_it_returns_what_act_gets_in_evaluate(kind, options):
    policy = policy_for(kind(**options))
    control = gr.Controller(policy)
    for seed in range(2):
        log = []
        gr.evaluate(policy, partial(recording(kind, log), **options), episodes=1, seed=seed)
        control.reset()
        last = gr.Outcome()
        for observation, action, outcome in zip(log[::3], log[1::3], log[2::3], strict=False):
            found = control(observation, terminated=last.terminated, truncated=last.truncated)
            torch.testing.assert_close(found, action, atol=1e-4, rtol=1e-3)
            assert type(found) is type(action)
            last = outcome


def test_a_policy_of_a_batched_env_takes_one_graph():
    env = JobShop(jobs=3, machines=3)
    policy, step = policy_for(env, memory=False), env.reset()
    graph = {name: dict(own.items()) for name, own in step["graph"].exclude("outlook").items()}
    graph = {name: {k: v.concat() for k, v in own.items()} for name, own in graph.items()}
    found = gr.Controller(policy)(graph | {"outlook": step["graph", "outlook"][0]})
    assert found == policy.get_dist(step).mode.item()


def test_any_number_of_agents_obey_their_masks_and_sampling_is_asked_for():
    policy = policy_for(Churn(capacity=2, action=Categorical(3)), memory=False)
    crowd = seen(dict.fromkeys(range(300), 0.5), action_mask={7: [0, 0, 1], 8: [1, 0, 0]})
    greedy, sampled = (gr.Controller(policy, greedy=own)(crowd) for own in (True, False))
    assert (greedy.pop(7), greedy.pop(8), sampled[7], sampled[8]) == (2, 0, 2, 0)
    assert len(set(greedy.values())) == 1 < len(set(sampled.values()))
    assert gr.Controller(policy)(seen({})) == {}


def test_memory_follows_the_id_and_survives_a_call_that_fails():
    control = gr.Controller(policy_for(Churn(action=Bounded(-9, 9, (1,)))))
    new, old = (control(seen({"a": 1.0}))["a"] for _ in range(2))
    assert new != old
    control.reset()
    control(seen({"a": 1.0}))
    with pytest.raises(ValueError, match="finite"):
        control(seen({"b": np.nan}))
    both = control(seen({"0": 1.0, "a": 1.0}))
    np.testing.assert_allclose([both["0"], both["a"]], [new, old], atol=1e-5)
    control(seen({"0": 1.0}))
    np.testing.assert_allclose(control(seen({"a": 1.0}))["a"], new, atol=1e-5)


def test_a_lone_group_is_answered_in_the_form_of_its_observation():
    control, flat = gr.Controller(policy_for(Churn(), memory=False)), seen({"a": 1.0})
    assert control(gr.Observation(flat.graph, {"agents": flat.agents})) == {"agents": control(flat)}


def test_an_env_gives_the_declared_list_and_serves_any_policy():
    env = Scripted([], action=[Categorical(2), gr.SelectNode()])
    graph = {"x": [1], "edge_index": []}
    found = gr.Controller(gr.RandomPolicy(env), env)(
        gr.Observation(graph, action_mask=[[0, 1], None])
    )
    assert found == [1, 0]


def drive(folder, seeds):
    bare = Shifts()
    control, taken = gr.Controller(gr.load_run(folder).policy, adapted(bare)), []
    for seed in seeds:
        observations, infos = bare.reset(seed=seed)
        control.reset()
        ended = cut = {}
        while bare.agents:
            taken.append(control(observations, infos, terminated=ended, truncated=cut))
            observations, _, ended, cut, infos = bare.step(taken[-1])
    return json.dumps(taken)


def test_in_a_new_process_it_drives_a_bare_pettingzoo_env_as_evaluate_does(tmp_path):
    algorithm = gr.PPO(frames_per_batch=32, epochs=1, memory=True)
    trained = gr.train(adapted, algorithm, frames=32, num_envs=2, validations=0).policy
    gr.save_run(tmp_path, randomize(trained), adapted)
    bare = Shifts()
    gr.evaluate(trained, lambda: adapted(bare), episodes=6, num_envs=1)
    with ProcessPoolExecutor(1) as pool:
        assert json.loads(pool.submit(drive, tmp_path, bare.seeds).result()) == bare.taken
    assert len({frozenset(step) for step in bare.taken}) > 6
    assert len({action for step in bare.taken for action in step.values()}) > 2


def test_a_pettingzoo_env_that_is_never_reset_only_describes_the_spaces():
    env = adapted()
    control = gr.Controller(policy_for(env), env)
    assert control({"worker_3": np.float32([1, 2])}, {}).keys() == {"worker_3"}
    with pytest.raises(TypeError, match="got no info"):
        control({"worker_3": np.float32([1, 2])})
    env.reset()
    with pytest.raises(ValueError, match="Step the very env that you wrapped"):
        control(dict.fromkeys(env.env.possible_agents, np.float32([1, 2])), {})
    with pytest.raises(TypeError, match="each as an argument"):
        control(Shifts().reset(seed=0))


def test_it_speaks_a_bare_gymnasium_envs_labels_and_obeys_its_info():
    bare = Still(labelled([3, 1, 2]), spaces.Discrete(3, start=1))
    env = gr.from_gymnasium(bare, spec=PLAIN, action=gr.SelectNode())
    control = gr.Controller(policy_for(env), env)
    found = [control(bare.seen, {"action_mask": mask}) for mask in np.eye(3, dtype=int)]
    assert found == [1, 2, 3]
    assert not bare.seeds
    with pytest.raises(TypeError, match=r"control\(observation, info\)"):
        control(bare.seen)


def test_what_it_cannot_do_is_refused():
    policy = policy_for(Churn())
    for env, message in [
        (Churn, "must be an instance"),
        (Churn().append_transform(StepCounter()), "without transforms"),
        (Churn(action=Categorical(3)), "the action of group 'agents' is"),
        (VertexCover(), "for another env"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gr.Controller(policy, env)
    with pytest.raises(TypeError, match="pass the adapted env"):
        gr.Controller(policy)({"a": [1.0]})
    with pytest.raises(TypeError, match="Pass env"):
        gr.Controller(lambda step: step)
    with pytest.raises(TypeError, match="info is for an adapted env"):
        gr.Controller(policy)(seen({"a": 1}), {})
    with pytest.raises(ValueError, match="take a set of ids"):
        gr.Controller(policy)(seen({"a": 1}), truncated={"a": False})
