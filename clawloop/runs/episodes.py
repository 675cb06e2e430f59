"""episodes.jsonl: the record of every episode, and the cache that keeps one from being paid for twice."""

import math
from collections.abc import Iterator, Mapping

from clawloop.core.episode import Episode, Usage
from clawloop.core.task import FULL_REWARD
from clawloop.runs.images import inline_url, stored_url, with_episode_images
from clawloop.runs.journal import Journal, read_as, record_at
from clawloop.runs.result import EpisodeCount


def episode_key(policy: str, task_id: str, sample: int, attempt: int) -> int:
    # A 64-bit hash, not the tuple itself, keeps memory nearly flat over millions of episodes.
    return hash(f"{policy}/{sample}/{attempt}/{task_id}")


class EpisodeLog:
    def __init__(
        self,
        journal: Journal,
        *,
        retry_last_errors: bool = False,
        conditions: Mapping[str, str] | None = None,
    ) -> None:
        """Index the journal. With `retry_last_errors`, errors after the last reward are not reused.

        With `conditions`, by task id, only episodes that have those and a reward are reused.
        """
        self.count = EpisodeCount()
        self.own_rewards, self.rewards_differ = 0, False
        """The number of the agent's rewards, without the teacher's, and whether any two differ."""
        self.has_called_model = False
        self.calls = 0
        """The calls of the episodes that can be reused."""
        self.usage: dict[str | None, tuple[Usage, int]] = {}
        """Their total usage and number, by policy version; under None, of all the agent's."""
        self._first_reward: float | None = None
        self._lowest, self._highest = math.inf, -math.inf
        self._journal, self._conditions = journal, conditions
        self._run_dir = journal.path.parent
        self._offsets: dict[int, int] = {}
        last_errors: dict[int, Episode] = {}
        for offset, episode in read_as(journal.path, Episode.model_validate):
            if conditions and (
                episode.reward is None or episode.conditions != conditions.get(episode.task_id)
            ):
                continue
            last_errors[self._index(episode, offset)] = episode
            while episode.error is None and last_errors:
                self._add_usage(last_errors.popitem()[1])
        for key, episode in last_errors.items():
            if retry_last_errors:
                del self._offsets[key]
            else:
                self._add_usage(episode)

    def is_success(self, episode: Episode) -> bool:
        """Whether an episode has full marks: 1, or on another scale the best of the rewards outside the test.

        On another scale, nothing is known to be a success until two rewards differ.
        """
        if self._lowest >= 0 and self._highest <= FULL_REWARD:
            return episode.is_success
        return episode.reward is not None and episode.reward >= self._highest > self._lowest

    def __contains__(self, key: int) -> bool:
        return key in self._offsets

    def __iter__(self) -> Iterator[Episode]:
        return (self[key] for key in [*self._offsets])

    def __getitem__(self, key: int) -> Episode:
        episode = Episode.model_validate(record_at(self._journal.path, self._offsets[key]))
        return with_episode_images(episode, inline_url, self._run_dir)

    def add(self, episode: Episode) -> None:
        episode.conditions = self._conditions[episode.task_id] if self._conditions else None
        record = with_episode_images(episode, stored_url, self._run_dir).model_dump(
            exclude={name for name in ("tools", "turns", "conditions") if not getattr(episode, name)}
        )
        self._index(episode, self._journal.append(record))
        self._add_usage(episode)

    def _add_usage(self, episode: Episode) -> None:
        self.calls += episode.usage.calls
        for version in [episode.policy] if episode.by_teacher else [episode.policy, None]:
            usage, count = self.usage.get(version, (Usage(), 0))
            self.usage[version] = usage + episode.usage, count + 1

    def _index(self, episode: Episode, offset: int) -> int:
        key = episode_key(episode.policy, episode.task_id, episode.sample, episode.attempt)
        self._offsets[key] = offset
        self.has_called_model |= bool(episode.messages)
        self.count.total += 1
        self.count.errors += episode.error is not None
        if episode.reward is not None and episode.split != "test":
            self._lowest, self._highest = (
                min(self._lowest, episode.reward),
                max(self._highest, episode.reward),
            )
        if episode.reward is not None and not episode.by_teacher:
            if not self.own_rewards:
                self._first_reward = episode.reward
            self.own_rewards += 1
            self.rewards_differ |= episode.reward != self._first_reward
        return key
