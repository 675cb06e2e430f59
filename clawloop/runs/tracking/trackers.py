"""What each tracker's library is asked to do. All of this runs in the tracker's own process."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from clawloop.core.files import write_atomically
from clawloop.runs.journal import Record

PROJECT = "clawloop"

_PRIVATE = 0o077
"""The umask of a tracker's process, if its library writes into the run directory."""


class Tracker(Protocol):
    """A tracker, made from the run directory and the flat config. A resumed run continues its log."""

    def log(self, step: int, scalars: dict[str, float]) -> None: ...

    def finish(self, result: Record) -> None: ...


class TensorBoard:
    def __init__(self, run_dir: Path, config: Record) -> None:
        from tensorboard.summary import Writer

        os.umask(_PRIVATE)
        self._writer = Writer(str(run_dir / "tensorboard"))

    def log(self, step: int, scalars: dict[str, float]) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)
        self._writer.flush()

    def finish(self, result: Record) -> None:
        self._writer.close()


class MLflow:
    def __init__(self, run_dir: Path, config: Record) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self._client = client = MlflowClient()
        id_file = run_dir / "mlflow.id"
        if (earlier := self._params_of(_read_id(id_file))) is None:
            self._id, earlier = client.create_run(self._experiment(), run_name=run_dir.name).info.run_id, {}
            write_atomically(id_file, [self._id.encode()])
        else:
            self._id = _read_id(id_file)
            client.update_run(self._id, "RUNNING")
        settings = {_mlflow_key(key): str(value) for key, value in config.items() if value is not None}
        # MLflow never changes a parameter, so what a resumed run changed becomes a tag.
        client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in settings.items() if key not in earlier],
            tags=[RunTag(key, value) for key, value in settings.items() if earlier.get(key, value) != value],
        )

    def log(self, step: int, scalars: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        metrics = [Metric(_mlflow_key(tag), float(value), now, step) for tag, value in scalars.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, result: Record) -> None:
        status = {"failed": "FAILED", "interrupted": "KILLED"}.get(result["status"], "FINISHED")
        self._client.set_tag(self._id, "status", result["status"])
        self._client.set_terminated(self._id, status)
        self._client.log_dict(self._id, result, "result.json")

    def _params_of(self, run_id: str) -> dict[str, str] | None:
        """Return a run's parameters, or None if this store has no such run."""
        from mlflow import MlflowException

        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run.data.params if run and run.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        from mlflow import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        if not self._client.get_experiment_by_name(name):
            with suppress(MlflowException):  # another run made it meanwhile
                self._client.create_experiment(name)
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            raise LookupError(f"cannot create the experiment {name!r}; set MLFLOW_EXPERIMENT_NAME to another")
        return str(experiment.experiment_id)


class WandB:
    def __init__(self, run_dir: Path, config: Record) -> None:
        import wandb

        os.umask(_PRIVATE)
        id_file = run_dir / "wandb.id"
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT,
            name=os.environ.get("WANDB_NAME") or run_dir.name,
            dir=os.environ.get("WANDB_DIR") or run_dir,
            id=_read_id(id_file) or None,
            resume="allow",
            config=config,
            # These would describe this process, and not the run's.
            settings=wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True),
        )
        write_atomically(id_file, [self._run.id.encode()])
        # Its own step must always rise, and a resumed run logs its baseline at step 0 again.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def finish(self, result: Record) -> None:
        self._run.summary.update({"status": result["status"], "result": result})
        self._run.finish(exit_code=int(result["status"] in ("failed", "interrupted")))


TRACKERS: dict[str, Callable[[Path, Record], Tracker]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WandB,
}


def _read_id(file: Path) -> str:
    return file.read_text(encoding="utf-8").strip() if file.is_file() else ""


def _mlflow_key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
