"""The baseline that plays episodes is the one that solves files."""

import pickle

import networkx as nx
import numpy as np
import pytest

import graphrl as gr
from graphrl import tasks
from graphrl.tasks import JobShop, MaxCut, VertexCover
from graphrl.tasks.shops import generate


@pytest.mark.parametrize("name", [n for n in tasks.__all__ if n[0].isupper()])
def test_every_task_has_one(name):
    assert issubclass(getattr(tasks, name), gr.HasBaseline)


def test_job_shop_dispatches_by_most_work_remaining():
    rng = np.random.default_rng(0)
    for jobs in (generate(rng, 6, 4) for _ in range(5)):
        found = gr.solve(JobShop.baseline, JobShop, jobs)
        assert found.objective == found.baseline


def test_vertex_cover_is_exact_on_trees_and_else_takes_the_highest_degree():
    trees = [nx.random_labeled_tree(15, seed=seed) for seed in range(5)]
    covers = gr.evaluate(VertexCover.baseline, VertexCover, instances=trees).extras["cover"]
    assert covers == [len(nx.max_weight_matching(tree)) for tree in trees]  # König's theorem
    assert (
        gr.solve(VertexCover.baseline, VertexCover, nx.complete_bipartite_graph(5, 2)).objective
        == 2
    )


def test_max_cut_does_at_least_as_well_as_local_search_from_the_same_start():
    for seed in range(3):
        graph, rng = nx.gnm_random_graph(12, 30, seed), np.random.default_rng(seed)
        nx.set_edge_attributes(graph, {edge: rng.normal() for edge in graph.edges}, "weight")
        found = gr.solve(MaxCut.baseline, MaxCut, graph, seed=seed)
        assert found.objective >= found.baseline - 1e-6


def test_the_baseline_runs_when_it_is_first_read(monkeypatch):
    calls = []
    monkeypatch.setattr(
        VertexCover, "baseline_solution", lambda _, graph, *rest: calls.append(rest) or [0, 1]
    )
    star = nx.star_graph(4)
    found = gr.solve(VertexCover.baseline, VertexCover, star, samples=2, seed=5, baseline=False)
    assert (found.objective, calls) == (1, [])
    assert (found.baseline, found.baseline, calls) == (2, 2, [(2, 5)])


def test_a_result_is_pickled_with_its_baseline_and_without_its_env():
    found = gr.solve(
        VertexCover.baseline, lambda num_envs: VertexCover(num_envs=num_envs), nx.star_graph(4)
    )
    copy = pickle.loads(pickle.dumps(found))
    assert (copy, copy.baseline, copy.seconds) == (found, 1, found.seconds)
