"""FolderDataset."""

import pickle
import struct
import zlib

import numpy as np
import pytest
import soundfile
from PIL import Image

from toolkit.datasets import (
    DataError,
    FolderDataset,
    Loader,
    PostprocessingDataset,
    Spec,
    SplitDataset,
)
from toolkit.datasets._api import dataset_options


@pytest.fixture
def save(tmp_path):
    def save(name, content=None, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, np.ndarray):
            soundfile.write(path, content, **options)
        else:
            (content or Image.new("RGB", (6, 4), "red")).save(path, **options)
        return path

    return save


def test_each_folder_is_a_class_and_strays_are_passed_over(save, tmp_path):
    for name in ["dog/a.PNG", "cat/deep/b.JPG", "cat/.ipynb_checkpoints/c.png", "preview.png"]:
        save(name)
    for name in [".DS_Store", "cat/._b.jpg", "dog/Thumbs.db", "__MACOSX/dog/a.png", "notes/a.txt"]:
        save(name, b"litter")
    (tmp_path / "dog/again").symlink_to(tmp_path)
    dataset = pickle.loads(pickle.dumps(FolderDataset(tmp_path)))
    assert dataset.spec["label"].labels == ("cat", "dog")
    (batch,) = Loader(dataset, batch_size=2)
    assert (batch.tags, batch["label"].tolist()) == (["cat/deep/b.JPG", "dog/a.PNG"], [0, 1])
    assert batch["data"].shape == (2, 4, 6, 3)
    save("cat/phone.HEIC", b"")
    with pytest.warns(match="passes over 1 pictures.*phone.HEIC"):
        FolderDataset(tmp_path)


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (3, 3), 90), [90, 90, 90]),
        ("bits.png", Image.new("1", (3, 3), 1), [255, 255, 255]),
        ("deep.png", Image.new("I;16", (3, 3), 0x8000), [128, 128, 128]),
        ("deep.pgm", Image.new("I", (3, 3), 0x8000), [128, 128, 128]),
        ("palette.gif", Image.new("RGB", (3, 3), "red").quantize(), [255, 0, 0]),
        ("clear.png", Image.new("RGBA", (3, 3), (0, 0, 0, 0)), [255, 255, 255]),
        ("print.jpg", Image.new("CMYK", (3, 3), (255, 0, 0, 0)), [0, 255, 255]),
    ],
)
def test_every_mode_becomes_the_colours_that_one_sees(save, tmp_path, name, image, colour, size):
    save(f"a/{name}", image)
    pixels = FolderDataset(tmp_path, size=size)[0]["data"]
    assert (pixels.dtype, pixels[0, 0].tolist(), pixels.flags.writeable) == ("uint8", colour, True)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_scans_that_use_only_some_of_16_bits_need_bits_and_get_one_scale(save, tmp_path, suffix):
    for name, value in {"a/dim": 1024, "b/bright": 4095}.items():
        save(f"{name}.{suffix}", Image.new("I;16", (3, 3), value))
    with pytest.raises(DataError, match=r"reach only 4095.*pass bits=12"):
        FolderDataset(tmp_path, size=2)
    assert [seq["data"].max() for seq in FolderDataset(tmp_path, bits=12)] == [64, 255]
    with pytest.raises(DataError, match=r"'b/bright.*fit bits=11, found 4095"):
        list(FolderDataset(tmp_path, bits=11))
    save("a/a-photo.png")
    with pytest.raises(DataError, match="pass bits=12"):
        list(FolderDataset(tmp_path, size=2))
    save("b/full.png", Image.new("I;16", (3, 3), 0xFFFF))
    assert [seq["data"].max() for seq in FolderDataset(tmp_path, size=2)] == [255, 4, 15, 255]


def test_colours_that_use_only_some_of_16_bits_are_refused(save, tmp_path):
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", 1, 1, 16, 2),
        b"IDAT" + zlib.compress(struct.pack(">B3H", 0, 4095, 2000, 0)),
        b"IEND",
    ]
    body = b"".join(
        (len(one) - 4).to_bytes(4) + one + zlib.crc32(one).to_bytes(4) for one in chunks
    )
    save("a/1.png", b"\x89PNG\r\n\x1a\n" + body)
    with pytest.raises(DataError, match="reach only 4095"):
        FolderDataset(tmp_path)
    with pytest.raises(DataError, match="scaled to the full range"):
        FolderDataset(tmp_path, bits=12)[0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_pictures_are_upright_and_cropped_to_their_middle(save, tmp_path, suffix):
    stored = np.zeros((80, 160, 3), np.uint8)
    stored[:, :40], stored[:, 40:80] = 100, 255
    (exif := Image.Exif())[0x0112] = 6  # The left side is the top.
    save(f"a/turned.{suffix}", Image.fromarray(stored), exif=exif)
    assert FolderDataset(tmp_path)[0]["data"].shape == (160, 80, 3)
    square = FolderDataset(tmp_path, size=8)[0]["data"]
    assert square.shape == (8, 8, 3)
    assert square[1:3].min() > 240
    assert square[5:].max() < 15


def test_pictures_of_several_sizes_are_arrays_that_must_be_resized_for_a_batch(save, tmp_path):
    save("a/1.png"), save("b/2.png", Image.new("RGB", (5, 7)))
    dataset = FolderDataset(tmp_path)
    assert [seq["data"].shape for seq in dataset.epoch(1)] == [(4, 6, 3), (7, 5, 3)]
    with pytest.raises(DataError, match=r"'a/1.png' is 6 by 4 and 'b/2.png' is 5 by 7. Pass size="):
        list(Loader(dataset, batch_size=2))
    corners = PostprocessingDataset(
        dataset,
        map_seq=lambda seq: {"data": seq["data"][:2, :2]},
        map_outputs={"data": Spec("uint8", (2, 2, 3))},
    )
    assert next(iter(Loader(corners, batch_size=2)))["data"].shape == (2, 2, 2, 3)


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("kept", [0, -30])
def test_a_damaged_picture_is_named_when_it_is_read(save, tmp_path, size, kept):
    noise = Image.effect_noise((32, 32), 50)
    save("b/cut.jpg", save("a/whole.jpg", noise).read_bytes()[:kept])
    dataset = SplitDataset(FolderDataset(tmp_path, size=size), "train", stratify="label")
    with pytest.raises(DataError, match="cannot be decoded") as caught:
        list(Loader(dataset, batch_size=2))
    assert (caught.value.tag, caught.value.file) == ("b/cut.jpg", str(tmp_path / "b/cut.jpg"))


def test_held_out_folders_number_their_classes_as_training_does(save, tmp_path):
    for name in ["train/ant", "train/bee", "train/cat", "val/cat", "val/ape", "other/cat"]:
        save(f"{name}/1.png")
    valid = FolderDataset(tmp_path / "val")
    assert valid.spec["label"].labels == ("ant", "bee", "cat", "ape")
    assert FolderDataset(tmp_path / "other", labels=["ant", "bee", "cat"])[0]["label"] == 2
    with pytest.raises(DataError, match="lacks its class 'ape'"):
        FolderDataset(tmp_path / "val", labels=["cat"])
    with pytest.raises(DataError, match=r"Give the one that holds the classes, as in '.*/train/'"):
        FolderDataset(tmp_path)
    assert dataset_options([str(tmp_path / "val")])["class"] == "FolderDataset"


def test_classes_may_be_called_train_and_test(save, tmp_path):
    for name in ["bus", "car", "test tube", "train"]:
        save(f"{name}/1.png")
    assert len(FolderDataset(tmp_path)) == 4


def test_sound_is_mono_and_of_one_rate(save, tmp_path):
    save("hum/1.wav", np.full((800, 2), [0.5, 0.0]), samplerate=8000)
    save("hum/2.FLAC", np.zeros(400), samplerate=8000)
    save("hum/cover.jpg")
    dataset = FolderDataset(tmp_path)
    assert (dataset.sample_rate, dataset[0]["data"].tolist()) == (8000, [0.25] * 800)
    save("tick/3.wav", np.zeros(441), samplerate=44100)
    with pytest.raises(DataError, match=r"tick/3.wav.*44100 Hz.*pass sample_rate=8000"):
        FolderDataset(tmp_path)
    (batch,) = Loader(FolderDataset(tmp_path, sample_rate=16000), batch_size=3)
    assert (batch["data"].shape, batch.lengths["data"].tolist()) == ((3, 1600), [1600, 800, 160])
