"""The `image-classifier` recipe."""

import gzip
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_refused, assert_same_run, command, history
from PIL import Image

SMALL = ("vars.data=data", "model.width=4", "dataloader_train.batch_size=8", "vars.size=12")


def pictures(count):
    """Dark ones and bright ones."""
    labels = np.arange(count, dtype=np.uint8) // 5 % 2
    return np.random.default_rng(count).integers(0, 100, (count, 9, 9), np.uint8) + 150 * labels[:, None, None], labels


def write_idx():
    Path("data").mkdir()
    for part, count in (("train", 96), ("t10k", 20)):
        for name, array in zip(("images-idx3", "labels-idx1"), pictures(count), strict=True):
            data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            Path(f"data/{part}-{name}-ubyte.gz").write_bytes(gzip.compress(data))


def write_folders():
    for index, (pixels, label) in enumerate(zip(*pictures(96), strict=True)):
        (folder := Path("data", ["dark é", "bright"][label])).mkdir(parents=True, exist_ok=True)
        mode, suffix = [("L", "png"), ("RGB", "JPG"), ("P", "gif"), ("RGBA", "png")][index % 4]
        Image.fromarray(pixels).resize((9 + index % 7, 9)).convert(mode).save(folder / f"{index}.{suffix}")
    Path("data/bright/._1.png").write_text("not an image")
    Path("data/notes.txt").touch()


@pytest.mark.parametrize("write", [write_idx, write_folders])
def test_it_learns_and_resumes_exactly_with_augmentation_in_workers(write):
    write()
    assert (
        command("run", "image-classifier", *SMALL, "job.run_dir=reference", "dataloader_train.num_workers=0").code == 0
    )
    run = ("run", "image-classifier", *SMALL, "job.run_dir=job")
    assert [command(*run, *limit).code for limit in (["trainer.max_time_per_run=1ms"], [])] == [75, 0]
    assert_same_run("job", "reference")
    assert history("job")[-1]["test_accuracy"] == 1


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-30], "fetch it again"),
        (lambda data: gzip.decompress(data)[:-1], "its header says [96, 9, 9]"),
        (lambda data: b"", "no IDX file"),
    ],
)
def test_a_damaged_idx_file_gets_one_line(damage, words):
    write_idx()
    (path := Path("data/train-images-idx3-ubyte.gz")).write_bytes(damage(path.read_bytes()))
    assert_refused(command("run", "image-classifier", *SMALL), str(path), words)


def test_a_damaged_image_a_missing_folder_and_a_missing_extra_get_one_line(monkeypatch):
    assert_refused(command("run", "image-classifier", *SMALL), "set vars.data")
    write_folders()
    (path := Path("data/dark é/0.png")).write_bytes(path.read_bytes()[:60])
    result = command("run", "image-classifier", *SMALL)
    assert (result.code != 0, "Traceback" in result.err) == (True, False)
    assert f"cannot read the image {path}" in result.err.splitlines()[-1]
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "pip install 'onward[images]'" in command("run", "image-classifier", *SMALL).err.splitlines()[-1]
