"""Constrained decoding: the tokens that a reply may go on with, as llguidance computes them."""

import logging
from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from clawloop.core.errors import describe
from clawloop.core.messages import one_line
from clawloop.llm.local.chat import THINKING_MARKS, ChatFormat
from clawloop.llm.local.request import BatchRow

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

logger = logging.getLogger(__name__)

KEPT_GRAMMARS = 64
CALL_TAG = "<tool_call>"
_MARK_TOKENS = 24


class Guide:
    """Holds one reply to a grammar. The model may think first, and the grammar starts where that ends."""

    def __init__(
        self,
        matcher: "LLMatcher",
        prefaces: dict[int, str],
        thinks_until: str,
        spell: Callable[[list[int]], str],
    ) -> None:
        """`prefaces` are tokens that may come before the grammar, each with the text that closes it."""
        self._matcher, self._prefaces, self._until, self._spell = matcher, prefaces, thinks_until, spell
        self._thought: list[int] = []

    def forbidden(self, size: int) -> NDArray[np.bool_]:
        """Return, for each of `size` token ids, whether it cannot come next."""
        mask = np.full(size, not self._until)
        if not self._until:
            bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:size]
            mask[: len(bias)] = bias == 0
            mask[list(self._prefaces)] = False
        return mask

    def advance(self, token: int) -> None:
        if self._until:
            self._thought = [*self._thought[-_MARK_TOKENS:], token]
            self._until = "" if self._until in self._spell(self._thought) else self._until
        elif token in self._prefaces:
            self._until = self._prefaces.pop(token)
        else:
            self._matcher.consume_token(token)
            if self._prefaces and self._spell([token]).strip():
                self._prefaces = {}


class Guides:
    """Makes the guides of one model. Nothing is imported or built until a request has a grammar."""

    def __init__(self, tokenizer: Any, chat: ChatFormat) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        self._compiled = lru_cache(KEPT_GRAMMARS)(self._compile)

    def attach(self, row: BatchRow) -> None:
        """Give a row its guide, if it has a grammar that can be enforced."""
        if row.grammar and (matcher := self._compiled(row.grammar.lark)):
            marks = THINKING_MARKS | ({CALL_TAG: ""} if row.grammar.has_calls else {})
            prefaces = {self._added[start]: end for start, end in marks.items() if start in self._added}
            row.guide = Guide(matcher.deep_copy(), prefaces, self._chat.thinks_until(row.ids), row.spell)

    @cached_property
    def _added(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        known = len(self._tokenizer)
        return from_tokenizer(self._tokenizer, eos_token=sorted(n for n in self._chat.stop_ids if n < known))

    def _compile(self, lark: str) -> "LLMatcher | None":
        try:
            from llguidance import LLMatcher

            matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)
        except ImportError:
            _warn_once("install clawloop[local] again, for llguidance")
        except ValueError as error:
            _warn_once(one_line(describe(error), 200))
        else:
            if not matcher.is_error():
                return matcher
            _warn_once(one_line(matcher.get_error().partition("\n")[0], 200))
        return None


@cache
def _warn_once(reason: str) -> None:
    logger.warning(
        "Warning: a local model cannot be held to a request's format, so may not keep it: %s", reason
    )
