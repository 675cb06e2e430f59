"""Explaining a gain once it is measured: its sources, the score with no model, and the part that is form."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean, mode

from clawloop.agent.examples import answered_chat
from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted, RunFailed, describe
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import text_of
from clawloop.envs.dataset.chats import EXPECTS_CALL
from clawloop.grading.config import GraderConfig
from clawloop.learn.examples.learner import ExamplesLearner
from clawloop.learn.experience import Experience
from clawloop.learn.learner import AddOn, Block, Estimate, Extras, Summary, Tested, Workload, dataset_settings
from clawloop.learn.sources.splitting import SOURCES, split_on_val, stages
from clawloop.learn.sources.wording import findings
from clawloop.learn.sources.yardsticks import Pair, form_gain, gives_answer, graded
from clawloop.llm.ledger import Cost
from clawloop.measure.held_out import HeldOutTest
from clawloop.measure.scores import Measurement
from clawloop.rollout.engine import Job
from clawloop.runs.result import NoModel, Result

LEAST_ALLOWANCE = 100
"""Splitting a gain may take as many calls as the final test, or this many if that is more."""
HELD_BACK_SHARE = 0.05
MOST_DISTINCT = 0.9
"""If a larger share of the answers differ, copying one is not worth a call of the user's own grader."""


class SourcesLearner(AddOn):
    name = "sources"

    @staticmethod
    def extras(workload: Workload, learning: Estimate) -> Extras:
        is_split = workload.tested and workload.rounds(learning) and not workload.config.splits.folds
        test = workload.calls(workload.tested * workload.needs.trials)
        most = min(max(test, LEAST_ALLOWANCE), workload.calls((len(SOURCES) + 1) * workload.sizes["val"]))
        return Extras(close_calls=most if is_split else 0)

    async def prepare(self, experience: Experience) -> None:
        """Hold a few calls back if the agent has one source already, and the steps may add another."""
        budget, config, checkpoint = experience.budget, self.config, self.state.checkpoint
        now, start = checkpoint.policy, checkpoint.start
        has_source = (now.nearest, now.form) != (start.nearest, start.form)  # no step changes these
        if (
            budget.baseline
            and has_source
            and checkpoint.edition
            and not (config.splits.folds or config.routing)
        ):
            share = HELD_BACK_SHARE * (budget.ledger.budget.max_calls or 0)
            budget.held_back = Cost(calls=int(min(share, _allowed_calls(budget.baseline))))

    async def explain(self, test: HeldOutTest, parts: Sequence[Tested]) -> None:
        if test.result.dry_run or test.result.split != "test" or not test.result.gain:
            return
        settings = dataset_settings(self.config)
        if settings and not settings.roles and not any(EXPECTS_CALL in task.metadata for task in test.tasks):
            try:
                await self._compare_with_no_model(settings, test, parts)
            except Exception as error:  # a grader may be the user's code, and the result is paid for
                self.state.emit(Notice(f"The score with no model could not be measured: {describe(error)}"))
        if len(parts) == 1:
            with suppress(BudgetExhausted, RunFailed):  # the run's result stands without it
                await self._split(test, *parts)

    async def _split(self, test: HeldOutTest, part: Tested) -> None:
        result, start = test.result, self.state.checkpoint.start
        if start.router or part.policy.router or not result.gain:
            return
        added = stages(start, part.policy)
        if len(added) < 2:
            result.sources = dict.fromkeys(SOURCES, 0.0) | dict.fromkeys(added, result.gain.mean)
        elif self.state.checkpoint.edition:
            self.state.emit(PhaseStarted("Splitting the gain"))
            episodes = _allowed_calls(test.baseline) / max(
                1, fmean(e.usage.calls for e in test.final.episodes)
            )
            if split := await split_on_val(part.experience, start, added, episodes):
                result.sources, result.sources_val_tasks = dict.fromkeys(SOURCES, 0.0) | split[0], split[1]

    async def _compare_with_no_model(
        self, settings: GraderConfig, test: HeldOutTest, parts: Sequence[Tested]
    ) -> None:
        grader, lookup = settings.make_grader({}), ExamplesLearner(self.config, self.clients, self.state)
        before, after = test.baseline.rewards, test.final.rewards
        nearest, commonest, pairs = Measurement([], []), Measurement([], []), []
        for experience, policy, tested in parts:
            tasks = [task for task in tested if task.id in before and task.id in after]
            answers = [text_of(chat[-1]) for chat in map(answered_chat, experience.train) if chat]
            if not answers or (settings.is_custom and len(set(answers)) > MOST_DISTINCT * len(answers)):
                return
            nearest += await graded(grader, tasks, await lookup.nearest_answers(experience, policy, tasks))
            commonest += await graded(grader, tasks, dict.fromkeys((t.id for t in tasks), mode(answers)))
            unskilled = commonest.rewards
            for task in () if settings.is_custom else tasks:  # a function cannot say that it found no answer
                old, new = (test.runner.stored(Job(task, a)) for a in (test.checkpoint.start, policy.student))
                answered = await gives_answer(grader, task, old), await gives_answer(grader, task, new)
                pairs.append(Pair(before[task.id], after[task.id], *answered, unskilled[task.id]))
        test.result.form = form_gain(pairs)
        if lead := test.final.gain_over(nearest):
            reward, plainest = (fmean(each.rewards.values()) for each in (nearest, commonest))
            test.result.no_model = NoModel(reward=reward, n=len(nearest.tasks), lead=lead, commonest=plainest)

    @staticmethod
    def summary(result: Result) -> Summary:
        return Summary(scores=findings(result))

    @staticmethod
    def report(result: Result | None, policy: Policy) -> Block:
        if not (result and (rows := findings(result))):
            return Block()
        lookup = result.no_model
        bars = {"Nearest row": lookup.reward, "Commonest": lookup.commonest} if lookup else {}
        return Block("Sources", Path(__file__).with_name("report.html"), rows, bars)


def _allowed_calls(test: Measurement) -> int:
    return max(LEAST_ALLOWANCE, sum(each.usage.calls for each in test.episodes))
