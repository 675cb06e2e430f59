"""Writes and removes checkpoints: PEFT folders with the optimiser's state, written atomically."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from clawloop.core.files import make_private_folder, write_atomically, writing

OPTIMISER_FILE = "optimiser.safetensors"
REPORT_FILE = "step.json"


def write_checkpoint(folder: Path, files: Mapping[str, bytes]) -> None:
    draft = folder.with_name(f".{folder.name}.tmp")
    with writing(folder):
        try:
            make_private_folder(draft)
            for name, content in files.items():
                write_atomically(draft / name, [content])
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def retire(folder: Path, *, keep_adapter: bool) -> None:
    """Free the disk of a checkpoint that training will not go on from."""
    with writing(folder):
        if keep_adapter:
            (folder / OPTIMISER_FILE).unlink(missing_ok=True)
        else:
            shutil.rmtree(folder, ignore_errors=True)
