"""Starting points for a config: the packaged examples, and the JSON Schema that editors check them with."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from clawloop.config.llm import DEFAULT_MODEL, with_model_names
from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.files import check_replaceable, write_atomically
from clawloop.envs.protocol import EnvSpec
from clawloop.envs.registry import ENV_BUILDERS, find_builder, spec_of

if TYPE_CHECKING:
    from clawloop.envs.dataset.starter import DataToSurvey

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
DEMO = FOLDER / "math.yaml"
SCHEMA_FILE = "clawloop.schema.json"

_SCHEMA_SIGN = b'"title": "TrainConfig"'
_PLACEHOLDERS = {"integer": 1, "number": 1, "boolean": False, "array": [], "object": {}}
_TEMPLATE = """\
env_type: {env_type}
{env_config}
system_prompt: ""  # the agent's starting instructions
llm_clients:
  task: {{model: {model}}}  # reads OPENAI_API_KEY; it also reflects, unless you name a reflector
budget: {{max_calls: 5000}}  # never passed; learning ends sooner if more calls are unlikely to help
"""


def json_schema() -> dict[str, Any]:
    """Return `TrainConfig`'s schema, with `env_config` tied to the model of each registered environment."""
    models = {name: model for name, build in ENV_BUILDERS.items() if (model := spec_of(build).config_model)}
    every: list[type[BaseModel]] = [TrainConfig, *models.values()]
    references, shared = models_json_schema([(model, "validation") for model in every])
    schema: dict[str, Any] = shared["$defs"].pop(TrainConfig.__name__)
    schema["properties"]["env_type"]["examples"] = sorted(ENV_BUILDERS)
    schema["properties"]["$schema"] = {"type": "string"}
    schema["allOf"] = [
        {
            "if": {"properties": {"env_type": {"const": name}}, "required": ["env_type"]},
            "then": {
                "properties": {"env_config": {"anyOf": [references[model, "validation"], {"type": "null"}]}}
            },
        }
        for name, model in models.items()
    ]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, **shared}


def write_starter(env_type: str, target: Path, data: "DataToSurvey | None" = None) -> tuple[list[Path], str]:
    """Write a commented config, the data that it names and the schema. Never overwrites the user's files.

    Returns the files, and an account of how `data` is read.
    """
    spec = spec_of(find_builder(env_type))
    if target.suffix.lower() not in ("", ".yaml", ".yml") or target.is_dir():
        raise ConfigError(f"--output: {target} is no YAML file; give a name that ends in .yaml")
    packaged = {file.name: file for file in FOLDER.iterdir() if file.stem == env_type and file.is_file()}
    example = packaged.pop(f"{env_type}.yaml", None)
    if data:
        if env_type != "dataset":
            raise ConfigError(f"--from: is for `clawloop init dataset`, not {env_type}")
        from clawloop.envs.dataset.starter import starter_for  # slow, and `run` imports this module

        (text, preview), packaged = starter_for(data, target.parent), {}
    else:
        text = example.read_text(encoding="utf-8") if example else _generic_config(env_type, spec)
        preview = ""
    files = {target: f"# yaml-language-server: $schema={SCHEMA_FILE}\n{with_model_names(text)}".encode()}
    files |= {target.with_name(name): file.read_bytes() for name, file in packaged.items()}
    for path, content in files.items():
        if path.exists() and (path == target or path.is_dir() or path.read_bytes() != content):
            raise ConfigError(f"{path} exists; move it, or write elsewhere with --output")
    if not target.parent.is_dir():
        raise ConfigError(f"{target.parent}: no such folder; make it first")
    check_replaceable(schema := target.with_name(SCHEMA_FILE), _SCHEMA_SIGN)
    files[schema] = json.dumps(json_schema(), indent=2).encode()
    for path, content in files.items():
        write_atomically(path, [content], private=False)
    return list(files), preview


def _generic_config(env_type: str, spec: EnvSpec) -> str:
    schema = spec.config_model.model_json_schema(by_alias=True) if spec.config_model else {}
    required = schema.get("required", [])
    lines = ["env_config:" if required else "env_config: {}  # to set a key below, remove the {} and its #"]
    for name, field in schema.get("properties", {}).items():
        if name in required:
            setting = f"{name}: {json.dumps(_PLACEHOLDERS.get(field.get('type'), 'change-me'))}"
        else:
            setting = f"# {name}: {json.dumps(field.get('default'))}"
        help_text = " ".join(field.get("description", "").split())
        lines.append(f"  {setting}  # {help_text}".rstrip("# "))
    return _TEMPLATE.format(env_type=json.dumps(env_type), env_config="\n".join(lines), model=DEFAULT_MODEL)
