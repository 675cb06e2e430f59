import sys

import pytest

from clawloop.cli.app import main


@pytest.fixture
def cli(monkeypatch, capsys):
    def invoke(*args, code=0):
        monkeypatch.setattr(sys, "argv", ["clawloop", *args])
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = capsys.readouterr()
        assert stopped.value.code == code, printed.err
        return printed

    return invoke
