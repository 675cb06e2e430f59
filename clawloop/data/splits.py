"""Dividing tasks into train, val and test so that nothing leaks between them."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from clawloop.config.train import SplitsConfig
from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError
from clawloop.core.messages import counted
from clawloop.core.stats import grouped
from clawloop.core.task import SPLITS, Split, Task

Splits = dict[Split, list[Task]]

_HELD_OUT: tuple[Split, ...] = ("test", "val")
_FEWEST_VAL = 3
"""The minimum default size of val. Fewer tasks tell little about a change."""
_DISTINCT_SHARE = 0.5

log = logging.getLogger(__name__)


def collect_tasks(items: Iterable[Task | str]) -> list[Task]:
    """Return a builder's tasks, checked. A string is its own id and input, so a repeated one counts once."""
    tasks: dict[str, Task] = {}
    for item in items:
        task = Task(item, item) if isinstance(item, str) else item
        if not isinstance(task, Task):
            raise ConfigError(
                f"env_type: its builder gave a {type(item).__name__}; tasks are Tasks or strings"
            )
        if not isinstance(task.id, str):
            task = replace(task, id=str(task.id))
        if task.split not in (None, *SPLITS):
            raise ConfigError(
                f"env_type: task {task.id!r} has the split {task.split!r}; use train, val or test"
            )
        if tasks.setdefault(task.id, task) is not task and not isinstance(item, str):
            raise ConfigError(f"env_type: two tasks have the id {task.id!r}; give each its own")
    if not tasks:
        raise ConfigError("env_config: the environment has no tasks with these settings; widen them")
    return list(tasks.values())


def target_sizes(total: int, sizes: SplitsConfig) -> dict[Split, int]:
    val, test = (
        size if isinstance(size, int) else max(1, round(size * total)) for size in (sizes.val, sizes.test)
    )
    test = test if sizes.has_test else 0
    if sizes.val == SplitsConfig().val and total >= 3 * _FEWEST_VAL:
        val = max(val, min(_FEWEST_VAL, total - test - 1))
    return {"train": max(0, total - val - test), "val": val, "test": test}


def split_tasks(
    tasks: Sequence[Task], sizes: SplitsConfig, seed: int, earlier: Sequence[Task] = ()
) -> Splits:
    """Return each split in a seeded order that does not depend on the order given, with `Task.split` set.

    A task that is also in `earlier` keeps the split that it had there, unless it names its own.
    """
    if sizes.folds and (pinned := next((task.split for task in tasks if task.split), None)):
        raise ConfigError(
            f"splits.folds: tests every task in turn, but the environment sets its own {pinned} tasks "
            "aside; remove folds, or give it all the tasks as one set"
        )
    targets = target_sizes(len(tasks), sizes)
    ordered = sorted(tasks, key=lambda task: digest(seed, task.id))
    splits: Splits = {split: [] for split in SPLITS}
    free = []
    for cluster in clusters_of(ordered):
        if pinned := next(
            (name for name in (*_HELD_OUT, "train") if any(t.split == name for t in cluster)), None
        ):
            # Drop duplicates of a held-out task: they would leak, or alter the user's own split.
            splits[pinned] += [task for task in cluster if pinned in (task.split, "train")]
        else:
            free.append(cluster)
    if dropped := len(tasks) - sum(map(len, [*splits.values(), *free])):
        log.warning("Left out %s whose input or group is also in val or test.", counted(dropped, "task"))
    drawn = [split for split in _HELD_OUT if targets[split] and not splits[split]]
    kept = earlier_splits(earlier, [task for cluster in free for task in cluster])
    for cluster in (cluster for cluster in free if cluster[0].id in kept):
        splits[split if (split := kept[cluster[0].id]) in drawn else "train"] += cluster
    free = [cluster for cluster in free if cluster[0].id not in kept]
    for split in drawn:
        if (count := targets[split] - len(splits[split])) > 0:
            if split == "val" and not (isinstance(sizes.val, int) or splits["train"]):
                count = min(count, sum(map(len, free)) - 1)  # a pinned test may have taken most of the tasks
            more, free = _draw(free, count)
            splits[split] += more
    splits["train"] += [task for cluster in free for task in cluster]
    if empty := [name for name, part in splits.items() if not part and (name != "test" or sizes.has_test)]:
        if kept:
            raise ConfigError(
                f"playbook.start_from: its agent has learned from these tasks, and none is left for "
                f"{' or '.join(empty)}; add new tasks" + ", or set splits.test=0" * (empty == ["test"])
            )
        raise ConfigError(
            f"splits: {len(tasks)} tasks ({len(clusters_of(tasks))} distinct) leave none for "
            f"{' or '.join(empty)}; add tasks, or lower splits.val and splits.test"
        )
    position = {task.id: n for n, task in enumerate(ordered)}
    return {
        name: [replace(task, split=name) for task in sorted(part, key=lambda task: position[task.id])]
        for name, part in splits.items()
    }


def fold_tasks(tasks: Sequence[Task], sizes: SplitsConfig, seed: int) -> list[Splits]:
    """Return the splits of each fold. Each task is in the test of one fold, with all of its cluster."""
    count = sizes.folds or 0
    clusters = clusters_of(sorted((replace(t, split=None) for t in tasks), key=lambda t: digest(seed, t.id)))
    if len(clusters) < count:
        raise ConfigError(
            f"splits.folds: {len(clusters)} distinct tasks or groups cannot fill {count} folds; lower it"
        )
    tests: list[list[Task]] = [[] for _ in range(count)]
    # Dealt largest first for even sizes, and category by category for an even mix.
    for cluster in sorted(clusters, key=lambda cluster: (-len(cluster), str(cluster[0].category))):
        min(tests, key=len).extend(cluster)
    return [
        split_tasks([task for other in tests if other is not test for task in other], sizes, seed)
        | {"test": [replace(task, split="test") for task in test]}
        for test in tests
    ]


def earlier_splits(earlier: Sequence[Task], tasks: Sequence[Task]) -> dict[str, Split]:
    """Return, by id, the first of train, val and test that each task's cluster was in, in `earlier`."""
    if not earlier:
        return {}
    earlier, tasks = _on_shared_columns(earlier, tasks)
    is_old = set(map(id, earlier))
    found: dict[str, Split] = {}
    for cluster in clusters_of([*earlier, *tasks]):
        had = {task.split for task in cluster if id(task) in is_old}
        if split := next((name for name in SPLITS if name in had), None):
            found |= {task.id: split for task in cluster if id(task) not in is_old}
    return found


def _on_shared_columns(
    earlier: Sequence[Task], tasks: Sequence[Task]
) -> tuple[Sequence[Task], Sequence[Task]]:
    """Cut inputs that are rows down to the columns that all have, so a new column hides no earlier row."""
    if not all(isinstance(task.input, dict) for task in (*earlier, *tasks)):
        return earlier, tasks
    shared = set.intersection(*(set(task.input) for task in (*earlier, *tasks)))
    old, new = (
        [replace(t, input={k: t.input[k] for k in shared}) for t in each] for each in (earlier, tasks)
    )
    tells_apart = len({*map(_input_key, new)}) >= _DISTINCT_SHARE * len({*map(_input_key, tasks)})
    return (old, new) if tells_apart else (earlier, tasks)


def by_split(tasks: Sequence[Task]) -> Splits:
    return {name: [task for task in tasks if task.split == name] for name in SPLITS}


def clusters_of(tasks: Sequence[Task]) -> list[list[Task]]:
    """Return the clusters of tasks linked by a shared input (ignoring case and spacing) or group."""
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    keys = [_input_key(task) for task in tasks]
    for task, key in zip(tasks, keys, strict=True):
        if task.group is not None:
            parent[root(key)] = root(f"group {task.group}")
    return list(grouped(zip(map(root, keys), tasks, strict=True)).values())


def _input_key(task: Task) -> str:
    text = task.input
    if not isinstance(text, str):
        text = json.dumps(text, sort_keys=True, default=str, ensure_ascii=False)
    return digest(" ".join(text.casefold().split()))


def _draw(clusters: list[list[Task]], count: int) -> tuple[list[Task], list[list[Task]]]:
    """Sample about `count` tasks in whole clusters, stratified by category. Also returns the rest."""
    totals = Counter(cluster[0].category for cluster in clusters)
    seen: Counter[str | None] = Counter()

    def place_in_category(cluster: list[Task]) -> float:
        seen[category := cluster[0].category] += 1
        return (seen[category] - 0.5) / totals[category]

    drawn: list[Task] = []
    left = []
    for cluster in sorted(clusters, key=place_in_category):
        if len(drawn) + len(cluster) <= count:
            drawn += cluster
        else:
            left.append(cluster)
    if not drawn and left:
        drawn = min(left, key=len)
        left.remove(drawn)
    return drawn, left
