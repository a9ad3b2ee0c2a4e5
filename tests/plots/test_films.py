"""``gr.film``."""

import io

import gymnasium
import networkx as nx
import numpy as np
import pytest
from PIL import Image, ImageSequence

import graphrl as gr
from graphrl.tasks import VertexCover
from tests.inference.test_solving import Take


def frames_of(film):
    return [
        np.array(f.convert("RGB")) for f in ImageSequence.Iterator(Image.open(io.BytesIO(film.gif)))
    ]


def test_the_graph_is_drawn_for_each_step_and_a_notebook_can_show_it(tmp_path):
    graph = nx.disjoint_union(nx.star_graph(3), nx.star_graph(2))
    film = gr.film(VertexCover.baseline, VertexCover, tmp_path / "a.gif", instance=graph)
    assert len(frames_of(film)) == 2  # one for each hub
    assert (tmp_path / "a.gif").read_bytes() == film.gif
    assert film._repr_html_().startswith('<img src="data:image/gif;base64,R0lGOD')


def test_an_envs_own_pictures_run_from_its_start_to_its_end():
    class Shown(Take):
        def render(self):
            return np.full((4, 4, 3), 100 * len(self.taken), np.uint8)

    film = gr.film(gr.RandomPolicy(Shown()), Shown)
    assert [frame[0, 0, 0] for frame in frames_of(film)] == [0, 100, 200]


@pytest.mark.parametrize("mode", [None, "rgb_array"])
def test_a_wrapped_env_renders_itself(mode):
    def make():
        return gr.from_gymnasium(gymnasium.make("CartPole-v1", render_mode=mode))

    assert frames_of(gr.film(gr.RandomPolicy(make()), make, max_steps=3))[0].shape == (400, 600, 3)


@pytest.mark.parametrize(
    ("name", "message"), [("a.mp4", "must end in .gif"), ("no/a.gif", "no folder")]
)
def test_a_file_that_cannot_be_written_is_refused_first(name, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        gr.film(VertexCover.baseline, VertexCover, tmp_path / name)
