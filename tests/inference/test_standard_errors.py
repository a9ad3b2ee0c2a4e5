import math

import pytest
from scipy import stats

import graphrl as gr
from tests.support import cast, seen


def test_errors_agree_with_scipy():
    first = gr.Evaluation([10, 20, 31, 45], [1, 1, 1, 1], extras={"cost": [1, 2, 3, 9]})
    second = gr.Evaluation([9, 18, 30, 41], [1, 1, 1, 1])
    expected = {"return": stats.sem(first.returns), "length": 0, "cost": stats.sem([1, 2, 3, 9])}
    assert first.standard_errors() == pytest.approx(expected)
    compared = first.compare(second)
    assert compared.keys() == {"return", "length"}
    difference, error = compared["return"]
    assert difference == 2
    assert difference / error == pytest.approx(stats.ttest_rel(first.returns, second.returns)[0])
    difference, error = first.compare(gr.Evaluation([1, 5], [1, 1]))["return"]
    welch = stats.ttest_ind(first.returns, [1, 5], equal_var=False)
    assert difference / error == pytest.approx(welch[0])
    assert math.isnan(gr.Evaluation([1], [1]).standard_errors()["return"])


def test_the_agents_of_an_episode_count_as_one_sample():
    pay = iter([0.0, 4.0, 8.0])

    def make_env():
        agents = dict.fromkeys("abc", 1.0)
        outcome = gr.Outcome(dict.fromkeys(agents, next(pay)), terminated=True)
        return cast([seen(agents)] * 2, [outcome])

    result = gr.evaluate(gr.RandomPolicy(cast([])), make_env, episodes=3)
    assert result.standard_errors()["agents/return"] == pytest.approx(stats.sem([0, 4, 8]))
