"""The backend of a dry run. Its replies are made up, and so is any score that comes of them."""

import json
from collections.abc import Sequence
from pathlib import Path

from clawloop.config.weights import WeightsConfig
from clawloop.core.messages import text_of
from clawloop.llm.protocol import Backend, Reply, Request
from clawloop.llm.trainer import Sample, SupervisedUpdate, Trainer, TrainOutput

MOCK_RULE = "This is a mock rule from a dry run."
PLAIN_REPLY = "This is a mock reply."
TAUGHT_REPLY = "This is a mock reply that follows what was learned."

_REPLIES = {
    "reflector": json.dumps({"edits": [{"op": "add", "text": MOCK_RULE}]}),
    "judge": json.dumps({"score": 0.5, "reason": "This is a mock verdict."}),
    "user": "This is a mock user.",
}


class MockBackend(Backend):
    """A mock of one role's model.

    The task mock responds to learning, so a dry run reaches the code that keeps it.
    """

    def __init__(self, role: str) -> None:
        self.role = role

    async def complete(self, request: Request) -> Reply:
        taught = request.adapter is not None or MOCK_RULE in text_of(request.messages[0])
        content = _REPLIES.get(self.role, TAUGHT_REPLY if taught else PLAIN_REPLY)
        return Reply.from_message({"content": content})

    async def close(self) -> None:
        pass

    def trainer(self, config: WeightsConfig, seed: int) -> Trainer:
        return MockTrainer()


class MockTrainer(Trainer):
    """A trainer that always makes a checkpoint, so that a dry run reaches the code that judges one."""

    async def _train(self, samples: Sequence[Sample], source: Path | None, target: Path) -> TrainOutput:
        return TrainOutput(files={"README.md": b"A dry run trains no weights.\n"})

    async def _imitate(
        self, updates: Sequence[SupervisedUpdate], source: Path | None, target: Path
    ) -> TrainOutput:
        return await self._train([], source, target)
