"""What a run or an evaluation returns. A figure that was not measured is None."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from clawloop.config.constraints import Limit
from clawloop.core.episode import Usage
from clawloop.core.messages import counted

FORMAT = 1
"""Version of the run directory and of result.json."""

Status = Literal["completed", "budget_exhausted", "interrupted", "failed"]


class Stored(BaseModel):
    model_config = ConfigDict(defer_build=True)


class LabelScore(Stored):
    precision: float
    """The precision, which is 0 for a label that was never chosen."""
    recall: float
    f1: float
    n: int
    """Episodes whose answer is this label."""


class Confusion(Stored):
    expected: str
    chosen: str | None
    count: int


class LabelScores(Stored):
    """The scores by label, and their macro averages over the labels that were expected or chosen."""

    precision: float
    recall: float
    macro_f1: float
    by_label: dict[str, LabelScore]
    confusions: list[Confusion]
    """Every kind of mistake, commonest first."""
    are_sets: bool = Field(default=False, exclude_if=lambda are_sets: not are_sets)
    """Whether a task has a set of labels. Then there are no confusions."""


class FieldScore(Stored):
    score: float
    n: int
    """Episodes in which the answer or the reply has this field."""


class GraderHint(Stored):
    grader: str
    passes: int
    failures: int

    def __str__(self) -> str:
        return (
            f"{self.passes:,} of {counted(self.failures, 'failure')} would pass under grader: {self.grader}. "
            f"Unless the exact form matters, set env_config.grader={self.grader} in a new run."
        )


class CategoryScore(Stored):
    reward: float
    n: int
    do_nothing: float | None = None


class Score(Stored):
    reward: float | None = None
    """The mean over tasks."""
    n: int = 0
    """The number of tasks that have a reward."""
    errors: int = 0
    """The number of episodes that have no reward."""
    ungraded: int = 0
    """The number of replies that could not be read with certainty. Each earns 0, and is in the mean."""
    plainer_reply: str | None = None
    """An instruction that would make replies readable, if many were not."""
    model_labelled: int = Field(default=0, exclude_if=lambda count: not count)
    """How many of the `n` have the teacher's answer. On them the reward is agreement with it."""
    pass_hat_k: dict[int, float] | None = None
    """pass^k by k: the chance that k tries at a task all get the full reward. For rewards from 0 to 1."""
    do_nothing: float | None = None
    """What an agent that makes no attempt scores on the same tasks."""
    by_category: dict[str, CategoryScore] | None = None
    benchmark: str | None = None
    """The name and version of what gave the rewards."""
    metrics: dict[str, float] | None = None
    """The mean of each number in `Outcome.metrics`."""
    labels: LabelScores | None = None
    fields: dict[str, FieldScore] | None = None
    grader_hint: GraderHint | None = None
    """Another grader, if many failures under `exact` would pass under it."""

    @property
    def hint(self) -> str | None:
        """Advice on the grading, if it may be what keeps the score down."""
        if not self.plainer_reply:
            return str(self.grader_hint) if self.grader_hint else None
        return (
            f"{self.ungraded:,} replies could not be read with certainty, and earned 0. Add this to "
            f'system_prompt: "{self.plainer_reply}" Or set llm_clients.judge, and a model will read them.'
        )


class Gain(Stored):
    """Final minus baseline on the test tasks that both have a reward for, with a 95% interval."""

    mean: float
    low: float
    high: float


def format_metric(value: float) -> str:
    return f"{value:z,.0f}" if abs(value) >= 1000 else f"{value:z#.3g}".rstrip(".")


class ConstraintScore(Stored):
    """One floor or ceiling of `constraints`, on the tasks that report its metric."""

    metric: str
    side: Literal["min", "max"]
    bound: float | str
    holds: bool = False
    """Whether the mean is within the bound, even with errors at their worst."""
    n: int = 0
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    baseline: float | None = None
    margin: Gain | None = None
    """How far the mean is on the safe side of the bound. Paired by task, if the bound is relative."""
    problem: str | None = None
    """What kept it from being checked."""

    def __str__(self) -> str:
        limit = Limit(self.metric, self.side, self.bound)
        verdict = "is not checked" if self.problem else "holds" if self.holds else "is broken"
        verdict += "" if self.problem or self.is_conclusive else ", within noise"
        figures = []
        if self.mean is not None and self.low is not None and self.high is not None:
            mean, low, high = map(format_metric, (self.mean, self.low, self.high))
            figures.append(f"{mean} (95% interval {low} to {high}) on {counted(self.n, 'task')}")
        if self.baseline is not None:
            figures.append(f"the baseline has {format_metric(self.baseline)}")
        return f"{limit} {verdict}: {'; '.join(filter(None, [*figures, self.problem]))}"

    @property
    def is_conclusive(self) -> bool:
        """Whether the whole interval is on one side of the bound."""
        return bool(self.margin and not self.problem and not self.margin.low < 0 <= self.margin.high)


class NoModel(Stored):
    """What copying the answer of the nearest train row scores, on the tasks that the gain is measured on."""

    reward: float
    n: int
    lead: Gain
    """Final minus this."""
    commonest: float
    """What always giving the commonest train answer scores."""


class FormGain(Stored):
    """The part of the gain that comes from giving an answer at all."""

    gain: float
    baseline_unanswered: float
    """The share of the baseline's replies in which the grader found no answer."""
    final_unanswered: float


class EpisodeCost(Stored):
    """The mean of an agent's own calls in a scored episode, with all that its policy adds to them."""

    calls: float
    input_tokens: float
    output_tokens: float
    usd: float | None

    @property
    def tokens(self) -> float:
        return self.input_tokens + self.output_tokens


class Costs(Stored):
    teacher: EpisodeCost
    baseline: EpisodeCost
    final: EpisodeCost | None = None


class TeacherScore(Score):
    """The teacher with the baseline's prompt, on the baseline's tasks."""

    model: str
    costs: Costs
    difference: Gain | None = None
    """Final minus teacher."""
    cost_share: float | None = None
    """The final agent's dollars over the teacher's. None unless both have a price."""
    answer: str | None = None
    """The comparison in a sentence."""


class Agreement(Stored):
    """How often the judge agrees with the users on logged held-out replies, with no rating or reference."""

    mean: float | None = None
    """The mean of `on_liked` and `on_disliked`, so that chance is 0.5 however rare a thumb down is."""
    low: float | None = None
    high: float | None = None
    on_liked: float | None = None
    on_disliked: float | None = None
    n: int = 0
    errors: int = 0
    """Replies on which the judge gave no verdict."""
    warning: str | None = None
    """A warning, if the agreement is near chance or cannot be told from it."""

    def __str__(self) -> str:
        turns = f"{self.n:,} held-out turns" + f", and {self.errors:,} with no verdict" * bool(self.errors)
        if self.mean is None:
            return f"could not be compared with users ({turns})"
        return (
            f"agrees with users {self.mean:.0%} of the time without a reference "
            f"(95% interval {self.low:.0%} to {self.high:.0%}; {turns}; chance is 50%)"
        )


class CurvePoint(Stored):
    teacher_share: float
    reward: float
    usd: float | None = None
    """What answering one task costs, if both models have a price."""


class Routing(CurvePoint):
    """The router at its threshold, on the test episodes that both models have a reward for."""

    teacher_reward: float
    student_reward: float
    """The reward of the task's model alone, with all that it learned."""
    lead_over_random: Gain
    """The reward above that of a random split with the same share, as a mean over all shares."""
    curve: list[CurvePoint]
    """What other thresholds give, from none of the teacher to all."""


class EpisodeCount(Stored):
    total: int = 0
    errors: int = 0


class EditCount(Stored):
    tried: int = 0
    kept: int = 0


class Result(Stored):
    format: int = FORMAT
    status: Status = "completed"
    message: str | None = None
    """Why the run ended early."""
    obstacle: str | None = None
    """A fault that kept a learner from learning, like a reflector whose replies are all cut off."""
    dry_run: bool = False
    run_dir: str | None = None
    iterations: int = 0
    split: Literal["test", "val"] = "test"
    """What the scores are measured on. A sweep's trials are scored on val, and run no test task."""
    grader: str | None = None
    """What graded the replies, in an environment that takes a `grader`."""
    baseline: Score | None = None
    final: Score | None = None
    gain: Gain | None = None
    """The gain. It is None also if `judge_agreement` has a warning: the judge may not beat chance."""
    constraints: list[ConstraintScore] = Field(default_factory=list)
    """Each limit, for the final agent on the tasks that the gain is measured on."""
    broken_limits: list[str] = Field(default_factory=list)
    """The limits that the baseline breaks on train and val, and that learning did not meet."""
    sources: dict[str, float] | None = None
    """The gain from each of examples, held_answers, edits, rules and weights, added in that order."""
    sources_val_tasks: int = 0
    """The val tasks that `sources` was measured on. 0 if only one part changed, which has the whole gain."""
    no_model: NoModel | None = None
    form: FormGain | None = None
    """The part of the gain that is only form. None if every reply of the baseline gave an answer."""
    teacher: TeacherScore | None = None
    judge_agreement: Agreement | None = None
    """The judge's agreement with the users, where it stands in for those whose ratings were logged."""
    routing: Routing | None = None
    """The router's figures. With a router, `final` is the routed agent's score."""
    folds: int | None = None
    """The number of folds. If set, the scores measure the way of learning, not the very agent returned."""
    partial: bool = False
    """The budget ended during a test. `final` and `gain`, if any, cover only the tasks run so far."""
    nearest_examples: int = 0
    """How many train examples the agent is shown with each request."""
    held_to: str | None = None
    """What the agent's replies are held to, in words."""
    weights: str | None = None
    """The PEFT folder that is returned, relative to the run directory."""
    edits: EditCount = Field(default_factory=EditCount)
    episodes: EpisodeCount = Field(default_factory=EpisodeCount)
    skipped_groups: int = 0
    """Groups of train rollouts in which none finished, so that nothing was learned from them."""
    usage: Usage = Usage()
    advice: list[str] = Field(default_factory=list)
    """Settings that are likely to serve this job better."""

    @property
    def is_judge_doubted(self) -> bool:
        """Whether the scores rest on a judge that was not shown to beat chance. Then no gain is claimed."""
        return bool(self.judge_agreement and self.judge_agreement.warning and not self.dry_run)

    @property
    def gain_may_be_errors(self) -> bool:
        """Whether the gain's interval would reach zero if the final agent's extra errors were losses."""
        if not (self.gain and self.baseline and self.final):
            return False
        return 0 < self.gain.low * self.final.n <= self.baseline.n - self.final.n

    @property
    def gain_may_be_form(self) -> bool:
        """Whether the gain's interval would reach zero if the baseline's ungraded replies were right."""
        if not (self.gain and self.baseline):
            return False
        replies = self.baseline.n * max(self.baseline.pass_hat_k or [1])
        return 0 < self.gain.low * replies <= self.baseline.ungraded

    @property
    def grader_hint(self) -> GraderHint | None:
        """The baseline's, or else the final agent's."""
        return next((s.grader_hint for s in (self.baseline, self.final) if s and s.grader_hint), None)

    @property
    def hint(self) -> str | None:
        return next((score.hint for score in (self.baseline, self.final) if score and score.hint), None)


class Evaluation(Score):
    status: Status = "completed"
    message: str | None = None
    dry_run: bool = False
    split: str
    grader: str | None = None
    usage: Usage = Usage()
    constraints: list[ConstraintScore] = Field(default_factory=list)
    reused: int = 0
    """Episodes that the output folder had already. `usage` is without them."""
