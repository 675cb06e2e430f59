"""The queue itself, on real SQLite and PostgreSQL, with made-up scores."""

import itertools
import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from statistics import median

import optuna
import pytest
import sqlalchemy

from clawloop.core.episode import Usage
from clawloop.core.errors import ConfigError
from clawloop.sweep import study as study_module
from clawloop.sweep.database import Database, DatabaseUnavailable
from clawloop.sweep.definition import read_definition
from clawloop.sweep.records import RunScore, Trial
from clawloop.sweep.study import Lease, LeaseLost, Study, next_point, should_prune
from tests.commands import write_config

HOME = Path("home")
TEMPERATURE = "llm_clients.task.temperature"


def define(name="s", **sweep):
    sweep = {"space": {"n_iterations": [1]}} | sweep
    config = {"env_type": "math", "llm_clients": {"task": {"model": "m"}}, "sweep": sweep}
    return read_definition(Path(write_config(config)), name=name)


def scored(trial, *finals, state="completed"):
    rest = {"baseline": 0, "gain": None, "n": 1, "errors": 0, "usage": Usage(), "run_dir": None}
    trial.runs = [RunScore(environment="math", seed=n, final=f, **rest) for n, f in enumerate(finals)]
    trial.state = state
    return trial


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue("postgres").url if request.param == "postgres" else "sqlite:///s.db"


@pytest.fixture
def open_study(url):
    """Each call is another worker's view of one study."""
    name, databases = secrets.token_hex(4), []

    def open_study(definition=None, retry_failed=False):
        databases.append(database := Database(url, create=definition is not None))
        study = Study(database, name)
        study.create(definition, resume=True, retry_failed=retry_failed) if definition else study.join()
        return study

    yield open_study
    for database in databases:
        database.close()


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(study_module, "time", clock := Clock())
    return clock


def test_racing_workers_run_each_point_once_and_keep_the_limit(open_study):
    definition = define(space={"n_iterations": {"low": 1, "high": 14}}, sampler="random", max_trials=12)

    def work(_):
        study, taken = open_study(definition), []  # all four create the tables, too
        while isinstance(lease := study.claim(HOME), Lease):
            taken.append(lease.trial.params["n_iterations"])
            scored(lease.trial, 0.5)
            study.save(lease)
            study.save(lease)
        return taken

    with ThreadPoolExecutor(4) as pool:
        taken = [point for some in pool.map(work, range(4)) for point in some]
    assert len(taken) == len(set(taken)) == 12


def test_a_silent_trial_is_retried_a_bounded_number_of_times(open_study, clock):
    study = open_study(definition := define(max_retries=1))
    first = study.claim(HOME)
    scored(first.trial, 0.25, state="running")
    study.save(first)
    for _ in range(3):
        study.beat(first)
        clock.now += 61
        assert study.claim(HOME) == "wait"
    clock.now += 61
    second = study.claim(HOME)
    assert (second.trial.attempt, second.trial.runs) == (2, first.trial.runs)
    assert second.trial.folders == ["home/trial-0", "home/trial-0.2"]

    scored(first.trial, 1.0)
    for late in (study.beat, study.save):
        with pytest.raises(LeaseLost):
            late(first)
    assert study.claim(HOME) == "wait"
    clock.now += 61
    assert study.claim(HOME) == "done"
    (trial,) = study.state().trials
    assert (trial.state, trial.lapses) == ("failed", 2)
    assert open_study(definition, retry_failed=True).claim(HOME).trial.attempt == 3


def test_a_file_may_be_fixed_while_every_trial_has_failed(open_study):
    def resume(digest):
        return open_study(define().model_copy(update={"inputs": {"key math 0": digest}}), retry_failed=True)

    lease = (study := resume("broken")).claim(HOME)
    scored(lease.trial, state="failed")
    study.save(lease)
    resume("mended")
    with pytest.raises(ConfigError, match="key: the study's trials ran with other contents"):
        resume("edited")


def test_an_outage_costs_no_lease(postgres, clock):
    with closing(Database(postgres.url, create=True)) as database:
        study = Study(database, "outage")
        study.create(define(), resume=False, retry_failed=False)
        lease = study.claim(HOME)
        assert study.claim(HOME) == "wait"
        postgres.crash()
        for _ in range(2):  # a broken connection, and then a refused one
            with pytest.raises(DatabaseUnavailable) as away:
                study.claim(HOME)
            assert postgres.password not in str(away.value)
        clock.now += 3600
        postgres.start()
        assert study.claim(HOME) == "wait"
        study.beat(lease)


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_connection_lost_at_any_statement_is_an_outage(open_study):
    study, countdown = open_study(define(space={"n_iterations": [1, 2]})), 0
    study.claim(HOME)

    @sqlalchemy.event.listens_for(study.database._engine, "before_cursor_execute", retval=True)
    def hang_up(connection, cursor, statement, parameters, *_):
        nonlocal countdown
        if countdown := countdown - 1:
            return statement, parameters
        return "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(5)", {}

    for statement in itertools.count(1):
        countdown = statement
        with suppress(DatabaseUnavailable):
            lease = study.claim(HOME)
            break
    assert 0 < countdown < statement
    assert (lease.trial.number, lease.trial.attempt) == (1, 1)


def test_a_claim_that_is_cut_short_leaves_nothing(open_study, monkeypatch):
    study = open_study(define())
    with monkeypatch.context() as patch:
        patch.setattr(study_module, "Lease", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            study.claim(HOME)
    assert study.claim(HOME).trial.attempt == 1


def test_the_worker_with_the_winners_runs_has_the_first_go_at_its_test(open_study, clock):
    study = open_study(define())
    lease = study.claim(HOME)
    scored(lease.trial, 0.5)
    study.save(lease)
    assert study.claim(HOME) == "wait"
    clock.now += 61
    assert study.claim(HOME).trial.folders == ["home/trial-0", "home/winner-0"]


def test_optuna_reads_the_study_and_a_newer_format_is_refused():
    with closing(Database("sqlite:///s.db", create=True)) as database:
        study = Study(database, "s")
        study.create(define(), resume=False, retry_failed=False)
        lease = study.claim(HOME)
        scored(lease.trial, 0.25, 0.75)
        study.save(lease)
        plain = optuna.load_study(study_name="s", storage="sqlite:///s.db")
        assert (plain.best_value, plain.best_params) == (0.5, {"n_iterations": "1"})

        with pytest.raises(ConfigError, match="no study 'ss'; did you mean 's'"):
            Study(database, "ss").join()
        plain.set_user_attr("clawloop", {"format": 2})
        with pytest.raises(ConfigError, match="format 2 by a newer clawloop"):
            study.join()


def test_a_study_can_be_joined_at_the_url_that_it_shows():
    (folder := Path("100% {odd} é").absolute()).mkdir()
    with closing(Database(folder / "s.db", create=True)) as made, closing(Database(str(made))) as joined:
        Study(made, "s").create(define(), resume=False, retry_failed=False)
        Study(joined, "s").join()
    assert sorted(path.name for path in Path().rglob("*.db")) == ["s.db"]


def test_bad_storage_is_explained_without_its_password(postgres):
    Path("text.db").write_text("This is no database. " * 10)
    for url, problem in [
        (postgres.url.replace(postgres.password, "pw-wrong"), "password authentication failed"),
        (postgres.url + "x", "does not exist"),
        ("mysql://me:pw-wrong@127.0.0.1/x", "must be like"),
        ("postgresql://me:x@pw-wrong@127.0.0.1/x", "must be like"),
        ("study.db", "must be like"),
        ("sqlite://runs/study.db", "must be like"),
        ("sqlite:///~nobody9/study.db", "no such file"),
        ("sqlite:///absent.db", "no such file"),
        ("sqlite:///text.db", "not a database"),
    ]:
        with pytest.raises(ConfigError, match=problem) as error, closing(Database(url)) as database:
            Study(database, "s").join()
        assert "pw-" not in str(error.value)
    assert not Path("absent.db").exists()


def search(definition, objective):
    trials = []
    while (number := len(trials)) < definition.settings.trials:
        params = next_point(definition, trials)
        trials.append(scored(Trial(number=number, params=params), objective(params)))
    return [trial.params for trial in trials]


def test_tpe_comes_closer_to_the_best_than_chance():
    def distance(params):
        return abs(math.log(params[TEMPERATURE]))

    def late_distance(sampler):
        space = {TEMPERATURE: {"low": 0.001, "high": 10, "log": True}}
        points = search(define(space=space, sampler=sampler, max_trials=30), lambda p: -distance(p))
        return median(map(distance, points[10:]))

    assert late_distance("tpe") < 0.7 * late_distance("random")


def test_a_small_space_is_used_up_without_repeats():
    space = {TEMPERATURE: {"low": 0, "high": 0.35, "step": 0.1}, "llm_clients.task.max_tokens": [None, 1, 2]}
    points = search(define(space=space, sampler="tpe", max_trials=50), lambda p: p[TEMPERATURE])
    assert len(points) == len({tuple(point.values()) for point in points}) == 12
    assert {point[TEMPERATURE] for point in points} == {0, 0.1, 0.2, 0.3}


def test_a_trial_is_pruned_against_the_others_at_the_same_stage():
    def trial(*finals, state="running"):
        return scored(Trial(number=0, params={"n_iterations": 1}), *finals, state=state)

    definition, done = define(), [trial(0.9, 0.1, 0.2, state="completed")] * 4
    assert should_prune(definition, trial(0.8), done)
    assert should_prune(definition, trial(0.9, 0.0), done)
    assert not should_prune(definition, trial(0.9, 0.1), done)
    assert not should_prune(definition, trial(0.0), done[:3])
