"""Training and evaluating on the caller's instances."""

import random
from collections import Counter
from functools import partial

import networkx as nx
import pytest
import torch
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.utils import from_networkx
from torchrl.envs import StepCounter

import graphrl as gr
from graphrl.integrations.mpe import simple_spread
from graphrl.tasks import JobShop, MaxCut, Routing, Swarm, VertexCover
from tests.support import PLAIN, starting_workers_by

PPO = gr.PPO(frames_per_batch=12, epochs=1)
TINY = {"encoder": {"hidden": 8, "depth": 1}, "num_envs": 2, "frames": 12, "validations": 1}


class Echo(gr.GraphEnv):
    """An instance is a number: the episode's return. It makes up none of its own."""

    def __init__(self, notes=""):
        super().__init__(PLAIN, action=gr.SelectNode())
        self.notes = notes

    def new_episode(self, instance):
        self.value = float(instance)

    def observe(self):
        return gr.Observation({"x": [self.value], "edge_index": []})

    def act(self, action):
        if self.notes:
            with open(self.notes, "a") as file:
                print(self.value, file=file)
        return gr.Outcome(self.value, terminated=True)


class EchoFiles(Echo, gr.Problem):
    def read_instance(self, path):
        return float(path.read_text())


class Echoes(gr.BatchedGraphEnv):
    """The same, but an episode takes as many steps as its number, and each pays 1."""

    def __init__(self, num_envs=1):
        super().__init__(PLAIN, action=gr.SelectNode(), num_envs=num_envs)
        self.left = torch.zeros(num_envs)

    def new_episodes(self, which, instances):
        self.left[which] = torch.tensor(instances).float()

    def observe(self):
        graph = {"x": self.left, "edge_index": [], "batch": torch.arange(self.num_envs)}
        return gr.Observation(graph)

    def act(self, action):
        self.left -= 1
        return gr.Outcome(1.0, terminated=self.left <= 0)


class Graphs(InMemoryDataset):
    def __init__(self, graphs):
        super().__init__()
        self.data, self.slices = self.collate(graphs)


def first_node(step):
    return step.set("action", torch.zeros(step.batch_size, dtype=torch.int64))


def trained_on(tmp_path, instances, **options):
    notes = tmp_path / "notes"
    notes.unlink(missing_ok=True)
    settings = TINY | {"validations": 0, "normalize": False} | options
    gr.train(partial(EchoFiles, str(notes)), PPO, instances=instances, **settings)
    return [float(line) for line in notes.read_text().split()]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a[1]").mkdir()
    for name, text in {"b.txt": "2", "a.txt": "1", "c.dat": "3", ".DS_Store": "?"}.items():
        (tmp_path / "a[1]" / name).write_text(text)
    return tmp_path / "a[1]"


@pytest.mark.parametrize("num_envs", [1, 2, 32])
@pytest.mark.parametrize("env", [Echo, Echoes, lambda: Echo().append_transform(StepCounter())])
def test_each_instance_is_evaluated_once_and_in_order(env, num_envs):
    values = [4, 1, 3, 1, 2]
    assert gr.evaluate(first_node, env, instances=values, num_envs=num_envs).returns == values


class NoisyEchoes(Echoes):
    def __init__(self, num_envs=1):
        super().__init__(num_envs)
        self.pay = torch.zeros(num_envs)

    def new_episodes(self, which, instances):
        super().new_episodes(which, instances)
        self.pay = torch.tensor(self.rng.random(self.num_envs)).where(which, self.pay)

    def act(self, action):
        return gr.Outcome(self.pay, terminated=True)


def test_draws_that_instances_share_do_not_depend_on_num_envs():
    play = partial(gr.evaluate, first_node, NoisyEchoes, instances=[1] * 4)
    assert play(num_envs=1) == play(num_envs=4)


def test_files_folders_patterns_and_functions_are_evaluated(folder, monkeypatch):
    def returns(instances, **options):
        return gr.evaluate(first_node, EchoFiles, instances=instances, **options).returns

    monkeypatch.chdir(folder)
    assert returns(folder) == returns(str(folder)) == [1, 2, 3]
    assert returns("*.txt") == [1, 2]
    assert returns(["c.dat", 7, folder / "a.txt"]) == [3, 7, 1]
    assert returns(lambda: (yield from [5, 6])) == [5, 6]
    for function in (lambda rng: rng.random(), lambda: random.random()):
        drawn = returns(function, episodes=3)
        assert drawn == returns(function, episodes=4, num_envs=1)[:3]
        assert len({*drawn, *returns(function, episodes=3, seed=1)}) == 6


def test_training_passes_over_a_list_in_new_orders(tmp_path, folder):
    played = trained_on(tmp_path, range(6), num_envs=1)
    assert sorted(played[:6]) == sorted(played[6:]) == [*range(6)]
    assert played[:6] != played[6:]
    assert played == trained_on(tmp_path, range(6), num_envs=1)
    assert Counter(trained_on(tmp_path, folder)) == {1: 4, 2: 4, 3: 4}
    assert Counter(trained_on(tmp_path, lambda: (yield from [5, 6]))) == {5: 6, 6: 6}


@pytest.mark.parametrize("function", [lambda rng: rng.random(), lambda: random.random()])
def test_workers_and_validation_draw_other_instances_from_a_function(function, tmp_path):
    with starting_workers_by("fork"):
        played = trained_on(tmp_path, function, workers=2, validations=1, validation_episodes=4)
    assert len(set(played)) == 12 + 4
    assert len(played) == 12 + 3 * 4  # greedy, sampled and random play


def test_validation_plays_its_own_instances_or_those_of_training_if_none_are_held_out():
    def validated(**options):
        return gr.train(Echo, PPO, **TINY, **options).metrics["validation/return"][0][1]

    assert validated(instances=[1], validation_instances=range(101)) == 50
    assert validated(instances=[1, 5], held_out=0) == 3
    assert validated(instances=[1, 5], held_out=0, validation_episodes=1) in (1, 5)
    with pytest.raises(TypeError, match="Pass validation_instances"):
        validated(instances=[1], validation=Echo)


@pytest.mark.parametrize("name", ["instances", "validation_instances"])
def test_a_bad_instance_is_named_before_anything_is_written(name, folder, tmp_path):
    (folder / "d.txt").write_text("four")
    (tmp_path / "empty").mkdir()
    for given, message in [
        ([folder / "a.txt", folder / "gone.txt"], "There is no file .*gone.txt"),
        (tmp_path / "empty", "There is no file in .*empty"),
        (folder, "The instance is .*d.txt"),
        ([1, 2, {}], rf"The instance is {name}\[2\]"),
        ([1, None], "cannot be None"),
        ([], f"{name} is empty"),
        (nx.path_graph(3), "Put a single instance in a list"),
        (from_networkx(nx.path_graph(3)), "Put a single instance in a list"),
        (folder.glob("*"), "For an iterator"),
        (lambda size: 1, "no argument, or one named rng"),
        (lambda: None, "gave None"),
    ]:
        with pytest.raises((OSError, ValueError, TypeError), match=message):
            gr.train(
                EchoFiles, PPO, **TINY, **{"instances": [1], name: given}, out=tmp_path / "run"
            )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "instances", "message"),
    [
        (Swarm, [1], r"Define new_episode\(self, instance=None\)"),
        (simple_spread, [1], "An adapted env takes no instances"),
        (Echo, "folder", "no gr.Problem"),
        (VertexCover, [nx.path_graph(2), nx.empty_graph(3)], r"instances\[1\]"),
        (Routing, [nx.path_graph(30)], "routers=30"),
        (Routing, [nx.empty_graph(6)], "a path between each two"),
        (MaxCut, [Data(edge_index=torch.tensor([[0], [1]]), num_nodes=1)], "has the node 1"),
        (MaxCut, [from_networkx(nx.Graph([(0, 1, {"edge_attr": 2.0})]))], "no edge_weight"),
        (
            MaxCut,
            [from_networkx(nx.DiGraph([(0, 1, {"weight": 1}), (1, 0, {"weight": 2})]))],
            "directed",
        ),
    ],
)
def test_what_an_env_cannot_take_is_refused_with_the_reason(env, instances, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gr.evaluate(first_node, env, instances=instances)


def test_a_run_goes_on_only_with_the_same_instances(folder, tmp_path):
    train = partial(gr.train, EchoFiles, PPO, **TINY | {"out": tmp_path / "run", "resume": True})
    assert train(instances=folder).config["instances"] == str(folder)
    moved = folder.rename(tmp_path / "moved")
    assert train(instances=moved, frames=24).metrics["seconds"][-1][0] == 24
    assert train(frames=32).config["instances"] == str(moved)
    with pytest.raises(ValueError, match="without validation_instances, so it must go on without"):
        train(validation_instances=moved)
    (moved / "a.txt").write_text("9")
    with pytest.raises(ValueError, match="other instances"):
        train(instances=moved)
    train(instances=[moved, 4], out=tmp_path / "mixed")
    with pytest.raises(ValueError, match="other instances"):
        train(instances=[moved, 5], out=tmp_path / "mixed")


def test_a_run_goes_on_only_with_the_same_kind_of_validation(tmp_path):
    env = partial(VertexCover, nodes=8)
    train = partial(
        gr.train, env, PPO, **TINY, instances=[nx.path_graph(4)], out=tmp_path, resume=True
    )
    assert train(validation=env).config["validation_args"]["nodes"] == 8
    assert train(frames=32).config["validation_args"]["nodes"] == 8
    with pytest.raises(ValueError, match="validation_args"):
        train(validation=partial(VertexCover, nodes=9))


@pytest.mark.filterwarnings("error:.*cannot be compared")
@pytest.mark.parametrize("form", [list, lambda graphs: Graphs(list(map(from_networkx, graphs)))])
def test_graphs_in_memory_are_known_again(form, tmp_path):
    train = partial(gr.train, VertexCover, PPO, **TINY | {"out": tmp_path, "resume": True})
    for _ in range(2):
        train(instances=form([nx.path_graph(4), nx.star_graph(3)]))
    with pytest.raises(ValueError, match="other instances"):
        train(instances=form([nx.path_graph(4), nx.cycle_graph(4)]))


@pytest.mark.parametrize("task", [VertexCover, MaxCut, partial(Routing, ticks=3)])
def test_a_task_plays_networkx_pyg_and_files_alike(task, tmp_path):
    graphs = [nx.cycle_graph(6), nx.star_graph(4), nx.wheel_graph(7)]
    for number, graph in enumerate(graphs):
        if task in (VertexCover, MaxCut):  # routing has no use for weights
            weights = {edge: sum(edge) % 3 + 1.0 for edge in graph.edges}
            nx.set_edge_attributes(graph, weights, "weight")
        nx.write_gml(graph, tmp_path / f"{number}.gml")
    data = list(map(from_networkx, graphs))
    policy = gr.train(task, PPO, instances=Graphs(data), **TINY).policy
    first, *others = (
        gr.evaluate(policy, task, instances=own) for own in (graphs, data, Graphs(data), tmp_path)
    )
    assert all(other == first for other in others)
    if task is VertexCover:
        assert gr.evaluate(task.baseline, task, instances=data).extras["cover"] == [3, 1, 4]
    if task in (VertexCover, MaxCut):
        from_pyg, from_nx = (gr.solve(policy, task, form[2]) for form in (data, graphs))
        assert from_pyg.objective == from_nx.objective


def test_job_shops_are_instances_too():
    shops = [[[(0, 3), (1, 2)], [(0, 1), (1, 1)]], [[(0, 5)], [(0, 2)], [(0, 1)]]]
    policy = gr.train(JobShop, PPO, instances=shops, **TINY).policy
    assert gr.evaluate(policy, JobShop, instances=shops).extras["makespan"][1] == 8


def test_a_function_may_draw_each_instance_into_one_object():
    box = torch.zeros(())
    drawn = gr.evaluate(first_node, Echo, instances=lambda: box.add_(1), episodes=3).returns
    assert drawn == [1, 2, 3]


@pytest.mark.parametrize("env", [Echo, Echoes, lambda: Echo().append_transform(StepCounter())])
def test_a_vector_records_a_list_of_instances_in_order(env):
    steps = gr.vectorize(env, 2, instances=[1, 0.5, 0.25]).rollout(3, break_when_any_done=False)
    assert steps["graph", "x"].concat().view(2, 3).T.flatten().tolist() == [1, 0.5, 0.25] * 2


def test_a_vectors_seed_decides_the_draws_of_a_function():
    def first_instances(seed):
        env = gr.vectorize(Echo, 2, instances=lambda rng: rng.random())
        env.set_seed(seed)
        return env.reset()["graph", "x"].concat().tolist()

    assert first_instances(0) == first_instances(0) != first_instances(1)


def test_reset_refuses_an_instance_that_it_would_not_play():
    with pytest.raises(TypeError, match=r"instances=\["):
        Swarm().reset(instance=3)
