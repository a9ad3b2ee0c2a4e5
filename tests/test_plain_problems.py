"""The defaults learn the plain problems. ``benchmarks.plain`` trains them for longer."""

import numpy as np
import pytest

import graphrl as gr
from benchmarks.plain import held_out, sb3, tuned_on
from benchmarks.plain.base import rule_return, score
from benchmarks.plain.flat import Flat


@pytest.mark.parametrize("problem", tuned_on.PROBLEMS + held_out.PROBLEMS)
def test_a_problem_is_a_valid_env_whose_rule_beats_random_play(problem):
    gr.check_env(problem)
    random = gr.evaluate(gr.RandomPolicy(problem()), problem, episodes=10, seed=1000)
    assert rule_return(problem, 10) > random.mean_return


@pytest.mark.parametrize(
    ("problem", "frames"),
    [
        (tuned_on.Maze, 2048),
        (tuned_on.Tour, 2048),
        (tuned_on.Unblock, 2048),
        (tuned_on.Gather, 4096),
        (tuned_on.Depot, 1024),
        (held_out.Couriers, 1024),
        (held_out.Taxis, 2048),
    ],
)
def test_a_short_run_gets_most_of_the_way_to_the_rule(problem, frames):
    run = gr.train(problem, gr.PPO(frames_per_batch=256), frames=frames, validations=0)
    assert score(problem, run.policy, episodes=30) > 0.7


@pytest.mark.parametrize("problem", tuned_on.PROBLEMS + held_out.PROBLEMS)
def test_the_flat_form_for_sb3_gives_the_rule_its_return_and_allows_its_actions(problem):
    team = Flat(problem)

    def rule(seen):
        env, action = team.env, team.env.rule()
        if problem is held_out.Couriers:
            action = {agent: env.streets[1, street] for agent, street in action.items()}
        elif problem is held_out.Tolls:
            action = env.roads[1, action]
        elif problem is held_out.Taxis:
            action = 9 * action["rider"] + action["taxi"]
        elif problem is held_out.Homing:
            action = {drone: move / 20 for drone, move in action.items()}
        by_agent, masks = action if isinstance(action, dict) else {0: action}, team.masks()
        assert masks is None or all(masks[agent, chosen] for agent, chosen in by_agent.items())
        return np.array([by_agent.get(agent, 0) for agent in team.agents])

    assert sb3.mean_return(team, rule, 5) == pytest.approx(rule_return(problem, 5))
