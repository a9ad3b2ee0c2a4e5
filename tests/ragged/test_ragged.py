import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from graphrl import Ragged
from graphrl.ragged.tensor import deduplicate, store_and_index

OPERATIONS = [
    lambda t: t[1],
    lambda t: t[:, [2, 0, 0]],
    lambda t: t[torch.tensor([[True, False, True], [False, False, True]])],
    lambda t: t[:0],
    lambda t: t.reshape(-1).flip(0),
    lambda t: t.transpose(0, 1).contiguous(),
    lambda t: t.unsqueeze(0).expand(2, 2, 3),
    lambda t: t.unbind(1)[2],
    lambda t: t.split(2, 1)[1],
    lambda t: t.clone().to("cpu").detach(),
    lambda t: torch.stack([t[1], t[0], t[1]], 1),
    lambda t: torch.cat([t, pickle.loads(pickle.dumps(t[:, 1:]))], 1),
    lambda t: torch.where(torch.tensor([True, False, True]), t[0], copy.deepcopy(t[1])),
    lambda t: t.gather(1, torch.tensor([[2, 2], [0, 1]])),
    lambda t: torch.gather(t, 1, torch.tensor([[2], [0]]), out=t[:, :1].clone()),
    lambda t: torch.stack([t[1], t[0]], out=t.clone()),
    lambda t: t[1, 1:].clone(),
    lambda t: t.tile((1, 2)).rot90(),
    lambda t: t[0].broadcast_to((2, 3)),
]


def numbered(lengths, start=0, dim=0):
    rows = [
        torch.full((n, 2), float(start + i)) + torch.arange(n)[:, None] / 8
        for i, n in enumerate(lengths)
    ]
    return [row.T for row in rows] if dim else rows


def lists(ragged):
    return [element.tolist() for element in ragged.to_list()]


@pytest.mark.parametrize("operation", OPERATIONS)
@given(st.lists(st.integers(0, 3), min_size=6, max_size=6), st.sampled_from([0, 1]))
def test_a_batch_operation_equals_that_on_a_list(operation, lengths, dim):
    elements = numbered(lengths, dim=dim)
    result = operation(Ragged.from_list(elements, dim).reshape(2, 3))
    expected = operation(torch.arange(6).reshape(2, 3))
    assert result.shape == expected.shape
    assert lists(result) == [elements[i].tolist() for i in expected.reshape(-1)]


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.integers(0, 4)), max_size=30))
def test_writes_through_views_reach_the_base_and_no_copy(writes):
    model = numbered([1] * 6)
    td = TensorDict(x=Ragged.from_list(model).reshape(2, 3), batch_size=[2, 3])
    kept, before = td.clone(), lists(td["x"])
    for turn, (row, column, length) in enumerate(writes):
        (model[3 * row + column],) = numbered([length], start=10 + turn)
        new = TensorDict(x=Ragged.from_list([model[3 * row + column]])[0])
        if turn % 3 == 0:
            td[row][column] = new
        elif turn % 3 == 1:
            td[row, column : column + 1].set_("x", new["x"].unsqueeze(0))
        else:
            td[row, column].update_(new)
        assert lists(td["x"]) == [element.tolist() for element in model]
    assert lists(kept["x"]) == before


def test_shared_memory_refuses_writes_here_and_after_pickling():
    shared = Ragged.from_list(numbered([1, 2])).share_memory_()
    for ragged in (shared, pickle.loads(pickle.dumps(shared))):
        with pytest.raises(RuntimeError, match="read-only"):
            ragged[0] = ragged[1]


def test_accessors_and_inputs_do_not_alias():
    source = numbered([2])
    ragged = Ragged.from_list(source)
    before = lists(ragged)
    for tensor in (source[0], ragged.concat(), ragged.to_list()[0], ragged.lengths()):
        tensor.add_(5)
    assert lists(ragged) == before


def test_only_elements_in_use_are_kept_and_each_once():
    big = Ragged.from_list(numbered([10] * 50))
    few = big[[3, 3, 7]]
    chosen = torch.where(torch.tensor(True), few, big[:3])
    copies = few.clone(), copy.deepcopy(few), pickle.loads(pickle.dumps(few))
    for kept in (*copies, few.to(torch.float64), few.to("cpu", copy=True), chosen):
        assert store_and_index(kept)[0].rows == 20
    assert store_and_index(torch.stack([big] * 8))[0].rows == 500


def test_a_clone_of_a_whole_batch_copies_no_values():
    big = Ragged.from_list(numbered([10] * 50))
    for whole in (big, torch.stack([big] * 2)):
        assert store_and_index(whole.clone())[0] is store_and_index(big)[0]


def test_a_cast_changes_the_values_only():
    ragged = Ragged.from_list(numbered([1, 2]))
    casts = ragged.double(), ragged.half(), ragged.bfloat16(), ragged.double().float()
    assert [c.concat().dtype for c in casts] == [
        torch.double,
        torch.half,
        torch.bfloat16,
        torch.float,
    ]
    assert [lists(cast) for cast in casts] == [lists(ragged)] * 4


def test_filling_with_zero_empties_the_masked_elements():
    ragged, mask = Ragged.from_list(numbered([1, 2, 3])), torch.tensor([False, True, False])
    assert ragged.masked_fill(mask, 0).lengths().tolist() == [1, 0, 3]
    assert ragged.lengths().tolist() == [1, 2, 3]
    assert ragged.masked_fill_(~mask, 0).lengths().tolist() == [0, 2, 0]


@pytest.mark.parametrize("dim", [0, 1])
def test_elements_of_width_zero_keep_their_lengths(dim):
    elements = [torch.ones(n, 0).movedim(0, dim) for n in (2, 5, 9, 5)]
    merged = deduplicate(Ragged.from_list(elements, dim))
    assert merged.lengths().tolist() == [2, 5, 9, 5]
    assert store_and_index(merged)[0].count == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deduplicate_merges_equal_elements_only(dtype):
    a, b = torch.tensor([1, 2], dtype=dtype), torch.tensor([2, 1], dtype=dtype)
    merged = deduplicate(Ragged.from_list([a, b, a, a[:1], b]))
    assert lists(merged) == [[1, 2], [2, 1], [1, 2], [1], [2, 1]]
    assert store_and_index(merged)[0].count == 3


def test_comparisons_are_by_element():
    left = Ragged.from_list([torch.ones(2), torch.ones(1), torch.tensor([torch.nan])])
    right = Ragged.from_list([torch.ones(2), torch.ones(2), torch.ones(1)])
    assert (left == right).tolist() == [True, False, False]
    assert (left[:, None] == right[1:]).tolist() == [[True, False], [False, True], [False, False]]
    assert (left == left).tolist() == [True, True, False]
    assert (left[:0] == right[:0]).tolist() == []
    assert left.isnan().tolist() == [False, False, True]
    assert torch.where(left == right, left, 0).lengths().tolist() == [2, 0, 0]


@pytest.mark.parametrize(
    "operation",
    [
        lambda r: r.add_(1),
        torch.sum,
        lambda r: r.numpy(),
        lambda r: r.tolist(),
        lambda r: r[0].item(),
        lambda r: r.data_ptr(),
        lambda r: r.fill_(1),
        lambda r: r.requires_grad_(),
    ],
)
def test_other_operations_raise(operation):
    with pytest.raises(NotImplementedError, match="concat"):
        operation(Ragged.from_list(numbered([1, 2])))


def test_unlike_elements_are_refused():
    with pytest.raises(ValueError, match="only along axis 0"):
        Ragged.from_list([torch.ones(2, 3), torch.ones(2, 4)])
    with pytest.raises(ValueError, match="one dtype"):
        Ragged.from_list([torch.ones(2), torch.ones(2).long()])
    with pytest.raises(TypeError, match="Pack both"):
        torch.cat([Ragged.from_list([torch.ones(2)]), torch.ones(1)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.tensor([2.0, -1]) + 3,
        lambda x: (1 - x).abs().clamp(max=1.5) / 2,
        lambda x: torch.tensor([[5.0, 6]]) / (x.square() + 1),
        lambda x: (x - x.tanh()) ** 2,
    ],
)
def test_arithmetic_equals_that_on_each_element(function):
    elements = [torch.randn(length, 2) for length in (3, 0, 1)]
    order = [2, 0, 1, 0]
    found = function(Ragged.from_list(elements)[order].view(2, 2))
    assert found.shape == (2, 2)
    torch.testing.assert_close(found.to_list(), [function(elements[place]) for place in order])


def test_a_tensordicts_arithmetic_keeps_its_options():
    ones = TensorDict(a=Ragged.from_list([torch.ones(2)]), b=torch.ones(1), batch_size=[1])
    total = ones.add(ones, alpha=0.5)
    assert (total["a"].concat().tolist(), total["b"].item()) == ([1.5, 1.5], 1.5)


def test_arithmetic_that_would_mix_up_rows_or_lose_a_gradient_is_refused():
    ragged = Ragged.from_list([torch.ones(2, 1), torch.ones(1, 1)])
    with pytest.raises(ValueError, match="for each column"):
        ragged * torch.ones(2, 1)
    with pytest.raises(ValueError, match="differ in length"):
        ragged + ragged.flip(0)
    with pytest.raises(NotImplementedError, match="no gradients"):
        ragged * torch.ones(1, requires_grad=True)
    with pytest.raises(NotImplementedError, match="other axes"):
        ragged.view(1, 2).mean(1)
