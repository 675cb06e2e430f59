import json
import os
import subprocess
import sys
from pathlib import Path

from clawloop import load
from clawloop.runs.directory import RunDir
from tests.commands import REPO, clawloop
from tests.envs.remote.harness import require
from tests.learn.examples.desk import KINDS, copier


def test_a_wheel_carries_the_presets(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", REPO]
    subprocess.run(install, check=True)
    assert Path("site/clawloop/py.typed").exists()
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = [sys.executable, "-c", "from clawloop.launch.presets import DEMO; print(DEMO)"]
    assert subprocess.check_output(where, env=installed, text=True).startswith(str(tmp_path))
    for command in ("run --dry-run", "init dataset", "run dataset.yaml --dry-run"):
        done = clawloop(*command.split(), env=installed)
        assert done.returncode == 0, done.stderr


def test_the_readmes_install_learns_from_a_file_and_exports_with_its_embedder(model_server):
    require(folder := os.environ.get("README_BIN"), "README_BIN: source .ci/setup/readme_install.sh")
    rows = (f"{word},{kind}\n" for word, kind in KINDS.items())
    Path("rows.csv").write_text("question,answer\n" + "".join(rows))
    for command in (
        "init dataset --from rows.csv -o rows.yaml",
        f"run rows.yaml output_dir=run n_iterations=0 llm_clients.task.api_base={model_server(copier).url}",
        "export run --format python -o shipped",
    ):
        subprocess.run([f"{folder}/clawloop", *command.split()], check=True)
    asked = [{"role": "user", "content": "giraffe"}]
    code = f"import json, shipped; print(json.dumps(shipped.apply({asked})))"
    sent = json.loads(subprocess.check_output([f"{folder}/python", "-c", code]))
    assert (sent, sent[-2]["content"]) == (load("run").apply(asked), "animal")
    assert RunDir(Path("run")).embeddings()
