"""Everything that makes one version of the agent.

`export --format python` copies this module and all that it imports, so they use the standard library alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from clawloop.agent.embedder import Embedder
from clawloop.agent.files import SourceFile, revised_text, with_revisions
from clawloop.agent.form import AnswerForm
from clawloop.agent.nearest import KnownAnswer, NearestExamples, question_of
from clawloop.agent.playbook import Example, Playbook
from clawloop.agent.revising import Revision
from clawloop.agent.rewriting import (
    rewrite,
    rewrite_message,
    rewrite_output,
    rewrite_tools,
    watch_prompt,
    watch_tools,
)
from clawloop.agent.router import Router
from clawloop.agent.schemas import fitted, schema_of
from clawloop.agent.signed import without_thinking
from clawloop.agent.stages import leading_system, prompt_of
from clawloop.core.digest import digest
from clawloop.core.messages import Json, Message, Tool, text_of

AgentRole = Literal["task", "teacher"]
Text = TypeVar("Text", bound=str | None)
"""A reply's content. It is None for a tool call or a refusal."""


@dataclass(frozen=True)
class Policy:
    system_prompt: str = ""
    playbook: Playbook = field(default_factory=Playbook)
    weights: str | None = None
    """A PEFT folder, relative to the run directory. Other weights always have another name."""
    nearest: NearestExamples | None = None
    by_teacher: bool = False
    """Whether the teacher's model answers in place of the task's."""
    router: Router | None = None
    """The router that gives some conversations to the teacher."""
    form: AnswerForm | None = None
    """The form that replies are held to."""
    settings: Mapping[AgentRole, Json] = field(default_factory=dict, compare=False)
    """The request fields that each model was measured with. They come from the run's config."""
    files: tuple[SourceFile, ...] = ()
    """The user's files that the playbook may edit, wherever a request shows them."""

    @cached_property
    def playbook_version(self) -> str:
        return self.playbook.version

    @cached_property
    def version(self) -> str:
        nearest = [self.nearest.version] if self.nearest else []
        teacher = ["teacher"] if self.by_teacher else []
        router = [self.router.version] if self.router else []
        form = [self.form.version] if self.form else []
        parts = [*nearest, *teacher, *router, *form, *(file.text for file in self.files)]
        return digest(self.system_prompt, self.playbook_version, self.weights, *parts)

    @property
    def role(self) -> AgentRole:
        """The role of the client that answers for this policy."""
        return "teacher" if self.by_teacher else "task"

    @property
    def routed_models(self) -> dict[AgentRole, str]:
        """The models besides the task's that may answer a conversation, by role."""
        return {"teacher": self.router.teacher_model} if self.router else {}

    def for_role(self, role: str) -> "Policy":
        """Return the policy, with no router, for a conversation that was routed to this role."""
        return self.teacher if role in self.routed_models else self.student

    @property
    def needs_teacher(self) -> bool:
        return self.by_teacher or bool(self.router and self.router.uses_teacher)

    @property
    def embedder(self) -> Embedder | None:
        """The embedder that the router or the nearest examples use. They never use two models."""
        parts = (self.router and self.router.scorer, self.nearest)
        return next((part.embedder for part in parts if part and part.embedder), None)

    @cached_property
    def student(self) -> "Policy":
        """The policy for the conversations that stay with the task's model."""
        return replace(self, router=None) if self.router else self

    @cached_property
    def teacher(self) -> "Policy":
        """The policy for the teacher. It has nothing that was learned for the task's model."""
        playbook = self.router.teacher_playbook if self.router else self.playbook
        return Policy(self.system_prompt, playbook, by_teacher=True, files=self.files)

    def route(self, messages: Sequence[Message]) -> "Policy":
        """Return the policy, with no router, that answers this conversation."""
        is_teachers = self.router and messages and self.router.picks_teacher(messages)
        return self.teacher if is_teachers else self.student

    def model_for(self, messages: Sequence[Message]) -> str | None:
        """Return the name of the model that the router picks, or None without a router."""
        if self.router is None:
            return None
        return self.router.teacher_model if self.route(messages).by_teacher else self.router.task_model

    @property
    def tokens(self) -> int:
        """The tokens that the playbook and the nearest examples add to a prompt."""
        return self.playbook.tokens + (self.nearest.tokens if self.nearest else 0)

    @cached_property
    def own_prompt(self) -> str:
        """The system prompt, with the playbook's edits."""
        prompt = rewrite(self.system_prompt, self.playbook.for_system_prompt)
        return revised_text(prompt, self.revisions) if self.revisions else prompt

    @cached_property
    def revisions(self) -> list[Revision]:
        """Each file's text without and with the playbook, or nothing if none changes."""
        revisions = [Revision(file.text, file.edited(self.playbook)) for file in self.files]
        return revisions if any(each.old != each.new for each in revisions) else []

    def apply_request(self, request: Mapping[str, Any], task_id: str | None = None) -> Json:
        """Return a chat completions request with the learned texts, and the router's model.

        A request for the teacher has the teacher's settings in place of the task's.
        If replies are held to a form, it has the field for that; pass the reply's text to `read_reply`.
        """
        messages = request["messages"]
        if self.router:
            if (routed := self.route(messages)).by_teacher:
                kept = {name: v for name, v in request.items() if name not in self.settings.get("task", ())}
                request = kept | self.settings.get("teacher", {})
            return routed.apply_request(request, task_id) | {"model": self.model_for(messages)}
        tools = {"tools": self.apply_tools(request["tools"])} if request.get("tools") else {}
        hold = self.hold_for(request, task_id)
        if hold and self.form and self.form.is_bare:  # OpenAI's SDK has no such parameter
            hold = {"extra_body": {**(request.get("extra_body") or {}), **hold}}
        changed = {**tools, **rewrite_output(request, self.playbook), **hold}
        return {**request, "messages": self.apply(messages, task_id, schema_of(request)), **changed}

    def hold_for(self, request: Mapping[str, Any], task_id: str | None = None) -> Json:
        """Return the body fields that hold a request's reply to the learned form, if there are any."""
        policy = self.route(messages := request["messages"])
        form = policy.form and policy.form.applies_to(request) and policy.form_for(messages, task_id)
        return form.fields() if form else {}

    def form_for(self, messages: Sequence[Message], task_id: str | None = None) -> AnswerForm | None:
        """Return the form, narrowed to what this conversation's reply may be."""
        if not self.form:
            return None
        shown = self.nearest.choose(messages, task_id) if self.nearest and self.form.is_short_list else []
        return self.form.narrowed([example.answer for example in shown], question_of(messages))

    def read_reply(self, text: Text) -> Text | str:
        """Return the text of a reply to `apply_request` as it was graded: a held label, for one, is bare."""
        return self.form.read(text) if self.form and isinstance(text, str) else text

    def apply_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        """Return the tools with their edited descriptions."""
        watch_tools(self.playbook, tools)
        return rewrite_tools(tools, self.playbook)

    def apply(
        self, messages: Sequence[Message], task_id: str | None = None, schema: Json | None = None
    ) -> list[Message]:
        """Return the messages that the model is sent. `messages` is left as it is.

        There is one leading system message: the system prompt, the caller's own, then the rules.
        The first two have the playbook's replacements, and the caller's own says which stage's rules follow.
        Neither the prompt nor the rules are added where the caller's own already holds them.
        The playbook's examples follow, and then the nearest, so that a prefix cache holds up to those.
        Wherever a message shows one of `files`, it shows the edited file.
        `task_id` keeps a train task from being its own nearest example.
        `schema` is the JSON schema that the reply must fit. Examples that cannot fit it are left out.
        With a router, they are the messages for the model that `model_for` names.
        """
        if self.router:
            return self.route(messages).apply(messages, task_id, schema)
        if self.revisions:
            messages = with_revisions(messages, self.revisions)
        playbook, head, prompt = self.playbook, leading_system(messages), ""
        start = len(head)
        if playbook.placed and messages:
            watch_prompt(playbook, self.system_prompt, prompt := prompt_of(head))
            head = [rewrite_message(message, playbook.for_prompt(prompt)) for message in head]
        before, after = (_unless_in(head, text) for text in (self.own_prompt, playbook.text_for(prompt)))
        if before or after:
            first = head[0] if head else {"role": "system"}
            head[:1] = [first | {"content": _surround(before, first.get("content"), after)}]
        examples = turns_of(playbook.examples, schema)
        if nearest := self.nearest:
            examples += nearest.laid_out(turns_of(nearest.choose(messages, task_id), schema))
        return [*head, *examples, *messages[start:]]


def turns_of(examples: Sequence[Example | KnownAnswer], schema: Json | None) -> list[Message]:
    """Return worked examples as the turns of a request whose reply must fit `schema`, if it has one."""
    chats = (without_thinking(example.messages) for example in examples)
    return [message for chat in chats for message in (chat if schema is None else fitted(chat, schema))]


def _unless_in(messages: list[Message], text: str) -> str:
    """`text`, or nothing if a message holds it word for word, however its lines are wrapped."""
    if not (text and messages):
        return text
    words = f" {' '.join(text.split())} "
    return "" if any(words in f" {' '.join(text_of(m).split())} " for m in messages) else text


def _surround(before: str, content: object, after: str) -> object:
    if isinstance(content, list):
        return [*_text_parts(before), *content, *_text_parts(after)]
    return "\n\n".join(str(text) for text in (before, content, after) if text)


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []
