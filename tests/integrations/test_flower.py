import json
import os
import subprocess
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml

import graphrl as gr
from examples.a2c import A2C
from graphrl.agents.schema import EnvSchema
from graphrl.cli.main import main
from graphrl.integrations.flower import client, local, server
from graphrl.integrations.flower.client import (
    ArrayRecord,
    ConfigRecord,
    MetricRecord,
    RecordDict,
    _ordered_algorithm,
    train_round,
)
from graphrl.integrations.flower.server import average
from graphrl.policy.scaling import summary_of
from graphrl.runs.checkpoint import NetworkForm, weights_of
from graphrl.tasks import Swarm
from graphrl.training.processes import ProcessTree, is_alive
from tests import puzzles
from tests.faulty import noted
from tests.support import learner_of
from tests.training.test_normalize import statistics


def answer(frames, **weights):
    arrays = ArrayRecord({name: torch.tensor(value) for name, value in weights.items()})
    return RecordDict({"arrays": arrays, "metrics": MetricRecord({"frames": frames})})


def test_weights_are_averaged_by_frames_and_keep_their_form():
    mean = average([answer(100, w=[1.0], n=3), answer(300, w=[3.0], n=7)])
    torch.testing.assert_close(mean, {"w": torch.tensor([2.5]), "n": torch.tensor(6)})
    with pytest.raises(ValueError, match=r"'v' is \[1\] there, and missing here"):
        average([answer(1, w=[1.0]), answer(1, v=[1.0])])
    with pytest.raises(ValueError, match=r"'w' is \[2\] there, and \[1\] here"):
        average([answer(1, w=[1.0]), answer(1, w=[1.0, 2.0])])


def test_what_leaves_a_client_has_one_form_for_any_graphs_and_agent_counts():
    weights = weights_of(learner_of(gr.SAC(), Swarm(), hidden=8))
    algorithm = {
        "name": "sac",
        "frames_per_batch": 8,
        "warmup_frames": 0,
        "updates": 1,
        "minibatch_size": 4,
    }
    order = {
        "algorithm": algorithm,
        "encoder": {"hidden": 8},
        "form": NetworkForm.today(EnvSchema.of(Swarm())),
    }
    order |= {"seed": 0, "frames": 8, "progress": [0, 1]}
    request = RecordDict(
        {"arrays": ArrayRecord(weights), "config": ConfigRecord({"order": json.dumps(order)})}
    )
    for robots in (2, 7):
        own, state = (
            {"env": "graphrl.tasks:Swarm", "env_args": {"robots": robots}, "num_envs": 2},
            RecordDict(),
        )
        sent = [train_round(own, request, state) for _ in range(2)][-1]
        assert set(sent) == {"arrays", "metrics"}
        assert set(sent["metrics"]) <= {"frames", "return", "length"}
        assert {n: a.shape for n, a in sent["arrays"].items()} == {
            n: w.shape for n, w in weights.items()
        }
        assert json.loads(state["header"]["json"])["storage"]["columns"]["count"] == 16


class Letter:
    """Stands for Flower's Message, which can be made only inside Flower's processes."""

    def __init__(self, content, node=None, kind=None, reply_to=None, ttl=None):
        self.content, self.node, self.kind = content, node, kind
        self.metadata = SimpleNamespace(src_node_id=reply_to and reply_to.node, ttl=ttl)

    def has_error(self):
        return False


class Grid:
    """Runs the client app in this process. Answers come in the order of the node ids."""

    def __init__(self, node_configs, silent=()):
        self.silent = silent
        self.nodes = {
            node: SimpleNamespace(node_config=own, state=RecordDict())
            for node, own in node_configs.items()
        }

    def get_node_ids(self):
        return sorted(self.nodes)

    def send_and_receive(self, messages, timeout):
        self.timeout = timeout
        handlers = {"query": client.introduce, "train": client.train}
        for message in sorted(messages, key=lambda message: message.node):
            assert message.metadata.ttl > timeout
            if message.node not in self.silent:
                yield handlers[message.kind](message, self.nodes[message.node])


CONFIG = {
    "env": "graphrl.tasks:Swarm",
    "env_args": {"robots": 2},
    "algorithm": {"frames_per_batch": 8, "epochs": 1},
    "encoder": {"hidden": 8, "depth": 1},
    "frames": 48,
    "num_envs": 2,
    "validations": 0,
}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    for module in (client, server):
        monkeypatch.setattr(module, "Message", Letter)

    def save(name, **changes):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(CONFIG | changes))
        return str(tmp_path / f"{name}.yaml")

    return save


def serve(grid, config, out, **changes):
    run = {"config": config, "out": str(out), "overwrite": True, "rounds": 2, "timeout": 60}
    server.main(grid, SimpleNamespace(run_config=run | {"clients": len(grid.nodes)} | changes))
    return weights_of(gr.load_run(out).policy)


@pytest.mark.parametrize("numbered", [False, True])
def test_unlike_clients_give_the_same_weights_whatever_their_node_ids(numbered, saved, tmp_path):
    nodes = [{"config": saved(robots, env_args={"robots": robots})} for robots in (2, 3, 4)]
    if numbered:
        nodes = [own | {"partition-id": number} for number, own in enumerate(nodes)]
    grids = [Grid(dict(zip(ids, nodes, strict=True))) for ids in ([11, 22, 33], [33, 22, 11])]
    config = saved("server", frames=24)
    first, other = (serve(grid, config, tmp_path / "run", rounds=1) for grid in grids)
    torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_clients_scale_alike_by_the_statistics_of_them_all(saved, tmp_path, monkeypatch):
    used, learn = [], client.Trainer.learn

    def noting_step(trainer, batch, progress):
        used.append(statistics(trainer.learner.policy, "graph", "x")[:3, 0].tolist())
        return learn(trainer, batch, progress)

    monkeypatch.setattr(client.Trainer, "learn", noting_step)
    echo = {"env": "tests.training.test_instances:Echo", "env_args": {}, "frames": 64}
    nodes = {own: {"config": saved(own, **echo, instances=[own])} for own in (100, 300)}
    serve(Grid(nodes), saved("server", **echo), tmp_path / "run")
    # Each client's rows are constant. Together they have the mean 200 and the deviation 100.
    assert used == [[16, 200, 100]] * 4 + [[48, 200, 100]] * 4


def test_a_client_sends_no_value_of_its_data():
    summary = summary_of(torch.tensor([[1.0], [2], [9]]))
    sent = client._moments_to_send(
        SimpleNamespace(normalizer=SimpleNamespace(pending={"x": summary}))
    )
    count, mean, _, low, high = sent.to_torch_state_dict()["x"].flatten().tolist()
    assert (count, mean, low, high) == (3, 4, 4, 4)


def test_a_federated_run_starts_from_init_and_takes_no_seconds(saved, tmp_path, capsys):
    grid = Grid({1: {"config": saved("own")}})
    first = serve(grid, saved("own"), tmp_path / "first")
    still = {"frames_per_batch": 8, "lr": 0}
    config = saved("tune", init=str(tmp_path / "first"), algorithm=still)
    torch.testing.assert_close(serve(grid, config, tmp_path / "second", rounds=1), first)
    assert main(["federate", "swarm", "seconds=5", f"--out={tmp_path / 'third'}"]) == 1
    assert "give frames and not seconds" in capsys.readouterr().err


def test_like_clients_get_different_seeds(saved, tmp_path):
    own = {"config": saved("own", env="tests.faulty:Located", env_args={"notes": f"{tmp_path}/n"})}
    serve(Grid({1: own, 2: own}), own["config"], tmp_path / "run")
    assert len({draw for *_, draw in noted(tmp_path / "n")}) == 8  # 2 rounds, clients and envs


@pytest.mark.parametrize(
    ("clients", "silent", "message"),
    [(3, (), "2 of 3 clients connected"), (2, (1,), "1 of 2 clients answered")],
)
def test_a_missing_client_ends_the_wait_and_the_earlier_run_stays(
    clients, silent, message, saved, tmp_path
):
    own, out = {"config": saved("own")}, tmp_path / "run"
    before = serve(Grid({1: own}), own["config"], out)
    grid = Grid({1: own, 2: own}, silent)
    with pytest.raises(TimeoutError, match=f"Only {message} within 0.1 s"):
        serve(grid, own["config"], out, clients=clients, timeout=0.1)
    assert not silent or grid.timeout == 0.1
    torch.testing.assert_close(weights_of(gr.load_run(out).policy), before)


@pytest.mark.parametrize("timeout", ["0", "-1", "nan", "inf"])
def test_a_time_limit_must_be_positive(timeout, tmp_path, capsys):
    assert main(["federate", "swarm", f"--timeout={timeout}", f"--out={tmp_path}"]) == 1
    assert "--timeout must be a positive number" in capsys.readouterr().err


def test_a_federated_run_keeps_its_settings_and_is_not_resumed_alone(saved, tmp_path, capsys):
    config, out = saved("own", validation_steps=77, seed=3), tmp_path / "run"
    serve(Grid({1: {"config": config}}), config, out)
    assert main(["train", "--resume", str(out), "frames=64"]) == 1
    assert f"start a new run with init={out}" in capsys.readouterr().err
    run = gr.load_run(out)
    assert (run.config["validation_steps"], run.config["seed"]) == (77, 3)
    assert [frames for frames, _ in run.metrics["seconds"]] == [24, 48]


def echo_config(saved, name, **changes):
    env = {"env": "tests.training.test_instances:Echo", "normalize": False, "frames": 32}
    return saved(name, **env, **changes)


def test_clients_share_out_a_generator_and_go_on_in_it_each_round(saved, tmp_path):
    numbers, notes = "tests.training.test_sharing:numbers", tmp_path / "notes"
    config = echo_config(saved, "own", env_args={"notes": str(notes)}, instances=numbers)
    nodes = {node: {"config": config, "share": node, "shares": 2} for node in range(2)}
    serve(Grid(nodes), config, tmp_path / "run")
    played = notes.read_text().split()
    assert len(played) == len(set(played)) == 32


def test_no_client_trains_on_what_the_server_validates_on(saved, tmp_path):
    def config(name, instances):
        env_args = {"notes": str(tmp_path / f"{name}.txt")}
        return echo_config(saved, name, env_args=env_args, instances=instances, validations=1)

    nodes = {1: {"config": config("client", [*range(12)])}}
    serve(Grid(nodes), config("server", [*range(10)]), tmp_path / "run", rounds=1)
    trained, validated = (
        {*(tmp_path / f"{n}.txt").read_text().split()} for n in ("client", "server")
    )
    assert (len(trained), len(validated), trained & validated) == (10, 2, set())
    nodes = {1: {"config": config("client", [int(float(min(validated)))])}}
    with pytest.raises(ValueError, match="holds all of this client's instances out"):
        serve(Grid(nodes), config("server", [*range(10)]), tmp_path / "run")


def test_a_client_imports_an_algorithm_only_if_its_own_config_names_it(saved, tmp_path):
    config = saved("own", algorithm={"name": "examples.a2c:A2C", "frames_per_batch": 8})
    run = {"config": config, "out": str(tmp_path / "run"), "overwrite": True, "rounds": 2}
    context = SimpleNamespace(run_config=run | {"clients": 1, "timeout": 60})
    with pytest.raises(ValueError, match="name it in this client's config"):
        server.main(Grid({1: {"config": saved("other")}}), context)
    server.main(Grid({1: {"config": config}}), context)
    assert gr.load_run(tmp_path / "run", algorithm=A2C, checkpoint="last").frames == 48


def test_a_client_imitates_only_the_expert_of_its_own_config():
    ordered = {"name": "imitation", "expert": "absent:expert", "lr": 0.5}
    own = {"algorithm": {"expert": "graphrl.tasks:cover_expert"}}
    algorithm = _ordered_algorithm(ordered, own)
    assert (algorithm.expert.__name__, algorithm.lr) == ("cover_expert", 0.5)
    assert _ordered_algorithm(ordered, {}).expert is None


def test_two_clients_learn(saved, tmp_path):
    algorithm = {"frames_per_batch": 128, "minibatch_size": 64, "lr": 0.01}
    task = {"env": "tests.puzzles:PickNode", "env_args": {}, "num_envs": 16, "frames": 2048}
    config = saved("own", **task, algorithm=algorithm, encoder={"hidden": 16, "depth": 1})
    serve(Grid({1: {"config": config}, 2: {"config": config}}), config, tmp_path / "run")
    run = gr.load_run(tmp_path / "run")
    assert [frames for frames, _ in run.metrics["seconds"]] == [1024, 2048]
    assert gr.evaluate(run.policy, puzzles.PickNode).mean_return > 0.9


def test_each_client_gets_its_own_port_and_config_and_a_failure_is_reported(
    saved, tmp_path, monkeypatch, capsys
):
    ports, robots, popen = set(), {}, subprocess.Popen

    def note_and_fail(command, **options):
        if "supernode" in command[0]:
            file, partition = command[-1].removeprefix("--node-config=config=").split(" ", 1)
            robots[partition] = yaml.safe_load(Path(json.loads(file)).read_text())["env_args"]
        ports.update(argument for argument in command if argument.startswith("--port="))
        return popen(["false"], **options)

    monkeypatch.setattr(local.subprocess, "Popen", note_and_fail)
    clients = ["--client=env_args.robots=3", "--client=env_args.robots=4"]
    assert main(["federate", saved("own"), *clients, f"--out={tmp_path / 'run'}"]) == 1
    assert "The federated run failed" in capsys.readouterr().err
    assert robots == {f"partition-id={n} share={n} shares=2": {"robots": 3 + n} for n in range(2)}
    assert len(ports) == 3


@pytest.mark.parametrize("name", ["no_proxy", "NO_PROXY"])
def test_only_loopback_is_added_to_what_goes_past_a_proxy(name, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HTTP_PROXY": "http://127.0.0.1:9", name: "own.example"})
    monkeypatch.setattr(os, "environ", local._environment(tmp_path, 1))
    hosts = ["127.0.0.1:8000", "own.example", "other.example"]
    direct = [bool(urllib.request.proxy_bypass_environment(host)) for host in hosts]
    assert direct == [True, True, False]


def test_one_command_runs_a_real_server_and_client_and_ends_them(tmp_path, monkeypatch):
    """Each message to a client starts an interpreter, so this sends as few as a run can."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("PATH", os.defpath)  # without Flower's programs
    task = {"env": "tests.faulty:Located", "env_args": {}, "frames": 8, "normalize": False}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(CONFIG | task))
    before, started = set(psutil.Process().children(recursive=True)), set()
    end = ProcessTree.kill

    def note_and_end(family):
        started.update(set(psutil.Process().children(recursive=True)) - before)
        end(family)

    monkeypatch.setattr(ProcessTree, "kill", note_and_end)
    options = [f"--client=env_args.notes={tmp_path / 'n'}", "--rounds=1", f"--out={tmp_path}/run"]
    assert main(["federate", str(tmp_path / "c.yaml"), *options]) == 0
    assert len(started) >= 4  # the server and the client have a helper each
    assert not any(map(is_alive, started))
    assert len(noted(tmp_path / "n")) == 2  # the client's envs
    assert [frames for frames, _ in gr.load_run(tmp_path / "run").metrics["seconds"]] == [8]
