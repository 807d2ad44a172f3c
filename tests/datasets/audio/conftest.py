import io
import zipfile

import numpy as np
import pytest


@pytest.fixture
def sound():
    """Return the bytes of an audio file with the given 16-bit samples."""
    soundfile = pytest.importorskip("soundfile")

    def sound(samples, kind="WAV", rate=8000):
        file = io.BytesIO()
        soundfile.write(file, np.asarray(samples, np.int16), rate, format=kind)
        return file.getvalue()

    return sound


@pytest.fixture
def archive(tmp_path):
    """Write a zip file from a dict of its members."""

    def archive(name, members, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(tmp_path / name, "w", compression) as file:
            for member, content in members.items():
                file.writestr(member, content)
        return tmp_path / name

    return archive
