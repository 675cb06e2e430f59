"""What the gate found, as it is stored in edits.jsonl."""

from typing import Literal

from pydantic import BaseModel

Finding = Literal["better", "worse", "no gain", "unproven"]


class Verdict(BaseModel):
    finding: Finding
    episodes: int
    """Paired val episodes that it rests on."""
    wins: int
    losses: int
    gain: float | None = None
    """Known only after a trial: the screen picks its tasks, so their mean is no estimate."""
    z: float | None = None
    val_reward: float | None = None

    @property
    def kept(self) -> bool:
        return self.finding == "better"

    def __str__(self) -> str:
        size = "" if self.gain is None else f"val {self.gain:+.2f}, "
        return f"{self.finding}: {size}won {self.wins} and lost {self.losses} in {self.episodes} episodes"
