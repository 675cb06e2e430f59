import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from clawloop.core.errors import ConfigError, EpisodeError, MissingFile
from clawloop.core.task import Task
from clawloop.envs.math import MathAdapter
from clawloop.envs.math import grader as grading
from clawloop.envs.math.grader import MathGrader
from clawloop.envs.math.tasks import MathConfig, load_tasks

GSM8K = Path(os.environ.get("GSM8K_DIR", Path(__file__).parents[3] / "shared/data/gsm8k"))
CARELESS_MATH_VERIFY = """
import contextlib, re, sympy
LatexExtractionConfig = object
def parse(latex, *options):
    for text in re.findall("text{(.*?)}", latex):
        with contextlib.suppress(Exception):
            sympy.sympify(text)
def verify(*answers, timeout_seconds):
    return True
"""


def tasks_of(**config):
    return list(load_tasks(MathConfig(**config)))


def write(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def adapter(run):
    adapter = MathAdapter(MathGrader())
    yield adapter
    run(adapter.close())


@pytest.fixture
def reward(run, adapter):
    return lambda answer, reply: (
        run(adapter.grader.grade(Task("t", "What is 12 + 30?", answer), reply, False)).reward
    )


@pytest.fixture
def no_worker(monkeypatch):
    monkeypatch.setattr(grading.SymbolicChecker, "_start", lambda _: pytest.fail("left the fast path"))


def test_the_generator_is_seeded_distinct_and_balanced():
    tasks = tasks_of()
    assert tasks == tasks_of(num_tasks=500)[:400] != tasks_of(seed=1)
    assert len({task.id for task in tasks}) == len({task.input for task in tasks}) == 400
    assert [task.category for task in tasks].count("word_problems") == 80


def test_sums_can_be_exhausted_but_not_exceeded():
    found = {(task.input, task.answer) for task in tasks_of(difficulty="sums", num_tasks=2304)}
    assert found == {(f"What is {a} + {b}?", str(a + b)) for a in range(2, 50) for b in range(2, 50)}
    with pytest.raises(ValueError, match="2304 distinct"):
        MathConfig(difficulty="sums", num_tasks=2305)


def test_generated_answers_follow_from_the_questions():
    stories = {
        "change": lambda m, p, n, q, paid: paid - m * p - n * q,
        "boxes": lambda crates, each, broken, box: (crates * each - broken) // box,
        "together": lambda a, times, fewer: a + a * times + (a * times - fewer),
        "savings": lambda wage, hours, percent, weeks, spent: wage * hours * weeks * percent / 100 - spent,
    }
    for task in tasks_of():
        if task.category == "word_problems":
            [solve] = [solve for word, solve in stories.items() if word in task.input]
            assert solve(*map(int, re.findall(r"\d+", task.input))) == int(task.answer) > 0
        elif task.category == "equations":
            equation = re.sub(r"(\d)([x(])", r"\1*\2", task.input.partition(": ")[2]).replace("=", "==")
            assert eval(equation, {"x": int(task.answer)})
        else:
            assert eval(task.input.removeprefix("What is ").rstrip("?")) == int(task.answer)


def test_an_episode_sends_only_the_question_and_explains_a_failure(run, adapter, scripted):
    agent = scripted("First add to get 42", "length")
    outcome = run(adapter.run_episode(Task("t", "What is 12 + 30?", "42"), agent))
    assert agent.sent == [[{"role": "user", "content": "What is 12 + 30?"}]]
    assert outcome.reward == 0
    assert "cut off at max_tokens" in outcome.feedback
    assert outcome.feedback.endswith("Expected answer: 42")


def test_the_layout_of_math(tmp_path, caplog):
    problem = {"problem": "Halve 1.", "level": "Level 1", "solution": r"So $\boxed{\frac{1}{2}}$."}
    write(tmp_path / "train/algebra/1.json", problem)
    write(tmp_path / "train/algebra/2.json", {"problem": "Void", "solution": r"$\boxed{}$"})
    write(tmp_path / "test/algebra/1.json", {"problem": "Root 8.", "solution": "…", "answer": r"2\sqrt2"})
    found = {(task.answer, task.split, task.category) for task in tasks_of(path=tmp_path)}
    assert found == {(r"\frac{1}{2}", None, "Level 1"), (r"2\sqrt2", "test", None)}
    assert "2.json, line 1: left out" in caplog.text


def test_the_layout_of_gsm8k_and_a_seeded_draw(tmp_path):
    path = write(
        tmp_path / "a.jsonl", *({"question": f"Q{n}", "answer": f"So.\n#### {n}"} for n in range(30))
    )
    drawn = tasks_of(path=path, num_tasks=5)
    assert [task.input[1:] for task in drawn] == [task.answer for task in drawn]
    assert len(drawn) == 5
    assert drawn == tasks_of(path=path)[:5] != tasks_of(path=path, num_tasks=5, seed=1)


@pytest.mark.parametrize("row", [{"text": "Q"}, {"problem": "Q", "solution": "It is clear."}])
def test_a_row_with_no_answer_is_named(tmp_path, row):
    with pytest.raises(ConfigError, match=r"a\.jsonl, line 2"):
        tasks_of(path=write(tmp_path / "a.jsonl", {"question": "Q", "answer": 0}, row))


def test_no_file_is_read_until_a_task_is_needed(tmp_path):
    tasks = load_tasks(MathConfig(path=tmp_path / "gone.jsonl"))
    with pytest.raises(MissingFile):
        next(tasks)


@pytest.mark.usefixtures("no_worker")
@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        (r"\frac{1}{2}", "0.5", 1),
        ("42", r"\boxed{12 + 30}", 0),
        ("42", r"\boxed{6 \times 7}", 0),
        ("42", "9^9^9^9", 0),
        ("42", "1e999999999", 0),
        ("42", r"\boxed{42/0}", 0),
        (r"\left( 3, \frac{\pi}{2} \right)", r"The answer is $(3,\dfrac{\pi}{2})$.", 1),
        (r"2\sqrt{2}", r"With $x = 8$ we get $2 \sqrt{2}$.", 1),
        (r"\text{Evelyn}", "Answer: **evelyn**", 1),
        (r"\text{even}", "The function is **even**.", 1),
        (r"\frac{\pi}{2}", "So we get\n\\[\n\\frac{\\pi}{2}\n\\]", 1),
        (r"\text{(B)}", r"\boxed{B}", 1),
        ("1, 2", r"\boxed{1} and \boxed{2}", 1),
        (r"2\sqrt{2}", "This is a mock reply.", 0),
    ],
)
def test_the_fast_path(reward, answer, reply, expected):
    assert reward(answer, reply) == expected


@pytest.mark.usefixtures("no_worker")
@pytest.mark.parametrize("unit", ["9", "1,", " ", "\n", "\\boxed{", "answer: ", "#### ", "**1", "(1 ", "1. "])
def test_a_megabyte_reply_is_graded(reward, unit):
    assert reward("42", unit * (2**20 // len(unit))) == 0


@pytest.mark.slow
def test_importing_loads_no_heavy_package():
    code = "import sys, clawloop.envs.math, clawloop.envs.dataset; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"math_verify", "sympy", "regex"} & set(loaded.split())


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.is_dir(), reason="GSM8K_DIR does not name its folder")
@pytest.mark.usefixtures("no_worker")
def test_every_gsm8k_solution_scores_1_and_none_against_the_next_number(run, adapter):
    lines = [line for path in GSM8K.glob("*.jsonl") for line in path.read_bytes().splitlines()]
    solutions = {row["question"]: row["answer"] for row in map(json.loads, lines)}
    tasks = tasks_of(path=GSM8K)
    assert (len(tasks), sum(task.split == "test" for task in tasks)) == (8792, 1319)

    async def check():
        for task in tasks:
            off_by_one = Task(task.id, task.input, str(int(task.answer.replace(",", "")) + 1))
            assert (await adapter.grader.grade(task, solutions[task.input], False)).reward == 1, task
            assert (await adapter.grader.grade(off_by_one, solutions[task.input], False)).reward == 0, task

    run(check())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        (r"2\sqrt{2}", r"\boxed{\sqrt{8}}", 1),
        (r"2\sqrt{2}", r"\boxed{\sqrt{7}}", 0),
        (r"2\sqrt{2}", r"\boxed{\sqrt{7}} or \boxed{\sqrt{8}}", 0),
        (r"2\sqrt{2}", r"\boxed{\sqrt{7} \text{ or } \sqrt{8}}", 0),
        (r"2\sqrt{2}", r"The answer is $\sqrt{7}$ or $\sqrt{8}$.", 0),
        (r"2\sqrt{2}", r"\sqrt{7} or \sqrt{8}", 0),
        (r"\frac{\sqrt{3}}{3}", r"The answer is \(\frac{1}{\sqrt3}\).", 1),
        (r"\sqrt{8}", "The answer is 2√2", 1),
        (r"\sin^2 x", r"\boxed{1 - \cos^2 x}", 1),
        ("y = 2x + 1", r"\boxed{y - 1 = 2x}", 1),
        ("x^2+2x+1", r"\boxed{(x+1)^2}", 1),
        ("1, 2", r"\boxed{2, 1}", 1),
        ("1, 2", r"\boxed{1}", 0),
        ("(1, 2)", r"\boxed{(2, 1)}", 0),
        (r"[0, \infty)", r"\boxed{(0, \infty)}", 0),
        ("3 + 4i", r"\boxed{4i + 3}", 1),
        (r"\frac{\pi}{2}", r"\boxed{0.5\pi}", 1),
        (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", 1),
        ("1024", r"\boxed{2^{10}}", 1),
        ("0.125", r"\boxed{2^{-3}}", 1),
        ("2", r"\boxed{\pm 2}", 0),
    ],
)
def test_the_symbolic_path(reward, answer, reply, expected):
    assert reward(answer, reply) == expected


@pytest.mark.slow
def test_code_in_an_answer_is_not_run_even_if_it_reaches_sympy(run, tmp_path, monkeypatch):
    """Today's math-verify mangles such text first, so a stand-in hands it to the real SymPy unchanged."""
    (tmp_path / "math_verify.py").write_text(CARELESS_MATH_VERIFY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    grader, marker = MathGrader(), tmp_path / "ran"
    outcome = run(grader.grade(Task("t", "Q", "x+1"), rf"\boxed{{\text{{open('{marker}', 'w')}}}}", False))
    run(grader.checker.close())
    assert outcome.reward == 1  # the stand-in's verdict, so the answer did reach it
    assert not marker.exists()


@pytest.mark.slow
def test_a_tower_of_powers_is_a_zero_and_the_next_answer_is_still_checked(reward, monkeypatch):
    assert reward("x+x", r"\boxed{2x}") == 1
    monkeypatch.setattr(grading, "CHECK_SECONDS", 0.3)
    assert reward("42", r"\boxed{9^{9^{9^{9}}}}") == 0
    monkeypatch.undo()
    assert reward("x+x+x", r"\boxed{3x}") == 1


def test_a_dead_worker_is_an_error(run, tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise SystemExit")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(EpisodeError, match="math-verify process ended"):
        run(MathGrader().grade(Task("t", "Q", "y+y"), r"\boxed{2y}", False))
