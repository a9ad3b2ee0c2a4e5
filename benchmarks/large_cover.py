"""Vertex cover on a random 5-regular graph: python -m benchmarks.large_cover RUN [NODES]."""

import argparse
import time

import networkx as nx

import graphrl as gr
from graphrl.tasks import VertexCover
from graphrl.tasks.vertex_cover import reference

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("nodes", type=int, nargs="?", default=100_000)
    arguments = parser.parse_args()
    graph = nx.random_regular_graph(5, arguments.nodes, seed=0)
    found = VertexCover.solve(gr.load_run(arguments.run).policy, graph)
    print(f"policy {found.objective} in {found.seconds:.1f} s; the leaf rule {found.baseline}")
    started = time.perf_counter()
    size = reference.check(graph, reference.lowest_degree(graph))
    print(f"the min-degree rule {size} in {time.perf_counter() - started:.1f} s")
