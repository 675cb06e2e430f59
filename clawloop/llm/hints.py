"""Signs in a reply that its server is set up wrongly, which would otherwise show only as a low score."""

from collections.abc import Iterator

from clawloop.llm.protocol import Reply


def hints_for(reply: Reply) -> Iterator[str]:
    """Each hint goes on from the model's name, and is the same whenever its cause is."""
    has_reasoned = any(reply.original.get(key) for key in ("reasoning_content", "reasoning"))
    if has_reasoned and not (reply.content or reply.tool_calls):
        if reply.finish_reason == "length":
            yield "used up its reply on reasoning, which is scored as no answer; raise max_tokens"
        elif reply.finish_reason == "stop":
            yield (
                "sent reasoning and no answer; the server's reasoning parser may not fit this model "
                "(--reasoning-parser in vLLM and SGLang, --reasoning-format in llama.cpp)"
            )
