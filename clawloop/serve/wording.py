"""A server's replies, as lines for a person."""

from typing import Any

VERSIONS_SHOWN = 10


def describe_figures(step: dict[str, Any]) -> str:
    rates = (f"{name}={round(step[name], 2)}" for name in ("mean_reward", "success_rate"))
    return " ".join([f"samples={step['samples']}", *rates])


def describe_outcome(step: dict[str, Any]) -> str:
    note = f"; {step['note']}" if step.get("note") else ""
    return (
        f"kept {step['edits_kept']} of {step['edits_tried']} changes, serving version {step['version']}{note}"
    )


def describe_status(status: dict[str, Any]) -> str:
    versions = [
        f"{'*' if each['number'] == status['version'] else ' '} {each['number']}: {each['origin']}, "
        f"{each['time']}, playbook of {each['entries']}" + (f", {each['weights']}" if each["weights"] else "")
        for each in status["versions"]
        if each["number"] in (status["version"], *range(len(status["versions"]))[-VERSIONS_SHOWN:])
    ]
    unjudged = status["unjudged_episodes"]
    usage, unrecorded = status["usage"], status["unrecorded_requests"]
    rows = {
        "Mode": f"{status['mode']}, on {status['model']}",
        "Versions": f"\n{'':<11}".join(versions),
        "Waiting": f"{status['waiting_samples']:,} samples"
        + (f", and {unjudged:,} episodes for the judge to read" if unjudged else ""),
        "Held back": f"{status['held_back']} turns",
        "Last step": _last_step(status["last_step"]) + ("; one is running now" if status["stepping"] else ""),
        "Learning": f"{usage['calls']:,} calls, {usage['input_tokens'] + usage['output_tokens']:,} tokens",
        "Stored": f"{status['stored_mb']} MiB of traffic in {status['run_dir']}"
        + (f"; {unrecorded:,} requests could not be recorded" if unrecorded else ""),
    }
    return "\n".join(f"{name:<11}{text}" for name, text in rows.items())


def _last_step(step: dict[str, Any] | None) -> str:
    if step is None:
        return "none yet"
    if step["status"] != "ok":
        return f"failed at {step['time']}: {step['message']}"
    return f"#{step['step']} at {step['time']}: {describe_figures(step)}; {describe_outcome(step)}"
