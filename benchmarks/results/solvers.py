"""HiGHS, CP-SAT and PyVRP on our problems. Each runs on one core, for a given time."""

import os
from collections import defaultdict

import networkx as nx
import numpy as np
import psutil
import pyvrp
from pyvrp.stop import MaxRuntime
from scipy.optimize import LinearConstraint, milp

from graphrl.tasks.flexible_job_shop import instances, reference
from graphrl.tasks.tsp.instances import Cities
from graphrl.tasks.tsp.labels import routing_problem, tour_of
from graphrl.tasks.tsp.reference import farthest_insertion, two_opt


def highs(graph: nx.Graph, seconds: float) -> int:
    """The size of the independent set that it finds, or 0 if it finds none in time."""
    ones = np.ones(len(graph))
    one_end = LinearConstraint(nx.incidence_matrix(graph).T, ub=1)
    options = {"time_limit": seconds}
    found = milp(-ones, integrality=ones, bounds=(0, 1), constraints=one_end, options=options)
    return 0 if found.x is None else round(-found.fun)


def cp_sat(jobs: instances.Jobs, seconds: float) -> int:
    """The checked makespan of a flexible shop. In a plain one, each operation has one machine."""
    from ortools.sat.python import cp_model  # only these two tables need it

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

    solver = cp_model.CpSolver()
    # One worker would leave out most of its methods, so eight share one core.
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = seconds, 8
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {psutil.Process().cpu_num()})
    solver.solve(model)
    os.sched_setaffinity(0, cores)
    schedule = [
        [[max(on, key=lambda own: solver.value(on[own])), solver.value(at)] for on, at in steps]
        for steps in variables
    ]
    return reference.check(jobs, schedule)


def pyvrp_tour(cities: Cities, seconds: float) -> float:
    """The length of its tour, from the baseline's."""
    data, start = routing_problem(cities, two_opt(cities, farthest_insertion(cities)))
    found = pyvrp.solve(data, MaxRuntime(seconds), collect_stats=False, initial_solution=start)
    return cities.length(tour_of(found.best))
