import numpy as np
import pytest
from matplotlib.text import Annotation

import graphrl as gr
from graphrl.plots.charts import curves, solution_figure
from graphrl.tasks import JobShop
from tests import puzzles
from tests.cli.envs import Plain
from tests.support import Drift, Scripted, cast, seen


def test_an_agent_is_named_at_its_node_and_its_arrow_follows_its_edge():
    observation = seen({"$x$": 0, "b": 1}, [("$x$", "b"), ("b", "$x$")])
    env = cast([observation] * 2, action=gr.SelectEdge())
    figure = gr.draw(env.rollout(1)[0], env, positions=np.array([[0, 0], [3, 4]]))
    notes = [own for own in figure.axes[0].texts if isinstance(own, Annotation)]
    names = {own.get_text(): tuple(own.xy) for own in notes if own.get_text()}
    arrows = {(tuple(own.xyann), tuple(own.xy)) for own in notes if own.arrowprops}
    assert names == {r"\$x\$": (0, 0), "b": (3, 4)}
    assert arrows == {((0, 0), (3, 4)), ((3, 4), (0, 0))}


@pytest.mark.parametrize(
    "make_env", [Drift, puzzles.Doors, puzzles.Toll, puzzles.Paint, puzzles.Mixed, puzzles.Whisper]
)
def test_every_kind_of_action_shows(make_env, tmp_path):
    env = make_env()
    step = env.rollout(1)[0]
    for name, own in (("with", step), ("without", step.exclude(*env.action_keys))):
        gr.draw(own, env).savefig(tmp_path / f"{name}.png", dpi=30)
    assert (tmp_path / "with.png").read_bytes() != (tmp_path / "without.png").read_bytes()


def test_a_later_node_is_pointed_at_from_the_earlier_and_a_pass_is_named():
    node = gr.SelectNode(optional=True)
    action = {"u": node, "v": gr.After("u", gr.SelectNode(), among="others")}
    env = Scripted([gr.Observation({"x": [0, 1], "edge_index": []})], action=action)

    def drawn(u, v):
        step = env.reset().update({"action": {"u": u, "v": v}})
        (axes,) = gr.draw(step, env, positions=np.array([[0, 0], [3, 4]])).axes
        return [(tuple(own.xyann), tuple(own.xy)) for own in axes.texts], axes.get_xlabel()

    assert drawn(1, 0) == ([((3, 4), (0, 0))], "")
    assert drawn(-1, -1) == ([], "pass")


def test_a_plain_envs_graph_is_drawn():
    env = Plain()
    figure = gr.draw(env.rollout(1)[0], env, positions=np.array([[0, 0], [3, 4]]))
    (edge,) = figure.axes[0].collections[0].get_segments()
    assert edge.tolist() == [[0, 0], [3, 4]]


def test_charts_hold_their_numbers_and_keep_labels_as_text(tmp_path):
    figure = curves({r"_$\bad$": [{"m": [(1, 5.0), (2, 7.0)]}]}, ["m"])
    figure.savefig(tmp_path / "curves.png")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 5], [2, 7]]
    assert len(figure.axes[0].get_legend().texts) == 1
    bars = solution_figure(JobShop(), [[(1, 3)], [(0, 4)]], [[2], [0]], "shop").axes[0].patches
    assert [(bar.get_x(), bar.get_width(), round(bar.get_center()[1])) for bar in bars] == [
        (2, 3, 1),
        (0, 4, 0),
    ]


def test_seeds_are_a_mean_with_a_band_of_one_standard_error():
    runs = [{"m": [(0, 0.0), (4, 4.0)]}, {"m": [(0, 2.0), (2, 6.0), (4, 4.0), (8, 9.0)]}]
    (axes,) = curves({"both": runs}, ["m"]).axes
    assert axes.lines[-1].get_xydata().tolist() == [[0, 1], [2, 4], [4, 4]]
    corners = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices.round(6)}
    assert corners == {(0, 0), (0, 2), (2, 2), (2, 6), (4, 4)}
