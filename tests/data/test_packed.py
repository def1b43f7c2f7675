import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import history, report, train, train_to_the_end
from hypothesis import assume, given
from hypothesis import strategies as st
from jobs import StopAt, job
from torch.utils.data import DataLoader

from onward import ConfigError
from onward import LazyCall as L
from onward.data import Mixture, Packed

EOS = 0


def by_hand(documents, length, separate):
    """Each token with the number of its document, cut into samples."""
    stream = [(token, number) for number, document in enumerate(documents) for token in document]
    for first in range(0, len(stream) - length + 1, length):
        window = stream[first : first + length]
        pieces = [list(piece) for _, piece in itertools.groupby(window, key=lambda each: each[1])]
        positions = [at for piece in pieces for at in range(len(piece))] if separate else list(range(length))
        tokens = [token for token, _ in window]
        labels = [-100 if separate and not at else token for token, at in zip(tokens, positions, strict=True)]
        yield {"input_ids": tokens, "labels": labels, "position_ids": positions}


def listed(packed):
    assert {each.dtype for each in packed[0].values()} == {torch.int64}
    return [{key: each.tolist() for key, each in sample.items()} for sample in packed]


DOCUMENTS = st.lists(st.lists(st.integers(1, 65_535), max_size=12), min_size=1, max_size=8)


@given(DOCUMENTS, st.integers(2, 9), st.booleans(), st.sampled_from([EOS, None]))
def test_documents_are_joined_and_cut(documents, length, separate, eos_id):
    expected = list(by_hand([each + [EOS] * (eos_id is not None) for each in documents if each], length, separate))
    assume(expected)
    for form in (list, torch.tensor, lambda each: {"input_ids": np.array(each, np.uint16), "text": ""}):
        packed = Packed(list(map(form, documents)), length, eos_id=eos_id, separate_documents=separate)
        assert listed(packed) == expected


@given(DOCUMENTS, st.integers(2, 9), st.booleans(), st.integers(0, 8))
def test_token_files_give_the_same(tmp_path_factory, documents, length, separate, cut):
    documents, folder = [[*each, EOS] for each in documents], tmp_path_factory.mktemp("tokens")
    assume(expected := list(by_hand(documents, length, separate)))
    np.array([token for each in documents[:cut] for token in each], np.uint16).tofile(folder / "a.bin")
    np.save(folder / "b.npy", np.array([token for each in documents[cut:] for token in each], ">i4"))
    packed = Packed(f"{folder}/*", length, eos_id=EOS, dtype=torch.uint16, separate_documents=separate)
    assert listed(pickle.loads(pickle.dumps(packed))) == expected


def test_a_huge_file_is_neither_read_nor_sent_to_workers():
    with Path("huge.bin").open("wb") as file:
        file.seek(20 * 10**9 - 2)
        file.write(b"\1\1")
    packed = Packed("huge.bin", 1000, dtype="uint16")
    assert (len(packed), packed[-1]["input_ids"][-2:].tolist()) == (10**7, [0, 257])
    assert len(pickle.dumps(packed)) < 1000


@pytest.mark.parametrize(
    ("written", "vocabulary", "given"),
    [("uint32", 262_144, "uint16"), ("int32", 65, "uint16"), ("int64", 50_257, "uint32"), ("uint16", 4, "uint8")],
)
def test_a_dtype_that_is_too_narrow_is_refused(written, vocabulary, given):
    tokens = np.random.default_rng(0).integers(vocabulary, size=5000)
    tokens.astype(written).tofile("part.bin")
    with pytest.raises(ConfigError, match=f"as {given}, every second token"):
        Packed("part.bin", 100, dtype=given)
    assert Packed("part.bin", 100, dtype=written)[3]["input_ids"].tolist() == tokens[300:400].tolist()


def test_a_small_vocabulary_with_a_large_end_token_is_taken():
    np.array([50_256, *np.random.default_rng(0).integers(5, size=99)] * 50, np.uint16).tofile("part.bin")
    assert Packed("part.bin", 100, dtype="uint16")[1]["input_ids"][0] == 50_256


@pytest.mark.parametrize(("mark", "dtype", "wrong"), [(20240520, "uint16", "uint32"), (20240801, "uint32", "uint16")])
def test_the_header_of_llm_c_is_not_trained_on(mark, dtype, wrong):
    header = np.pad(np.array([mark, 1, 1000], np.int32), (0, 253))
    Path("part.bin").write_bytes(header.tobytes() + np.arange(1000, dtype=dtype).tobytes())
    packed = Packed("part.bin", 100, dtype=dtype)
    assert [token for sample in packed for token in sample["input_ids"].tolist()] == list(range(1000))
    with pytest.raises(ConfigError, match="header, which counts 1,000 tokens"):
        Packed("part.bin", 100, dtype=wrong)


@pytest.mark.parametrize(
    ("documents", "options", "words"),
    [
        ("none/*.bin", {}, r"'none/\*.bin' matches no file"),
        (".", {}, "name the files in it"),
        ("odd.bin", {"dtype": "uint16"}, "has 9 bytes, which is no whole number of uint16 tokens"),
        ("odd.bin", {}, "does not say its tokens' type; give dtype"),
        ("odd.bin", {"dtype": "float32"}, "cannot have tokens of the type float32"),
        ("odd.bin", {"dtype": "uint8", "separate_documents": True}, "give eos_id"),
        ("odd.bin", {"dtype": "uint8", "seq_length": 10}, "has 9 tokens, too few"),
        ("rows.npy", {}, r"int64 of shape \[4, 4\]"),
        ("cut.npy", {}, "cannot read the token file"),
        ("book.txt", {}, "is no token file"),
        ([{"text": "a"}], {}, "tokenise the documents first"),
        ([[0.5, 1]], {}, "tokenise the documents first"),
        (iter([[1, 2]]), {}, "cannot take documents from a list_iterator"),
        ([[1, 2]], {"seq_length": 0}, "seq_length must be"),
        ([[1, 2]], {"eos_id": "</s>"}, "eos_id must be"),
        ([[1, 2]], {"dtype": "uint16"}, "remove dtype"),
    ],
)
def test_bad_input_is_refused(documents, options, words):
    Path("odd.bin").write_bytes(bytes(9))
    Path("book.txt").write_text("text")
    np.save("rows.npy", np.ones((4, 4), np.int64))
    np.save("cut.npy", np.ones(100, np.int64))
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:-5])
    with pytest.raises(ConfigError, match=words):
        Packed(documents, **{"seq_length": 2} | options)


def test_tokens_are_counted_and_end_the_run():
    def make(_):
        config = job(max_iter=None, max_tokens=1000, global_batch_size={0: 4, 3: 12}, callbacks={"stop": StopAt(2, 5)})
        sources = {name: L(Packed)(documents=[range(90)], seq_length=10) for name in "ab"}
        config.dataloader_train, config.dataloader_val = L(DataLoader)(dataset=L(Mixture)(sources), batch_size=4), None
        config.step = lambda model, batch: model(batch["input_ids"][:, :4].float()).mean()
        return config

    train_to_the_end(make)
    assert [row["tokens_seen"] for row in history("job")] == [40, 80, 120, *range(240, 1081, 120)]
    assert (report("job")["max_iter"], report("job")["performance"]["tokens"]) == (11, 1080)
    with pytest.raises(ConfigError, match="samples of one known length"):
        train(job("unknown", max_tokens=100))


@pytest.mark.examples
def test_a_dataset_of_hugging_faces_gives_the_same_in_any_order_and_format():
    import datasets

    documents = [list(range(1, length)) for length in (5, 1, 30, 2, 9, 14)]
    stored = datasets.Dataset.from_dict({"input_ids": documents, "other": [0] * 6})
    doubled = stored.with_transform(lambda rows: {"input_ids": [each * 2 for each in rows["input_ids"]]})
    for dataset in (stored, stored.shuffle(0), stored.select(range(2, 6)).with_format("torch"), doubled):
        plain = [[*map(int, row["input_ids"])] for row in dataset]
        assert listed(Packed(dataset, 7, eos_id=EOS)) == listed(Packed(plain, 7, eos_id=EOS))


@pytest.mark.examples
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("step", [None, lambda model, batch: model(**batch).loss], ids=["its own loss", "a step"])
def test_a_llama_gives_a_packed_batch_the_loss_of_its_documents_one_by_one(attention, step):
    import transformers

    torch.manual_seed(0)
    shapes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings = transformers.LlamaConfig(vocab_size=50, initializer_range=0.3, attn_implementation=attention, **shapes)
    model = transformers.LlamaForCausalLM(settings)
    documents = [torch.randint(1, 50, [length - 1]) for length in (5, 9, 2, 12, 4, 16)]
    alone = [torch.cat([each, torch.tensor([EOS])])[None] for each in documents]
    sums = [model(each, labels=each).loss.item() * (each.numel() - 1) for each in alone]

    def first_row(name, separate):
        packed = Packed(documents, 16, eos_id=EOS, separate_documents=separate)
        config = job(name, max_iter=1)
        config.model, config.step, config.optimizer.lr, config.dataloader_val = model, step, 0, None
        config.dataloader_train = DataLoader(Mixture({"all": packed}), 3)
        train(config)
        return history(name)[0]

    row, expected = first_row("apart", True), sum(sums) / (48 - len(documents))
    assert row["loss"] == pytest.approx(expected, abs=1e-5)
    assert row["loss/all"] == pytest.approx(expected, abs=1e-5)
    assert first_row("together", False)["loss"] != pytest.approx(expected, abs=1e-2)
    assert not model._forward_pre_hooks
