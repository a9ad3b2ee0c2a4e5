import re

import numpy as np
import pytest

import graphrl as gr
from examples import (
    behaviour_cloning,
    custom_parts,
    cvrp,
    deliveries,
    demo,
    fuel,
    offline_logs,
    plain_torchrl,
    plain_torchrl_agents,
    tune,
)


def test_plain_torchrl_learns():
    covers = plain_torchrl.main()
    assert covers[-1] < covers[0] - 2


def test_plain_torchrl_learns_shortest_paths_for_agents_that_come_and_go():
    assert plain_torchrl_agents.main() < 1.9


def test_a_clone_learns_from_a_rollout_file():
    assert behaviour_cloning.main() > 0.9


def test_iql_beats_the_rangers_whose_logs_it_learns_from():
    logged, learned = offline_logs.main()
    assert learned > 1.15 * logged


def test_the_demo_reports_each_method_and_saves_its_picture(capsys, tmp_path):
    demo.main(tmp_path / "demo.png", towns=3, frames=256, validations=0)
    rule, policy, optimum = map(float, re.findall(r" (\d+\.\d)\n", capsys.readouterr().out))
    assert optimum / 2 <= rule < optimum  # the bound of a greedy matching
    assert 0 < policy <= optimum
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_a_custom_head_on_an_image_learns_resumes_with_a_worker_and_loads(tmp_path):
    env, parts = custom_parts.Sprayers, custom_parts.PARTS
    settings = {"out": tmp_path, "resume": True, "validations": 0, **parts}
    gr.train(env, custom_parts.ALGORITHM, frames=3072, **settings)
    run = gr.train(env, custom_parts.ALGORITHM, frames=3584, workers=1, **settings)
    assert len(run.metrics["seconds"]) == 14
    result = gr.evaluate(gr.load_run(tmp_path, **parts).policy, env)
    assert result == gr.evaluate(run.policy, env)
    assert result.means()["agents/return"] > -0.1  # the best blind dose is off by 0.25


def test_optuna_prunes_trials_through_the_callback():
    trials = tune.main(trials=5, frames=1024).trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    assert min(len(trial.intermediate_values) for trial in trials) < 4


def test_the_routing_example_follows_its_solver_trains_and_searches_from_savings():
    task = deliveries.random_deliveries(np.random.default_rng(1))
    gr.check_env(cvrp.CVRP, instances=[task], episodes=1)
    env, routes = cvrp.CVRP(), deliveries.with_pyvrp(task)
    env.new_episode(task)
    earned = 0
    while len(env.left):
        env.observe()
        earned += env.act(env.action_towards(0, routes)).reward
    assert -1000 * earned == pytest.approx(env.check_solution(task, routes), rel=0.01)
    policy = cvrp.train(1, frames=1, num_envs=8).policy
    found = gr.solve(policy, cvrp.CVRP, task, seconds=1)
    assert found.objective <= found.baseline == env.check_solution(task, deliveries.savings(task))


def test_savings_and_fuel_are_those_on_paper():
    xy, demand = np.array([[0, 0], [3, 0], [3, 4], [-5, 0]]), np.array([0, 1, 3, 2])
    task = deliveries.Deliveries(xy, demand, 4, [1, 2, 3])
    assert sorted(map(sorted, deliveries.savings(task))) == [[1, 2], [3]]
    # The legs are 3, 4 and 5, with the loads 4, 3 and 0 of 4. The other way they are 4, 1 and 0.
    assert fuel.Fuel().cost(task, [[1, 2], [2, 1]]).tolist() == [
        3 * 2 + 4 * 1.75 + 5,
        5 * 2 + 4 * 1.25 + 3,
    ]
