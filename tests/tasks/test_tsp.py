import json
import math
from functools import partial
from itertools import pairwise, permutations

import numpy as np
import pytest
import torch

import graphrl as gr
from graphrl.cli.main import main
from graphrl.tasks import TSP, short_tour
from graphrl.tasks.tsp import reference
from graphrl.tasks.tsp.instances import checked, generate, read

FILE = """NAME : house
COMMENT : a square with a roof
TYPE : TSP
DIMENSION : 5
EDGE_WEIGHT_TYPE : EUC_2D
NODE_COORD_SECTION
10 0 0
30 6 6
20 6 0
50 0 6
40 3.0e+00 10
EOF
"""


def write(folder, text):
    (folder / "map.tsp").write_text(text)
    return folder / "map.tsp"


def length(points, tour):
    return sum(math.dist(points[a], points[b]) for a, b in pairwise([*tour, tour[0]]))


def shortest(points):
    return min(length(points, (0, *rest)) for rest in permutations(range(1, len(points))))


@pytest.mark.parametrize("cities", [2, (3, 30)])
def test_it_passes_the_checker(cities):
    gr.check_env(partial(TSP, cities))


@pytest.mark.parametrize(
    ("metric", "a", "b", "distance"),
    [
        ("EUC_2D", "0 0", "1.5 2", 3),  # 2.5 rounds up
        ("EUC_2D", "0 0", "1 1", 1),
        ("CEIL_2D", "0 0", "1 1", 2),
        ("CEIL_2D", "0 0", "3 4", 5),
        ("MAN_2D", "0 0", "3 -4.5", 8),
        ("MAX_2D", "0 0", "3 -4.4", 4),
        ("ATT", "0 0", "30 10", 10),
        ("ATT", "0 0", "30 11", 11),
        ("GEO", "0 0", "0 1.30", 167),  # 1.5 degrees of 111.32 km, cut off, plus 1
        ("GEO", "-0.30 0", "0.30 0", 112),
        ("GEO", "0 179.30", "0 -179.30", 112),
    ],
)
def test_distances_follow_tsplib(tmp_path, metric, a, b, distance):
    text = f"EDGE_WEIGHT_TYPE: {metric}\nNODE_COORD_SECTION\n1 {a}\n2 {b}\n"
    assert reference.check(read(write(tmp_path, text)), [1, 2]) == 2 * distance


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        FILE.lower().replace(" : ", ":").removesuffix("eof\n"),
        FILE.replace(" : ", " ").replace("SECTION", "SECTION :\nid x y"),
        FILE.replace("EOF", "DISPLAY_DATA_SECTION\n1 7 7\nEOF"),
    ],
)
def test_a_solution_is_a_tour_in_the_files_labels(tmp_path, text):
    found = gr.solve(gr.RandomPolicy(TSP()), TSP, write(tmp_path, text), samples=100)
    assert found.solution in ([10, 20, 30, 40, 50], [10, 50, 40, 30, 20])
    assert found.objective == found.baseline == 28


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("EUC_2D", "EUC_3D", "line 5: EUC_3D distances are not read"),
        ("EUC_2D", "EXPLICIT", "line 5: EXPLICIT distances need an EDGE_WEIGHT_FORMAT"),
        ("EOF", "EDGE_DATA_SECTION\n10 20\n-1", "would ignore this EDGE_DATA_SECTION"),
        ("TYPE : TSP", "TYPE : CVRP", "line 3: only TYPE: TSP"),
        ("EDGE_WEIGHT_TYPE : EUC_2D\n", "", "has no EDGE_WEIGHT_TYPE"),
        ("20 6 0\n", "", "DIMENSION is 5, but .* has 4"),
        ("20 6 0", "30 6 0", "line 9: city 30 appears twice"),
        ("20 6 0", "20 6,5 0", "decimal point"),
        ("20 6 0", "20 nan 0", "finite number"),
        ("EOF", "FIXED_EDGES_SECTION\n10 20\n-1", "fixed edges"),
        ("EOF\n", "EOF\n" + FILE, "one instance"),
        ("EOF\n", FILE, "one instance"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(write(tmp_path, FILE.replace(old, new)))


def with_matrix(layout, numbers):
    return (
        f"EDGE_WEIGHT_TYPE: EXPLICIT\nEDGE_WEIGHT_FORMAT: {layout}\nEDGE_WEIGHT_SECTION\n"
        f"{numbers}\nDISPLAY_DATA_SECTION\n2 1 0\n1 0 0\n3 1 1\n4 0 1\n"
    )


@pytest.mark.parametrize(
    ("layouts", "numbers"),
    [
        ("FULL_MATRIX", "99 1 2 3\n1 99 4 5\n2 4 99 6\n3 5 6 99"),
        ("UPPER_ROW LOWER_COL", "1 2 3 4\n5 6"),
        ("LOWER_ROW UPPER_COL", "1\n2 4\n3 5 6"),
        ("UPPER_DIAG_ROW LOWER_DIAG_COL", "0 1 2 3 0 4 5 0 6 0"),
        ("LOWER_DIAG_ROW UPPER_DIAG_COL", "0 1 0 2 4 0 3 5 6 0"),
    ],
)
def test_each_layout_gives_the_same_matrix(tmp_path, layouts, numbers):
    for layout in layouts.split():
        cities = read(write(tmp_path, with_matrix(layout, numbers)))
        assert cities.matrix.tolist() == [[0, 1, 2, 3], [1, 0, 4, 5], [2, 4, 0, 6], [3, 5, 6, 0]]
        assert (cities.labels, cities.points[0].tolist()) == ([1, 2, 3, 4], [0, 0])
        with pytest.raises(ValueError, match=r"4 cities has \d+ numbers"):
            read(write(tmp_path, with_matrix(layout, numbers + " 7")))


def test_a_matrix_gives_the_lengths_and_the_rewards(tmp_path):
    text = with_matrix("UPPER_ROW", "20 1 2 3 4.5 20")  # the best tour crosses the square
    found = gr.solve(gr.RandomPolicy(TSP()), TSP, write(tmp_path, text), samples=30, baseline=False)
    assert found.objective == found.baseline == 1 + 3 + 4.5 + 2
    assert found.episode_return == pytest.approx(-10.5 / 20)
    with pytest.raises(ValueError, match="need a DISPLAY_DATA_SECTION"):
        read(write(tmp_path, text.partition("DISPLAY")[0]))
    with pytest.raises(ValueError, match="not symmetric"):
        read(write(tmp_path, with_matrix("FULL_MATRIX", " ".join(map(str, range(16))))))


@pytest.mark.parametrize("given", [[], [[0, 0]], [[0, 0, 0]] * 3, [[0, 0], [1]], [[0, np.nan]] * 2])
def test_wrong_coordinates_are_refused(given):
    with pytest.raises(ValueError, match="TSP"):
        gr.solve(TSP.baseline, TSP, given)


def test_the_checker_wants_each_city_once():
    for tour in ([0, 1], [0, 1, 1], [0, 1, 2, 0], [0, 1, 3]):
        with pytest.raises(ValueError, match="each city once"):
            TSP().check_solution(np.eye(3, 2), tour)


def test_the_return_and_the_extra_are_the_length():
    points = np.random.default_rng(0).random((40, 2)) * [700, 300]
    found = gr.solve(gr.RandomPolicy(TSP()), TSP, torch.from_numpy(points))
    expected = pytest.approx(length(points, found.solution))
    assert found.objective == expected
    assert found.extras["tour"] == expected
    assert -found.episode_return * np.ptp(points[:, 0]) == expected


def test_cities_in_one_place_are_toured():
    assert gr.solve(gr.GraphActor(TSP()), TSP, [[5, 5]] * 30).objective == 0


def test_a_policy_walks_the_same_way_on_a_moved_turned_mirrored_and_scaled_map():
    points, policy = np.random.default_rng(1).random((60, 2)), gr.GraphActor(TSP())
    other = points @ np.array([[3, 4], [4, -3]]) * 1000 + 77
    assert gr.solve(policy, TSP, points).solution == gr.solve(policy, TSP, other).solution


def test_farthest_insertion_and_two_opt():
    house = checked([[0, 0], [6, 6], [6, 0], [0, 6], [3, 10]])
    assert house.length(reference.farthest_insertion(house)) == 28
    points = np.random.default_rng(2).random((25, 2))
    tour = reference.two_opt(checked(points), np.arange(25)).tolist()
    turned = (tour[:a] + tour[a:b][::-1] + tour[b:] for b in range(26) for a in range(b))
    assert min(length(points, own) for own in turned) == pytest.approx(length(points, tour))


@pytest.mark.parametrize("count", [2, 3, 7, 200])
def test_a_rebuilt_stretch_changes_the_tour_by_what_it_changes_itself(count):
    points, env = np.random.default_rng(3).random((count, 2)), TSP()
    tour = env.rng.permutation(count).tolist()
    part, stretch = env.cut_part(points, tour, env.rng)
    found = gr.solve(TSP.baseline, TSP, part)
    pasted = env.paste_part(points, tour, part, found.solution)
    assert sorted(pasted) == sorted(tour)
    gain = length(points, stretch) - found.objective
    assert length(points, tour) - length(points, pasted) == pytest.approx(gain)


def test_imitation_walks_a_shortest_tour():
    points = np.random.default_rng(4).random((8, 2))
    imitation = gr.Imitation(solutions=short_tour, episodes_per_solution=1, frames_per_batch=56)
    run = gr.train(TSP, imitation, instances=[points], frames=56, num_envs=8, validations=0)
    assert run.metrics["train/tour"] == [(56, pytest.approx(shortest(points)))]


def test_a_label_is_never_longer_than_the_baselines_tour_and_mostly_shorter():
    rng, ratios = np.random.default_rng(0), []
    for cities in (generate(rng, int(rng.integers(30, 101))) for _ in range(16)):
        baseline = reference.two_opt(cities, reference.farthest_insertion(cities))
        ratios.append(cities.length(np.array(short_tour(cities))) / cities.length(baseline))
    assert max(ratios) < 1.0001
    assert np.mean(ratios) < 0.98


def test_the_commands_train_search_and_draw(tmp_path, capsys):
    small = ["algorithm.frames_per_batch=8", "num_envs=2", "frames=8", "validations=0"]
    assert main(["train", "tsp", *small, "--out", str(tmp_path / "run")]) == 0
    capsys.readouterr()
    flags = ["--seconds", "0.2", "--json", "--render", str(tmp_path / "tour.png")]
    assert main(["eval", str(tmp_path / "run"), str(write(tmp_path, FILE)), *flags]) == 0
    line = json.loads(capsys.readouterr().out)
    assert sorted(line["solution"]) == [10, 20, 30, 40, 50]
    assert line["seconds"] >= 0.2
    assert (tmp_path / "tour.png").read_bytes().startswith(b"\x89PNG")
    assert main(["eval", str(tmp_path / "run"), "--seconds", "1"]) == 1
    assert "--seconds is for files" in capsys.readouterr().err


def test_a_map_that_rounding_would_flatten_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="Scale the coordinates up"):
        read(write(tmp_path, "EDGE_WEIGHT_TYPE = EUC_2D\nNODE_COORD_SECTION\n1 0 0\n2 0.3 0.9"))
    with pytest.raises(ValueError, match="line 3: GEO needs a latitude"):
        read(write(tmp_path, "EDGE_WEIGHT_TYPE: GEO\nNODE_COORD_SECTION\n1 565 575\n2 0 0"))
