import itertools
from functools import partial

import numpy as np
import pytest
import torch

import graphrl as gr
from graphrl.envs.instances import give
from graphrl.inference.search.rebuilding import Rebuilder
from graphrl.tasks import JobShop
from graphrl.tasks.job_shop import reference
from graphrl.tasks.shops import PartlyScheduled, generate, keep_a_part, mirrored

JOBS = [[(0, 3), (1, 2)], [(1, 4), (0, 1)]]
UNEVEN = [[(2, 3), (2, 0), (0, 1)], [(2, 4), (1, 0), (1, 0)], [], [(0, 0)]]


def test_a_mirrored_schedule_runs_from_the_end():
    assert mirrored(JOBS, [[0, 4], [0, 4]]) == [[0, 3], [1, 2]]


@pytest.mark.parametrize(
    ("backwards", "starts"), [(False, [[5, 8], [0, 4]]), (True, [[0, 3], [5, 9]])]
)
def test_the_kept_operations_come_first_or_last(backwards, starts):
    found = gr.solve(JobShop.baseline, JobShop, PartlyScheduled(JOBS, backwards, [1, 1]))
    assert (found.solution, found.objective) == (starts, 10)


@pytest.mark.parametrize("jobs", [UNEVEN, generate(np.random.default_rng(0), 4, 3)])
def test_every_partial_shop_gives_a_feasible_schedule_of_the_whole(jobs):
    rng, starts = np.random.default_rng(0), reference.most_work_remaining(jobs)
    for _ in range(12):
        found = gr.solve(gr.RandomPolicy(JobShop()), JobShop, keep_a_part(jobs, starts, rng))
        starts = found.solution
        assert reference.check(jobs, starts) == found.extras["makespan"]


def test_slacks_equal_those_worked_out_by_hand():
    env = JobShop(bounds=True)
    give(env, lambda place: JOBS)
    graph = env.reset()["graph"]
    # The highest bound is machine 1's work of 6, and a mean operation takes 2.5.
    ops, machines = (-5 * graph[name, "slack"].concat()[:, :2].log() for name in ("op", "machine"))
    torch.testing.assert_close(ops, torch.tensor([[2.0, 1], [1, 0], [0, 1], [1, 2]]))
    torch.testing.assert_close(machines, torch.tensor([[1.0, 1], [0, 0]]))


@pytest.mark.parametrize("bounds", [False, True])
def test_a_shop_of_each_form_passes_the_checker_and_is_solved(bounds):
    env = partial(JobShop, (1, 4), (1, 3), bounds=bounds)
    gr.check_env(env, episodes=2)
    assert gr.solve(gr.GraphActor(env()), env, UNEVEN, samples=32).objective == 7


@pytest.fixture
def rebuilt(monkeypatch):
    """The instances that timed searches have rebuilt, on a clock that ticks when it is read."""
    monkeypatch.setattr("time.monotonic", itertools.count(0, 0.05).__next__)
    instances, take = [], Rebuilder.take

    def note(self, place, candidate, share_left):
        instances.append(candidate.found.instance)
        take(self, place, candidate, share_left)

    monkeypatch.setattr(Rebuilder, "take", note)
    return instances


def test_a_timed_search_rebuilds_the_best_schedule(rebuilt):
    jobs = generate(np.random.default_rng(0), 3, 3)
    found = gr.solve(JobShop.baseline, JobShop, jobs, seconds=6)
    assert set(map(type, rebuilt)) == {PartlyScheduled}
    assert found.objective <= reference.check(jobs, reference.most_work_remaining(jobs))


def test_a_subclass_rebuilds_only_if_it_says_so(rebuilt):
    class Plain(JobShop):
        pass

    class Rebuilding(JobShop):
        partial_instance = JobShop().partial_instance

    gr.solve(JobShop.baseline, Plain, JOBS, seconds=4)
    assert set(map(type, rebuilt)) == {list}  # nothing is kept
    rebuilt.clear()
    gr.solve(JobShop.baseline, Rebuilding, JOBS, seconds=4)
    assert set(map(type, rebuilt)) == {PartlyScheduled}


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_solve_takes_jobs_in_each_container(container):
    jobs = container([[(0, 3), (1, 2)], [(1, 4), (0, 1)]])
    assert gr.solve(JobShop.baseline, JobShop, jobs).objective == 6


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        ((0, float("nan")), "pair of whole numbers"),
        ((0, float("inf")), "pair of whole numbers"),
        ((0, None), "pair of whole numbers"),
        ((0, 1, 2), "pair of whole numbers"),
        ((0, 1.5), "got 1.5"),
        ((0, 2**60), "Use a larger unit"),
    ],
)
def test_a_bad_operation_is_refused_with_the_cause(operation, message):
    with pytest.raises(ValueError, match=message):
        gr.solve(JobShop.baseline, JobShop, [[(1, 1), operation]])
