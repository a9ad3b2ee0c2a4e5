"""Steps in TorchRL's own storages, and in tensordict's and torch's files."""

import io
import pickle
from functools import partial
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch
from tensordict import TensorDict
from torchrl import data

import graphrl as gr
from tests.formats.envs import Fleet
from tests.support import PLAIN, RICH, Drift, as_lists, plain, steps

FORMS = [Drift, partial(gr.vectorize, Drift, 2), Fleet, partial(gr.vectorize, Fleet, 2)]


def play(make, length=12, seed=0):
    env = make()
    env.set_seed(seed)
    played = env.rollout(length, gr.RandomPolicy(env), break_when_any_done=False)
    return played.exclude("note", ("next", "note"))


@pytest.mark.parametrize("kind", [data.LazyTensorStorage, data.LazyMemmapStorage])
@pytest.mark.parametrize("make", FORMS)
def test_a_storage_wraps_around_and_is_saved_and_loaded(kind, make, tmp_path):
    buffer, loaded = (data.ReplayBuffer(storage=kind(24)) for _ in range(2))
    written = []
    for seed, length in enumerate([1, 11, 12, 12, 12]):  # the first has graphs of one size
        batch = play(make, length, seed).reshape(-1)
        buffer.extend(batch)
        written += as_lists(batch)
    expected = [written[place + (len(written) - 1 - place) // 24 * 24] for place in range(24)]
    assert as_lists(buffer[:]) == expected
    buffer.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert as_lists(loaded[:]) == expected


def test_a_memmap_storage_keeps_its_rows_in_files(tmp_path):
    buffer = data.ReplayBuffer(storage=data.LazyMemmapStorage(8, scratch_dir=tmp_path))
    for start in range(0, 40, 4):
        graphs = [plain(torch.full((100_000,), n).tolist()) for n in range(start, start + 4)]
        buffer.extend(gr.GraphBatcher(PLAIN).pack(steps(graphs)))
    maps = psutil.Process().memory_maps()
    assert sum(each.size for each in maps if str(tmp_path) in each.path) >= 8 * 400_000
    assert [int(x[0]) for x in buffer[:]["graph", "x"].to_list()] == list(range(32, 40))
    with pytest.raises(RuntimeError, match="serves one process"):
        ForkingPickler.dumps(buffer.storage)
    with pytest.raises(ValueError, match="another folder"):
        TensorDict.load(tmp_path)


@pytest.mark.parametrize("make", FORMS)
def test_steps_come_back_from_each_way_to_save_or_send_them(make, tmp_path):
    played = play(make)
    expected, file = as_lists(played), io.BytesIO()
    assert as_lists(played.save(tmp_path)) == expected
    assert as_lists(TensorDict.load(tmp_path)) == expected
    assert as_lists(pickle.loads(pickle.dumps(played.consolidate()))) == expected
    torch.save(played, file)
    file.seek(0)
    assert as_lists(torch.load(file)) == expected


def test_loaded_graphs_are_read_only_as_a_write_would_not_reach_the_files(tmp_path):
    loaded = play(FORMS[1]).save(tmp_path)
    with pytest.raises(RuntimeError, match="clone"):
        loaded["graph"][0] = loaded["graph"][1]


def test_a_file_with_offsets_past_the_values_is_refused():
    function, (values, offsets, *rest) = gr.Ragged.from_list([torch.ones(2)]).__reduce_ex__(2)
    with pytest.raises(ValueError, match="offsets"):
        function(values, offsets * 9, *rest)


def test_a_lone_graphs_fields_are_plain_tensors_to_a_user():
    played = play(Drift)
    x = played[0]["graph", "x"]
    assert repr(x) == repr(torch.tensor(x.tolist()))
    assert type(pickle.loads(pickle.dumps(x))) is type(x.sum()) is torch.Tensor
    each = [step["graph", "x"] for step in played]
    assert torch.cat(each).equal(gr.GraphBatcher(RICH)(played).data.x)
    assert torch.stack(each).lengths().tolist() == list(map(len, each))
    assert type(pickle.loads(ForkingPickler.dumps(x))) is type(x)
