"""The part of a server's status that its directory holds, and so is known while it is down too."""

from pathlib import Path
from typing import Any

from clawloop.measure.live_gains import HoldoutGains, LiveGain, of_canaries, over_holdout, stored
from clawloop.runs.directory import RunDir
from clawloop.runs.layout import VERSIONS
from clawloop.runs.policies import part_file
from clawloop.runs.versions import StoredVersions
from clawloop.traces.store import TRAFFIC


def versions_status(
    versions: StoredVersions, live: HoldoutGains | None, trials: dict[int, LiveGain]
) -> dict[str, Any]:
    gains = live.by_version if live else {}
    return {
        "version": versions.current.number,
        "versions": [
            version.model_dump(exclude={"policy"})
            | {
                "router_file": version.policy.router and part_file(version.policy.router),
                "weights": version.policy.weights,
                "entries": len(version.policy.playbook.entries),
                "nearest_examples": version.policy.nearest.k if version.policy.nearest else 0,
                "live_gain": gains[number]._asdict() if number in gains else None,
                "canary_gain": trials[number]._asdict() if number in trials else None,
            }
            for number, version in versions.by_number.items()
        ],
        "live_gain": live and live.overall._asdict(),
    }


def stored_status(path: Path) -> dict[str, Any] | None:
    """Return the status that a directory holds, or None if it has never been served from."""
    if not (path / VERSIONS).is_file() or not (versions := StoredVersions(RunDir(path))).by_number:
        return None
    traffic = path / TRAFFIC
    return versions_status(versions, stored(traffic, over_holdout), stored(traffic, of_canaries) or {})
