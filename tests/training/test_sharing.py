"""No two processes of a run play the same instances of a function, nor does a resumed run."""

import random
from functools import partial
from itertools import count, islice

import pytest

import graphrl as gr
from graphrl.envs.instances import InstanceFunction
from graphrl.training.sharing import InstanceShare
from tests.training.test_instances import PPO, TINY, Echo


def numbers():
    yield from range(1000)


def shuffled(rng):
    yield from rng.permutation(30).tolist()


@pytest.mark.parametrize("function", [numbers, shuffled, lambda: count(), lambda: random.random()])
def test_the_workers_of_all_learners_together_play_what_one_process_would(function):
    source = InstanceFunction(function)
    shares = [worker for learner in InstanceShare(7).split(2) for worker in learner.split(3)]
    played = [list(islice(share.stream(source, seed), 5)) for seed, share in enumerate(shares)]
    in_turn = [instance for turn in zip(*played, strict=True) for instance in turn]
    assert in_turn == list(islice(source.stream(7), 30))


def test_a_generator_goes_on_when_a_run_resumes_in_other_processes(tmp_path):
    env, options = partial(Echo, str(tmp_path / "notes")), TINY | {"validations": 0, "num_envs": 4}
    for stage, (learners, workers) in enumerate([(1, 0), (2, 0), (1, 2), (1, 0)], 1):
        options |= {"frames": 12 * stage, "learners": learners, "workers": workers}
        gr.train(env, PPO, instances=numbers, out=tmp_path / "run", resume=True, **options)
    played = [float(line) for line in (tmp_path / "notes").read_text().split()]
    assert len(played) == len(set(played)) == 12 * 5  # the first batch only sets the scaling
    assert max(played) < 12 * 5 + 4 * 3  # each stop drops the episodes that had just begun


def test_shares_that_go_on_from_different_places_stay_apart():
    first, second = InstanceShare(0, 0, 2, drawn=7), InstanceShare(0, 1, 2, drawn=8)
    assert list(islice(first.stream(InstanceFunction(numbers), 0), 2)) == [8, 10]
    assert list(islice(second.stream(InstanceFunction(numbers), 0), 2)) == [9, 11]
    assert (first.drawn, second.drawn) == (11, 12)


def test_a_function_that_draws_one_instance_from_rng_is_called_only_for_what_is_played():
    calls = []
    source = InstanceFunction(lambda rng: calls.append(rng.random()) or calls[-1])
    assert [next(InstanceShare(0, 3, 8, drawn=50).stream(source, seed=1))] == calls
