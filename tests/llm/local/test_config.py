from pathlib import Path

import pytest

from clawloop import load_config
from tests.commands import write_config


def load(**client):
    Path("project").mkdir(exist_ok=True)
    config = {"env_type": "math", "llm_clients": {"task": {"provider": "local", **client}}}
    return load_config(write_config(config, "project/config.json")).llm_clients["task"]


def test_a_model_folder_is_relative_to_the_config_file_and_a_hub_id_is_not():
    assert load(model="./tuned").model == str(Path("project/tuned").absolute())
    assert load(model="maker/tuned").model == "maker/tuned"


@pytest.mark.parametrize("body", [{"top_p": 0.9}, {"chat_template_kwargs": "fast"}])
def test_a_setting_that_a_local_model_would_ignore_is_refused(body):
    with pytest.raises(ValueError, match=f"extra_body.{next(iter(body))}: provider local takes only"):
        load(model="maker/tuned", extra_body=body)
