"""Guessing what each column of a dataset is for, and writing a config that comments on each choice."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from clawloop.config.check import check
from clawloop.config.draft import Draft, escape
from clawloop.config.llm import DEFAULT_MODEL, MODELS
from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home
from clawloop.core.messages import counted, one_line, text_of
from clawloop.data.files import split_named_by
from clawloop.data.rows import SAMPLE_ROWS, SPLIT_NAMES, Column, Row, as_text, flattened, fold_name, parsed
from clawloop.data.sources import all_rows
from clawloop.data.values import InlineImage
from clawloop.envs.dataset.config import DatasetConfig, columns_in
from clawloop.envs.dataset.tasks import options_of
from clawloop.grading.config import choose_grader
from clawloop.grading.numerals import as_number

INPUT_NAMES = (
    *("messages", "question", "prompt", "input", "instruction", "problem", "query", "text", "sentence"),
    *("utterance", "message", "review", "content", "body", "stem"),
)
CONTEXT_NAMES = (
    *("title", "subject", "context", "passage", "article", "document", "premise", "hypothesis"),
    *("sentence1", "sentence2", "question1", "question2", "instruction", "input"),
)
ANSWER_NAMES = (
    *("answer", "answerkey", "correctanswer", "finalanswer", "labeltext", "labelname", "label", "target"),
    *("expected", "expectedoutput", "groundtruth", "gold", "correct", "output", "completion", "response"),
    *("answers", "labels", "intent", "category", "class", "sentiment", "solution"),
)

_IMAGE = re.compile(r"data:image/|[^\n]{1,1000}\.(png|jpe?g|gif|webp)(\?\S*)?$", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(.*[ _.-])?(id|idx|index|uuid|unnamed: \d+)", re.IGNORECASE)
_OPTION = re.compile(r"(?:option|choice|answer|ending|op|sol)?([a-j]|\d)")


class Survey:
    """A guess at each column's role. Each is made in turn, from the columns that earlier guesses left."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self._free = _columns(rows)
        self.split = self._take(
            c for c in self._free if c.key in ("split", "set", "partition") and _names_splits(c)
        )
        self.images = [column for column in self._free if _holds_images(column) and "." not in column.name]
        self._drop(self.images)
        self.options = self._options()
        self._drop(self.options)
        self.answer = self._named(ANSWER_NAMES)
        self.input = self._named(INPUT_NAMES) or (None if self.images else self._longest())
        if self.input is None and not self.images:
            names = ", ".join(map(repr, rows[0].values))
            raise ConfigError(f"{rows[0].where}: none of {names} looks like an input; call one `question`")
        self.context = self._context()
        if self.answer is None and not (self.input and self.input.is_chat):
            self.answer = self._likeliest_answer()

    @property
    def unused(self) -> list[str]:
        return [column.name for column in self._free if "." not in column.name]

    def _take(self, candidates: Iterable[Column]) -> Column | None:
        if column := next(iter(candidates), None):
            self._drop([column])
        return column

    def _drop(self, columns: list[Column]) -> None:
        """Remove these columns from the unused ones, with their parents and nested fields."""
        for gone in (f"{column.name}." for column in columns):
            self._free = [
                c for c in self._free if not (gone.startswith(f"{c.name}.") or f"{c.name}.".startswith(gone))
            ]

    def _named(self, names: tuple[str, ...]) -> Column | None:
        known = [column for column in self._free if column.key in names]
        known.sort(key=lambda c: ("." in c.name, names.index(c.key)))
        if known and (text := next((c for c in self._free if c.name == f"{known[0].name}.text"), None)):
            return self._take([text])  # SQuAD's answers.text
        return self._take(known)

    def _longest(self) -> Column | None:
        texts = [
            c for c in self._free if not isinstance(c.values[0], dict) and not _IDENTIFIER.fullmatch(c.name)
        ]
        return self._take(sorted(texts, key=lambda column: -column.length))

    def _context(self) -> list[Column]:
        """Return other text columns that belong in the prompt. One with few values is a category instead."""
        if self.input and self.input.is_chat:
            return []
        found = [c for c in self._free if c.key in CONTEXT_NAMES and c.all_are(str) and not c.is_labels]
        found = [column for column in found if "." not in column.name]
        self._drop(found)
        return found

    def _likeliest_answer(self) -> Column | None:
        """Return the likeliest answer column: labels first, and otherwise the last column."""
        rest = [c for c in self._free[::-1] if "." not in c.name and not _IDENTIFIER.fullmatch(c.name)]
        return self._take(sorted(rest, key=lambda c: (not c.is_labels, isinstance(c.values[0], bool))))

    def _options(self) -> list[Column]:
        for column in self._free:
            if column.key in ("choices", "options", "endings", "candidates") and self._lists_options(column):
                return [column]
        marked = {
            found[1]: c
            for c in self._free
            if "." not in c.name and not c.name.isdecimal() and (found := _OPTION.fullmatch(c.key))
        }
        marks = "".join(sorted(marked))
        if len(marks) >= 2 and marks in (
            "abcdefghij"[: len(marks)],
            "0123456789"[: len(marks)],
            "123456789"[: len(marks)],
        ):
            rest = [column for column in self._free if column not in marked.values()]
            return [marked[mark] for mark in marks] if len(rest) >= 2 else []
        return []

    def _lists_options(self, column: Column) -> bool:
        try:
            options_of(self.rows[0], [column.name])
        except ConfigError:
            return False
        return True


def _columns(rows: list[Row]) -> list[Column]:
    """Return the columns of a sample of the rows, and their common nested fields."""
    step = max(1, len(rows) // SAMPLE_ROWS)
    sample = [row.values for row in rows[::step]]
    names = dict.fromkeys(name for values in sample for name in values)
    shared = Counter(name for values in sample for name in flattened(values) if name not in names)
    names |= dict.fromkeys(name for name, count in shared.items() if 2 * count > len(sample))
    columns = (
        Column(name, [v for row in rows if (v := row.get(name)) is not None]) for name in names if name
    )
    return [column for column in columns if column.values]


def _names_splits(column: Column) -> bool:
    return all(text.lower() in SPLIT_NAMES for text in column.counts)


def _holds_images(column: Column) -> bool:
    values = column.values[:SAMPLE_ROWS]
    cells = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return bool(cells) and all(_is_image(cell, column.key) for cell in cells)


def _is_image(cell: Any, key: str) -> bool:
    if isinstance(cell, dict):
        cell = cell.get("path")
    if not isinstance(cell, str):
        return False
    is_named = bool(re.search("image|img|photo|picture", key))
    is_file = _IMAGE.match(cell) and (is_named or " " not in cell)
    return bool(isinstance(cell, InlineImage) or is_file or (is_named and cell.startswith("http")))


HUB_PREFIX = "hf:"

_MOST_VAL, _MOST_TEST = 300, 500
_LEARNING_CALLS = 1000
_LONGEST_EXAMPLE = 2000
_LINE_CHARS = 80

Setting = tuple[str, Any, str]
"""A config key, its value, and the reason for it."""


class DataToSurvey(NamedTuple):
    source: str
    """A file, a folder, or hf:owner/name."""
    encoding: str | None = None
    part: str | None = None
    """A workbook's sheet, or a Hub dataset's subset."""


def starter_config(data: DataToSurvey, folder: Path) -> str:
    """Return the text of a config that will be saved in `folder`."""
    origin = list(_origin(*data))
    survey = Survey(_rows(origin))
    grading, instructions = _grading(survey)
    origin = [
        (key, _relative(value, folder) if key.endswith("path") else value, why) for key, value, why in origin
    ]
    settings = [*origin, *_inputs(survey), *_answers(survey), *grading]
    lines = ["env_type: dataset", "env_config:", *(f"  {_line(*setting)}" for setting in settings), ""]
    lines += ["# The agent's starting instructions. Say what the task is: a better start learns faster."]
    lines += [*_prompt_lines(instructions), ""]
    lines += ["llm_clients:", f"  task: {{model: {DEFAULT_MODEL}}}  # reads OPENAI_API_KEY"]
    if ("grader", "judge") in (setting[:2] for setting in grading):
        lines += [f"  judge: {{model: {MODELS['strong']}}}  # every score is its verdict"]
    lines += [""]
    lines += [_line(*setting) for setting in _learning(survey)]
    return "\n".join(lines) + "\n"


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


def _rows(origin: list[Setting]) -> list[Row]:
    draft = Draft({key: value for key, value, _ in origin})
    if (config := check(DatasetConfig, draft.data, draft)) is None or draft.problems:
        raise ConfigError(*draft.problems)
    rows = list(all_rows(config.source([]), config, []))
    first = rows[0].values
    known = [
        cell
        for cell in first.values()
        if isinstance(cell, str) and fold_name(cell) in (*INPUT_NAMES, *ANSWER_NAMES)
    ]
    if "0" in first and len(known) > 1:  # rows as lists, the first of them a header
        rows = list(all_rows(config.source(known), config, known))
    return [row for row in rows if not row.unlabelled] or rows


def _inputs(survey: Survey) -> Iterator[Setting]:
    main = survey.input
    texts = [*survey.context, *([main] if main else [])]
    texts.sort(
        key=lambda column: (
            list(survey.rows[0].values).index(column.name) if column.name in survey.rows[0].values else 0
        )
    )
    template = "\n\n".join(f"{column.name}: {{{column.name}}}" for column in texts)
    fits = columns_in(template) == [c.name for c in texts] and all(
        row.has(c.name) for c in texts for row in survey.rows
    )
    if survey.context and fits:
        yield (
            "input_template",
            template,
            "what the agent is sent: these columns all look like part of the task",
        )
    elif main:
        why = "a conversation" if main.is_chat else f"like {_example(main)}"
        yield "input_key", main.name, f"what the agent is sent: {why}"
    if survey.images:
        yield "image_key", _one_or_all(survey.images), "sent as images, so the model must have vision"
    if survey.options:
        yield "options_key", _one_or_all(survey.options), "sent below the question, lettered A, B, C…"
    if survey.split:
        yield "split_key", survey.split.name, "it names each row's split"


def _answers(survey: Survey) -> Iterator[Setting]:
    answer, total = survey.answer, len(survey.rows)
    lacking = total - len(survey.input.values) if survey.input and not survey.images else 0
    if answer:
        others = f"; if that is wrong, the others are {', '.join(survey.unused[:8])}" if survey.unused else ""
        guess = (
            "what a reply should be" if answer.key in ANSWER_NAMES else "a guess at what a reply should be"
        )
        yield "answer_key", answer.name, f"{guess}: like {_example(answer)}{others}"
        if absent := total - len(answer.values):
            if kind := next((kind for kind in (list, dict) if answer.all_are(kind)), None):
                yield (
                    "defaults",
                    {answer.name: kind()},
                    f"absent in {counted(absent, 'row')}, taken to mean none",
                )
            else:
                lacking = max(lacking, absent)
    if lacking:
        yield "skip_empty", True, f"leaves out the {counted(lacking, 'row')} or more with no input or answer"


def _grading(survey: Survey) -> tuple[list[Setting], str]:
    """Return the grader's settings, and instructions that ask for what it reads."""
    answer, main = survey.answer, survey.input
    chats = [parsed(chat) for chat in main.values] if main and main.is_chat else []
    if answer is None and chats and all(chat[-1].get("role") == "assistant" for chat in chats):
        answer = Column("answer", [text_of(chat[-1]) for chat in chats])
    if answer is None:
        rubric = "The reply is correct, complete and to the point."
        return [("grader", "judge", "there is no answer column"), ("rubric", rubric, "say what you want")], ""

    more: list[Setting] = []
    finals = Column(answer.name, [as_text(value).rpartition("####")[2] for value in answer.values])
    if answer.all_match("####") and all(as_number(text) is not None for text in finals.counts):
        answer = finals
        more += [("answer_after", "####", "each answer is a worked solution that ends in its number")]
    grader, why, _ = choose_grader(answer, main, has_options=bool(survey.options))
    if survey.options:
        more += _first_index(survey, answer)
    if grader == "label":
        more += [("labels", _labels(answer), "a row with any other is refused; system_prompt lists them")]
    if grader == "label" and answer is survey.answer:
        more += [("stratify_by", answer.name, "each split gets its share of every label")]
    return [("grader", grader, why), *more], _instructions(grader, answer)


def _instructions(grader: str, answer: Column) -> str:
    match grader:
        case "choice":
            return "Choose one option. End your reply with `Answer: ` and its letter."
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
    pairs = [
        (options_of(row, names), value) for row in survey.rows if (value := row.get(answer.name)) is not None
    ]
    for first in (None, 0, 1):
        if all(options.index_of(value, first) is not None for options, value in pairs):
            if first is not None:
                yield "first_index", first, f"the answers number the options, and fit if A is {first}"
            return


def _learning(survey: Survey) -> Iterator[Setting]:
    rows = survey.rows
    own: Counter[str | None] = Counter(row.split for row in rows if row.split in ("val", "test"))
    if survey.split:
        own += Counter(
            "test" if v.lower() == "test" else "val" for v in survey.split.values if v.lower() != "train"
        )
    free = len(rows) - own.total()
    sizes, reasons = {}, []
    for split, most in (("val", _MOST_VAL), ("test", _MOST_TEST)):
        if own[split]:
            reasons.append(f"{split} is the data's own {counted(own[split], 'row')}")
        else:
            sizes[split] = most if free > 4 * most else max(1, free // 4)
            reasons.append(f"{split} takes {sizes[split]:,} of {counted(free, 'row')}")
    note = "; so few rows can show only a large gain" if len(rows) < 200 else ""
    yield "splits", sizes, ", and ".join(reasons) + note
    if survey.answer and survey.input and not survey.images and survey.input.length < _LONGEST_EXAMPLE:
        why = "each request also gets the 4 train rows most like it; to export a plain prompt, set 0"
        yield "playbook", {"nearest_examples": 4}, why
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
