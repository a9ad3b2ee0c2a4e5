"""Tune the rules of the tasks with agents: python -m benchmarks.tune [RULE...]

The episodes are generated from another seed than those of the results.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import graphrl as gr
from benchmarks.results.rules import Assignment, Steering
from graphrl.integrations.mpe import simple_spread
from graphrl.integrations.vmas import navigation
from graphrl.tasks import Routing, Swarm
from graphrl.tasks.routing.reference import LINK_STATE_WEIGHTS, WEIGHTS, best_links
from graphrl.tasks.swarm.reference import Repulsion

Score = Callable[[Sequence[float]], float]


def routing_return(weights: Sequence[float]) -> float:
    env = partial(Routing, 50, link_state=len(weights) > len(WEIGHTS))
    result = gr.evaluate(partial(best_links, weights=weights), env, episodes=24, seed=7)
    return result.means()["agents/return"]


def swarm_return(values: Sequence[float]) -> float:
    result = gr.evaluate(Repulsion(*values), partial(Swarm, 100), episodes=4, seed=7)
    return result.means()["agents/return"]


def spread_return(values: Sequence[float]) -> float:
    env = partial(simple_spread, 4, landmarks=True)
    return gr.evaluate(Assignment(*values), env, episodes=32, seed=7).means()["agents/return"]


def navigation_return(values: Sequence[float]) -> float:
    env = partial(navigation, 6)
    return gr.evaluate(Steering(*values), env, episodes=16, seed=7).means()["agents/return"]


def climb(score: Score, start: Sequence[float], steps: Sequence[float]) -> None:
    """Move one value at a time for as long as that helps, and then in steps of half the size."""
    values, best = list(start), score(start)
    for share in (1, 0.5):
        for place, step in enumerate(steps):
            for change in (share * step, -share * step):
                before = best
                while True:
                    tried = [*values[:place], values[place] + change, *values[place + 1 :]]
                    if (found := score(tried)) <= best:
                        break
                    values, best = tried, found
                if best > before:
                    break
        print([round(value, 3) for value in values], f"return {best:.3f}", flush=True)


RULES = {
    "routing": (routing_return, WEIGHTS, [0.5] * len(WEIGHTS)),
    "link_state": (routing_return, LINK_STATE_WEIGHTS, [0.25] * len(LINK_STATE_WEIGHTS)),
    "swarm": (swarm_return, Repulsion(), [1, 0.06, 0.3, 0.04, 1]),
    "simple_spread": (spread_return, Assignment(), [0.1, 0.1, 0.1, 1]),
    "navigation": (navigation_return, Steering(), [2, 0.5, 0.05, 5, 0.3]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", help=f"some of {', '.join(RULES)}")
    for name in parser.parse_args().rules or RULES:
        print(name)
        climb(*RULES[name])
