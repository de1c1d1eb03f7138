"""Labels pictures, as transformers' pipeline for image classification does. Its processors resize them, with pillow."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusewright.hub import sizes
from fusewright.hub.errors import RequestError
from fusewright.hub.extras import require
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks.labels import Labels, check_top_k, label_settings
from fusewright.hub.tasks.task import Options, Parts, Task
from fusewright.hub.tokenizer import PROCESSOR, processor_files
from fusewright.program.archive.container import first_line, parse_json
from fusewright.serving.program import Program, compile

_IMAGES_IN_A_CALL = 8
# Resizing the shorter side of a sliver would make the longer one huge.
_MOST_ASPECT_RATIO = 200
# Of the entries of a processor's config that say how large a picture is made.
_LONGEST_SIDE = 4096
_LEAST_CROP = 0.25
# Those that run no other program, as EPS does.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=pixel_values, return_dict=True).logits
        return logits


class ImageClassification(Task[Program]):
    """`labels` are all that it can give."""

    kind = "image-classification"
    compiled_class = Program

    def __init__(self, compiled: Program) -> None:
        super().__init__(compiled)
        self._processor = _processor_of(parse_json(self.files[PROCESSOR]))
        # A call shows that the program takes what the processor gives it.
        _, count = self._logits(_sample_images()[:1]).shape
        self._labels = Labels(self.settings, count)
        self.labels = self._labels.names

    @classmethod
    def load_eager(cls, source: Pretrained) -> Any:
        return source.model("AutoModelForImageClassification"), source.image_processor()

    @classmethod
    def compile_parts(cls, eager: Any, options: Options) -> Parts:
        model, processor = eager
        example = {"pixel_values": _pixels(processor, _sample_images())}
        program = compile(_Logits(model), (), example, sizes.dynamic_shapes(model, example), **options._asdict())
        return Parts(program, processor_files(processor), label_settings(model.config))

    @torch.no_grad()
    def compare(self, eager: Any) -> Iterator[tuple[Tensor, Tensor]]:
        model, processor = eager
        images = _sample_images()
        yield self._logits(images), model(**processor(images=images, return_tensors="pt")).logits

    def classify(self, images: Any, *, top_k: int | None = 5) -> list[Any]:
        """For each picture in a list, or for a single one, its labels with their scores, the highest first.

        A picture is an image of pillow's, the bytes of a file, or its path.
        """
        check_top_k(top_k)
        is_single = not isinstance(images, list | tuple)
        given = [images] if is_single else images
        labels = []
        for start in range(0, len(given), _IMAGES_IN_A_CALL):
            opened = [_opened(each) for each in given[start : start + _IMAGES_IN_A_CALL]]
            labels += self._labels.likeliest(self._logits(opened).numpy(), top_k)
        return labels[0] if is_single else labels

    def _logits(self, images: Sequence[Any]) -> Tensor:
        logits: Tensor = self.compiled(pixel_values=_pixels(self._processor, images))
        return logits


def _pixels(processor: Any, images: Sequence[Any]) -> Tensor:
    pixels: Tensor = processor(images=list(images), return_tensors="pt")["pixel_values"]
    return pixels.float().contiguous()


def _processor_of(config: Mapping[str, Any]) -> Any:
    """The config may be a stranger's. It chooses among transformers' own processors, and names nothing to import."""
    table = require("transformers.models.auto.image_processing_auto").IMAGE_PROCESSOR_MAPPING_NAMES
    # Some of those for other tasks open or fetch a file that their config names.
    classifiers = require("transformers.models.auto.modeling_auto").MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    known = {table.get(each, {}).get("pil") for each in classifiers}
    if (name := f"{config['image_processor_type']}Pil") not in known:
        raise ValueError(f"transformers has no {name} for classifiers")
    for key, value in config.items():
        sides = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if "size" in key and any(isinstance(each, int | float) and each > _LONGEST_SIDE for each in sides):
            raise ValueError(f"{key} is over {_LONGEST_SIDE}")
    if (config.get("crop_pct") or 1) < _LEAST_CROP:
        raise ValueError(f"crop_pct is under {_LEAST_CROP}")
    return getattr(require("transformers"), name).from_dict(dict(config))


def _opened(image: object) -> Any:
    """A picture as pipelines take it: upright, and in RGB."""
    pillow = require("PIL.Image")
    if isinstance(image, bytes | str | os.PathLike):
        with io.BytesIO(image) if isinstance(image, bytes) else open(image, "rb") as file:
            try:
                return _opened(pillow.open(file, formats=_FORMATS))
            except (OSError, pillow.DecompressionBombError) as error:
                raise RequestError(f"cannot read a picture ({first_line(error)})", "images") from error
    if not isinstance(image, pillow.Image):
        raise RequestError(f"a picture must be an image, bytes or a path, not {type(image).__name__}", "images")
    if not 0 < max(image.size) <= _MOST_ASPECT_RATIO * min(image.size):
        raise RequestError(f"a picture is empty, or over {_MOST_ASPECT_RATIO} times as long as it is wide", "images")
    return require("PIL.ImageOps").exif_transpose(image).convert("RGB")


def _sample_images() -> list[Any]:
    """Pictures of several shapes, with detail at every scale as a photograph has."""
    pillow = require("PIL.Image")
    random = np.random.default_rng(0)
    images = []
    for size in ((320, 240), (200, 300), (256, 256)):
        noises = (pillow.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (3, 8, 24, 96))
        layers = [np.asarray(each.resize(size)) for each in noises]
        images.append(pillow.fromarray(np.average(layers, axis=0, weights=(8, 4, 2, 1)).astype(np.uint8)))
    return images
