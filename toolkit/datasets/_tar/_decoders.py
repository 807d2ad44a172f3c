"""From a member's bytes to its value, by the last part of its suffix. Nothing here runs code."""

import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from toolkit._extras import require
from toolkit.datasets._base._spec import Array
from toolkit.datasets._bytes._npy import read_npy_header


class Form(NamedTuple):
    """What a member's header says of its array.

    Attributes:
        variant: An image's mode, or a recording's sample rate.
    """

    dtype: str
    shape: tuple[int, ...]
    variant: str = ""


class Decoder(NamedTuple):
    """How to read one kind of member. Either function raises a `ValueError` on bad content.

    Attributes:
        decode: Takes the content, and the variant that all members of the key are to have.
        probe: Reads only the header. None where the value is not an array.
        has_time: Whether axis 0 of the array is time.
    """

    decode: Callable[[bytes, str], Any]
    probe: Callable[[bytes], Form] | None = None
    has_time: bool = True


def decoder_of(suffix: str) -> Decoder:
    return _DECODERS.get(suffix.rpartition(".")[2], BYTES)


def _probe_npy(content: bytes) -> Form:
    header = read_npy_header(content, len(content))
    return Form(header.dtype.newbyteorder("=").str, header.shape)


def _decode_npy(content: bytes, variant: str) -> Array:
    shape, is_fortran, dtype, start = read_npy_header(content, len(content))
    array = np.ndarray(shape, dtype, content, start, order="F" if is_fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C")


def _keep_bytes(content: bytes, variant: str) -> bytes:
    return content


def _decode_json(content: bytes, variant: str) -> Any:
    return json.loads(content)


def _probe_class(content: bytes) -> Form:
    return Form(np.dtype(np.int64).str, ())


def _decode_class(content: bytes, variant: str) -> Array:
    return np.array(int(content.decode("utf-8-sig")), np.int64)


def _decode_text(content: bytes, variant: str) -> str:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()


def _with_image(content: bytes, use: Callable[[Any], Any]) -> Any:
    pillow = require("PIL.Image", purpose="Decoding an image")
    try:
        # Left to itself, Pillow would also try formats whose readers start other programs.
        with pillow.open(io.BytesIO(content), formats=_IMAGE_FORMATS) as image:
            return use(image)
    except pillow.UnidentifiedImageError:
        raise ValueError("it is no image of a known format") from None
    except (OSError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
        raise ValueError(str(error)) from None


def _probe_image(content: bytes) -> Form:
    def form(image: Any) -> Form:
        # A PNG's palette indices are often labels. Elsewhere they only stand for colours.
        keeps_mode = image.mode in _PLAIN_MODES or (image.mode, image.format) == ("P", "PNG")
        mode = image.mode if keeps_mode else "RGB"
        layout = require("PIL.ImageMode", purpose="Decoding an image").getmode(mode)
        channels = (len(layout.bands),) if len(layout.bands) > 1 else ()
        dtype = np.dtype(layout.typestr).newbyteorder("=").str
        return Form(dtype, (image.height, image.width, *channels), mode)

    found: Form = _with_image(content, form)
    return found


def _decode_image(content: bytes, mode: str) -> Array:
    def pixels(image: Any) -> Array:
        return np.array(image if image.mode == mode else image.convert(mode))

    array: Array = _with_image(content, pixels)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _with_audio(content: bytes, use: Callable[[Any], Any]) -> Any:
    soundfile = require("soundfile", purpose="Decoding audio")
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            return use(sound)
    except soundfile.SoundFileError as error:
        raise ValueError(getattr(error, "error_string", None) or str(error)) from None


def _probe_audio(content: bytes) -> Form:
    def form(sound: Any) -> Form:
        # The header of an MP3 gives only an estimate.
        frames = len(_samples(sound)) if sound.format == "MP3" else sound.frames
        channels = (sound.channels,) if sound.channels > 1 else ()
        return Form(np.dtype(np.float32).str, (frames, *channels), f"{sound.samplerate} Hz")

    found: Form = _with_audio(content, form)
    return found


def _decode_audio(content: bytes, variant: str) -> Array:
    samples: Array = _with_audio(content, _samples)
    return samples


def _samples(sound: Any) -> Array:
    """Read block by block, since a damaged header may promise more than memory holds."""
    blocks = [sound.read(_AUDIO_BLOCK, "float32")]
    while len(blocks[-1]) == _AUDIO_BLOCK:
        blocks.append(sound.read(_AUDIO_BLOCK, "float32"))
    return np.concatenate(blocks)


_AUDIO_BLOCK = 1 << 20
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16B", "I;16L")

BYTES = Decoder(_keep_bytes)
IMAGE = Decoder(_decode_image, _probe_image, has_time=False)
_AUDIO = Decoder(_decode_audio, _probe_audio)
_DECODERS = {
    "npy": Decoder(_decode_npy, _probe_npy),
    "cls": Decoder(_decode_class, _probe_class),
    "json": Decoder(_decode_json),
    **dict.fromkeys(["txt", "text", "transcript"], Decoder(_decode_text)),
    **dict.fromkeys(["jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff"], IMAGE),
    **dict.fromkeys(["ppm", "pgm", "pbm"], IMAGE),
    **dict.fromkeys(["wav", "flac", "ogg", "opus", "mp3"], _AUDIO),
}
