"""Dividing a sweep's budget among its runs, so that together they never pass it.

A run reserves its cap in the study before it starts, and returns the rest when it ends. A run that was lost
keeps its reservation, since nobody knows how much of it was spent.
"""

import math
from pathlib import Path

from clawloop.config.budget import BudgetConfig
from clawloop.core.errors import RunFailed
from clawloop.llm.ledger import Ledger
from clawloop.runs.journal import read_records
from clawloop.runs.layout import CALLS

Amounts = dict[str, float]
"""By the name of a cap."""
Accounts = dict[str, Amounts]
"""What each run has spent or reserved, by its folder."""

_WHOLE = ("max_calls", "max_tokens")
_ROUNDING = 1 + 1e-9


def caps_of(budget: BudgetConfig) -> Amounts:
    return {name: cap for name, cap in budget if cap is not None}


def as_budget(amounts: Amounts) -> BudgetConfig:
    caps = {name: max(1, math.floor(cap)) if name in _WHOLE else cap for name, cap in amounts.items()}
    return BudgetConfig.model_validate(caps)


def share_of(total: BudgetConfig, shares: int) -> BudgetConfig:
    return as_budget({name: cap / shares for name, cap in caps_of(total).items()})


def left_of(total: BudgetConfig, accounts: Accounts) -> Amounts:
    return {
        name: cap - sum(account.get(name, 0) for account in accounts.values())
        for name, cap in caps_of(total).items()
    }


def reserve(total: BudgetConfig, accounts: Accounts, name: str, caps: Amounts, kept: Amounts) -> Amounts:
    """Open or raise an account to `caps`, or raise `RunFailed` if that would leave less than `kept`."""
    others = {each: account for each, account in accounts.items() if each != name}
    for key, left in left_of(total, others).items():
        if caps.get(key, 0) + kept.get(key, 0) > left * _ROUNDING:
            raise _spent(total, key)
    accounts[name] = caps
    return caps


def reserve_rest(total: BudgetConfig, accounts: Accounts, name: str, runs: int) -> Amounts:
    """Add to an account one of `runs` equal parts of all that is left."""
    caps = {}
    for key, left in left_of(total, accounts).items():
        caps[key] = accounts.get(name, {}).get(key, 0) + max(0, left) / runs
        if caps[key] < (1 if key in _WHOLE else 1e-9):
            raise _spent(total, key)
    accounts[name] = caps
    return caps


def take_over(accounts: Accounts, name: str, earlier: str) -> Amounts:
    """Move an account to the run that goes on from a copy of its own, and so counts its calls again."""
    return accounts.setdefault(name, accounts.pop(earlier, {}))


def settle(accounts: Accounts, name: str, spent: Amounts) -> Amounts:
    accounts[name] = spent
    return spent


def refuse_runaway(default: BudgetConfig, accounts: Accounts) -> None:
    """With no budget, raise `RunFailed` once the finished runs have cost a command's default limit."""
    for key, left in left_of(default, accounts).items():
        if left <= 0 and key != "max_calls":  # whose default is fitted to one run
            raise RunFailed(
                f"the sweep has spent the default budget.{key} ({getattr(default, key):,.15g}); "
                "set a larger one, and add --resume --retry-failed"
            )


def spent_in(run_dir: Path) -> Amounts:
    """Return what a run directory has cost, over all its invocations."""
    ledger = Ledger(BudgetConfig())
    ledger.attach((record for _, record in read_records(run_dir / CALLS)), lambda record: None)
    return {f"max_{name}": amount for name, amount in ledger.spent._asdict().items()}


def _spent(total: BudgetConfig, key: str) -> RunFailed:
    return RunFailed(
        f"budget.{key} ({getattr(total, key):,.15g}), for the whole sweep, has no share left for this run; "
        "raise it, and add --resume --retry-failed"
    )
