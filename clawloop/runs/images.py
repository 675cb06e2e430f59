"""The images of tasks and episodes, each stored once as a file in the run directory."""

import base64
import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from clawloop.core.episode import Episode
from clawloop.core.files import make_private_folder, write_atomically, writing
from clawloop.core.messages import Message
from clawloop.core.task import Task

FOLDER = "images"

_INLINE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,")
_STORED = re.compile(rf"{FOLDER}/[0-9a-f]{{32}}\.(png|jpeg|gif|webp)")


def stored_url(url: str, run_dir: Path) -> str:
    """Write an inline image under `run_dir`, and return its relative path."""
    if not (inline := _INLINE.match(url)):
        return url
    try:
        data = base64.b64decode(url[inline.end() :], validate=True)
    except ValueError:
        return url
    name = f"{FOLDER}/{hashlib.blake2b(data, digest_size=16).hexdigest()}.{inline[1]}"
    if not (file := run_dir / name).exists():
        with writing(file.parent):
            make_private_folder(file.parent)
        write_atomically(file, [data])
    return name


def inline_url(url: str, run_dir: Path) -> str:
    """Return a stored image as a data URL. One that was deleted to save room keeps its path."""
    if not (stored := _STORED.fullmatch(url)) or not (file := run_dir / url).is_file():
        return url
    return f"data:image/{stored[1]};base64,{base64.b64encode(file.read_bytes()).decode()}"


def with_images_stored(messages: list[Message], run_dir: Path) -> list[Message]:
    return _with_urls(messages, partial(stored_url, run_dir=run_dir))


def with_images_inline(messages: list[Message], run_dir: Path) -> list[Message]:
    return _with_urls(messages, partial(inline_url, run_dir=run_dir))


def with_episode_images(episode: Episode, change: Callable[[str, Path], str], run_dir: Path) -> Episode:
    """Apply `stored_url` or `inline_url` to the images of its messages and turns, once for each."""
    changed = cache(lambda url: change(url, run_dir))
    turns = [
        replace(turn, images={n: changed(url) for n, url in turn.images.items()}) for turn in episode.turns
    ]
    return episode.model_copy(update={"messages": _with_urls(episode.messages, changed), "turns": turns})


def with_input_images(
    task: Task, change: Callable[[list[Message], Path], list[Message]], run_dir: Path
) -> Task:
    """Apply `with_images_stored` or `with_images_inline` to a task's input, if that is a chat."""
    is_chat = isinstance(task.input, list) and all(isinstance(message, dict) for message in task.input)
    return replace(task, input=change(task.input, run_dir)) if is_chat else task


def _with_urls(messages: list[Message], change: Callable[[str], str]) -> list[Message]:
    def changed(part: Any) -> Any:
        match part:
            case {"image_url": {"url": str(url)} as image}:
                return part | {"image_url": {**image, "url": change(url)}}
        return part

    return [
        message | {"content": list(map(changed, content))}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]
