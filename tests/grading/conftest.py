import pytest

from clawloop.core.task import Task
from clawloop.grading.base import LABELS_KEY
from clawloop.grading.config import GraderConfig
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture(scope="module")
def grade(run):
    """`known` are the labels that `prepare` would have found in the file."""

    def grade(
        grader, answer, reply, *, known=(), question="A question", cut_off=False, clients=None, **options
    ):
        task = Task("t", question, answer, {LABELS_KEY: known})
        return run(
            GraderConfig(grader=grader, **options).make_grader(clients or {}).grade(task, reply, cut_off)
        )

    return grade
