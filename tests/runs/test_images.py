import base64
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from clawloop.core.episode import Episode
from clawloop.runs.episodes import EpisodeLog, episode_key
from clawloop.runs.journal import Journal

PICTURE = bytes(range(256)) * 40
INLINE = f"data:image/jpeg;base64,{base64.b64encode(PICTURE).decode()}"


def episode(task_id, url):
    parts = [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
    ]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "A ramp."}]
    return Episode(task_id=task_id, split="train", policy="p", playbook="b", reward=1, messages=messages)


def store(*episodes):
    Path("run").mkdir()
    with closing(Journal(Path("run/episodes.jsonl"))) as journal:
        for each in episodes:
            EpisodeLog(journal).add(each)


def read(task_id, folder="run"):
    with closing(Journal(Path(folder, "episodes.jsonl"))) as journal:
        return EpisodeLog(journal)[episode_key("p", task_id, 0, 0)]


def test_an_image_is_stored_once_and_is_whole_again_after_a_move():
    store(first := episode("a", INLINE), episode("b", INLINE))
    assert [(file.suffix, file.read_bytes()) for file in Path("run/images").iterdir()] == [(".jpeg", PICTURE)]
    assert Path("run/episodes.jsonl").stat().st_size < 2000
    Path("run").rename("moved")
    assert read("a", "moved") == first == episode("a", INLINE)


def test_a_run_whose_images_were_deleted_can_still_be_read():
    store(episode("a", INLINE))
    shutil.rmtree("run/images")
    assert read("a").messages[0]["content"][1]["image_url"]["url"].startswith("images/")


@pytest.mark.parametrize(
    "url", ["https://example.com/a.png", "data:image/png;base64,%", "images/../episodes.jsonl"]
)
def test_any_other_url_is_left_as_it_is(url):
    store(episode("a", url))
    assert read("a") == episode("a", url)
    assert not Path("run/images").exists()
