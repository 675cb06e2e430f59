"""Embeddings as they are stored, read from a server's answer or computed by ONNX Runtime.

Exports carry this module, so it imports other packages only where they are used.
"""

import json
import os
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clawloop.core.digest import digest
from clawloop.core.messages import Json, shorten

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

Vector = str
"""An embedding's direction, as signed bytes in base64. Whole numbers compare alike on every machine."""

MAX_CHARS = 1_000
"""A longer text is embedded by its start and its end, which fit the smallest models."""
LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"
LOCAL_PACKAGES = ("onnxruntime", "tokenizers", "huggingface_hub")

_MODEL, _TOKENIZER, _POOLING = "onnx/model.onnx", "tokenizer.json", "1_Pooling/config.json"
_POOLED = "sentence_embedding"
_TRUNCATION = {"max_length": 512, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
_BATCH_TOKENS = 2048


def as_input(text: str) -> str:
    """Return the text that a model is given. Servers refuse an empty one, and tokenizers a broken one."""
    return shorten(text, MAX_CHARS).encode(errors="replace").decode().strip() or "."


def vector_key(model: str, extra_body: Json, text: str) -> str:
    """Return the key under which a text's vector is cached."""
    return digest(model, extra_body.get("dimensions"), as_input(text))


def packed(embeddings: "ArrayLike") -> list[Vector]:
    import numpy as np

    rows_ND = np.asarray(embeddings, np.float64)
    if rows_ND.ndim != 2 or not rows_ND.size or not np.isfinite(rows_ND).all():
        raise ValueError("embeddings must be lists of finite numbers, all of one length")
    rows_ND = 127 * rows_ND / np.abs(rows_ND).max(1, keepdims=True).clip(1e-30)
    return [b64encode(row.tobytes()).decode() for row in rows_ND.round().astype(np.int8)]


def unpacked(vectors: Sequence[Vector]) -> "NDArray[np.int8]":
    import numpy as np

    return np.frombuffer(b"".join(map(b64decode, vectors)), np.int8).reshape(len(vectors), -1)


def vectors_in(answer: Any, count: int) -> list[Vector]:
    """Return the vectors in an answer from /v1/embeddings, or raise `ValueError`."""
    try:
        items = sorted(answer["data"], key=lambda item: item.get("index") or 0)
        vectors = packed([item["embedding"] for item in items])
    except (LookupError, TypeError, AttributeError):
        vectors = []
    if len(vectors) != count:
        raise ValueError(f"the answer has {len(vectors)} embeddings for {count} texts")
    return vectors


class Encoder:
    """A sentence encoder from a folder, or from the Hugging Face Hub."""

    def __init__(self, model: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the import reports to Microsoft
        import onnxruntime
        from tokenizers import Tokenizer

        folder = _folder_of(model)
        settings = json.loads((folder / _TOKENIZER).read_bytes())
        settings |= {"padding": None, "truncation": settings.get("truncation") or _TRUNCATION}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # tokenizers 1 encodes only once compiled. Beside transformers, an install gets 0.x.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(folder / _MODEL, options, ["CPUExecutionProvider"])
        pooling = json.loads(file.read_bytes()) if (file := folder / _POOLING).is_file() else {}
        self._takes_first = bool(pooling.get("pooling_mode_cls_token"))

    def encode(self, texts: Sequence[str]) -> list[Vector]:
        """Return each text's vector. Texts of one length run together, so nothing is padded."""
        tokens = [self._tokenizer.encode(text).ids for text in texts]
        by_length, vectors = defaultdict(list), dict[int, Vector]()
        for position, ids in enumerate(tokens):
            by_length[len(ids)].append(position)
        for length, positions in by_length.items():
            for start in range(0, len(positions), size := max(1, _BATCH_TOKENS // length)):
                batch = positions[start : start + size]
                vectors.update(zip(batch, self._run([tokens[n] for n in batch]), strict=True))
        return [vectors[n] for n in range(len(texts))]

    def _run(self, tokens: list[list[int]]) -> list[Vector]:
        import numpy as np

        ids_BT = np.array(tokens, np.int64)
        inputs = {"input_ids": ids_BT, "attention_mask": 0 * ids_BT + 1, "token_type_ids": 0 * ids_BT}
        taken = {each.name: inputs[each.name] for each in self._session.get_inputs()}
        has_pooled = any(each.name == _POOLED for each in self._session.get_outputs())
        output = self._session.run([_POOLED] if has_pooled else None, taken)[0]
        return packed(output if output.ndim == 2 else output[:, 0] if self._takes_first else output.mean(1))


encoder_of = cache(Encoder)


def _folder_of(model: str) -> Path:
    """Return the folder with the model's files. Only a model that is not on this machine is downloaded."""
    folder = Path(model)
    if not (folder.is_absolute() or folder.is_dir()):
        from huggingface_hub import snapshot_download, try_to_load_from_cache

        cached = [try_to_load_from_cache(model, name) for name in (_TOKENIZER, _MODEL)]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        folder = Path(snapshot_download(model, allow_patterns=[f"{_MODEL}*", _TOKENIZER, _POOLING]))
    if missing := [name for name in (_MODEL, _TOKENIZER) if not (folder / name).is_file()]:
        raise ValueError(f"it has no {missing[0]}")
    return folder
