"""Writing a config for a dataset, with a comment on each choice."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from clawloop.config.check import check
from clawloop.config.draft import Draft, escape
from clawloop.config.llm import DEFAULT_MODEL, MODELS
from clawloop.core.errors import ConfigError, install_command
from clawloop.core.files import expand_home
from clawloop.core.messages import counted, one_line
from clawloop.core.task import Task
from clawloop.data.files import split_named_by
from clawloop.data.rows import (
    Column,
    Row,
    as_text,
    fold_name,
    items_in,
    parsed,
)
from clawloop.data.sources import all_rows, quietly
from clawloop.envs.dataset.config import DatasetConfig, columns_in
from clawloop.envs.dataset.options import options_of
from clawloop.envs.dataset.preview import Reading, preview
from clawloop.envs.dataset.survey import ANSWER_NAMES, INPUT_NAMES, Survey, header_odds
from clawloop.envs.dataset.tasks import IF_NO_RATING, IF_RATED, NO_CELL, WITHHELD, TaskMaker
from clawloop.grading.config import Choice
from clawloop.grading.judge import BAD_ANSWER
from clawloop.grading.numerals import as_number
from clawloop.llm.vectors import LOCAL_MODEL, LOCAL_PACKAGES

HUB_PREFIX = "hf:"

_MOST_VAL, _MOST_TEST = 300, 500
_LEARNING_CALLS = 1000
_LONGEST_EXAMPLE = 2000
_LINE_CHARS = 80
_MOST_RIVALS = 3
_READ_BY_NAME = re.compile("tools|functions|system|ktotag")

Setting = tuple[str, Any, str]
"""A config key, its value, and the reason for it."""


class DataToSurvey(NamedTuple):
    source: str
    """A file, a folder, or hf:owner/name."""
    encoding: str | None = None
    part: str | None = None
    """A workbook's sheet, or a Hub dataset's subset."""


class Starter(NamedTuple):
    config: str
    preview: str


def starter_for(data: DataToSurvey, folder: Path) -> Starter:
    """Return the text of a config that will be saved in `folder`, and an account of how it reads the data."""
    origin = list(_origin(*data))
    with quietly():
        rows, odds = _rows(origin)
    survey = Survey(rows)
    columns = [*_inputs(survey), *_answers(survey)]
    grading, instructions, choice = _grading(survey, _checked([*origin, *columns]))
    settings = list({setting[0]: setting for setting in [*columns, *grading]}.values())
    config = _checked([*origin, *settings, ("skip_empty", True, "")])
    maker = TaskMaker(config, config.make_grader({}))
    try:
        tasks = maker.tasks()
    except ConfigError as error:  # the config is still where to fix it
        tasks, problem = [], f"\n\n  The rows cannot be used yet: {error}"
    else:
        problem = ""
    if skipped := maker.left_out[NO_CELL]:
        settings += [("skip_empty", True, f"leaves out the {counted(skipped, 'row')} {NO_CELL}")]
    reading = _reading(survey, config, choice, list(_other_readings(survey, choice, odds, maker, tasks)))
    origin = [
        (key, _relative(value, folder) if key.endswith("path") else value, why) for key, value, why in origin
    ]
    text = _config_text([*origin, *settings], instructions, [*_learning(survey, tasks)])
    return Starter(text, preview(reading, maker, tasks, instructions) + problem)


def _config_text(settings: list[Setting], instructions: str, learning: list[Setting]) -> str:
    lines = ["env_type: dataset", "env_config:", *(f"  {_line(*setting)}" for setting in settings), ""]
    lines += ["# The agent's starting instructions. Say what the task is: a better start learns faster."]
    lines += [*_prompt_lines(instructions), ""]
    lines += ["llm_clients:", f"  task: {{model: {DEFAULT_MODEL}}}  # reads OPENAI_API_KEY"]
    if ("grader", "judge") in (setting[:2] for setting in settings):
        lines += [f"  judge: {{model: {MODELS['strong']}}}  # every score is its verdict"]
    if any(key == "playbook" for key, _, _ in learning):
        lines += [_embedder_line()]
    lines += ["", *(_line(*setting) for setting in learning)]
    return "\n".join(lines) + "\n"


def _embedder_line() -> str:
    """Return the embedder's line. Without its extra it is a comment, so that the config runs as it is."""
    line = f"embedder: {{provider: local, model: {LOCAL_MODEL}}}  # finds the rows most like a request"
    if all(map(find_spec, LOCAL_PACKAGES)):
        return f"  {line}"
    return f"  # {line}, often far better; first: {install_command('embed')}"


def _origin(source: str, encoding: str | None, part: str | None) -> Iterator[Setting]:
    if source.startswith(HUB_PREFIX):
        name = source.removeprefix(HUB_PREFIX).removeprefix("//").removeprefix("datasets/")
        yield "hf_dataset", name, "downloaded once, then read from the cache"
        if part:
            yield "hf_subset", part, "as you asked"
        return
    path = expand_home(source)
    yield "path", str(path), "relative to this file"
    if split_named_by(path) == "train":
        siblings = (p for p in sorted(path.parent.glob("*")) if p.suffixes == path.suffixes)
        for split, sibling in {split_named_by(p): p for p in siblings}.items():
            if split in ("val", "test"):
                yield f"{split}_path", str(sibling), f"it lies beside {path.name}"
    yield from (
        (key, value, "as you asked") for key, value in (("encoding", encoding), ("sheet", part)) if value
    )


def _checked(settings: list[Setting]) -> DatasetConfig:
    draft = Draft({key: value for key, value, _ in settings})
    if (config := check(DatasetConfig, draft.data, draft)) is None or draft.problems:
        raise ConfigError(*draft.problems)
    return config


def _rows(origin: list[Setting]) -> tuple[list[Row], int]:
    """Return the rows, and the `header_odds` of their first line."""
    config = _checked(origin)

    def read(columns: list[str]) -> list[Row]:
        return list(all_rows(config.source(columns), config, columns))

    rows = read([])
    first, names = rows[0].values, (*INPUT_NAMES, *ANSWER_NAMES)
    known = [cell for cell in first.values() if isinstance(cell, str) and fold_name(cell) in names]
    if "0" in first and len(known) > 1:  # rows as lists, the first of them a header
        rows = read(known)
    odds = header_odds(rows) if all(isinstance(cell, str) for cell in first.values()) else 2
    if odds < 2 and "0" not in (by_position := read(["0"]))[0].values:  # only a table can lack a header
        odds = 2
    rows = by_position if odds < 0 else rows
    return [row for row in rows if not row.unlabelled] or rows, odds


def _inputs(survey: Survey) -> Iterator[Setting]:
    main, order = survey.input, list(survey.rows[0].values)
    texts = [*survey.context, *([main] if main else [])]
    texts.sort(
        key=lambda c: (
            c.key != "system",
            c.key != "instruction",
            order.index(c.name) if c.name in order else 0,
        )
    )
    is_bare = not survey.context or {column.key for column in texts} <= {"system", "instruction", "input"}
    template = "".join(f"{column.name}: {{{column.name}}}\n" for column in survey.hints)
    template += "\n\n".join(f"{column.name}: " * (not is_bare) + f"{{{column.name}}}" for column in texts)
    sent = [*survey.hints, *texts]
    if len(sent) > bool(main) and columns_in(template) == [column.name for column in sent]:
        why = "these columns all look like part of the task"
        if hints := ", ".join(column.name for column in survey.hints):
            why = f"{hints} helps to predict the answer; take out what a live request will lack"
        yield "input_template", template, f"what the agent is sent: {why}"
        if absent := [c.name for c in sent if not all(row.has(c.name) for row in survey.rows)]:
            yield "defaults", dict.fromkeys(absent, ""), "some rows leave it out"
    elif main:
        why = "a conversation, without its closing reply" if survey.is_chat else f"like {_example(main)}"
        yield "input_key", main.name, f"what the agent is sent: {why}"
    if survey.images:
        yield "image_key", _one_or_all(survey.images), "sent as images, so the model must have vision"
    if survey.options:
        yield "options_key", _one_or_all(survey.options), "sent below the question, lettered A, B, C…"
    if survey.split:
        yield "split_key", survey.split.name, "it names each row's split"


def _answers(survey: Survey) -> Iterator[Setting]:
    if answer := survey.answer:
        guess = (
            "what a reply should be" if answer.key in ANSWER_NAMES else "a guess at what a reply should be"
        )
        yield "answer_key", answer.name, f"{guess}: like {_example(answer)}"
        if all(as_number(as_text(value).partition("####")[2]) for value in answer.values):
            yield "answer_after", "####", "each answer is a worked solution that ends in its number"
    elif survey.answers == survey.flags != []:
        yield "answer_key", _one_or_all(survey.answers), "each column is a label, and 1 where it applies"
        yield "grader", "labels", ""
    elif survey.answers:
        yield "answer_key", _one_or_all(survey.answers), "each column is a field of one JSON answer"


def _grading(survey: Survey, config: DatasetConfig) -> tuple[list[Setting], str, Choice]:
    """Return the grader's settings, instructions that ask for what it reads, and the choice of it."""
    answers, choice, has_answers = config.model_copy(update={"val_path": None, "test_path": None}).survey(
        survey.rows
    )
    more: list[Setting] = []
    if config.grader == "labels":
        choice = Choice("labels", "a reply earns credit for each label")
    elif not has_answers:
        choice = Choice("judge", "there is no answer column")
        more += [("rubric", "The reply is correct, complete and to the point.", "say what you want")]
    if survey.answer and (absent := len(survey.rows) - len(survey.answer.values)) and not survey.options:
        kind = dict if answers.all_are(dict) else list if choice.grader in ("labels", "json") else None
        if kind:
            why = f"absent in {counted(absent, 'row')}, taken to mean none"
            more += [("defaults", config.defaults | {survey.answer.name: kind()}, why)]
    if survey.options:
        more += _first_index(survey, answers)
        instructions = _instructions("choice" if choice.grader == "choice" else "options", answers)
        return [("grader", *choice[:2]), *more], instructions, choice
    if choice.grader == "labels":
        answers = Column(answers.name, [label for value in answers.values for label in items_in(value)])
    if choice.grader in ("label", "labels") and len(labels := _labels(answers)) > 1:
        more += [("labels", labels, "a row with any other is refused; system_prompt lists them")]
    if choice.grader == "label" and survey.answer and len(answers.values) == len(survey.answer.values):
        more += [
            ("stratify_by", answers.name, "each split gets its share of every label")
        ] * survey.answer.is_labels
    instructions = _instructions(choice.grader, answers) if answers.values else ""
    return [("grader", *choice[:2]), *more], instructions, choice


def _reading(survey: Survey, config: DatasetConfig, choice: Choice, others: list[str]) -> Reading:
    sent = [*(config.input_columns if survey.input else ()), *config.options_key, *config.image_key]
    answer = ", ".join(column.name for column in survey.answers)
    if not answer:
        answer = "none" if config.rubric else "each conversation's closing reply"
    unused = [name for name in survey.unused if not _READ_BY_NAME.fullmatch(fold_name(name))]
    return Reading(", ".join(sent), answer, f"{choice.grader}: {choice.reason}", unused, others)


def _other_readings(
    survey: Survey, choice: Choice, odds: int, maker: TaskMaker, tasks: list[Task]
) -> Iterator[str]:
    if odds < 0:
        yield "the first line is a header, and not a row: give its names as input_key and answer_key"
    elif odds < 2:
        yield "the first line is a row, and not a header: input_key: 0, answer_key: 1"
    for column in survey.rivals[:_MOST_RIVALS]:
        yield f"the answer is {column.name}, like {_example(column)}: answer_key: {_yaml(column.name)}"
    if len(survey.answers) > 1:
        yield f"only one column is the answer: answer_key: {_yaml(survey.answers[-1].name)}, grader: auto"
    elif (
        survey.answer and not survey.options and (fields := [c.name for c in survey.fields if c.length < 60])
    ):
        every = list(dict.fromkeys([survey.answer.name, *fields]))
        if len(every) > 1 + (survey.answer.key in ANSWER_NAMES):
            yield f"several columns are one JSON answer: answer_key: {_yaml(every)}, with grader: fields"
    if hints := [column.name for column in survey.hints]:
        yield f"a live request will lack {', '.join(hints)}: take that out of input_template"
    for column in survey.other_inputs[:_MOST_RIVALS] if survey.input and not survey.is_chat else ():
        template = "\n\n".join(f"{{{name}}}" for name in [column.name, *maker.config.input_columns])
        yield f"{column.name} is part of the input: input_template: {_yaml(template)}"
    if maker.config.first_index == 0 and all(task.answer != "A" for task in tasks):
        yield "the answers count the options from 1, since none is 0: first_index: 1"
    if choice.other:
        yield f"grader: {choice.other}"
    is_rated = any(why not in (NO_CELL, WITHHELD) for why in maker.left_out)
    if bad := sum(task.answer is None and BAD_ANSWER in task.metadata for task in tasks):
        yield f"{counted(bad, 'badly rated answer')} will be shown to the judge as bad. {IF_NO_RATING}"
    elif is_rated:
        yield f"{IF_RATED}. {IF_NO_RATING}"


def _instructions(grader: str, answer: Column) -> str:
    match grader:
        case "choice":
            return "Choose one option. End your reply with `Answer: ` and its letter."
        case "options":
            return "Choose every option that is right. End your reply with `Answer: ` and their letters."
        case "labels":
            listed = "".join(f"\n- {label}" for label in _labels(answer))
            return f"Reply with a JSON list of all of these labels that apply, and nothing else:{listed}"
        case "number":
            return "Solve the problem. End your reply with `Answer: ` and the number."
        case "label":
            listed = "".join(f"\n- {label}" for label in _labels(answer))
            return f"Reply with one of these labels, and nothing else:{listed}"
        case "fields":
            fields = Counter(name for value in answer.values for name in parsed(value))
            names = ", ".join(name for name, _ in fields.most_common(50))
            is_sparse = min(fields.values(), default=0) < len(answer.values)
            some = " Leave out any that has no value." * is_sparse
            return f"Reply with a JSON object. Its fields are: {names}.{some}"
        case "json":
            return f"Reply with a JSON list, like {_example(answer, 200)}."
    return "Answer briefly." if grader == "contains" else ""


def _labels(answer: Column) -> list[str]:
    """Return the distinct labels, each in its commonest spelling."""
    from clawloop.grading.label import Names  # slow to import

    names = Names(label for label, _ in answer.counts.most_common())
    return sorted({names.canonical(label) or label for label in answer.counts})


def _first_index(survey: Survey, answer: Column) -> Iterator[Setting]:
    """Yield the `first_index` setting, if the answers fit the options only as numbers."""
    names = [column.name for column in survey.options]
    cells = [(row, parsed(value)) for row in survey.rows if (value := row.get(answer.name)) is not None]
    pairs = [
        (options_of(row, names), each) for row, v in cells for each in (v if isinstance(v, list) else [v])
    ]
    for first in (None, 0, 1):
        if all(options.index_of(value, first) is not None for options, value in pairs):
            if first is not None:
                yield "first_index", first, f"the answers number the options, and fit if A is {first}"
            return


def _learning(survey: Survey, tasks: list[Task]) -> Iterator[Setting]:
    rows = survey.rows
    own: Counter[str | None] = Counter(row.split for row in rows if row.split in ("val", "test"))
    if survey.split:
        own += Counter(
            "test" if v.lower() == "test" else "val" for v in survey.split.values if v.lower() != "train"
        )
    free = max(len(tasks or rows) - own.total(), 0)
    sizes, reasons = {}, []
    for split, most in (("val", _MOST_VAL), ("test", _MOST_TEST)):
        if own[split]:
            reasons.append(f"{split} is the data's own {counted(own[split], 'row')}")
        else:
            sizes[split] = most if free > 4 * most else max(1, free // 4)
            reasons.append(f"{split} takes {sizes[split]:,} of {counted(free, 'row')}")
    note = "; so few rows can show only a large gain" if len(tasks or rows) < 200 else ""
    yield "splits", sizes, ", and ".join(reasons) + note
    has_replies = survey.answers or (survey.is_chat and any(task.answer is not None for task in tasks))
    if has_replies and survey.input and survey.input.length < _LONGEST_EXAMPLE and not survey.images:
        why = "if it helps, each request also gets the rows most like it; max_examples: 0 keeps them out"
        yield "playbook", {"nearest_examples": "auto"}, why
    calls = _LEARNING_CALLS + 2 * (own["test"] or sizes["test"])
    yield "budget", {"max_calls": calls}, "with both tests; learning ends sooner if more is unlikely to help"


def _relative(path: str, folder: Path) -> str:
    return Path(os.path.relpath(Path(path).resolve(), folder.resolve())).as_posix()


def _one_or_all(columns: list[Column]) -> str | list[str]:
    return columns[0].name if len(columns) == 1 else [column.name for column in columns]


def _example(column: Column, limit: int = 50) -> str:
    value = next((value for value in column.values if value), column.values[0])
    text = one_line(as_text(value), limit)
    return f'"{text}"' if isinstance(parsed(value), str) else text


def _line(key: str, value: Any, why: str) -> str:
    comment = "".join(char if char.isprintable() else " " for char in why)
    if isinstance(value, list) and len(_yaml(value)) > _LINE_CHARS:
        return f"{key}:  # {comment}" + "".join(f"\n    - {_yaml(item)}" for item in value)
    return f"{key}: {_yaml(value)}  # {comment}"


def _yaml(value: Any) -> str:
    """Return a value as one line of YAML. Quotes text unless it is a plain word, and escapes `${`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_scalar(key)}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    return _scalar(escape(value)) if isinstance(value, str) else as_text(value)


def _scalar(text: str) -> str:
    if re.fullmatch(r"(\.\./)*[A-Za-z][\w./-]*", text) and yaml.safe_load(text) == text:
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=2**30).strip()


def _prompt_lines(instructions: str) -> list[str]:
    lines = escape(instructions).split("\n")
    if len(lines) > 1 and all(map(str.isprintable, lines)):
        return ["system_prompt: |-", *(f"  {line}" for line in lines)]
    return [f"system_prompt: {_yaml(instructions)}"]
