"""Stops a run early if a file never reaches the model, and warns if a patch cannot hold the agent."""

from clawloop.config.train import TrainConfig
from clawloop.learn.files.editing import refuse_unseen
from clawloop.learn.learner import AddOn, Estimate, Extras, Workload
from clawloop.measure.held_out import HeldOutTest
from clawloop.runs.export.formats import left_out


class FilesLearner(AddOn):
    name = "files"

    @staticmethod
    def is_on(config: TrainConfig) -> bool:
        return bool(config.playbook.files)

    @staticmethod
    def extras(workload: Workload, learning: Estimate) -> Extras:
        config = workload.config
        asked = {
            "weights": config.mode != "harness_learning",
            "router": config.routing,
            "examples": config.playbook.max_examples or config.playbook.fixed_nearest,
            "hold on its replies": config.playbook.hold_answers,
        }
        parts = dict.fromkeys([*filter(asked.get, asked), *left_out(workload.policy, "diff")])
        line = (
            f"A patch cannot hold the agent's {' or '.join(parts)}; if it keeps any, `--format diff` refuses."
        )
        return Extras(lines=[line] * bool(parts))

    async def after_baseline(self, test: HeldOutTest) -> None:
        if not (self.is_dry_run or self.state.steps):  # a dry run may not run the agent
            refuse_unseen(self.state.checkpoint.start, self.state.run.episodes)
