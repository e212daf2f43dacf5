import os

import pytest

from sageattn256.cli.main import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch, request):
    """Runs a command line in an empty folder. Returns its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as refusal:
            status = refusal.code
        return status, *capsys.readouterr()

    return run
