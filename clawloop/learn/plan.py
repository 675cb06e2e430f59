"""What a run expects to spend, said before it spends anything."""

import math
from dataclasses import dataclass

from clawloop.config.train import AgentConfig, TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.task import Split
from clawloop.envs.protocol import Needs
from clawloop.learn.gate import FEWEST_WINS, Looks

RESERVE_MARGIN = 1.2
"""The final test is given this many times the baseline's cost."""
TYPICAL_LOOKS_PER_STEP = 2


def closing_episodes(n_val: int, config: AgentConfig) -> int:
    """Choosing between the last adapter and the best so far, and gating the winner."""
    return 2 * min(n_val, config.gate.max_episodes) + Looks(n_val, config.gate.max_episodes).fewest_episodes


@dataclass(frozen=True)
class Plan:
    config: TrainConfig
    needs: Needs
    sizes: dict[Split, int]
    tokens_per_call: float = 0.0
    """A floor, from the system prompt and the tasks' inputs."""
    is_guess: bool = False
    """A dry run does not build this environment, and it does not say how many tasks it has."""

    @property
    def least_calls(self) -> int:
        """Both tests, and one step with one gated change."""
        config, test = self.config, self.sizes["test"] * self.needs.trials
        val = self.sizes["val"]
        step = config.learns_playbook * (config.episodes_per_iter + self._looks.fewest_episodes)
        step += config.learns_weights * (config.episodes_per_iter + closing_episodes(val, config))
        return self._calls(test + step) + self._calls(test * RESERVE_MARGIN) + config.learns_playbook

    @property
    def expected_calls(self) -> int:
        config = self.config
        look = self._looks.panel
        steps = config.n_iterations * config.learns_playbook
        episodes = 2 * self.sizes["test"] * self.needs.trials + look
        episodes += steps * (config.episodes_per_iter + TYPICAL_LOOKS_PER_STEP * look)
        if config.learns_weights:
            scored = math.ceil(config.n_iterations / config.weights.val_every)
            episodes += config.n_iterations * config.episodes_per_iter + TYPICAL_LOOKS_PER_STEP * look
            episodes += scored * min(self.sizes["val"], config.gate.max_episodes)
        calls = self._calls(episodes) + config.n_iterations * config.learns_playbook
        return min(calls, config.budget.max_calls or calls)

    @property
    def _looks(self) -> Looks:
        return Looks(self.sizes["val"], self.config.gate.max_episodes)

    @property
    def _calls_if_all_close(self) -> int:
        config = self.config
        trials = config.n_iterations * (config.playbook.max_edits + 1)
        return self.expected_calls + self._calls(trials * self._looks.most)

    def check_budget(self) -> None:
        tokens = math.ceil(self.least_calls * self.tokens_per_call)
        price = self.config.llm_clients["task"].price
        least = {
            "max_calls": self.least_calls,
            "max_tokens": tokens,
            "max_usd": price and tokens * price.input / 1e6,
        }
        problems = [
            f"budget.{name}: {cap} cannot cover both tests and one gated edit; the least that would do is "
            f"{need if isinstance(need, int) else math.ceil(need * 1e6) / 1e6}"
            + ("" if name == "max_calls" else " for the prompts alone")
            for name, need in least.items()
            if need and (cap := getattr(self.config.budget, name)) is not None and cap < need
        ]
        if problems and not self.is_guess:
            raise ConfigError(*problems)

    def __str__(self) -> str:
        tasks = ", ".join(f"{size:,} {split}" for split, size in self.sizes.items())
        if self.is_guess:
            tasks += " tasks (a guess: only a real run counts them)"
        else:
            tasks += " tasks"
        cap = self.config.budget.max_calls
        limit = f"never more than {cap:,}" if cap else "budget.max_calls sets a cap"
        if self.config.learns_playbook and not cap:
            limit = f"if every edit is a close call, {self._calls_if_all_close:,}. {limit}"
        gain = self._looks.smallest_visible_gain
        sight = f"The gate can see gains of about {gain:.2f} or more; more val tasks would show smaller ones."
        if self._looks.panel < FEWEST_WINS:
            what = "val tasks" if self.sizes["val"] < FEWEST_WINS else "gate.max_episodes"
            sight = f"The gate can see no gain on fewer than {FEWEST_WINS} {what}: nothing will be kept."
        return f"Plan: {tasks}. Expect about {self.expected_calls:,} model calls; {limit}.\n{sight}"

    def _calls(self, episodes: float) -> int:
        return math.ceil(episodes * self.needs.calls_per_episode)
