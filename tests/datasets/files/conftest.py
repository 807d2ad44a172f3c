import io
import itertools
import struct
import tarfile

import numpy as np
import pytest


@pytest.fixture
def megatron():
    """Write documents, each a list of sentences, as PREFIX.bin and PREFIX.idx."""

    def megatron(prefix, documents, dtype="u2", code=8):
        sentences = [np.array(one, dtype) for document in documents for one in document]
        starts = [0, *itertools.accumulate(one.nbytes for one in sentences)][:-1]
        bounds = [0, *itertools.accumulate(map(len, documents))]
        count, lengths = len(sentences), map(len, sentences)
        layout = f"<9sQBQQ{count}i{count}q{len(bounds)}q"
        header = b"MMIDIDX\0\0", 1, code, count, len(bounds)
        prefix.with_suffix(".idx").write_bytes(
            struct.pack(layout, *header, *lengths, *starts, *bounds)
        )
        prefix.with_suffix(".bin").write_bytes(b"".join(one.tobytes() for one in sentences))
        return prefix.with_suffix(".bin")

    return megatron


@pytest.fixture
def shard():
    """Write a tar file from a dict of members. Arrays are saved as .npy."""

    def shard(path, members, mode="w"):
        with tarfile.open(path, mode) as archive:
            for name, content in members.items():
                if isinstance(content, np.ndarray):
                    np.save(buffer := io.BytesIO(), content)
                    content = buffer.getvalue()
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return path

    return shard
