from pathlib import Path

import pytest

from graphrl.envs.instance_files import list_files, short_names

NAMES = ["a.txt", "x/b.txt", "x/y/c.txt", "z.txt"]


@pytest.mark.parametrize("pattern", ["**", "**/*.txt", "**/**/*"])
def test_two_stars_give_each_file_at_any_depth_once(tmp_path, pattern):
    for name in [*NAMES, ".DS_Store", ".git/d.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list_files([tmp_path / pattern]) == [tmp_path / name for name in NAMES]
    for one_level in (tmp_path, tmp_path / "*.txt"):
        assert list_files([one_level]) == [tmp_path / "a.txt", tmp_path / "z.txt"]


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ("x/a.txt b.col.gz C250.9 C250.5.clq", "a b C250.9 C250.5"),
        ("x/a.txt x/a.csv", "a.txt a.csv"),
        ("x/a.txt y/a.txt", "x/a.txt y/a.txt"),
    ],
)
def test_different_files_have_different_names(files, names):
    assert short_names(list(map(Path, files.split()))) == names.split()
