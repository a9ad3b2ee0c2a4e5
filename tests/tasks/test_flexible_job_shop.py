from functools import partial
from itertools import permutations, product

import numpy as np
import pytest
from matplotlib.figure import Figure

import graphrl as gr
from graphrl.tasks import FlexibleJobShop
from graphrl.tasks.flexible_job_shop import reference
from graphrl.tasks.shops import generate_flexible

FILE = "2 3 1.5\n2 2 1 3 2 5 1 2 2\n2 1 1 4 2 2 1 1 9\n"
JOBS = [[{0: 3, 1: 5}, {1: 2}], [{0: 4}, {1: 1, 0: 9}]]
RANDOM = gr.RandomPolicy(FlexibleJobShop())


def read(folder, text):
    (folder / "shop.fjs").write_text(text)
    return FlexibleJobShop().read_instance(folder / "shop.fjs")


@pytest.mark.parametrize("sizes", [(1, 1), ((2, 4), (2, 5))])
def test_it_passes_the_checker(sizes):
    gr.check_env(partial(FlexibleJobShop, *sizes))


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        FILE.replace(" 1.5", ""),
        "my shop\n" + FILE.replace("1.5", "1,5"),
        "2 3\n2 2 0 3 1 5 1 1 2\n2 1 0 4 2 1 1 0 9\n",
    ],
)
def test_brandimartes_layout_is_read(tmp_path, text):
    assert read(tmp_path, text) == JOBS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE[:-3], "line 3: the line ends where a duration should follow"),
        (FILE + "1 1 1 1", "says 2 jobs, but more lines"),
        (FILE.replace("1 9", "1 9 7"), "line 3: numbers follow"),
        (FILE.replace("1 9", "4 9"), "a machine must be a whole number from 0 to 3"),
        (FILE.replace("1 9", "2 9"), "machine 2 twice"),
        (FILE.replace("1 9", "1 2.5"), "a duration must be a whole number"),
        ("1 2\n1 2 0 1 2 1", "0 and 2 are used"),
        ("2 2\n0 3 1 2\n1 4 0 1", "line 2: numbers follow"),  # a plain job shop
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "jobs", [[], [[{}]], [[(0, 3)]], [[{0: 1.5}]], [[{-1: 1}]], [[{10**10: 1}]]]
)
def test_a_wrong_shop_is_refused(jobs):
    with pytest.raises(ValueError, match=r"flexible shop|limit"):
        gr.solve(RANDOM, FlexibleJobShop, jobs)


def test_the_checker_and_the_rules():
    assert reference.check(JOBS, [[[1, 0], [1, 5]], [[0, 0], [1, 7]]]) == 8
    for schedule, message in [
        ([[[0, 0], [0, 3]], [[0, 5], [1, 9]]], "wrong machine 0"),
        ([[[0, 0], [1, 3]], [[0, 2], [1, 6]]], "Machine 0 runs two"),
        ([[[0, 0], [1, 2]], [[0, 3], [1, 7]]], "Job 0 starts"),
    ]:
        with pytest.raises(ValueError, match=message):
            reference.check(JOBS, schedule)
    ends_first = reference.dispatch(JOBS, reference._MACHINE_RULES[0], reference._JOB_RULES[-1])
    assert ends_first == [[[0, 0], [1, 3]], [[0, 3], [1, 7]]]
    assert reference.check(JOBS, reference.best_of_rules(JOBS)) == 8


@pytest.mark.parametrize("seed", range(3))
def test_samples_reach_the_best_of_all_orders_and_machines(seed):
    jobs = [job[:2] for job in generate_flexible(np.random.default_rng(seed), 3, 2)]

    def makespan(order, machines):
        ends, free, done = [0] * 3, [0] * 2, [0] * 3
        for job in order:
            machine = machines[2 * job + done[job]]
            ends[job] = free[machine] = (
                max(ends[job], free[machine]) + jobs[job][done[job]][machine]
            )
            done[job] += 1
        return max(ends)

    orders, choices = set(permutations([0, 1, 2] * 2)), product(*(op for job in jobs for op in job))
    best = min(makespan(*own) for own in product(orders, choices))
    assert gr.solve(RANDOM, FlexibleJobShop, jobs, samples=500).objective == best


def test_the_return_is_a_constant_less_the_makespan():
    jobs = generate_flexible(np.random.default_rng(0), 4, 3)
    found = [gr.solve(RANDOM, FlexibleJobShop, jobs, seed=seed) for seed in range(5)]
    returns, makespans = np.array([(own.episode_return, own.objective) for own in found]).T
    assert np.corrcoef(returns, makespans)[0, 1] == pytest.approx(-1)
    assert [own.extras["makespan"] for own in found] == makespans.tolist()


def test_empty_jobs_and_operations_and_unused_machines_are_scheduled_and_drawn():
    jobs = [[], [{4: 0}, {4: 3, 1: 0}], [{4: 2}]]
    found, axes = gr.solve(RANDOM, FlexibleJobShop, jobs, samples=32), Figure().subplots()
    assert (found.objective, found.solution[0]) == (2, [])
    FlexibleJobShop().draw_solution(jobs, found.solution, axes)
    assert len(axes.patches) == 3


def test_an_instance_is_played_alike_beside_others():
    shops = [
        generate_flexible(np.random.default_rng(0), *size) for size in [(2, 2), (5, 4), (3, 6)]
    ]
    policy = gr.GraphActor(FlexibleJobShop())
    alone = [gr.solve(policy, FlexibleJobShop, jobs).objective for jobs in shops]
    assert gr.evaluate(policy, FlexibleJobShop, instances=shops).extras["makespan"] == alone


def test_the_baseline_runs_the_job_with_most_work_where_it_ends_first():
    jobs = [[{0: 2, 1: 3}], [{0: 4, 1: 9}]]
    found = gr.solve(FlexibleJobShop.baseline, FlexibleJobShop, jobs)
    assert found.solution == [[[1, 0]], [[0, 0]]]
