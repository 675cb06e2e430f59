"""Mode weight on the two text environments, with a tiny model whose every token is a whole move."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from clawloop import TrainConfig, train
from tests import tiny_models
from tests.envs.remote.sleuth_server import Sleuth

TASKS = 40


class AllAbsolute(Sleuth):
    def score(self, name, code):
        return float(code == "f = abs")


@pytest.fixture
def learn(monkeypatch):
    def run(env_type, env_config, moves):
        vocabulary = {word: n for n, word in enumerate(["?", "<|im_end|>", *moves])}
        words = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
        words.pre_tokenizer = pre_tokenizers.Split("\n", "removed")
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=words,
            eos_token="<|im_end|>",
            pad_token="?",
            chat_template=tiny_models.CHAT_TEMPLATE,
        )
        monkeypatch.setattr(tiny_models, "build_tokenizer", lambda template: tokenizer)
        model = {
            "provider": "local",
            "model": tiny_models.build_tiny_model("model"),
            "max_tokens": 1,
            "device": "cpu",
        }
        config = TrainConfig(
            mode="weight",
            env_type=env_type,
            env_config=env_config,
            llm_clients={"task": model},
            n_iterations=4,
            episodes_per_iter=32,
            splits={"val": 16, "test": 16},
            weights={"learning_rate": 0.02},
        )
        result = train(config)
        assert (result.status, result.episodes.errors) == ("completed", 0), result.message
        assert result.weights
        assert result.gain.low > 0

    return run


def test_opensleuth(learn, serve):
    moves = [f"```python\nf = {name}\n```" for name in ("abs", "int", "str", "len")]
    learn("opensleuth", {"base_url": serve(AllAbsolute(TASKS)).url, "max_steps": 2}, moves)


def test_openenv(learn, openenv_url):
    tasks = [{"seed": n, "start": 3 + n} for n in range(TASKS)]
    moves = [f'{{"by": {distance}}}' for distance in (7, 1, 2, 3)]
    learn("openenv", {"base_url": f"{openenv_url}/walk", "tasks": tasks, "max_steps": 2}, moves)
