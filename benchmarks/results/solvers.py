"""HiGHS, CP-SAT and PyVRP on our problems. Each runs on one core, for a given time."""

import os
from collections import defaultdict
from itertools import chain

import networkx as nx
import numpy as np
import psutil
import pyvrp
from ortools.sat.python import cp_model
from pyvrp.stop import MaxRuntime
from scipy.optimize import LinearConstraint, milp

from graphrl.tasks.flexible_job_shop import reference
from graphrl.tasks.max_cut import reference as cuts
from graphrl.tasks.shops import FlexibleJobs
from graphrl.tasks.tsp.instances import Cities
from graphrl.tasks.tsp.reference import farthest_insertion, routing_problem, tour_of, two_opt
from graphrl.tasks.vertex_cover import reference as covers


def highs(graph: nx.Graph, seconds: float) -> int:
    """The size of the independent set that it finds, or 0 if it finds none in time."""
    ones = np.ones(len(graph))
    one_end = LinearConstraint(nx.incidence_matrix(graph).T, ub=1)
    options = {"time_limit": seconds}
    found = milp(-ones, integrality=ones, bounds=(0, 1), constraints=one_end, options=options)
    return 0 if found.x is None else round(-found.fun)


def cp_sat_independent_set(graph: nx.Graph, seconds: float) -> int:
    """The checked size of its set. It starts from the min-degree rule's."""
    model, cover = cp_model.CpModel(), set(covers.lowest_degree(graph))
    inside = {node: model.new_bool_var("") for node in graph}
    for one, other in graph.edges:
        model.add_at_most_one(inside[one], inside[other])
    for node in graph:
        model.add_hint(inside[node], node not in cover)
    model.maximize(sum(inside.values()))
    solver = _solve(model, seconds)
    if solver.response_proto.solution:  # on a dense graph, its presolve can take all the time
        cover = {node for node in graph if not solver.value(inside[node])}
    return len(graph) - covers.check(graph, cover)


def cp_sat_cut(graph: nx.Graph, seconds: float, warm: bool = False) -> float:
    """The checked weight of its cut. The edges have whole weights.

    A ``warm`` start is from the cut of local search.
    """
    model, weights = cp_model.CpModel(), []
    side = {node: model.new_bool_var("") for node in graph}
    start = set(cuts.local_search(graph, [])) if warm else set()
    for one, other, weight in graph.edges(data="weight", default=1):
        is_cut = model.new_bool_var("")
        model.add(side[one] != side[other]).only_enforce_if(is_cut)
        model.add(side[one] == side[other]).only_enforce_if(~is_cut)
        weights.append(int(weight) * is_cut)
        if warm:
            model.add_hint(is_cut, (one in start) != (other in start))
    if warm:
        for node in graph:
            model.add_hint(side[node], node in start)
    model.maximize(sum(weights))
    solver = _solve(model, seconds)
    return cuts.check(graph, [node for node in graph if solver.value(side[node])])


def cp_sat_shop(jobs: FlexibleJobs, seconds: float, warm: bool = False) -> int:
    """The checked makespan of a flexible shop. In a plain one, each operation has one machine.

    A ``warm`` start is from the schedule of the best dispatching rule.
    """
    model, by_machine, variables = cp_model.CpModel(), defaultdict(list), []
    horizon = sum(max(operation.values()) for job in jobs for operation in job)
    makespan = model.new_int_var(0, horizon, "")
    for job in jobs:
        ready, steps = 0, []
        for operation in job:
            start = model.new_int_var(0, horizon, "")
            runs_on = {machine: model.new_bool_var("") for machine in operation}
            model.add_exactly_one(runs_on.values())
            model.add(start >= ready)
            for machine, duration in operation.items():
                busy = model.new_optional_fixed_size_interval_var(
                    start, duration, runs_on[machine], ""
                )
                by_machine[machine].append(busy)
            ready = start + sum(operation[machine] * runs_on[machine] for machine in operation)
            steps.append((runs_on, start))
        model.add(makespan >= ready)
        variables.append(steps)
    for intervals in by_machine.values():
        model.add_no_overlap(intervals)
    model.minimize(makespan)
    if warm:
        plan = reference.best_of_rules(jobs)
        model.add_hint(makespan, reference.check(jobs, plan))
        for (runs_on, start), (chosen, time) in zip(chain(*variables), chain(*plan), strict=True):
            model.add_hint(start, time)
            for machine, is_used in runs_on.items():
                model.add_hint(is_used, machine == chosen)

    solver = _solve(model, seconds)
    schedule = [
        [
            [max(on, key=lambda machine: solver.value(on[machine])), solver.value(at)]
            for on, at in steps
        ]
        for steps in variables
    ]
    return reference.check(jobs, schedule)


def _solve(model: cp_model.CpModel, seconds: float) -> cp_model.CpSolver:
    solver = cp_model.CpSolver()
    # One worker would leave out most of its methods, so eight share one core.
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = seconds, 8
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {psutil.Process().cpu_num()})
    solver.solve(model)
    os.sched_setaffinity(0, cores)
    return solver


def pyvrp_tour(cities: Cities, seconds: float) -> float:
    """The length of its tour, from the baseline's."""
    data, start = routing_problem(cities, two_opt(cities, farthest_insertion(cities)))
    found = pyvrp.solve(data, MaxRuntime(seconds), collect_stats=False, initial_solution=start)
    return cities.length(tour_of(found.best))
