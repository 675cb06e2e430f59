"""The user's own texts as their requests show them, and finding the one that an edit means."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from clawloop.agent.files import SourceFile, note_sightings
from clawloop.agent.passages import (
    descriptions_of,
    lines_around,
    name_of,
    overlap,
    replaced,
    spans_of,
    with_descriptions,
)
from clawloop.agent.playbook import Place, Playbook, Replacement, Rule
from clawloop.agent.protection import touches_protected
from clawloop.agent.revising import Revision
from clawloop.agent.rewriting import rewrite, with_texts
from clawloop.agent.schemas import OUTPUT
from clawloop.agent.stages import find_stages, has_marks, prompt_of
from clawloop.agent.views import views_in
from clawloop.config.train import PlaybookConfig
from clawloop.core.episode import Episode
from clawloop.core.messages import SYSTEM_ROLES, Message, Tool
from clawloop.learn.files.editing import heading_for, problems_with, sightings_in
from clawloop.learn.rules.edits import Edit

SYSTEM_PROMPT = "system_prompt"
_PLACEHOLDER = re.compile(r"\$?\{+ *[A-Za-z_][\w.]* *\}+|%\(\w+\)s")


class Unplaceable(Exception):
    """An edit may go into no text. The message says why."""


class UserText(NamedTuple):
    label: str
    """What the reflector calls it."""
    place: Place
    versions: list[str]
    """Each wording that was sent. The reflector is shown the first."""

    def replacements_in(self, playbook: Playbook) -> list[Replacement]:
        if self.place.file:
            found = [each for each in playbook.replacements if each.place.file == self.place.file]
        elif self.place.tool:
            found = playbook.for_tool(self.place.tool, self.place.parameter)
        else:
            found = playbook.for_prompt(self.versions[0]) if self.place.marks else playbook.for_system_prompt
        return [each for each in found if self.holding(each.old)]

    def edited(self, playbook: Playbook) -> str:
        """Return its first wording, with the playbook's replacements."""
        return rewrite(self.versions[0], self.replacements_in(playbook))

    def holding(self, passage: str) -> str | None:
        return next((text for text in self.versions if spans_of(passage, text)), None)


class Texts:
    """The texts that edits may go into. With `files`, only those, since a patch holds no other."""

    def __init__(
        self,
        system_prompt: str,
        episodes: Sequence[Episode],
        unrated: Sequence[str] = (),
        files: Sequence[SourceFile] = (),
    ) -> None:
        """The stages of `unrated` prompts are told from the others, and then left alone."""
        self._files, self._seen = {file.name: file for file in files}, sightings_in(episodes, files)
        note_sightings(self._seen, files, [{"content": system_prompt}])
        sent = [prompts_in(episode) for episode in episodes]
        stages, rated = find_stages([*sent, *([each] for each in unrated)]), set(chain(*sent))
        self.stages: list[UserText] = []
        self._left_alone: list[str] = []
        for stage in stages:
            if rated.isdisjoint(stage.prompts):
                self._left_alone += stage.prompts
            else:
                name = f'the prompt "{stage.title}"'
                place = Place(name=name, marks=stage.marks, is_only_prompt=len(stages) == 1)
                self.stages.append(UserText(f"prompt{len(self.stages) + 1}", place, stage.prompts))
        self.takes_examples = not self._left_alone and all(len(self._stages_in([e])) < 2 for e in episodes)
        """An example is a whole episode, and is sent with every request."""
        is_apart = system_prompt.strip() and not (
            self.stages and all(text.holding(system_prompt) for text in self.stages)
        )
        self.tools = {
            name_of(t): t for episode in episodes for t in (*(episode.tools or ()), *episode.outputs)
        }
        self.all = [UserText(SYSTEM_PROMPT, Place(name=SYSTEM_PROMPT), [system_prompt])] if is_apart else []
        self.all += [*self.stages, *self._descriptions()]
        if files:
            self.stages, self.tools = [], {}
            self.all = [UserText(f.name, Place(name=f.name, file=f.name), [f.text]) for f in files]

    def shown(self, playbook: Playbook) -> Iterator[str]:
        """Yield what the reflector is shown: each prompt or file, and each schema with its descriptions."""
        for text in self.all:
            if not text.place.tool:
                yield f"[{text.label}]\n{text.edited(playbook)}"
        for name, tool in self.tools.items():
            if name:
                bare = with_descriptions(tool, lambda parameter, text: "")["function"].get("parameters", {})
                schema = re.sub(
                    r'"description": "", |(, )?"description": ""', "", json.dumps(bare, default=str)
                )
                title = (
                    "The reply has the schema"
                    if name.startswith(OUTPUT)
                    else f"Tool {name}, with the parameters"
                )
                lines = (f"[{t.label}] {t.edited(playbook)}" for t in self.all if t.place.tool == name)
                yield "\n".join([f"{title} {schema}", *lines])

    def abridged(self, message: Message) -> Message:
        """Return the message with a file's label in place of each long stretch of that file."""
        names, texts = [*self._files], tuple(file.text for file in self._files.values())

        def abridge(text: str) -> str:
            views = views_in(text, texts, is_result=message.get("role") == "tool")
            return replaced(text, [(each, f"[{names[n]}]") for n, view in views for each in view.stretches])

        return with_texts(message, abridge) if texts and message.get("role") != "assistant" else message

    def stage_of(self, prompt: str) -> UserText | None:
        known = (text for text in self.stages if prompt in text.versions)
        alike = (text for text in self.stages if has_marks(prompt, text.place.marks))
        return next(known, None) or next(alike, None)

    def label_of(self, place: Place) -> str:
        """Return the label of a place that may have been found in other requests than these."""
        same = (t for t in self.all if t.place.name == place.name or has_marks(t.versions[0], place.marks))
        return next((text.label for text in same), place.name)

    def placed(
        self, edit: Edit, playbook: Playbook, failures: Sequence[Episode], config: PlaybookConfig
    ) -> Edit:
        """The edit with its place. `failures` are those that its author read."""
        entry = next((each for each in playbook.entries if each.id == edit.id), None)
        if edit.op == "revise" and isinstance(entry, Replacement):
            edit = Edit(op="replace", old=entry.old, new=edit.text, target=self.label_of(entry.place))
        if edit.op == "replace":
            return self._fitting_file(self._replacement(edit, playbook, config))
        if edit.op == "remove":
            return edit
        if self._files:
            return self._rule_in_file(edit, entry.place if isinstance(entry, Rule) else None, failures)
        known = _placeholders(" ".join(version for text in self.all for version in text.versions))
        if known and not known >= _placeholders(edit.text):  # then the prompt is a template
            raise Unplaceable("it invents a placeholder")
        named = [text for text in self._named(edit.target) if text in self.stages]
        place = entry.place if isinstance(entry, Rule) else None
        if self._left_alone and not named and edit.op == "add":  # it could not be tested on every stage
            named = self._stages_in(failures)
        if len(named) == 1 and not named[0].place.is_only_prompt:
            place = named[0].place
        return edit.model_copy(update={"place": place})

    def _rule_in_file(self, edit: Edit, place: Place | None, failures: Sequence[Episode]) -> Edit:
        """Place a rule in the file that it names, or else in the one that its failures showed most of."""
        target, shown = edit.target or "", sightings_in(failures, [*self._files.values()]) or self._seen

        def fit(name: str) -> tuple[int, ...]:
            is_named = [each in target for each in (name, name.rpartition("/")[2])]
            return *is_named, sum(end - start for start, end in shown[name].spans) if name in shown else 0

        if not self._seen:
            raise Unplaceable("no request has shown any of playbook.files")
        if not (place and place.file in self._seen):
            name = max(self._seen, key=fit)
            heading = heading_for(edit.text, target, self._files[name].text, self._seen[name])
            if heading is None:
                raise Unplaceable(f"no request has shown a part of {name} that takes a rule")
            place = Place(name=name, file=name, heading=heading)
        return self._fitting_file(edit.model_copy(update={"place": place}))

    def _fitting_file(self, edit: Edit) -> Edit:
        """Return a placed edit, unless it is for a file that cannot take it."""
        if (name := edit.place and edit.place.file) and (entry := edit.entry("")):
            if name not in self._seen:
                raise Unplaceable(f"no request has shown {name}")
            file = self._files[name]
            revision = Revision(file.text, file.edited(Playbook(entries=(entry,))))
            if problem := next(problems_with(revision, edit.old, self._seen[name]), None):
                raise Unplaceable(problem)
        return edit

    def _stages_in(self, episodes: Sequence[Episode]) -> list[UserText]:
        seen = [self.stage_of(prompt) for episode in episodes for prompt in prompts_in(episode)]
        return [text for text in self.stages if text in seen]

    def _replacement(self, edit: Edit, playbook: Playbook, config: PlaybookConfig) -> Edit:
        if not config.rewrite:
            raise Unplaceable("playbook.rewrite is false")
        changes = {t.label: change for t in self.all if (change := _against_original(edit, t, playbook))}
        holders = [text for text in self.all if text.label in changes]
        if not holders:
            raise Unplaceable(f"no {'file' if self._files else 'prompt or description'} holds that passage")
        meant = holders if len(holders) == 1 else [t for t in self._named(edit.target) if t in holders]
        if len(meant) != 1:
            raise Unplaceable(f"the passage is in {' and '.join(changes)}, and it targets no one of them")
        text, (old, new) = meant[0], changes[meant[0].label]
        original = text.holding(old) or old
        if any(touches_protected(old, each, config.protect) for each in text.versions):
            raise Unplaceable("it touches a passage of playbook.protect")
        if _placeholders(replaced(original, [(old, new)])) != _placeholders(original):
            raise Unplaceable("it drops or invents a placeholder")
        superseded = [each for each in text.replacements_in(playbook) if overlap(old, each.old, original)]
        if old.split() == new.split():
            if len(superseded) == 1:
                return Edit(op="remove", id=superseded[0].id)
            raise Unplaceable("it changes nothing")
        if repeated := [each for each in superseded if (each.old, each.new) == (old, new)]:
            raise Unplaceable(f"it repeats {repeated[0].id}")
        return Edit(
            op="replace",
            old=old,
            new=new,
            target=text.label,
            place=text.place,
            lines=lines_around(old, original),
            is_unique=len(holders) == 1
            and not (self._files or any(spans_of(old, t) for t in self._left_alone)),
            merges=[each.id for each in superseded] or None,
        )

    def _named(self, target: str | None) -> list[UserText]:
        """By its label, or as models also put it: by its tool's name, its number, or words from it."""
        if not (word := (target or "").strip("[]\"'` ").casefold()):
            return []
        labels = word, word.removeprefix("tool:").strip(), f"prompt{word.removeprefix('prompt').strip(' _')}"
        return (
            [text for text in self.all if text.label.casefold() in labels]
            or [
                text
                for text in self.all
                if text.place.file and text.place.file.casefold().endswith(word.partition("#")[0].strip())
            ]
            or [text for text in self.all if (text.place.tool or "").casefold() in labels]
            or [text for text in self.all if spans_of(word, text.versions[0].casefold())]
        )

    def _descriptions(self) -> Iterator[UserText]:
        for name, tool in self.tools.items():
            for parameter, text in descriptions_of(tool).items() if name else ():
                label = f"{name}.{parameter}" if parameter else str(name)
                where = f"the parameter {label}" if parameter else f"the tool {name}"
                if label.startswith(OUTPUT):
                    where = f"the output {'field' if parameter else 'schema'} {label.removeprefix(OUTPUT)}"
                yield UserText(label, Place(name=where, tool=name, parameter=parameter), [text])


def prompts_in(episode: Episode) -> list[str]:
    """Its system prompts: those at its start, and after each reply that ends a conversation."""
    prompts = [prompt_of([message]) for message in episode.earlier_prompts]
    return prompts + [prompt_of(run) for is_prompt, run in runs_in(episode.messages) if is_prompt]


def own_texts_in(messages: object, tools: Sequence[Tool] | None) -> Iterator[str]:
    """Yield what the agent's author wrote in a request: its system messages, and its tools' descriptions."""
    for is_system, run in groupby(messages if isinstance(messages, list) else (), _is_system):
        if is_system:
            yield prompt_of([*run])
    for tool in filter(name_of, tools or ()):
        yield from descriptions_of(tool).values()


def _placeholders(text: str) -> set[str]:
    return set(_PLACEHOLDER.findall(text))


def _is_system(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") in SYSTEM_ROLES


def runs_in(messages: Sequence[Message]) -> Iterator[tuple[bool, list[Message]]]:
    """The messages in runs, each with whether it is a system prompt, and not a note in mid-conversation."""
    last_role = "assistant"
    for is_system, group in groupby(messages, _is_system):
        run = list(group)
        yield is_system and last_role == "assistant", run
        last_role = run[-1].get("role", "")


def _against_original(edit: Edit, text: UserText, playbook: Playbook) -> tuple[str, str] | None:
    """The reflector quotes a text as the playbook has changed it, but an entry quotes the user's words."""
    old, new, made = edit.old or "", edit.new or "", text.replacements_in(playbook)
    if text.holding(old):
        return old, new
    if within := next((each for each in made if spans_of(old, each.new)), None):
        return within.old, replaced(within.new, [(old, new)])
    undone = replaced(old, [(each.new, each.old) for each in made])
    is_shown = spans_of(old, rewrite(text.versions[0], made))
    return (undone, new) if is_shown and text.holding(undone) else None
