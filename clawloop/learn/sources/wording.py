"""The sentences on a gain's sources, for the summary and the report alike."""

from clawloop.learn.sources.splitting import SOURCES
from clawloop.runs.result import Result

SMALL_LEAD = 0.05
NOTABLE_SHARE = 0.05


def findings(result: Result) -> dict[str, str]:
    rows = {"From": _sources(result), "No model": _no_model(result), "Form": _form(result)}
    return {name: text for name, text in rows.items() if text}


def _sources(result: Result) -> str | None:
    words = SOURCES | ({"held_answers": f"holding replies to {result.held_to}"} if result.held_to else {})
    gains = {words.get(name, name): gain for name, gain in (result.sources or {}).items() if gain}
    if not result.sources_val_tasks:
        return f"{next(iter(gains))} alone" if gains else None
    parts = ", ".join(f"{name} {gain:+z.3f}" for name, gain in gains.items())
    return f"{parts or 'no part made a difference'}, on {result.sources_val_tasks:,} val tasks"


def _no_model(result: Result) -> str | None:
    if not ((lookup := result.no_model) and result.final and result.final.reward is not None):
        return None
    text = f"{lookup.reward:.3f} by the nearest row's answer, {lookup.commonest:.3f} by the commonest"
    if lookup.commonest > SMALL_LEAD and result.final.reward - lookup.commonest <= SMALL_LEAD:
        how = "barely above" if result.final.reward > lookup.commonest else "no better than"
        text += f". The agent is {how} the commonest answer"
    lead = lookup.lead
    if lead.low <= 0 and lead.mean <= SMALL_LEAD and lookup.reward > lookup.commonest + SMALL_LEAD:
        how = "beats the agent" if lead.high < 0 else "is as good as the agent"
        text += f". The nearest row {how}, so you may need no LLM"
    return text


def _form(result: Result) -> str | None:
    if not ((form := result.form) and form.baseline_unanswered - form.final_unanswered >= NOTABLE_SHARE):
        return None
    return (
        f"about {form.gain:+.3f} of the gain is only form, which guessing would earn too. No answer could be "
        f"read in {form.baseline_unanswered:.0%} of the baseline's replies, and in "
        f"{form.final_unanswered:.0%} of the final agent's"
    )
