"""Decoding arrays, pictures and sound. Nothing in their bytes is ever run.

A bad array or picture is a `ValueError`, and bad sound a `DataError`.
"""

import contextlib
import functools
import importlib.util
import io
import math
import re
import struct
import tokenize
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy

from toolkit._extras import lazily
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array

PICTURES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm")
SOUNDS = ("wav", "flac", "ogg", "opus", "mp3")
# What decoding raises on bad content.
DAMAGE = (DataError, ValueError, OverflowError, RecursionError)

pillow = lazily("PIL.Image", purpose="Decoding an image")
soundfile = lazily("soundfile", purpose="Reading audio")
soxr = lazily("soxr", purpose="Resampling")

NPY_MAGIC = npy.MAGIC_PREFIX


class NpyHeader(NamedTuple):
    """`start` is the byte of the first value."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    start: int


def read_npy_header(head: bytes, size: int) -> NpyHeader:
    """Raises a `ValueError` unless the array is no pickle, and fills the file's `size` exactly."""
    header = _parse(head[: head.find(b"\n", 10, npy.MAGIC_LEN + 10_000) + 1] or head[:12])
    if header.dtype.hasobject:
        raise ValueError("it holds a pickle, which is never loaded")
    expected = header.start + math.prod(header.shape) * header.dtype.itemsize
    if min(header.shape, default=0) < 0 or expected != size:
        raise ValueError(
            f"{header.dtype} of shape {header.shape} takes {expected} bytes, but there are {size}, "
            "so it is truncated or damaged"
        )
    return header


@functools.lru_cache(4096)  # Parsing takes longer than copying a sample, and shapes repeat.
def _parse(line: bytes) -> NpyHeader:
    file = io.BytesIO(line)
    is_short = npy.read_magic(file) == (1, 0)
    read_header: Any = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read_header(file)
    except (SyntaxError, TypeError, tokenize.TokenError, RecursionError):
        raise ValueError("its header is damaged") from None
    return NpyHeader(shape, is_fortran, dtype, file.tell())


# Left to itself, Pillow would also try formats whose readers start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16B", "I;16L")
_METADATA = frozenset({"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"})
_ORIENTATION = 0x0112
# For the EXIF orientations from 2 on, the member of Pillow's `Transpose` that undoes each.
_TURN_NAMES = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_TURNS = dict(enumerate(_TURN_NAMES.split(), 2))
_FIRST_SIDEWAYS = 5


class Picture(NamedTuple):
    """What a picture's header says.

    Attributes:
        mode: Pillow's, or "RGB" for one such as CMYK. "P" only for a PNG, as masks are stored.
        palette: The colours of the mode "P".
    """

    mode: str
    height: int
    width: int
    palette: bytes = b""


def describe_picture(content: bytes, *, turn: bool = True) -> Picture:
    with _opened(content) as image:
        width, height = image.size
        if turn and _orientation(image) >= _FIRST_SIDEWAYS:
            width, height = height, width
        if (image.mode, image.format) == ("P", "PNG") and image.palette:
            return Picture("P", height, width, bytes(image.palette.palette))
        return Picture(_plain_mode(image), height, width)


def pixels(content: bytes, mode: str | None = None, *, turn: bool = True) -> Array:
    """Return `(height, width[, channels])` in `mode`, or else in the picture's own plain one."""
    with _opened(content) as stored:
        mode = mode or _plain_mode(stored)
        image = upright(stored) if turn else stored
        if image.mode == "P" and mode != "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # Pillow warns if that step is left out.
        array = np.array(image if image.mode == mode else image.convert(mode))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def deep_peak(content: bytes) -> int | None:
    """Return the highest value of a picture that is stored in 16 bits; for any other, None."""
    with _opened(content) as image:
        if not _is_deep(image):
            return None
        if image.mode.startswith("I"):
            return int(np.asarray(image).max())
        return int(np.asarray(image.convert("RGB")).max()) << 8 | 0xFF


def _is_deep(image: Any) -> bool:
    """Of colours in 16 bits, Pillow keeps the upper 8, and only its decoder's mode tells."""
    is_colour = image.format in ("PNG", "TIFF") and ";16" in str(image.tile)
    return bool(image.mode.startswith("I") or is_colour)


def rgb_pixels(content: bytes, size: int | None, bits: Callable[[], int]) -> Array:
    """Return a picture as a viewer shows it on white; with `size`, its middle square at that size.

    The result is read-only. For a picture of 16 bits, `bits` is asked how many are in use.
    """
    with _opened(content) as image:
        turn, depth = _TURNS.get(_orientation(image)), bits() if _is_deep(image) else None
        if image.format == "TIFF":
            image.load()  # Pillow turns it then.
        # A JPEG is decoded many times faster at a fraction of its size. Twice the target is enough.
        draft = size and image.draft(None, (2 * size, 2 * size))
        width, height = draft[1][2:] if draft else image.size
        image = _as_rgb(image, depth)
        if size:
            side = min(width, height)
            left, top = (width - side) / 2, (height - side) / 2
            middle = left, top, left + side, top + side
            image = image.resize((size, size), pillow.Resampling.BILINEAR, middle)
        image = image.transpose(pillow.Transpose[turn]) if turn else image
        values = image.tobytes()
    return np.ndarray((*image.size[::-1], 3), np.uint8, values)


def _as_rgb(image: Any, bits: int | None) -> Any:
    if bits not in (None, 16) and not image.mode.startswith("I"):
        raise DataError(
            f"Pillow reads only the upper 8 of a colour's 16 bits, so bits={bits} cannot be had. "
            "Save the pictures as grey, or scaled to the full range."
        )
    if image.mode == "RGB" and "transparency" not in image.info:
        return image
    if image.mode.startswith(("I", "F")):  # Pillow would cut off all values above 255.
        values = np.asarray(image)
        if bits is None or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("it holds measurements, with no fixed range, and not 8 or 16 bits")
        if (peak := int(values.max())) >> bits:
            raise DataError(f"expected values that fit bits={bits}, found {peak}. Raise `bits`.")
        image = pillow.fromarray((values >> (bits - 8)).astype(np.uint8))
    elif image.has_transparency_data:  # The colours of what is transparent mean nothing.
        image = pillow.alpha_composite(
            pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return image.convert("RGB")


def upright(image: Any) -> Any:
    """Return one of Pillow's images, turned as its EXIF data says."""
    turn = _TURNS.get(_orientation(image))
    return image.transpose(pillow.Transpose[turn]) if turn else image


def shared_palette(palettes: Iterable[bytes]) -> bytes | None:
    """Return the longest, if a number means one colour in all of them, as it does in masks."""
    longest = b""
    for palette in palettes:
        if palette.startswith(longest):
            longest = palette
        elif not longest.startswith(palette):
            return None
    return longest


def _orientation(image: Any) -> int:
    # Pillow turns a TIFF by itself.
    if image.format == "TIFF" or _METADATA.isdisjoint(image.info):
        return 1
    try:
        # Not the method of PNG's class, which decodes the pixels to look behind them.
        found = pillow.Image.getexif(image).get(_ORIENTATION)
    except (SyntaxError, ValueError, TypeError, struct.error):  # Viewers ignore damaged EXIF too.
        return 1
    return found if isinstance(found, int) and found in _TURNS else 1


def _plain_mode(image: Any) -> str:
    return str(image.mode) if image.mode in _PLAIN_MODES else "RGB"


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    try:
        yield pillow.open(io.BytesIO(content), formats=_FORMATS)
    except pillow.UnidentifiedImageError:
        raise ValueError("it is no image of a known format") from None
    except (OSError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
        raise ValueError(str(error)) from None


Channels: TypeAlias = tuple[int, ...] | None

# Times in an index are rounded, so a segment may end this many seconds after its file.
_ROUNDING = 0.1
# Nine hours at 16 kHz. Silence shrinks to nothing, so a small file may hold more than memory does.
_MOST_SAMPLES = 1 << 29
# A damaged header may promise more samples than memory holds, so they are asked for in steps.
_SAMPLES_PER_READ = 1 << 22
# libsndfile takes a file that was cut for a shorter one, and says so only in its log.
_CUT = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.M)
# Some writers count their header as audio.
_HEADER_BYTES = 128
# A program that writes to a pipe cannot know the size, and promises at least this many bytes.
_UNKNOWN_SIZE = 0x7FFF0000


class Span(NamedTuple):
    """A part of a recording.

    Attributes:
        start: In seconds.
        duration: In seconds. None goes to the end.
        channels: Those to keep. None keeps all.
        is_whole: The file should end where the span does.
        overshoot: The seconds by which it may pass the file's end. They are filled with silence.
    """

    start: float = 0.0
    duration: float | None = None
    channels: Channels = None
    is_whole: bool = False
    overshoot: float = _ROUNDING


def to_samples(seconds: float, rate: int) -> int:
    """Round half up, once the error of the product is gone."""
    return int(round(seconds * rate, 6) + 0.5)


class AudioHeader(NamedTuple):
    """Of an audio file. `is_exact` is false for MP3, whose `samples` are an estimate."""

    samples: int
    rate: int
    channels: int
    is_exact: bool


def read_header(file: BinaryIO) -> AudioHeader:
    with _sound(file) as sound:
        return AudioHeader(sound.frames, sound.samplerate, sound.channels, sound.format != "MP3")


def count_samples(file: BinaryIO) -> AudioHeader:
    """Like `read_header`, but exact, for which an MP3 file is decoded."""
    if (header := read_header(file)).is_exact:
        return header
    file.seek(0)
    return header._replace(samples=len(decode_audio(file, Span(), np.float32)[0]), is_exact=True)


def resampled(audio: Array, rate: int, target: int) -> Array:
    """Convert samples to another rate. Their number is rounded up, so that it can be foretold."""
    result = np.zeros((-(-len(audio) * target // rate), *audio.shape[1:]), audio.dtype)
    converted = soxr.resample(audio, rate, target)
    result[: len(converted)] = converted[: len(result)]
    return result


def decode_audio(file: BinaryIO, span: Span, dtype: type[np.floating[Any]]) -> tuple[Array, int]:
    """Return a span's samples, which have a second axis unless they are mono, and their rate."""
    with _sound(file) as sound:
        rate, total = int(sound.samplerate), int(sound.frames)
        first = to_samples(span.start, rate)
        count = total - first if span.duration is None else to_samples(span.duration, rate)
        if first + count >= total:
            _check_uncut(sound)
        _check_span(span, total / rate, sound.channels)
        if count * sound.channels > _MOST_SAMPLES:
            raise DataError(
                f"expected at most {_MOST_SAMPLES:,} samples, found {count * sound.channels:,}. "
                "The file is damaged, or must be cut into segments."
            )
        wanted = max(min(count, total - first), 0)
        audio = _whole_flac(file, sound) if wanted > 0.9 * total else None
        audio = _read(sound, first, wanted, dtype) if audio is None else audio[first:][:wanted]
        if audio.dtype == np.int16:
            audio = np.multiply(audio, 2.0**-15, dtype=dtype)
        # An MP3 file's header only estimates its length.
        leeway = np.inf if span.duration is None else _ROUNDING * rate
        if wanted - len(audio) > (leeway if sound.format == "MP3" else 0):
            raise DataError(
                f"its header promises {total} samples, but {first + len(audio)} can be decoded. "
                "The file is damaged."
            )
    if span.duration is not None and len(audio) < count:
        audio = np.pad(audio, [(0, count - len(audio)), (0, 0)])
    audio = audio if span.channels is None else audio[:, span.channels]
    return audio[:, 0] if audio.shape[1] == 1 else audio, rate


def _check_span(span: Span, seconds: float, channels: int) -> None:
    end = span.start + (span.duration or 0)
    ends_early = span.is_whole and span.duration is not None and end < seconds - _ROUNDING
    if end > seconds + span.overshoot or span.start > seconds or ends_early:
        raise DataError(
            f"expected audio from {span.start:g} s to {end:g} s, but the recording has "
            f"{seconds:g} s. The index is out of date, or the file is truncated."
        )
    if span.channels and max(span.channels) >= channels:
        raise DataError(
            f"expected the channel {max(span.channels)}, counted from 0, but the recording has "
            f"{channels} channel(s)."
        )


def _check_uncut(sound: Any) -> None:
    sizes = _CUT.search(sound.extra_info)
    if sizes and int(sizes[2]) + _HEADER_BYTES < int(sizes[1]) < _UNKNOWN_SIZE:
        raise DataError(
            f"its header promises {sizes[1]} bytes of audio, but it has {sizes[2]}. The file is "
            "truncated."
        )


def _read(sound: Any, first: int, count: int, dtype: type[np.floating[Any]]) -> Array:
    # An MP3 frame borrows bits from earlier ones, so those right after a seek come out wrong.
    run_up = min(first, sound.samplerate) if sound.format == "MP3" else 0
    if count and first > run_up:
        sound.seek(first - run_up)
    count += run_up
    # libsndfile converts to floats one sample at a time, which NumPy does many times faster.
    is_16_bit = sound.subtype == "PCM_16"
    parts: list[Array] = []
    while not parts or (count and len(parts[-1])):
        size = min(count, _SAMPLES_PER_READ // sound.channels)
        parts.append(sound.read(size, np.dtype("int16" if is_16_bit else dtype).name, True))
        count -= len(parts[-1])
    return (parts[0] if len(parts) == 1 else np.concatenate(parts))[run_up:]


def _whole_flac(file: BinaryIO, sound: Any) -> Array | None:
    """Decode the commonest kind of file by miniaudio, in half of libsndfile's time.

    None leaves the file to libsndfile, which also says what is wrong with a damaged one.
    """
    count = sound.frames * sound.channels
    is_common = (sound.format, sound.subtype) == ("FLAC", "PCM_16") and count <= _SAMPLES_PER_READ
    if not is_common or (miniaudio := _miniaudio()) is None:
        return None
    position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(position)
    try:
        samples = miniaudio.flac_read_s16(content).samples
    except miniaudio.DecodeError:
        return None
    if len(samples) != count:  # It leaves out any block whose checksum is wrong.
        return None
    return np.frombuffer(samples, np.int16).reshape(-1, sound.channels)


@functools.cache
def _miniaudio() -> Any:
    return importlib.import_module("miniaudio") if importlib.util.find_spec("miniaudio") else None


@contextlib.contextmanager
def _sound(file: BinaryIO) -> Iterator[Any]:
    try:
        with soundfile.SoundFile(file) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise DataError(
            f"expected audio such as WAV, FLAC or Ogg, found a foreign or damaged file "
            f"({error.error_string or 'it cannot be decoded'})."
        ) from None
