"""Windows refuses to replace a file that is open. The refusal is imitated, for every system."""

from pathlib import Path

import pytest

from sageattn256.utils.files import InUseError, replacing


@pytest.fixture
def write(tmp_path, monkeypatch):
    def after(refusals):
        def replace(draft, target, real=Path.replace):
            if next(left, None) is not None:
                raise PermissionError(13, "Access is denied")
            real(draft, target)

        left = iter(range(refusals))
        monkeypatch.setattr(Path, "replace", replace)
        with replacing(tmp_path / "out") as draft:
            draft.write_text("new")

    (tmp_path / "out").write_text("old")
    return after


def test_a_brief_reader_is_waited_for(write, tmp_path):
    write(refusals=2)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]


def test_a_file_that_stays_open_is_named_and_kept(write, tmp_path):
    with pytest.raises(InUseError, match="out: it is open in another program"):
        write(refusals=100)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
