import re
import subprocess
import sysconfig
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path

import libsumo
import psutil
import pytest

import graphrl as gr
from graphrl.integrations.traffic import Traffic
from graphrl.integrations.traffic.scenarios import resco

BIN = Path(sysconfig.get_path("scripts"))


def delay(policy=Traffic.baseline, **settings):
    return gr.evaluate(policy, partial(Traffic, **settings), episodes=1).extras["delay"][0]


def test_the_fixed_plans_delay_equals_that_of_sumo_itself():
    net, routes, begin = resco("cologne8")
    with closing(Traffic(seconds=300, fixed_time=True)) as env:
        env.set_seed(0)
        seed = env.rng.integers(2**31)
        env.set_seed(0)
        ours = env.rollout(99)["next", "delay"][-1].item()
    options = (
        f"-b {begin} -e {begin + 300} --seed {seed} --duration-log.statistics --time-to-teleport -1"
    )
    command = [
        BIN / "sumo",
        "-n",
        net,
        "-r",
        routes,
        *options.split(),
        "--tripinfo-output.write-unfinished",
    ]
    out = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    lost, waited = (
        float(re.search(rf"{name}: ([\d.]+)", out)[1]) for name in ("TimeLoss", "DepartDelay")
    )
    assert ours == pytest.approx(lost + waited, rel=0.01)  # ours has one that is still waiting
    assert delay(seconds=300) < 0.6 * ours


@pytest.fixture(scope="module")
def jam(tmp_path_factory):
    """A user's own files, with 300 vehicles that are all due at once on one road."""
    folder = tmp_path_factory.mktemp("jam")
    net, routes = str(folder / "n.net.xml"), folder / "r.rou.xml"
    grid = "--grid --grid.x-number=3 --grid.y-number=1 --grid.attach-length=100 --tls.set=A0,B0,C0"
    subprocess.run([BIN / "netgenerate", *grid.split(), "-o", net], check=True, capture_output=True)
    trips = "".join(f'<trip id="{i}" depart="0" from="left0A0" to="B0C0"/>' for i in range(300))
    routes.write_text(f"<routes>{trips}</routes>")
    return {"net": net, "routes": str(routes), "seconds": 60}


def test_vehicles_that_never_got_in_count(jam):
    assert 50 < delay(**jam) <= 60


def test_lights_hear_their_neighbours_on_the_road(jam):
    with closing(Traffic(**jam)) as env:
        gr.check_env(env)
        roads = env.reset()["graph", "junction__road__junction", "edge_index"]
    assert roads.T.tolist() == [[0, 1], [1, 0], [1, 2], [2, 1]]


def test_green_ends_in_three_seconds_of_yellow_in_this_process(monkeypatch):
    shown, step = [], libsumo.simulationStep

    def second_by_second(until):
        while libsumo.simulation.getTime() < until:
            lights = libsumo.trafficlight
            shown.append("".join(map(lights.getRedYellowGreenState, lights.getIDList())).lower())
            step()

    monkeypatch.setattr(libsumo, "simulationStep", second_by_second)
    with closing(Traffic(seconds=200)) as env:
        env.rollout(99)
    assert len(shown) == 200
    for signal in zip(*shown, strict=True):
        runs = [(colour, len(list(own))) for colour, own in groupby(signal)]
        assert "gr" not in "".join(colour for colour, _ in runs)
        assert all({"y": n == 3, "g": n >= 7}.get(colour, True) for colour, n in runs[1:-1])


def test_a_helper_process_gives_the_same_episode_and_ends_with_its_env():
    before = set(psutil.Process().children())
    envs = [Traffic(seconds=60), Traffic(seconds=60)]
    for env in envs:
        env.set_seed(0)
    rewards = [
        e.rollout(99, lambda tensordict: tensordict.set(("agents", "action"), first(tensordict)))
        for e in envs
    ]
    assert rewards[0]["next", "agents", "reward"].equal(rewards[1]["next", "agents", "reward"])
    actor = gr.GraphActor(envs[0])
    for env in envs:
        env.close()
    assert set(psutil.Process().children()) <= before
    assert delay(actor, scenario="ingolstadt7", seconds=60) > 0


def first(step):
    owners = step["graph", "junction__offers__phase", "edge_index"][0]
    return (owners == step["agents", "node"][:, None]).long().argmax(1)


def test_bad_files_are_named(jam, tmp_path):
    (tmp_path / "bad.xml").write_text("<net")
    with pytest.raises(ValueError, match=r"SUMO cannot load .*bad\.xml"):
        Traffic(**jam | {"net": str(tmp_path / "bad.xml")})
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Traffic(**jam | {"routes": "nowhere"})
    with pytest.raises(ValueError, match="cologne8"):
        Traffic("colone8")
