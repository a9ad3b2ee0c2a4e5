from pathlib import Path
from typing import Literal

import pytest
import torch

from graphrl.settings import checked

TENSOR = torch.tensor(0.5)


def target(
    count: int,
    rate: float,
    flag: bool,
    size: int | tuple[int, int],
    mode: Literal["a", "b"],
    file: Path,
    weight: float | torch.Tensor,
):
    pass


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("count", 1e5, 100_000),
        ("rate", 1, 1.0),
        ("size", [2, 3.0], (2, 3)),
        ("file", "a.txt", "a.txt"),
        ("weight", TENSOR, TENSOR),
    ],
)
def test_a_plain_value_takes_its_annotated_type_and_another_is_left_alone(name, given, expected):
    assert repr(checked(target, {name: given}, "")) == repr({name: expected})


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *(("count", value) for value in (True, 1.5, "1")),
        *(("rate", value) for value in (True, float("nan"), "1")),
        ("flag", 1),
        ("size", [1, 2, 3]),
        ("mode", "c"),
    ],
)
def test_a_value_of_another_type_is_refused_by_name(name, given):
    with pytest.raises(ValueError, match=rf"^env_args\.{name} must be"):
        checked(target, {name: given}, "env_args")
