"""The frozen vision tower. Each distinct image is encoded once, for sampling and training alike.

In a list of token ids, every token of an image is that image's own negative number. So whatever shares
equal prefixes also tells two images apart, without knowing of them.
"""

import base64
import inspect
import io
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clawloop.core.digest import seed_from
from clawloop.core.errors import EpisodeError, describe
from clawloop.core.messages import shorten
from clawloop.llm.local.attention import Indices, Span

MAX_PIXELS = 2**26
MAX_CACHE_BYTES = 2**31
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


@dataclass(frozen=True)
class EncodedImage:
    text: str
    """The text that replaces the image's placeholder in the prompt."""
    features_DNE: Tensor
    """The embedding of each of its tokens, then what Qwen3-VL adds after each of the first layers."""
    shapes: dict[str, Tensor]
    """The model inputs that give the image's size, like `image_grid_thw`."""
    output: Any
    """The features as the model's own forward pass takes them."""


@dataclass(frozen=True)
class PromptImages:
    """What the fast path needs of a prompt that has images."""

    places: Indices
    features_DNE: Tensor
    positions_3T: Indices | None
    """Each token's time, row and column for Qwen-VL; None for other models."""

    def positions(self, places: Indices) -> Indices:
        if self.positions_3T is None:
            return places
        last = self.positions_3T.shape[1] - 1
        within = self.positions_3T[:, places.clip(max=last)]
        return np.where(places <= last, within, self.positions_3T.max() + places - last)

    def features(self, places: Indices) -> Tensor:
        start, stop = np.searchsorted(self.places, [places[0], places[-1] + 1])
        return self.features_DNE[:, start:stop]


def decoder_inputs(
    spans: Sequence[Span], images: Sequence[PromptImages | None], device: torch.device
) -> tuple[Indices, Tensor | None]:
    """Return the positions of these spans' new tokens, and the features of the image tokens among them."""
    pairs = [(span.positions, seen) for span, seen in zip(spans, images, strict=True)]
    positions = [seen.positions(places) if seen else places for places, seen in pairs]
    if any(part.ndim == 2 for part in positions):
        positions = [np.broadcast_to(part, (3, part.shape[-1])) for part in positions]
    features = [part for places, seen in pairs if seen and (part := seen.features(places)).numel()]
    return np.concatenate(positions, -1), torch.cat(features, 1).to(device) if features else None


class Vision:
    def __init__(self, network: Any, processor: Any, settings: dict[str, Any]) -> None:
        self.placeholder: str = processor.image_token
        self.token_id: int = network.config.image_token_id
        self._network, self._processor, self._settings = network, processor, settings
        self._tokens = {self.placeholder, processor.tokenizer.convert_ids_to_tokens(self.token_id)}
        self._cache: OrderedDict[int, EncodedImage] = OrderedDict()
        self._cached_bytes = 0

    def without_placeholders(self, text: str) -> str:
        """Return `text` with any image placeholder broken up, so that it is read as plain text."""
        for token in self._tokens:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def tokenize(
        self, text: str, urls: list[str], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], dict[int, str]]:
        """Return the ids of a text that has a placeholder for each URL, and the URL of each negative id."""
        numbers = [-1 - seed_from(url) % 2**52 for url in urls]  # JSON readers keep 53 bits
        images = [self._image(number, url) for number, url in zip(numbers, urls, strict=True)]
        first, *rest = text.split(self.placeholder)
        ids = np.array(encode(first + "".join(i.text + after for i, after in zip(images, rest, strict=True))))
        ids[ids == self.token_id] = np.repeat(numbers, [image.features_DNE.shape[1] for image in images])
        return ids.tolist(), dict(zip(numbers, urls, strict=True))

    def of_prompt(self, ids: list[int], urls: Mapping[int, str]) -> PromptImages:
        ids_T, images = torch.tensor(ids), self._in_order(ids, urls)
        positions = None
        if rope_index := getattr(self._network.base_model, "get_rope_index", None):
            real_1T, types_1T = ids_T.where(ids_T >= 0, self.token_id)[None], (ids_T < 0).int()[None]
            positions = rope_index(real_1T, mm_token_type_ids=types_1T, **_shapes(images))[0][:, 0].numpy()
        features = torch.cat([image.features_DNE for image in images], 1)
        return PromptImages(np.flatnonzero(ids_T.numpy() < 0), features, positions)

    def forward_inputs(self, ids_BT: Tensor, urls: Mapping[int, str]) -> dict[str, Any]:
        """Return `input_ids` and the image inputs for transformers' forward pass, on the plain path."""
        images, device = self._in_order(ids_BT.flatten().tolist(), urls), ids_BT.device
        output = {
            key: _joined([image.output[key] for image in images], key, device) for key in images[0].output
        }
        inputs = _shapes(images) | dict.fromkeys(_TOKEN_TYPES, (ids_BT < 0).long())
        takes = inspect.signature(self._network.forward).parameters
        return {key: value.to(device) for key, value in inputs.items() if key in takes} | {
            "input_ids": ids_BT.where(ids_BT >= 0, self.token_id),
            "mm_encoder_outputs": {"image": type(images[0].output)(**output)},
        }

    def _in_order(self, ids: list[int], urls: Mapping[int, str]) -> list[EncodedImage]:
        numbers, images, start = [token for token in ids if token < 0], [], 0
        while start < len(numbers):
            images.append(self._image(numbers[start], urls[numbers[start]]))
            start += images[-1].features_DNE.shape[1]
        return images

    def _image(self, number: int, url: str) -> EncodedImage:
        if number not in self._cache:
            self._cache[number] = self._encode(url)
            self._cached_bytes += 2 * self._cache[number].features_DNE.nbytes  # `output` has them too
        self._cache.move_to_end(number)
        while self._cached_bytes > MAX_CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= 2 * self._cache.popitem(last=False)[1].features_DNE.nbytes
        return self._cache[number]

    @torch.no_grad()
    def _encode(self, url: str) -> EncodedImage:
        picture, tower = _open(url), self._network.base_model.get_image_features
        try:
            inputs = self._processor(
                [[picture]],
                [self.placeholder],
                add_special_tokens=False,
                return_tensors="pt",
                **self._settings,
            )
        except (ValueError, TypeError) as error:
            raise EpisodeError(f"the model's processor refuses an image: {describe(error)}") from error
        taken = {key: inputs[key] for key in inspect.signature(tower).parameters if key in inputs}
        output = tower(
            **{key: value.to(self._network.device) for key, value in taken.items()}, return_dict=True
        )
        kept = {
            key: _joined([output[key]], key, torch.device("cpu"))
            for key in ("pooler_output", "deepstack_features")
            if key in output
        }
        layers = [kept["pooler_output"], *kept.get("deepstack_features", ())]
        return EncodedImage(
            self._processor.tokenizer.decode(inputs["input_ids"][0]),
            torch.stack([torch.cat([part.flatten(0, -2) for part in layer]) for layer in layers]),
            {key: value for key, value in taken.items() if key in ("image_grid_thw", "image_sizes")},
            type(output)(**kept),
        )


def _shapes(images: list[EncodedImage]) -> dict[str, Tensor]:
    return {key: torch.cat([image.shapes[key] for image in images]) for key in images[0].shapes}


def _joined(values: list[Any], key: str, device: torch.device) -> Any:
    """Concatenate one field of several tower outputs: a batch, a list by image, or such lists by layer."""
    if key == "deepstack_features":
        return [_joined(list(layer), "", device) for layer in zip(*values, strict=True)]
    if isinstance(values[0], Tensor):
        return torch.cat(values).to(device)
    return [part.to(device) for value in values for part in value]


def _open(url: str) -> Any:
    from PIL import Image, ImageOps, UnidentifiedImageError

    header, inline, encoded = url.partition(";base64,")
    if not (inline and header.startswith("data:")):
        raise EpisodeError(
            f"a local model fetches no image, and was sent {shorten(url.partition('?')[0], 80)}; "
            "send the image itself, as a base64 data URL"
        )
    try:
        picture = Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG", "JPEG", "GIF", "WEBP"])
        if picture.width * picture.height > MAX_PIXELS:
            raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
        upright = ImageOps.exif_transpose(picture).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is no PNG, JPEG, GIF or WebP" if isinstance(error, UnidentifiedImageError) else error
        raise EpisodeError(f"an image cannot be read: {cause}") from error
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
