"""The names of the files in a run directory."""

from pathlib import Path

MANIFEST = "run.json"
CONFIG = "config.yaml"
TASKS = "tasks.jsonl"
EPISODES = "episodes.jsonl"
CALLS = "calls.jsonl"
EMBEDDINGS = "embeddings.jsonl"
EDITS = "edits.jsonl"
JUDGE_CHECKS = "judge_checks.jsonl"
METRICS = "metrics.jsonl"
AGENT = "agent.json"
"""The agent that was measured. `load`, `export`, `eval` and `start_from` all read this."""
PLAYBOOK = "playbook.json"
NEAREST = "nearest_examples.json"
ROUTER = "router.json"
"""These three are copies of the agent's parts, for people and other programs to read."""
FOLDS = "folds"
CHECKPOINTS = "checkpoints"
STATE = f"{CHECKPOINTS}/state.json"
EARLIER_TASKS = f"{CHECKPOINTS}/earlier-tasks.jsonl"
LIVE_ADAPTERS = f"{CHECKPOINTS}/adapter-"
"""The prefix of an inherited adapter's name, and of each of a server's."""
WARM_ADAPTERS = f"{CHECKPOINTS}/warm-"
PROGRAM = "program.json"
RESULT = "result.json"
VERSIONS = "versions.jsonl"
REPORT = "report.html"
ADDRESS = "serve.address"


def is_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def fold_path(run: Path, number: int) -> Path:
    return run / FOLDS / str(number)
