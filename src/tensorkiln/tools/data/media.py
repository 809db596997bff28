"""Pictures, sounds and raw bytes, as arrays for an input."""

from __future__ import annotations

import importlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.tools.data.conversion import EITHER_LAYOUT, FIRST
from tensorkiln.tools.data.ports import Port

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def picture(path: Path, port: Port) -> Array:
    """Pixels from 0 to 255, however many bits the file has."""
    conversion, operations = port.conversion, _library("PIL.ImageOps", path)
    if conversion.scale is None:
        raise InputError(
            f"{path} has pixels from 0 to 255, and nothing says how {port.name!r} takes them",
            "Add --scale 1/255 or --scale 1, with --mean and --std if the model was trained so.",
        )
    image = operations.exif_transpose(_opened_picture(path))
    channels, height, width = _picture_sizes(path, port, image)
    if image.mode.startswith("I"):
        image = _library("PIL.Image", path).fromarray(np.asarray(image, np.float32) / 257)
    else:
        image = image.convert(_MODES[channels])
    if (size := (width or image.width, height or image.height)) != image.size:
        if conversion.resize is None:
            raise InputError(
                f"{path} is {image.width} wide and {image.height} high, but the input "
                f"{port.name!r} takes {port.declared}",
                "Add --resize stretch, or --resize crop to keep its proportions.",
            )
        bilinear = _library("PIL.Image", path).Resampling.BILINEAR
        crops = conversion.resize == "crop"
        image = operations.fit(image, size, bilinear) if crops else image.resize(size, bilinear)
    pixels = np.atleast_3d(image)
    if pixels.shape[2] < channels:
        pixels = np.dstack([pixels] * 3 + [np.full_like(pixels, 255)] * (channels - 3))
    if conversion.bgr and channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    if channels > 1 or port.has_channels:
        pixels = np.moveaxis(pixels, 2, 0) if _layout(path, port) == FIRST else pixels
    else:
        pixels = pixels[..., 0]
    return pixels.ravel() if port.is_flat else pixels


def _opened_picture(path: Path) -> Any:
    images = _library("PIL.Image", path)
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            (image := images.open(file, formats=["PNG", "JPEG", "BMP", "WEBP"])).load()
        except images.UnidentifiedImageError:
            raise InputError(f"{path} is not a picture", "Remove it, or save it again.") from None
        except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
            raise InputError(f"{path} cannot be decoded: {error}") from None
    return image


def _picture_sizes(path: Path, port: Port, image: Any) -> tuple[int, int | None, int | None]:
    """The channels, height and width that the input takes. Open channels are the picture's own."""
    own = 1 if image.getbands()[0] in "1LI" else 3
    if port.is_flat or port.shape is None:
        return 1 if port.size == image.width * image.height else own, None, None
    if not port.has_channels:
        return 1, port.shape[-2], port.shape[-1]
    if (port.layout or _layout(path, port)) == FIRST:
        channels, height, width = port.shape[-3:]
    else:
        height, width, channels = port.shape[-3:]
    if (channels or own) not in _MODES:
        raise InputError(
            f"{path} is a picture, but the input {port.name!r} takes {port.declared}, "
            "not 1, 3 or 4 channels"
        )
    return channels or own, height, width


def _layout(path: Path, port: Port) -> str:
    if layout := port.conversion.layout or port.layout:
        return layout
    raise InputError(
        f"the input {port.name!r} takes {port.declared}, which does not show where the channels "
        f"of {path} go",
        f"Add {EITHER_LAYOUT}.",
    )


def sound(path: Path, port: Port) -> Array:
    """A stack of clips of the input's length, from -1 to 1 however many bits the file has."""
    files, rate = _library("soundfile", path), port.conversion.sample_rate
    with path.open("rb") as file:
        try:
            frames, stored_rate = files.read(file, dtype="float32", always_2d=True)
        except files.LibsndfileError as error:
            raise InputError(f"{path} cannot be decoded: {error.error_string}") from None
    if not len(frames):
        raise InputError(f"{path} holds no sound", "Remove it.")
    shape = list(port.shape or [None])
    time, channel = _sound_axes(path, port, shape, frames.shape[1])
    if rate is None or port.conversion.scale is None:
        raise InputError(
            f"{path} is sound from -1 to 1 at {stored_rate} Hz, and nothing says how "
            f"{port.name!r} takes it",
            f"Give the model's rate and scale: --sample-rate {rate or stored_rate} with --scale 1, "
            "or with --scale 32768 for the values of 16-bit integers.",
        )
    if channel is None and frames.shape[1] > 1:
        port.note(f"{port.name!r} takes one channel, so those of each sound are averaged")
        frames = frames.mean(1, keepdims=True)
    if rate != stored_rate:
        port.note(f"sounds at {stored_rate} Hz are resampled to {rate} Hz")
        peaks = frames.min(), frames.max()
        frames = _library("soxr", path).resample(frames, stored_rate, rate).clip(*peaks)
    length = shape[time] or len(frames)
    if len(frames) < length:
        port.note(f"sounds shorter than {length} samples are padded with silence")
        frames = np.pad(frames, [(0, length - len(frames)), (0, 0)])
    elif len(frames) > length:
        port.note(f"longer sounds are cut into clips of {length} samples, and any rest is left out")
    clips = frames[: len(frames) // length * length].reshape(-1, length, frames.shape[1])
    sizes = [{time: length, channel: frames.shape[1]}.get(axis, 1) for axis in range(len(shape))]
    clips = clips.mT if channel is not None and channel < time else clips
    is_batched = 0 not in (time, channel)
    return np.asarray(clips.reshape(-1, *sizes[is_batched:]))


def _sound_axes(
    path: Path, port: Port, shape: list[int | None], channels: int
) -> tuple[int, int | None]:
    """The input's axis of time, and that of channels if it takes several."""
    match [axis for axis, size in enumerate(shape) if size != 1]:
        case [time]:
            return time, None
        case [channel, time] if shape[channel] == channels:
            return time, channel
        case [time, channel] if shape[channel] == channels:
            return time, channel
    raise InputError(
        f"{path} is a waveform of {channels} channel{'s' * (channels > 1)}, but the input "
        f"{port.name!r} takes {port.declared}",
        "If that is features such as a spectrogram, compute them as in training, and save those. "
        "If one axis is a batch, make it 1 with --dim or --shape.",
    )


def raw(path: Path, port: Port) -> Array:
    """Flat rows of little-endian elements."""
    count = path.stat().st_size
    if port.conversion.raw_type is None:
        raise InputError(
            f"{path} is {count:,} raw bytes, and nothing says of which type",
            f"Add --raw-type {port.dtype}, if they have the input's.",
        )
    dtype = np.dtype(port.conversion.raw_type).newbyteorder("<")
    if not count or count % (step := dtype.itemsize * (port.size or 1)):
        raise InputError(
            f"{path} has {count:,} bytes, which are not whole samples of {dtype.name} for the "
            f"input {port.name!r}, {port.declared}",
            "Check --raw-type, and that the file has no header.",
        )
    return np.memmap(path, dtype, "r").reshape((count // step, -1) if port.size else -1)


def _library(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise InputError(
            f"reading {path} needs a package that does not load ({error})",
            "Install it with: pip install 'tensorkiln[data]'",
        ) from None
