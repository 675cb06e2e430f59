"""From logits to each row's next token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from clawloop.core.errors import RunFailed
from clawloop.llm.local.row import Row


def draw(logits_NV: Tensor, rows: Sequence[Row], places: list[int]) -> list[int]:
    """Append a token to each row, by inverting its distribution at the row's own random number.

    `places` says which logits are each row's. There is no top-k or top-p, so the trainer can reproduce
    the distribution. A greedy row records log-probabilities at temperature 1.
    """
    logits_BV = logits_NV[places]
    settings = [(row.temperature or 1.0, row.dice.random(), row.temperature == 0) for row in rows]
    temperature_B1, chance_B1, greedy_B1 = torch.tensor(settings, device=logits_BV.device).split(1, dim=1)
    probs_BV = (logits_BV / temperature_B1).softmax(-1)
    below_BV = probs_BV.cumsum(-1)
    # The first token that reaches a positive share cannot be one of probability zero.
    share_B1 = chance_B1.clamp(min=1e-12) * below_BV[:, -1:]
    token_B1 = torch.searchsorted(below_BV, share_B1).clamp(max=probs_BV.shape[1] - 1)
    if any(row.temperature == 0 for row in rows):
        token_B1 = torch.where(greedy_B1.bool(), logits_BV.argmax(-1, keepdim=True), token_B1)
    tokens: list[int] = token_B1.flatten().tolist()
    logprobs = probs_BV.gather(1, token_B1).clamp(min=1e-30).log().flatten().tolist()
    if not all(map(math.isfinite, logprobs)):
        raise RunFailed(
            "the local model's output is not finite; use a dtype other than float16, or if it is being "
            "trained, a lower weights.learning_rate"
        )
    for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
        row.append(token, logprob)
    return tokens
