"""``gr.solve``."""

from __future__ import annotations

import copy
import math
import os
import time
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from graphrl.agents.schema import EnvSchema
from graphrl.envs.graph_env import GraphEnv
from graphrl.envs.instances import require_takes_instances
from graphrl.envs.protocol import Problem, Solution, has_solutions, objective_of, overrides
from graphrl.envs.seeding import seeded
from graphrl.envs.vectors import bare_envs, vectorized
from graphrl.errors import InputError
from graphrl.inference.evaluation import MakeEnv, require_playable, require_policy_fits
from graphrl.inference.search.beam import require_branches
from graphrl.inference.search.loop import Search
from graphrl.inference.search.ranking import BestEpisode, Candidate
from graphrl.policy.steps import PolicyLike, device_of
from graphrl.progress import progress_bar
from graphrl.settings import require_seconds


def solve(
    policy: PolicyLike,
    env: MakeEnv,
    instance: object,
    *,
    samples: int | None = None,
    seconds: float | None = None,
    beam: int | None = None,
    start: Solution = None,
    baseline: bool = True,
    seed: int = 0,
    max_steps: int | None = None,
    progress: bool = True,
) -> BestEpisode:
    """Play one instance greedily, and with a budget search for something better.

    The result is never worse than the greedy episode, ``start`` or a baseline that went in. Ctrl-C
    returns the best so far.

    Args:
        policy: a function or module that writes actions into a TensorDict. It plays in eval mode.
        env: an env class, or a function that makes an env, perhaps under transforms. It has
            ``new_episode(self, instance=None)`` or ``new_episodes(self, which, instances=None)``.
        instance: whatever the env takes. A :class:`Problem` reads a ``str`` or a path as a file.
        samples: also play this many sampled episodes. A policy from Q-learning never samples, so
            its episodes differ only if the env's do.
        seconds: or search for this long, by sampling, rebuilding parts and the env's
            ``improve_solution``. The greedy episode is always finished.
        beam: or follow this many of the likeliest sequences of actions, in copies of a
            ``GraphEnv``.
        start: a feasible solution of a :class:`Problem`, such as your heuristic's.
        baseline: with a budget or ``start``, the env's ``baseline_solution`` goes in too. False
            leaves it out, to measure the policy alone.
        seed: seeds the env and the policy's draws. The global generators are left as they were.
        max_steps: give up an episode that goes on for longer, as a greedy policy may loop. By
            default that is 10,000, unless the env has a limit or checks solutions.
        progress: show a bar after a second, if there is a terminal or a notebook.

    Returns:
        A :class:`BestEpisode`: the actions and the return, and a :class:`Problem`'s checked
        solution. If nothing was feasible, a ``ValueError`` gives the reasons.

    Examples:
        >>> import networkx as nx
        >>> from graphrl.tasks import VertexCover
        >>> policy = gr.RandomPolicy(VertexCover())
        >>> gr.solve(policy, VertexCover, nx.path_graph("abc"), samples=32).solution
        ['b']
    """
    started = time.monotonic()
    budgets = {"samples": samples, "seconds": seconds, "beam": beam}
    if len(passed := [name for name, budget in budgets.items() if budget is not None]) > 1:
        raise InputError(f"Give {passed[0]} or {passed[1]}, and not both.")
    if seconds is not None:
        require_seconds(seconds)
    require_playable(policy, samples=samples, beam=beam, max_steps=max_steps)
    if instance is None:
        raise ValueError("solve needs an instance, got None. gr.evaluate plays generated ones.")
    if not isinstance(baseline, bool):
        raise TypeError(
            f"baseline is True or False, got {baseline!r:.60}. Pass a solution as start."
        )
    with seeded(seed, device_of(policy)), ExitStack() as cleanup:
        single = cleanup.enter_context(vectorized(env, 1))
        require_policy_fits(policy, EnvSchema.of(single))
        require_takes_instances(bare := bare_envs(single)[0])
        if beam is not None:
            require_branches(single)
        if isinstance(bare, Problem) and isinstance(instance, str | os.PathLike):
            instance = bare.read_instance(Path(instance).expanduser())
        _require_fitting_hooks(bare)
        original = copy.deepcopy(instance) if isinstance(bare, GraphEnv) else instance
        is_trivial = has_solutions(bare) and bare.instance_size(instance) == 0
        given = [] if start is None else [_checked_start(bare, instance, start)]
        bar = cleanup.enter_context(progress_bar(progress, delay=1, leave=False))
        search = Search(policy, env, single, instance, seed, max_steps, bar, cleanup)
        ranking, interrupted, rule = search.ranking, False, None
        try:
            if has_solutions(bare) and (is_trivial or (baseline and (passed or given))):
                rule = _baseline(bare, instance, samples, seed)
                if rule is not None:
                    given.append(rule)
            if not is_trivial:
                search.play_greedily()
                for candidate in given:
                    ranking.offer(candidate)
                if seconds is not None:
                    search.go_on_until(started, seconds)
                elif samples is not None:
                    search.sample(samples)
                elif beam is not None:
                    search.follow_beam(beam)
        except KeyboardInterrupt:
            if ranking.best is None and not given:
                raise
            interrupted = True
        for candidate in given:  # again, as episode_cost may have preferred a worse objective
            ranking.offer(candidate)
        found = ranking.result()
        if has_solutions(bare):
            _require_objective_holds(bare, original, found)
    if rule is not None:
        found.used_baseline, found._baseline = True, rule.objective
    elif has_solutions(bare):
        found._baseline = partial(_baseline_objective, env, instance, samples, seed)
    found.interrupted, found.seconds = interrupted, time.monotonic() - started
    return found


def _require_fitting_hooks(env: object) -> None:
    name = type(env).__name__
    if isinstance(env, Problem) and env.minimize not in (True, False, None):
        raise TypeError(f"{name}.minimize must be True or False, got {env.minimize!r:.60}.")
    if overrides(env, "paste_part") and not overrides(env, "cut_part"):
        raise TypeError(f"{name} has paste_part, but no cut_part.")


def _require_objective_holds(problem: Problem, original: object, found: BestEpisode) -> None:
    """A copy for each call of a hook would slow the search, so it looks once, at the end."""
    try:
        objective = objective_of(problem, original, copy.deepcopy(found.solution))
    except ValueError:
        objective = math.nan
    if found.objective is None or not math.isclose(objective, found.objective, rel_tol=1e-6):
        raise TypeError(
            f"The best solution had the objective {found.objective}, and checked again it has "
            f"{objective}. No method of {type(problem).__name__} may change the instance that it "
            "is passed, and check_solution may not change the solution."
        )


def _checked_start(env: object, instance: object, start: Solution) -> Candidate:
    if not has_solutions(env):
        raise TypeError(
            f"start is a solution, and {type(env).__name__} checks none. Make it a gr.Problem with "
            "current_solution and check_solution."
        )
    candidate = Candidate.without_episode(instance, copy.deepcopy(start), "start")
    try:
        candidate.found.objective = objective_of(env, instance, candidate.found.solution)
    except Exception as error:
        error.add_note("This is about the solution that was passed as start.")
        raise
    return candidate


def _baseline(
    problem: Problem, instance: object, samples: int | None, seed: int
) -> Candidate | None:
    try:
        with seeded(seed):
            solution = problem.baseline_solution(instance, samples, seed)
    except Exception as error:
        error.add_note("This is about baseline_solution(instance, samples, seed).")
        raise
    if solution is None:
        return None
    rule = Candidate.without_episode(instance, solution, "baseline")
    try:
        rule.found.objective = objective_of(problem, instance, solution)
    except ValueError as error:
        warnings.warn(
            f"The baseline's solution is not feasible, and is left out: {error}", stacklevel=3
        )
        return None
    return rule


def _baseline_objective(
    env: MakeEnv, instance: object, samples: int | None, seed: int
) -> float | None:
    with seeded(seed), vectorized(env, 1) as single:
        rule = _baseline(bare_envs(single)[0], instance, samples, seed)
    return None if rule is None else rule.objective
