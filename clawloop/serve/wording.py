"""Formats a server's replies for the terminal."""

from typing import Any

VERSIONS_SHOWN = 10
_NEXT_LINE = "\n" + " " * 11


def describe_figures(step: dict[str, Any]) -> str:
    rates = (f"{name}={round(step[name], 2)}" for name in ("mean_reward", "success_rate"))
    return " ".join([f"samples={step['samples']}", *rates])


def describe_outcome(step: dict[str, Any]) -> str:
    note = f"; {step['note']}" if step.get("note") else ""
    kept, tried = step["edits_kept"], step["edits_tried"]
    changes = f"kept {kept} of {tried} changes" if tried else "tried no change"
    return f"{changes}, serving version {step['version']}{note}"


def describe_rollback(reply: dict[str, Any]) -> str:
    return f"Rolled back from version {reply['from_version']} to {reply['version']}."


def describe_approval(reply: dict[str, Any]) -> str:
    return f"Version {reply['version']} takes over from version {reply['from_version']}."


def describe_gain(gain: dict[str, Any]) -> str:
    counts = f"{gain['n']:,} rated conversations against {gain['control_n']:,}"
    if gain["mean"] is None:
        return f"not known yet, with {counts}"
    return f"{gain['mean']:+z.3f} (95% interval {gain['low']:+z.3f} to {gain['high']:+z.3f}), from {counts}"


def describe_candidate(candidate: dict[str, Any]) -> str:
    waits = [f"is on trial in {candidate['share'] * 100:g}% of conversations"] if candidate["share"] else []
    waits += ["waits for `clawloop approve`"] if candidate["needs_approval"] else []
    reason = f", as {doubt}" if (doubt := candidate.get("doubt")) else ""
    return f"version {candidate['version']} {' and '.join(waits)}{reason}"


def describe_trial(version: dict[str, Any]) -> str:
    """Return a line on a version's finished canary trial, or "" if it had none."""
    if not version.get("canary_gain") or version["stage"] == "candidate":
        return ""
    return f"its gain on trial beside version {version['parent']}: {describe_gain(version['canary_gain'])}"


def describe_stored(status: dict[str, Any]) -> str:
    return _table({"Versions": _versions(status), "Live gain": _live_gain(status)})


def describe_status(status: dict[str, Any]) -> str:
    unjudged = status["unjudged_episodes"]
    usage, unrecorded = status["usage"], status["unrecorded_requests"]
    rows = {
        "Mode": f"{status['mode']}, on {status['model']}",
        "Versions": _versions(status),
        "Candidate": _candidate(status.get("candidate")),
        "Live gain": _live_gain(status),
        "Waiting": f"{status['waiting_samples']:,} samples"
        + (f", and {unjudged:,} episodes for the judge to read" if unjudged else ""),
        "Held back": f"{status['held_back']} turns",
        "Last step": _last_step(status["last_step"]) + ("; one is running now" if status["stepping"] else ""),
        "Learning": f"{usage['calls']:,} calls, {usage['input_tokens'] + usage['output_tokens']:,} tokens",
        "Stored": f"{status['stored_mb']} MiB of traffic in {status['run_dir']}"
        + (f"; {unrecorded:,} requests could not be recorded" if unrecorded else ""),
    }
    return _table(rows)


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<11}{text}" for name, text in rows.items() if text)


def _versions(status: dict[str, Any]) -> str:
    return _NEXT_LINE.join(
        f"{'*' if each['number'] == status['version'] else ' '} {each['number']}: {each['origin']}, "
        f"{each['time']}, playbook of {each['entries']}"
        + (f", {each['nearest_examples']} nearest examples" if each.get("nearest_examples") else "")
        + (f", {each['weights']}" if each["weights"] else "")
        + (f" ({each['stage']})" if each.get("stage", "served") != "served" else "")
        + (f"{_NEXT_LINE}     {trial}" if (trial := describe_trial(each)) else "")
        for each in status["versions"]
        if each["number"] in (status["version"], *range(len(status["versions"]))[-VERSIONS_SHOWN:])
    )


def _candidate(candidate: dict[str, Any] | None) -> str:
    if candidate is None:
        return ""
    gain = f"{_NEXT_LINE}its gain: {describe_gain(candidate['gain'])}" if candidate["share"] else ""
    return describe_candidate(candidate) + gain


def _live_gain(status: dict[str, Any]) -> str:
    if (overall := status.get("live_gain")) is None:
        return "measured once a learned version has served conversations" if status.get("holdout") else ""
    lines = [f"{describe_gain(overall)} held out"]
    if (own := status["versions"][status["version"]]["live_gain"]) not in (None, overall):
        lines.append(f"version {status['version']} alone: {describe_gain(own)}")
    return _NEXT_LINE.join(lines)


def _last_step(step: dict[str, Any] | None) -> str:
    if step is None:
        return "none yet"
    if step["status"] != "ok":
        return f"failed at {step['time']}: {step['message']}"
    return f"#{step['step']} at {step['time']}: {describe_figures(step)}; {describe_outcome(step)}"
