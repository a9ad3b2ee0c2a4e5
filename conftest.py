import pytest

import graphrl as gr


@pytest.fixture(autouse=True)
def _ready_for_examples(request: pytest.FixtureRequest, doctest_namespace: dict) -> None:
    """The examples in docstrings know ``gr``, and write their files to a temporary folder."""
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace["gr"] = gr
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
