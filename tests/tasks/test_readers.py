import gzip

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphrl as gr
from graphrl.tasks import FlexibleJobShop, JobShop, MaxCut, VertexCover

read_shop, read_cut = JobShop().read_instance, MaxCut().read_instance
read_graph = VertexCover().read_instance

DIMACS = "c a path and a loner\np edge 4 2\ne 1 2\ne 2 3\n"
OR_LIBRARY = "# two jobs\n2 2\n0 3 1 2\n1 4 0 1\n"
TAILLARD = "Nb of jobs, Nb of Machines\n2 2 7 7 6 6\nTimes\n3 2\n4 1\nMachines\n1 2\n2 1\n"
JOBS = [[(0, 3), (1, 2)], [(1, 4), (0, 1)]]


def graph_of(path, format=None):
    graph = read_graph(path, format=format)
    return sorted(graph), sorted(map(sorted, graph.edges))


def dimacs_of(path):
    return graph_of(path, "dimacs")


def cut_of(path):
    return list(read_cut(path).edges(data="weight"))


SAMPLES = [
    (dimacs_of, DIMACS, ([1, 2, 3, 4], [[1, 2], [2, 3]])),
    (graph_of, "0 1\n1 2\n2 1\n", ([0, 1, 2], [[0, 1], [1, 2]])),
    (
        graph_of,
        "source target\nZoé Åsa\nÅsa 007\n",
        (["007", "Zoé", "Åsa"], [["007", "Åsa"], ["Zoé", "Åsa"]]),
    ),
    (read_shop, OR_LIBRARY, JOBS),
    (cut_of, "3 2\n1 2 1\n2 3 -1e-3\n", [(1, 2, 1), (2, 3, -0.001)]),
    (read_shop, TAILLARD, JOBS),
    (read_shop, "2 3\n2 5\n0 1 1 2 0 3 2 4 -1 -1\n", [[(2, 5)], [(0, 1), (1, 2), (0, 3), (2, 4)]]),
    (read_shop, 'A "caption\n' + OR_LIBRARY, JOBS),
]
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", " \r\n").encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "commas": lambda text: text.replace(" ", ",").encode(),
    "comments": lambda text: text.replace("\n", "\n\n# note\n").encode(),
    "semicolons": lambda text: text.replace(" ", ";").encode(),
    "empty rows": lambda text: text.replace(" ", ",").replace("\n", "\n,,\n").encode(),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "instance.txt"


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(("read", "text", "expected"), SAMPLES)
def test_a_file_reads_the_same_however_it_was_saved(file, read, text, expected, form):
    file.write_bytes(SAVED_AS[form](text))
    assert read(file) == expected


@pytest.mark.parametrize("header", ["p edge 3 2", "p col 3 4"])
def test_edges_may_be_listed_both_ways_and_counted_either_way(file, header):
    file.write_text(f"{header}\ne 0 1\ne 1 0\ne 1 2\ne 2 1\n")
    assert dimacs_of(file) == ([0, 1, 2], [[0, 1], [1, 2]])


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("a;b,c\nc,d\n", [["a;b", "c"], ["c", "d"]]),
        ("1 2 {'weight': 1, 'kind': 'x'}\n2 3 {}\n", [[1, 2], [2, 3]]),
        ("weight,Target,Source\n0.5,a,b\n", [["a", "b"]]),
    ],
)
def test_an_edge_lists_ends_are_found_among_other_things(file, text, edges):
    file.write_text(text)
    assert graph_of(file)[1] == edges


def test_the_shops_of_a_file_go_by_their_names_or_else_by_number(file):
    shop = " +++\n instance {}\n +++\n Someone's 2 x 2 (Table 1)\n{}".format
    preface = "A set of 2 instances, from\n1988.\n"
    file.write_text(preface + shop("ab5", OR_LIBRARY) + shop("cd", "1 1\n0 9\n") + "++ EOF ++")
    assert JobShop().read_instances(file) == {"ab5": JOBS, "cd": [[(0, 9)]]}
    assert gr.evaluate(JobShop.baseline, JobShop, instances=file).extras["makespan"] == [6, 9]
    assert read_shop(file, "cd") == [[(0, 9)]]
    with pytest.raises(ValueError, match=r"holds 2 instances.*read_instance\(path, name='ab5'\)"):
        gr.solve(JobShop.baseline, JobShop, file)
    file.write_text(TAILLARD.replace("3 2", "8 2") + TAILLARD)
    assert (read_shop(file, 1)[0][0], read_shop(file, 2)) == ((0, 8), JOBS)
    file.write_text("1 1 1\n1 1 1 4\n1 2\n1 1 2 5\n")
    assert FlexibleJobShop().read_instances(file) == {"1": [[{0: 4}]], "2": [[{1: 5}]]}


def test_a_subclass_with_its_own_format_reads_all_its_files(file):
    class Durations(JobShop):
        def read_instance(self, path):
            return [[(0, int(word))] for word in path.read_text().split()]

    file.write_text("3 4")
    assert gr.evaluate(JobShop.baseline, Durations, instances=file).extras["makespan"] == [7]


def test_the_number_of_a_machine_takes_no_memory():
    found = gr.solve(JobShop.baseline, JobShop, [[(10**15, 4), (7, 2)], [(7, 5)]])
    assert found.solution == [[0, 5], [0]]
    found = gr.solve(FlexibleJobShop.baseline, FlexibleJobShop, [[{10**9: 1, 7: 9}, {7: 2}]])
    assert found.solution == [[[10**9, 0], [7, 1]]]


def test_graphml_keeps_its_labels(file):
    nx.write_graphml(nx.DiGraph([("é", "b"), ("b", "é")]), file)
    assert graph_of(file, "graphml") == (["b", "é"], [["b", "é"]])


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (dimacs_of, "p edge 3 2\ne 1 2\n", "line 1: the header says 2 edges, but the file has 1"),
        (dimacs_of, "p edge 3 1\ne 1 7\n", "line 2: a node must be .* 0 to 3"),
        (dimacs_of, "p edge 1000000000000 0\n", "line 1: the number of nodes"),
        (dimacs_of, "e 1 2\n", "no 'p edge"),
        (read_graph, "New York Los Angeles\n", "line 1: .*Quote a label"),
        (dimacs_of, "p edge 2 1\nn 3 5\ne 1 2\n", "line 2: there is no node 3"),
        (dimacs_of, "p max 2 1\na 1 2 5\n", "line 1: expected 'p edge"),
        (read_graph, "Oslo,Rome\nNew York\n", "line 2: expected two nodes"),
        (read_graph, "source,target\n", "no data"),
        (read_graph, "# nothing\n", "no data"),
        (read_shop, "2 2\n0 3 1 2\n", "line 1: the header says 2 jobs, but 1"),
        (read_shop, "1 2\n0 3 1\n", "line 2: expected pairs"),
        (read_shop, OR_LIBRARY + "0 1\n", "line 2: the header says 2 jobs, but more"),
        (read_shop, "2 2\n0 3\nnext\n" + OR_LIBRARY, "line 1: the header says 2 jobs, but 1"),
        (read_shop, "1 2\n0 3 1 -2\n", "line 2: a duration"),
        (read_shop, "1 2\n0 3 1 2,5\n", "line 2: .*decimal point"),
        (read_shop, "1 2\n0 3 1 1_2\n", "line 2: a duration"),
        (read_shop, "1 2\ntime,machine,time,machine\n1,0,0,1\n", "line 2: each machine must"),
        (read_shop, "job,machine,duration\n0,0,3\n", "line 2: .*Tables and flexible"),
        (read_shop, "1000000000000 2\n", "line 1: the number of jobs"),
        (read_shop, TAILLARD.split("Machines\n1")[0], "'Machines' section must follow"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(file, read, text, message):
    file.write_text(text)
    with pytest.raises(ValueError, match=message):
        read(file)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_text_that_is_not_utf_8_is_refused(file, encoding):
    file.write_bytes("source target\nZoé Åsa\n".encode(encoding))
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read_graph(file)


def test_a_file_is_read_up_to_the_limit_on_its_unzipped_size(tmp_path, monkeypatch):
    file = tmp_path / "edges.txt.gz"
    monkeypatch.setattr("graphrl.text.MAX_BYTES", 400)
    file.write_bytes(gzip.compress(b"0 1\n" * 100))
    assert graph_of(file) == ([0, 1], [[0, 1]])
    file.write_bytes(gzip.compress(b"0 1\n" * 101))
    with pytest.raises(ValueError, match="more than the limit of 400 bytes"):
        read_graph(file)


PIECES = st.sampled_from(
    [*'\n\n \t,;"#<ep019-', "1e9", "nan", "\0", "é", "p edge ", "Times", "\x1f"]
)


@settings(max_examples=250)
@given(
    st.sampled_from(SAMPLES),
    st.lists(st.tuples(st.integers(0, 70), st.integers(0, 6), PIECES), max_size=3),
)
def test_a_mangled_file_gives_only_our_errors(file, sample, edits):
    read, text, _ = sample
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    file.write_text(text)
    message = str(file)
    try:
        read(file)
    except ValueError as error:
        message = str(error)
    assert message.startswith(str(file))
