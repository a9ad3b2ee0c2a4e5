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
from graphrl.integrations.traffic.env import resco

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


@pytest.mark.parametrize("demand", [0.5, 2])
def test_demand_multiplies_the_trips_that_count(jam, demand, each_second):
    arrivals = each_second(libsumo.simulation.getArrivedNumber)
    share = play(**jam, demand=demand)[-1]["next", "arrived"].item()
    assert sum(arrivals) / share == pytest.approx(300 * demand)


def test_each_episode_draws_its_demand_from_the_range(jam):
    def draw(env, seed):
        env.set_seed(seed)
        env.reset()
        return libsumo.simulation.getScale()

    with closing(Traffic(**jam, demand=[2, 3])) as env:
        drawn = [draw(env, seed) for seed in (0, 1, 2, 0)]
    assert 2 <= min(drawn) < max(drawn) <= 3
    assert drawn[0] == drawn[-1]


@pytest.mark.parametrize("demand", [0, 120, [2, 1], [1, 2, 3], "high", None, float("nan")])
def test_a_demand_that_is_no_factor_is_refused(demand):
    with pytest.raises(ValueError, match="demand must be above 0"):
        Traffic(demand=demand)


def test_lights_receive_messages_from_their_neighbours_on_the_road(jam):
    with closing(Traffic(**jam)) as env:
        gr.check_env(env)
        roads = env.reset()["graph", "junction__road__junction", "edge_index"]
    assert roads.T.tolist() == [[0, 1], [1, 0], [1, 2], [2, 1]]


def test_green_ends_in_three_seconds_of_yellow_in_this_process(each_second):
    shown = each_second(lambda: "".join(signals().values()).lower())
    play(seconds=200)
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


def netconvert(folder, nodes, roads, routes, *options):
    """Settings for a network of ``{name: (x, y, type)}`` and ``{"AB": attributes}``."""
    places = [
        f'<node id="{n}" x="{x}" y="{y}" type="{kind}"/>' for n, (x, y, kind) in nodes.items()
    ]
    edges = [f'<edge id="{n}" from="{n[0]}" to="{n[1]}" {more}/>' for n, more in roads.items()]
    files = {name: folder / f"{name}.xml" for name in ("nodes", "edges", "routes", "net")}
    for name, lines in {"nodes": places, "edges": edges, "routes": routes}.items():
        files[name].write_text(f"<{name}>{''.join(lines)}</{name}>")
    command = [BIN / "netconvert", "-n", files["nodes"], "-e", files["edges"], "-o", files["net"]]
    subprocess.run([*command, "--no-turnarounds", *options], check=True, capture_output=True)
    return {"net": str(files["net"]), "routes": str(files["routes"])}


@pytest.fixture
def each_second(monkeypatch):
    """Records ``look()`` before each simulated second of an env in this process."""

    def record(look):
        seen, step = [], libsumo.simulationStep

        def second_by_second(until):
            while libsumo.simulation.getTime() < until:
                seen.append(look())
                step()

        monkeypatch.setattr(libsumo, "simulationStep", second_by_second)
        return seen

    return record


def signals():
    lights = libsumo.trafficlight
    return {name: lights.getRedYellowGreenState(name) for name in lights.getIDList()}


def play(policy=None, **settings):
    with closing(Traffic(**settings)) as env:
        env.set_seed(0)
        return env.rollout(999, policy)


@pytest.fixture(scope="module")
def railway(tmp_path_factory):
    """A road past the lights A and B. A railway with a signal at R crosses it between them."""
    nodes = {
        "W": (-200, 0, "priority"),
        "A": (-100, 0, "traffic_light"),
        "X": (0, 0, "rail_crossing"),
        "B": (100, 0, "traffic_light"),
        "E": (200, 0, "priority"),
        "N": (0, 900, "priority"),
        "R": (0, 500, "rail_signal"),
        "S": (0, -900, "priority"),
    }
    roads = dict.fromkeys(["WA", "AX", "XB", "BE"], "")
    roads |= dict.fromkeys(["NR", "RX", "XS"], 'allow="rail"')
    routes = [
        '<vType id="train" vClass="rail"/>',
        '<flow id="car" from="WA" to="BE" end="200" period="4"/>',
        '<flow id="train" type="train" from="NR" to="XS" end="200" period="60"/>',
    ]
    return netconvert(tmp_path_factory.mktemp("railway"), nodes, roads, routes) | {"seconds": 200}


def test_rail_crossings_and_rail_signals_keep_their_own_plans(railway, each_second):
    seen = each_second(signals)
    steps = play(**railway)
    assert steps["agents", "node"].shape[-1] == 2
    assert steps[0]["graph", "junction__road__junction", "edge_index"].tolist() == [[0], [1]]
    driven = seen.copy()
    seen.clear()
    play(**railway, fixed_time=True)
    for name in "XR":
        assert [own[name] for own in driven] == [own[name] for own in seen]
        assert {"G", "r"} <= {own[name][0] for own in driven}


def test_a_light_sees_the_vehicles_beyond_a_rail_crossing(railway):
    with closing(Traffic(**railway)) as env:
        env.set_seed(0)
        moving = env.rollout(4, stay)[-1]["next", "graph", "movement", "x"][1, 3].expm1()
        roads = [libsumo.vehicle.getRoadID(car) for car in libsumo.vehicle.getIDList()]
    assert "AX" in roads
    assert moving.item() == pytest.approx(
        sum(road[:2] in (":A", "AX", ":X", "XB") for road in roads)
    )


def crossroads(folder, routes, *options):
    """One light. Its movements 0 to 11 are turns, and 12 to 15 cross the arms N, E, S and W."""
    arms = {"N": (0, 100), "E": (100, 0), "S": (0, -100), "W": (-100, 0)}
    nodes = {name: (*place, "priority") for name, place in arms.items()}
    roads = {way: 'sidewalkWidth="2"' for arm in arms for way in (f"{arm}C", f"C{arm}")}
    nodes["C"] = (0, 0, "traffic_light")
    return netconvert(folder, nodes, roads, routes, "--crossings.guess", *options)


def walkers(count, source="WC", target="CE"):
    walk = f'<walk from="{source}" to="{target}" arrivalPos="10"/>'
    return [f'<person id="{i}" depart="0" departPos="80">{walk}</person>' for i in range(count)]


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """No vehicles, and 20 people who need the second phase to cross the southern arm."""
    return crossroads(tmp_path_factory.mktemp("crowd"), walkers(20))


def stay(tensordict):
    return tensordict.set(("agents", "action"), first(tensordict))


def standing():
    return sum(libsumo.person.getWaitingTime(own) > 0 for own in libsumo.person.getIDList())


def test_demand_multiplies_pedestrians(crowd):
    with closing(Traffic(**crowd, demand=2)) as env:
        env.rollout(30, stay)
        assert standing() == 40


# 60 do not fit on the corner.
@pytest.mark.parametrize(("source", "target", "count"), [("WC", "CE", 20), ("CE", "WC", 60)])
def test_waiting_pedestrians_are_seen_and_cost_as_halted_vehicles_do(
    source, target, count, tmp_path
):
    with closing(Traffic(**crossroads(tmp_path, walkers(count, source, target)))) as env:
        env.set_seed(0)
        last = env.rollout(30, stay)[-1]["next"]
        assert standing() == count
    halted = last["graph", "movement", "x"][:, 0].expm1()
    assert halted.tolist() == pytest.approx([0] * 14 + [count, 0])
    assert last["agents", "reward"].item() == pytest.approx(-count * 5 / 100)


def test_pedestrians_wait_for_green_and_their_wait_is_the_delay(crowd, each_second):
    seen = each_second(standing)
    last = play(stay, **crowd, seconds=600)[-1]["next"]
    assert last["delay"].item() == pytest.approx(sum(seen) / 20 + 1)  # and the last second
    assert last["delay"] > 550
    assert last["arrived"] == 0


def test_the_baseline_lets_pedestrians_cross(crowd):
    last = play(Traffic.baseline, **crowd, seconds=100)[-1]["next"]
    assert last["arrived"] == 1
    assert last["delay"] < 20


def test_people_who_are_not_due_or_do_not_walk_do_not_dilute_the_delay(crowd, tmp_path):
    others = [
        '<person id="idle" depart="0"><stop lane="NC_0" duration="999"/></person>',
        '<person id="late" depart="150"><walk from="NC" to="CS"/></person>',
    ]
    with_others = crossroads(tmp_path, walkers(20) + others)
    delays = [play(stay, **own, seconds=100)[-1]["next", "delay"] for own in (crowd, with_others)]
    assert delays[1].item() == pytest.approx(delays[0].item(), rel=0.02)


def change_at_once(tensordict):
    legal = tensordict["graph", "junction__offers__phase", "legal"][:, 0]
    current = tensordict["graph", "phase", "x"][:, 1]
    return tensordict.set(("agents", "action"), (2 * legal - current).argmax()[None])


@pytest.mark.parametrize("clearance", [5, 9])
def test_clearance_is_part_of_a_change_and_never_a_choice(clearance, tmp_path, each_second):
    files = crossroads(tmp_path, walkers(20), f"--tls.crossing-clearance.time={clearance}")
    cycle = re.findall(r'<phase .*state="(\w+)"', Path(files["net"]).read_text())
    seen = each_second(signals)
    steps = play(change_at_once, **files, seconds=60)
    assert len(steps[0]["graph", "phase", "x"]) == 2
    shown = [(state, len(list(own))) for state, own in groupby(own["C"] for own in seen)]
    assert [state for state, _ in shown[:6]] == [*cycle[1:], cycle[0]]
    green = {5: 7, 9: 8}[clearance]  # at least 7 s, and up to the end of a step
    assert [seconds for _, seconds in shown[:6]] == [clearance, 3, green] * 2


def test_a_crossing_with_a_signal_for_each_direction(tmp_path):
    ways = ["WC", "CW", "CE", "EC"]
    (tmp_path / "crossing.xml").write_text(
        '<connections><crossing node="C" edges="CE EC" linkIndex="2" linkIndex2="3"/></connections>'
    )
    nodes = {"W": (-100, 0, "priority"), "C": (0, 0, "traffic_light"), "E": (100, 0, "priority")}
    roads = dict.fromkeys(ways, 'sidewalkWidth="2"')
    back = [line.replace('id="', 'id="back') for line in walkers(2, "EC", "CE")]
    routes = walkers(3, "WC", "CW") + back
    files = netconvert(tmp_path, nodes, roads, routes, "-x", tmp_path / "crossing.xml")
    halted = play(stay, **files, seconds=60)[-1]["next", "graph", "movement", "x"][:, 0].expm1()
    assert sorted(halted[2:].tolist()) == pytest.approx([2, 3])
