"""Files and objects as the real pandas, openpyxl and datasets write them."""

import datetime
import hashlib
import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from clawloop.core.errors import ConfigError
from clawloop.envs.dataset.config import DatasetConfig
from clawloop.envs.dataset.tasks import load_tasks
from clawloop.launch.validation import load_config
from tests.cli.conftest import cli  # noqa: F401
from tests.commands import REPO, clawloop

pd = pytest.importorskip("pandas")
datasets = pytest.importorskip("datasets")
openpyxl = pytest.importorskip("openpyxl")
Image = pytest.importorskip("PIL.Image")

ROWS = [(f"Café {n}, please", ["no", "yes"][n % 2]) for n in range(12)]
FRAME = pd.DataFrame(ROWS, columns=["question", "answer"])
FEATURES = datasets.Features(
    question=datasets.Value("string"), answer=datasets.ClassLabel(names=["no", "yes"])
)


def tasks_of(**settings):
    config = DatasetConfig(**{"grader": "exact"} | settings)
    return list(load_tasks(config, config.make_grader({})))


def pairs(**settings):
    return [(task.input, task.answer) for task in tasks_of(**settings)]


def dataset(rows=ROWS):
    return datasets.Dataset.from_list([{"question": q, "answer": a} for q, a in rows], FEATURES)


@pytest.mark.parametrize("index", [None, [f"row-{n}" for n in range(12)]])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("a.json", {"orient": o}) for o in ("columns", "index", "records", "split", "table", "values")),
        ("a.jsonl.gz", {"orient": "records", "lines": True}),
        ("a.csv", {}),
        ("a.csv.xz", {"sep": ";"}),
        ("a.parquet", {}),
        ("a.feather", {}),
        ("a.xlsx", {"startrow": 3, "startcol": 2}),
    ],
)
def test_what_pandas_writes(cli, name, options, index):  # noqa: F811
    kind = {"jsonl": "json", "xlsx": "excel"}.get(suffix := name.split(".")[1], suffix)
    getattr(FRAME.set_axis(index or FRAME.index), f"to_{kind}")(name, **options)
    assert pairs(path=name) == ROWS
    cli("init", "dataset", "--from", name)
    assert pairs(**load_config("dataset.yaml").env_config) == ROWS


def test_typed_cells_read_alike_from_a_frame_and_from_parquet():
    frame = pd.DataFrame(
        {
            "question": ["Q", "R"],
            "answer": [7, None],
            "day": pd.to_datetime(["2026-01-02", None]),
            "score": pd.array([0.1, None], "float32"),
            "count": pd.array([3, None], "Int64"),
            "kind": pd.Categorical(["a", None]),
            "tags": [["x"], []],
        }
    )
    frame.to_parquet("a.parquet")
    for source in ({"rows": frame}, {"rows": frame.to_dict("list")}, {"path": "a.parquet"}):
        first, second = tasks_of(**source, grader=lambda task, reply: 1)
        assert (json.dumps(first.answer), second.answer) == ("7", None)
        assert first.metadata | {"score": 0} == {
            "day": "2026-01-02",
            "score": 0,
            "count": 3,
            "kind": "a",
            "tags": ["x"],
        }
        assert second.metadata == {"day": None, "score": None, "count": None, "kind": None, "tags": []}
    assert tasks_of(rows=frame, skip_empty=True)[0].metadata["score"] == 0.1
    assert tasks_of(path="a.parquet", skip_empty=True)[0].metadata["score"] == 0.1


def test_a_workbook_as_people_keep_one():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Tickets")
    cells = [
        7.0,
        0.1 + 0.2,
        datetime.date(2026, 1, 2),
        datetime.datetime(2026, 1, 2, 3, 4),
        True,
        "007",
        None,
    ]
    for row in [["Export", "2026"], [], ["Question", "Answer"], *([f"Q{n}", c] for n, c in enumerate(cells))]:
        sheet.append(row)
    sheet.merge_cells("B9:B10")
    book.save("a.xlsx")
    shown = ["7", "0.3", "2026-01-02", "2026-01-02 03:04:00", "true", "007", "007"]
    assert [answer for _, answer in pairs(path="a.xlsx")] == shown
    with pytest.raises(ConfigError, match="did you mean 'Tickets'"):
        pairs(path="a.xlsx", sheet="Ticket")
    with pytest.raises(ConfigError, match="sheet 'Tickets', row 4: no column 'label'"):
        pairs(path="a.xlsx", answer_key="label")


def test_a_libreoffice_workbook_reads_too():
    pytest.importorskip("odf")
    pd.DataFrame({"question": ["Q"], "answer": [7.0]}).to_excel("a.ods", engine="odf", index=False)
    assert pairs(path="a.ods") == [("Q", "7")]


def test_every_sheet_with_the_columns_is_read(cli, caplog):  # noqa: F811
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"Read me": ["Hello"]}).to_excel(book, sheet_name="Notes")
        FRAME[:4].to_excel(book, sheet_name="May")
        FRAME[4:].assign(more=1).to_excel(book, sheet_name="June")
    assert pairs(path="a.xlsx") == ROWS
    assert "left out the sheet 'Notes' (2 rows)" in caplog.text
    printed = cli("init", "dataset", "--from", "a.xlsx").out
    assert "12 read: 12 tasks" in printed
    assert "sheet 'May', row 2 to row 5" in printed


def test_sheets_may_be_splits():
    with pd.ExcelWriter("a.xlsx") as book:
        FRAME[:9].to_excel(book, sheet_name="Train")
        FRAME[9:].to_excel(book, sheet_name="Test")
    assert [task.split for task in tasks_of(path="a.xlsx")] == [None] * 9 + ["test"] * 3
    assert pairs(path="a.xlsx", sheet="test") == ROWS[9:]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.xlsx"])
@pytest.mark.parametrize("content", [b"", b"question,answer\n", b"PAR1 cut", b"PK\x03\x04 cut"])
def test_a_damaged_file_is_named(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(ConfigError, match=rf"{name}: not .*readable"):
        pairs(path=name)


def test_parquet_has_a_limit_once_unpacked(monkeypatch):
    pd.DataFrame({"question": ["x" * 1000] * 1000, "answer": "a"}).to_parquet("a.parquet")
    monkeypatch.setattr("clawloop.data.frames.MAX_BYTES", 500_000)
    with pytest.raises(ConfigError, match="once unpacked"):
        pairs(path="a.parquet")


def test_class_numbers_become_names_wherever_a_dataset_is_kept():
    dataset().save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"extra": 1})  # leaves a cache file there
    dataset().to_parquet("a.parquet")
    for source in ({"rows": dataset()}, {"path": "saved"}, {"path": "a.parquet"}):
        assert pairs(**source) == ROWS
    assert pairs(rows=dataset().select([3, 0])) == [ROWS[3], ROWS[0]]


def test_a_dataset_keeps_its_splits_but_not_rows_without_a_class(caplog):
    parts = datasets.DatasetDict(
        train=dataset(ROWS[:9]), validation=dataset(ROWS[9:]), test=dataset([("Q", -1)])
    )
    parts.save_to_disk("saved")
    for name, part in parts.items():
        part.to_parquet(f"clone/data/{name}-00000-of-00001.parquet")
    for source in ({"rows": parts}, {"path": "saved"}, {"path": "clone"}):
        assert [task.split for task in tasks_of(**source)] == [None] * 9 + ["val"] * 3
    assert "Left out 1 row whose class is withheld" in caplog.text


def test_an_image_feature_is_sent_as_an_image():
    picture = Image.new("RGB", (2, 2), "red")
    picture.save(buffer := io.BytesIO(), "PNG")
    row = {"question": "Q", "answer": "red"}
    pictures = datasets.Dataset.from_dict({"question": ["Q"], "answer": ["red"], "image": [picture]})
    pictures.save_to_disk("saved")
    pictures.to_parquet("a.parquet")
    in_memory = (pictures, [row | {"image": picture}], pd.DataFrame([row | {"image": buffer.getvalue()}]))
    for source in (*({"rows": rows} for rows in in_memory), {"path": "saved"}, {"path": "a.parquet"}):
        [task] = tasks_of(**source, image_key="image")
        assert task.input[0]["content"][1]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
        assert task.metadata == {}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub's protocol that serves acme/cafes. Gives its files, by name."""
    files, commit = {}, "a" * 40

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.partition("?")[0]
            listed = [{"type": "file", "path": n, "size": len(c), "oid": commit} for n, c in files.items()]
            if "/resolve/" in path:
                body = files.get(path.rpartition("/")[2])
            elif path.endswith(("/tree/" + commit, "/tree/main")):
                body = json.dumps(listed).encode()
            elif "/tree/" in path:
                body = None
            else:
                info = {
                    "id": "acme/cafes",
                    "sha": commit,
                    "siblings": [{"rfilename": name} for name in files],
                }
                body = json.dumps(listed if "/paths-info/" in path else info).encode()
            self.send_response(404 if body is None else 200)
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body or b"")

        do_GET = do_HEAD = do_POST = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv(
            "PYTHONPATH", os.pathsep.join(map(str, [REPO, REPO / "tests/rollout/loopback_only"]))
        )
        monkeypatch.setenv("SOCKET_LOG", str(tmp_path / "sockets"))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        for name in (
            "HF_HUB_OFFLINE",
            "HF_DATASETS_OFFLINE",
            "HF_HUB_CACHE",
            "HF_DATASETS_CACHE",
            "HF_TOKEN",
        ):
            monkeypatch.delenv(name, raising=False)
        yield files
        server.shutdown()


def init_from_hub():
    # With a revision other than main, the library asks no host but HF_ENDPOINT.
    return clawloop("init", "dataset", "--from", f"hf:acme/cafes@{'a' * 40}")


def test_a_dataset_by_name(hub):
    for name, rows in (("train", ROWS[:9]), ("test", ROWS[9:])):
        dataset(rows).to_parquet("part")
        hub[f"{name}.parquet"] = Path("part").read_bytes()
    assert (done := init_from_hub()).returncode == 0, done.stderr
    assert load_config("dataset.yaml").env_config["labels"] == ["no", "yes"]
    done = clawloop("run", "dataset.yaml", "--dry-run", "--json")
    assert json.loads(done.stdout)["final"]["n"] == 3, done.stderr


def test_a_datasets_own_script_is_never_run(hub):
    hub["cafes.py"] = f"open({str(Path('ran').absolute())!r}, 'w')".encode()
    done = init_from_hub()
    assert (done.returncode, "scripts are no longer supported" in " ".join(done.stderr.split())) == (2, True)
    assert not Path("ran").exists()
