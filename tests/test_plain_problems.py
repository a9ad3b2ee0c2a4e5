"""The defaults learn the plain problems. ``benchmarks.plain`` trains them for longer."""

import pytest

import graphrl as gr
from benchmarks.plain import held_out, tuned_on
from benchmarks.plain.base import rule_return, score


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
