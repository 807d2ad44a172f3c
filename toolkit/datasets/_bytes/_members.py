"""Decoding the members of a tar shard by the last part of their suffix. Nothing is run."""

import io
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from toolkit._extras import require
from toolkit.datasets._base._spec import Array
from toolkit.datasets._bytes._content import unpack
from toolkit.datasets._bytes._media import (
    DAMAGE,
    PICTURES,
    SOUNDS,
    Span,
    count_samples,
    decode_audio,
    describe_picture,
    pixels,
    read_npy_header,
)
from toolkit.datasets._bytes._paths import COMPRESSIONS


class Form(NamedTuple):
    """What a member's header says of its array.

    Attributes:
        variant: An image's mode, or a recording's sample rate.
        palette: The colours of an image of the mode "P", in hexadecimal.
    """

    dtype: str
    shape: tuple[int, ...]
    variant: str = ""
    palette: str = ""

    @property
    def name(self) -> str:
        return self.variant or np.dtype(self.dtype).name


class Decoder(NamedTuple):
    """How to read one kind of member.

    Attributes:
        decode: Takes the content and, for an image, the `mode` that all of its key are to have.
        probe: Reads only the header. None where the value is not an array.
        is_image: Axis 0 of the array is not time.
    """

    decode: Callable[..., Any]
    probe: Callable[[bytes], Form] | None = None
    is_image: bool = False


class Decoding(NamedTuple):
    """How a dataset reads members.

    Attributes:
        raw: The suffixes that stay bytes.
        version: Of the index. A run that began with 1 goes on with the values that it had: images
            as they are stored, and compressed members as bytes.
    """

    raw: tuple[str, ...]
    version: int

    def decoder(self, suffix: str) -> Decoder:
        name = suffix.rpartition(".")[0] if self.is_packed(suffix) else suffix
        found = _BYTES if suffix in self.raw else _DECODERS.get(name.rpartition(".")[2], _BYTES)
        return _UNTURNED_IMAGE if found is _IMAGE and self.version == 1 else found

    def is_packed(self, suffix: str) -> bool:
        """Whether it is such as "txt.gz". A kind that stays bytes also stays compressed."""
        if self.version == 1 or suffix in self.raw or not suffix.endswith(COMPRESSIONS):
            return False
        return suffix.split(".")[-2] in _DECODERS

    def probe(self, suffix: str, read: Callable[[], bytes]) -> Form | None:
        """A damaged member has no form. It fails when it is read, so that it can be left out."""
        if (probe := self.decoder(suffix).probe) is None:
            return None
        try:
            return probe(unpack(read()) if self.is_packed(suffix) else read())
        except DAMAGE:
            return None


def _probe_npy(content: bytes) -> Form:
    header = read_npy_header(content, len(content))
    return Form(header.dtype.newbyteorder("=").str, header.shape)


def _decode_npy(content: bytes) -> Array:
    shape, is_fortran, dtype, start = read_npy_header(content, len(content))
    array = np.ndarray(shape, dtype, content, start, order="F" if is_fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C")


def _decode_class(content: bytes) -> Array:
    return np.array(int(content.decode("utf-8-sig")), np.int64)


def _decode_text(content: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()


def _probe_image(content: bytes, turn: bool = True) -> Form:
    mode, height, width, palette = describe_picture(content, turn=turn)
    layout = require("PIL.ImageMode", purpose="Decoding an image").getmode(mode)
    channels = (len(layout.bands),) if len(layout.bands) > 1 else ()
    dtype = np.dtype(layout.typestr).newbyteorder("=").str
    return Form(dtype, (height, width, *channels), mode, palette.hex())


def _probe_audio(content: bytes) -> Form:
    header = count_samples(io.BytesIO(content))
    channels = (header.channels,) if header.channels > 1 else ()
    return Form(np.dtype(np.float32).str, (header.samples, *channels), f"{header.rate} Hz")


def _decode_audio(content: bytes) -> Array:
    return decode_audio(io.BytesIO(content), Span(), np.float32)[0]


_BYTES = Decoder(bytes)
_IMAGE = Decoder(pixels, _probe_image, is_image=True)
_UNTURNED_IMAGE = Decoder(partial(pixels, turn=False), partial(_probe_image, turn=False), True)
_DECODERS = {
    "npy": Decoder(_decode_npy, _probe_npy),
    "cls": Decoder(_decode_class, lambda content: Form(np.dtype(np.int64).str, ())),
    "json": Decoder(json.loads),
    **dict.fromkeys(["txt", "text", "transcript"], Decoder(_decode_text)),
    **dict.fromkeys(PICTURES, _IMAGE),
    **dict.fromkeys(SOUNDS, Decoder(_decode_audio, _probe_audio)),
}
