"""safetensors and torch.distributed.checkpoint open a checkpoint, in a process that has no Onward."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CHILDRENS_PATH, finish, launch, start_python, state_of, train, write_job
from jobs import job
from rank_jobs import Stack, make, on_ranks
from safetensors import safe_open

from onward import Callback
from onward.checkpoint.format import Snapshot
from onward.runs.checkpoints import checked_manifest, checksum_of, seal
from onward.runs.directory import FORMAT

READER = """
import json, sys
from pathlib import Path

sys.modules["onward"] = None

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open

def by_dcp(folder):
    reader = dcp.HuggingFaceStorageReader(str(folder))
    listed = reader.read_metadata().state_dict_metadata
    tensors = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in listed.items()}
    dcp.load(tensors, storage_reader=reader)
    return tensors

def by_safetensors(folder):
    chunks, notes = [], {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            notes |= file.metadata()
            placed = json.loads(notes["DCP_SHARDING_INFO"])
            chunks += [(name, placed[name]["saved_offsets"], file.get_tensor(name).clone()) for name in file.keys()]
    return chunks, notes

folders = {each.parts[0]: each for each in sorted(Path().glob("*/checkpoints/iter_*"))}
torch.save({run: (by_dcp(each), *by_safetensors(each)) for run, each in folders.items()}, "read.pt")
"""

LAYOUTS = ["one", "ddp2", "fsdp2", "tp2", "pp2"]
SHORT = {"trainer": {"max_iter": 3}}
KNOWN = [
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.uint64),
    *(torch.int64, torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32),
    *(torch.float64, torch.complex64),
]
UNKNOWN = [torch.complex128, torch.float8_e8m0fnu, torch.float8_e4m3fnuz, torch.float4_e2m1fn_x2]


def of_type(dtype):
    """Three elements, so that a small type would misalign the next."""
    return (torch.arange(3 * dtype.itemsize, dtype=torch.uint8) % 2).view(dtype)


ODD = {
    **{str(dtype): of_type(dtype) for dtype in KNOWN + UNKNOWN},
    "scalar": torch.tensor(7),
    "wide scalar": torch.tensor(1 + 2j, dtype=torch.complex128),
    "empty": torch.empty(2, 0),
    "transposed": torch.arange(6.0).view(2, 3).T,
    "array": np.arange(6, dtype=np.int16).reshape(2, 3).T,
    "text": np.array(["a"]),
    "é\udcff": torch.tensor([1.0]),
    "a.b": torch.tensor([2.0]),
    "a": {"b": torch.tensor([3.0])},
}


class Odd(Callback):
    def state_dict(self):
        return ODD

    def load_state_dict(self, state):
        pass


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", CHILDRENS_PATH)
        train(make("one", "one", **SHORT))
        train(job("odd", callbacks={"odd": Odd()}, max_iter=1))
        own = {"kind": "of rank", "model": {"batch_norm": True}, **SHORT}
        steps = [{"run": layout, "layout": layout, **SHORT} for layout in LAYOUTS[1:]]
        assert not on_ranks([*steps, *({"run": f"own-{each}", "layout": each, **own} for each in ("fsdp2", "pp2"))])
        result = finish(start_python("-c", READER))
        assert result.code == 0, result.err
    return folder, torch.load(folder / "read.pt")


@pytest.fixture
def read(opened, monkeypatch):
    """What the two libraries have read of a run."""
    monkeypatch.chdir(opened[0])
    return lambda run: SimpleNamespace(**dict(zip(("whole", "chunks", "notes"), opened[1][run], strict=True)))


def under(prefix, tensors):
    return {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def bits(tensor):
    return tensor.flatten().view(torch.uint8).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("run", LAYOUTS)
def test_dcp_reads_the_weights_and_moments_under_the_models_own_names(read, run):
    whole, state, alone = read(run).whole, state_of(run), state_of("one")
    weights = under("model.", whole)
    assert list(Stack().load_state_dict(weights, strict=False)) == [["again.weight"], []]
    assert read(run).notes["model.again.weight"] == "model.first.weight"
    weights["again.weight"] = weights["first.weight"]
    assert_equal(weights, state["model"])
    torch.testing.assert_close(weights, alone["model"], rtol=0, atol=1e-5)
    assert_equal(whole["ema.weights.head.weight"], state["ema"]["weights"]["head.weight"])
    moments = state["optimizers"]["default"]["state"]
    expected = {f"{name}.{key}": value for name, each in moments.items() for key, value in each.items()}
    assert "blocks.3.down.weight.exp_avg" in expected
    assert_equal(under("optimizers.default.state.", whole), expected)


@pytest.mark.slow
@pytest.mark.parametrize("run", [*LAYOUTS, "own-fsdp2", "own-pp2"])
def test_each_chunk_that_safetensors_reads_lies_where_its_file_says(read, run):
    found = read(run)
    assert {name for name, _, _ in found.chunks} == found.whole.keys()
    for name, offsets, chunk in found.chunks:
        window = tuple(slice(at, at + size) for at, size in zip(offsets, chunk.shape, strict=True))
        assert torch.equal(chunk, found.whole[name][window]), name


@pytest.mark.slow
def test_shards_may_be_uneven_and_copies_are_stored_once(read):
    def chunks(run, name):
        return sorted((offsets, list(chunk.shape)) for key, offsets, chunk in read(run).chunks if key == name)

    assert chunks("fsdp2", "model.first.weight") == [([0, 0], [3, 4]), ([3, 0], [2, 4])]
    assert chunks("fsdp2", "model.head.weight") == [([0, 0], [1, 5])]
    assert chunks("tp2", "model.blocks.0.down.weight") == [([0, 0], [5, 4]), ([0, 4], [5, 4])]
    for run in ("ddp2", "tp2"):
        assert chunks(run, "model.blocks.0.down.bias") == [([0], [5])]


@pytest.mark.slow
def test_each_ranks_own_state_has_its_number(read):
    whole, mean = read("own-fsdp2").whole, "blocks.0.norm.running_mean"
    assert [whole[f"rank{rank}.callbacks.own.total"] for rank in range(2)] == [6, 12]
    assert_equal(whole[f"rank1.buffers.{mean}"], state_of("own-fsdp2", rank=1)["buffers"][mean])


@pytest.mark.slow
@pytest.mark.parametrize("library", ["dcp", "safetensors"])
def test_no_type_shape_or_name_closes_a_file(read, library):
    tensors = read("odd").whole if library == "dcp" else {name: chunk for name, _, chunk in read("odd").chunks}
    found, own = under("rank0.callbacks.odd.", tensors), state_of("odd")["callbacks"]["odd"]
    for dtype in KNOWN + UNKNOWN:
        each, form = found[str(dtype)], (dtype, (3,)) if dtype in KNOWN else (torch.uint8, (3, dtype.itemsize))
        assert (each.dtype, each.shape, bits(each)) == (*form, bits(of_type(dtype)))
        assert (own[str(dtype)].dtype, bits(own[str(dtype)])) == (dtype, bits(of_type(dtype)))
    for name in ("scalar", "empty", "transposed", "array"):
        assert_equal(found[name], torch.as_tensor(ODD[name]))
    assert found["wide scalar"].view(torch.complex128).item() == 1 + 2j
    assert found["text"].numpy().tobytes() == ODD["text"].tobytes()
    assert [found[name].item() for name in ("é\\udcff", "a.b", "a.b'")] == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_sharded_weight_without_elements_is_stored_and_loaded():
    hollow = "config.model = net()\nconfig.model.none = nn.Parameter(torch.empty(4, 0))"
    file = write_job("distributed_parallelism='fsdp'", hollow)
    for length in (1, 2):
        result = launch("run", file, f"trainer.max_iter={length}", "--nproc", 2)
        assert result.code == 0, result.err
    with safe_open("job/checkpoints/iter_000000002/tensors-0.safetensors", "pt") as stored:
        assert stored.get_tensor("model.none").shape == (4, 0)


def test_very_many_tensors_are_spread_over_files():
    """In one file, their header could be larger than safetensors takes."""
    numbers = {str(number): each for number, each in enumerate(torch.arange(100_001).unbind())}
    files, index = Snapshot({"rank0.json": {}}, numbers).write_own(Path(), 0)
    assert list(files) == ["tensors-0.safetensors", "tensors-0-1.safetensors", "rank0.json"]
    for name in ("0", "99999", "100000"):
        with safe_open(index[name]["chunks"][0]["file"], "pt") as file:
            assert file.get_tensor(name) == int(name)


def test_a_cancelled_save_writes_no_more_tensors():
    snapshot = Snapshot.of({"large": torch.zeros(1 << 20)}, {})
    snapshot.cancelled.set()
    with pytest.raises(InterruptedError):
        snapshot.write_own(Path(), 0)
    assert Path("tensors-0.safetensors").stat().st_size < 1000


def test_only_a_later_format_may_have_other_fields_in_its_manifest():
    kept = [bool(checked_manifest(seal({"format": number, "files": {}}))) for number in range(1, FORMAT + 2)]
    assert kept == [False] * FORMAT + [True]


@pytest.mark.parametrize("most_bytes", [None, 300_001])
def test_tensors_of_any_sizes_are_written_whole_also_where_a_write_takes_only_a_part(most_bytes, monkeypatch):
    sizes = [*[3] * 2500, 0, 700_001, 5, 1 << 18]
    tensors = {f"t{number}": torch.randn(size) for number, size in enumerate(sizes)}
    if most_bytes:
        monkeypatch.setattr(os, "writev", lambda file, block: os.write(file, b"".join(block)[:most_bytes]))
    files = Snapshot.of({"model": tensors}, {}).write(Path())
    with safe_open("tensors-0.safetensors", "pt") as file:
        assert all(file.get_tensor(f"model.{key}").equal(each) for key, each in tensors.items())
    assert files["tensors-0.safetensors"]["checksum"] == checksum_of(Path("tensors-0.safetensors"))
