import os
import stat
from pathlib import Path

import pytest

import clawloop
from clawloop.core.errors import ConfigError
from clawloop.launch.presets import SCHEMA_FILE, write_starter
from clawloop.runs.export.formats import export_text
from tests.report.test_report import command as report
from tests.world import World, scripted, train_in

SMALL = {"env_config": {"tasks": 12}, "n_iterations": 0}


def modes(folder):
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}


@pytest.fixture
def open_umask():
    earlier = os.umask(0)
    yield
    assert os.umask(earlier) == 0


@pytest.mark.usefixtures("open_umask")
def test_what_holds_rows_is_private_and_what_is_made_to_be_shared_is_not():
    Path("run").mkdir()
    train_in(World().respond, splits={"folds": 2}, **SMALL)
    with scripted(World().respond):
        clawloop.evaluate("run", split="train", output="scores")
    assert modes("run") == modes("scores") == {(True, 0o700), (False, 0o600)}

    Path("shared").mkdir()
    write_starter("dataset", Path("shared/dataset.yaml"))
    export_text("A prompt.", Path("shared/prompt.txt"))
    assert modes("shared") == {(True, 0o777), (False, 0o666)}


@pytest.mark.usefixtures("open_umask")
def test_a_folder_with_the_users_own_files_keeps_its_mode():
    Path("run").mkdir()
    Path("run/notes.txt").touch()
    train_in(World().respond, **SMALL)
    assert [stat.S_IMODE(Path(path).stat().st_mode) for path in ("run", "run/tasks.jsonl")] == [0o777, 0o600]


@pytest.mark.slow
def test_an_output_replaces_only_what_clawloop_wrote():
    train_in(World().respond, **SMALL)
    run, notes = Path("run"), "<title>Notes on · clawloop</title>"
    for name, write in {
        "notes.html": lambda: report("run", "-o", "notes.html"),
        "run/report.html": lambda: report("run"),
        "pair.html": lambda: clawloop.compare(run, run, page="pair.html"),
        SCHEMA_FILE: lambda: (
            Path("math.yaml").unlink(missing_ok=True),
            write_starter("math", Path("math.yaml")),
        ),
    }.items():
        with scripted(World().respond):
            write()
            write()
            Path(name).write_text(notes, encoding="utf-8")
            with pytest.raises(ConfigError, match="clawloop did not write it"):
                write()
        assert Path(name).read_text(encoding="utf-8") == notes
