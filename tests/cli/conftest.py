import pytest

from graphrl.cli.main import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, code=0):
        assert main(list(map(str, arguments))) == code, capsys.readouterr().err
        out, err = capsys.readouterr()
        return err if code else out

    return call
