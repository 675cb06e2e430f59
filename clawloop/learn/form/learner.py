"""Deciding whether the agent's replies are held to a form. `agent/form.py` applies it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel

from clawloop.agent.form import AnswerForm
from clawloop.agent.policy import Policy
from clawloop.config.train import TrainConfig
from clawloop.core.errors import BudgetExhausted
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.task import Task
from clawloop.learn.experience import Experience
from clawloop.learn.form.inference import GRADERS, answer_schema, quoted_fields, right_reply
from clawloop.learn.form.trial import FIRST_LOOK, MOST_TASKS, NotEnforced, Trial
from clawloop.learn.learner import AddOn, Block, Estimate, Extras, Summary, Workload, dataset_settings
from clawloop.runs.result import Result

FEWEST_TASKS = 4
LEFT_FOR_LEARNING = 40
"""The episodes that a trial never spends, so that the least budget still covers a step."""
MAX_ROWS = 10_000


class FormMemory(BaseModel):
    is_chosen: bool = False
    is_unenforced: bool = False


class FormLearner(AddOn):
    """Chooses before the steps, so that no rule is spent on form, and again for weights that are new."""

    name = "form"

    @staticmethod
    def extras(workload: Workload, learning: Estimate) -> Extras:
        if not _may_hold(workload.config):
            return Extras()
        config, val = workload.config, workload.sizes["val"]
        asks_for_examples = "nearest_examples" in config.playbook.model_fields_set
        may_change = workload.rounds(learning) or (asks_for_examples and config.playbook.nearest_examples)
        rounds = (config.splits.folds or 0) + 1 if may_change else 0
        return Extras(calls=rounds * min(val, FIRST_LOOK), close_calls=3 * rounds * min(val, MOST_TASKS))

    @staticmethod
    def first_policy(config: TrainConfig, train: Sequence[Task], policy: Policy, has_expert: bool) -> Policy:
        """Drop an inherited hold that is turned off, or that would rule out an answer of these rows."""
        if not (form := policy.form):
            return policy
        replies = filter(None, map(right_reply, train[:MAX_ROWS]))
        is_kept = config.playbook.hold_answers and all(map(form.allows, replies))
        return policy if is_kept else replace(policy, form=None)

    async def prepare(self, experience: Experience) -> None:
        state = self.state
        is_learning = experience.max_iterations or state.policy.version != state.checkpoint.start.version
        if self._is_wanted and is_learning and not (self._memory.is_chosen or state.steps):
            state.adopt(await self.held(experience, state.policy))
            state.save()

    async def held(self, experience: Experience, policy: Policy) -> Policy:
        """Return the policy with the hold that it should begin with, if any. An inherited one stays."""
        if self._is_wanted and not policy.form:
            policy = await self._choose(experience, policy, LEFT_FOR_LEARNING)
            self._memory.is_chosen = True
        return policy

    async def short_listed(self, experience: Experience, policy: Policy) -> Policy:
        """Return the policy held to its examples' labels, if that can be enforced."""
        if policy.form:
            return replace(policy, form=replace(policy.form, is_short_list=True))
        if self._is_wanted and not self._memory.is_unenforced:
            for form in self._forms(experience, policy):
                if form.is_short_list and form.labels:
                    if await Trial(experience.runner, policy, [form]).probe(form, experience.shuffled_val[0]):
                        return replace(policy, form=form)
                    self._memory.is_unenforced = True
        return policy

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        has_new_weights = policy.weights != self.state.checkpoint.start.weights
        if self._is_wanted and has_new_weights and not (policy.router or self._memory.is_unenforced):
            return await self._choose(experience, policy, 0)
        return policy

    @property
    def _is_wanted(self) -> bool:
        return self.state.checkpoint.edition > 0 and not self.is_dry_run and _may_hold(self.config)

    @property
    def _memory(self) -> FormMemory:
        return self.state.memory(self.name, FormMemory)

    async def _choose(self, experience: Experience, policy: Policy, spared: int) -> Policy:
        """Return the policy with the form that val favours, or as it is if the budget cannot tell."""
        budget, emit, forms = experience.budget, self.state.emit, self._forms(experience, policy)
        budget.reserve_for(policy)
        trial, tasks = (
            Trial(experience.runner, replace(policy, form=None), forms),
            experience.shuffled_val[:MOST_TASKS],
        )
        room = (budget.episodes_left(policy) - spared) / (len(forms) + 2)
        tasks = tasks[: int(min(len(tasks), max(room, trial.paid_for(tasks))))]  # a resumed run has less room
        if not forms or len(tasks) < FEWEST_TASKS:
            return policy
        emit(PhaseStarted("Checking the form of replies"))
        try:
            with suppress(BudgetExhausted):
                form, gain, count = await trial.choose(tasks)
                if form:
                    emit(Notice(f"Replies are held to {form}: {gain:+.2f} on {count:,} val tasks."))
                return replace(policy, form=form)
        except NotEnforced:
            self._memory.is_unenforced = True
            emit(Notice(f"Replies stay free, since the model's server does not hold them to {forms[0]}."))
        return policy

    def _forms(self, experience: Experience, policy: Policy) -> list[AnswerForm]:
        client, settings = self.clients["task"].config, dataset_settings(self.config)
        schema = settings and answer_schema(settings, train := experience.train[:MAX_ROWS])
        if not (schema and AnswerForm.applies_to({"extra_body": client.extra_body})):
            return []
        forms = [AnswerForm(schema=schema, is_bare=client.provider == "local")]
        if quotes := quoted_fields(schema, train):
            forms.append(replace(forms[-1], quotes=quotes))
        has_options = "enum" in schema or len(schema.get("required", ())) < len(schema.get("properties", ()))
        if policy.nearest and not policy.nearest.is_fixed and has_options:
            forms.append(replace(forms[-1], is_short_list=True))
        return forms

    @staticmethod
    def describe(policy: Policy, result: Result) -> None:
        result.held_to = str(policy.form) if policy.form else None

    @staticmethod
    def summary(result: Result) -> Summary:
        return Summary(learned={"Held to": result.held_to}, changes_agent=bool(result.held_to))

    @staticmethod
    def report(result: Result | None, policy: Policy) -> Block:
        if not (form := policy.form):
            return Block()
        stat = "nearest labels" if form.is_short_list else f"{len(form.labels):,} labels"
        return Block(
            stats={"Held to": stat if form.labels else "a schema"}, source=f"holding replies to {form}"
        )


def _may_hold(config: TrainConfig) -> bool:
    settings = dataset_settings(config)
    return config.playbook.hold_answers and settings is not None and settings.grader in GRADERS
