"""Jobs for many ranks. As a script, it forks the ranks of each launch in turn, and they train its list of jobs."""

import contextlib
import errno
import gc
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
from pathlib import Path

import torch
from clocks import Clock
from faults import Storage, fail
from forking import start_autograd
from helpers import finish, start_python, train
from jobs import Points, StopAt, job
from rank_cases import CASES, PASSES, case_job
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from onward import Callback, OnwardError, main_process_first
from onward import LazyCall as L

FSDP = {"distributed_parallelism": "fsdp"}
COMPILED = {"compile": "aot_eager", "activation_checkpointing": True}
LAYOUTS = {  # Ranks, and fields of `trainer` and of `model_parallel`.
    "one": (1, {}, {}),
    "ddp2": (2, {}, {}),
    "fsdp2": (2, FSDP, {}),
    "tp2": (2, {}, {"tensor_parallel_size": 2}),
    "pp2": (2, {}, {"pipeline_parallel_size": 2}),
    "ddp3": (3, {}, {}),
    "fsdp3": (3, FSDP, {}),
    "ddp4": (4, {}, {}),
    "fsdp4": (4, FSDP, {}),
    "hybrid": (4, FSDP, {"shard_size": 2}),
    "tp4": (4, {}, {"tensor_parallel_size": 4}),
    "pp4": (4, {}, {"pipeline_parallel_size": 4, "pipeline_schedule": "GPipe"}),
    "fsdp-tp": (4, FSDP, {"tensor_parallel_size": 2}),
    "ddp-tp": (4, {}, {"tensor_parallel_size": 2}),
    "ddp-pp": (4, {}, {"pipeline_parallel_size": 2}),
    "fsdp-pp": (4, FSDP, {"pipeline_parallel_size": 2}),
    "tp-pp": (4, {}, {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}),
}
for name, schedule in {"gpipe": "gpipe", "interleaved": "interleaved_1f1b", "zero": "zero_bubble"}.items():
    for base in ("pp2", "pp4", "fsdp-pp", "tp-pp"):
        LAYOUTS[f"{base}-{name}"] = (*LAYOUTS[base][:2], LAYOUTS[base][2] | {"pipeline_schedule": schedule})
# The layouts of test_pipelines.py, which take too long for `make test`.
WIDE_PIPELINES = [name for name in LAYOUTS if name.startswith(("pp4-", "fsdp-pp-", "tp-pp-"))]


class Block(nn.Module):
    def __init__(self, dropout, batch_norm):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(5, 8), nn.Linear(8, 5), nn.Dropout(dropout)
        self.norm = nn.BatchNorm1d(5) if batch_norm else nn.LayerNorm(5)

    def forward(self, hidden):
        return hidden + self.dropout(self.down(self.dropout(self.up(self.norm(hidden)).tanh())))


class Stack(nn.Module):
    """With a tied weight, a scalar, an unused layer, a frozen one, and a width that no number of ranks divides."""

    def __init__(self, dropout=0.0, batch_norm=False, all_used=False, depth=4):
        super().__init__()
        self.first, self.again, self.unused = nn.Linear(4, 5), nn.Linear(4, 5), nn.Linear(2, 2)
        self.again.weight = self.first.weight
        self.unused.requires_grad_(not all_used)
        self.blocks = nn.ModuleList(Block(dropout, batch_norm) for _ in range(depth))
        self.blocks[1].norm.requires_grad_(False)
        self.head, self.gain = nn.Linear(5, 1), nn.Parameter(torch.tensor(0.5))

    def body(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden + self.again(inputs)

    def forward(self, inputs):
        return self.head(self.body(inputs)) * self.gain


def weighted(model, batch):
    """Only some samples count, and in some micro-batches none does."""
    counts = batch[2] % 3 != 0
    loss = ((model(batch[0]) - batch[1]).squeeze(1).square() * counts).sum() / counts.sum()
    return {"loss": loss, "weight": counts.sum(), "index": (batch[2] * counts).sum() / counts.sum()}


def by_parts(model, batch):
    return nn.functional.mse_loss(model.head(model.body(batch[0])), batch[1])


class OfRank(Callback):
    """Its state differs by rank and reaches the weights' history through the log."""

    total = 0

    def on_iteration_end(self, ctx):
        self.total += (ctx.rank + 1) * ctx.iteration
        assert self.total == (ctx.rank + 1) * ctx.iteration * (ctx.iteration + 1) // 2
        if ctx.rank == 0:
            ctx.log(twice=2 * ctx.metrics["grad_norm"] + 0 * ctx.metrics.get("loss", 0))

    def state_dict(self):
        return {"total": torch.tensor(self.total)}

    def load_state_dict(self, state):
        self.total = int(state["total"])


class Thaws(Callback):
    def on_after_update(self, ctx):
        if ctx.iteration == 3:
            ctx.model.head.requires_grad_(True)


class Trouble(Callback):
    """On one rank, in iteration 4."""

    def __init__(self, what, rank):
        self.what, self.rank = what, rank

    def on_iteration_start(self, ctx):
        Trouble.now = self.what if (ctx.iteration, ctx.rank) == (3, self.rank) else None
        if Trouble.now == "signal":
            signal.raise_signal(signal.SIGTERM)
        if Trouble.now == "clock":
            Trouble.clock.advance(3600)
        if Trouble.now in ("ENOSPC", "EACCES"):
            Trouble.storage.on_save(lambda iteration: fail(getattr(errno, self.what)) if iteration == 4 else None)


def asks(model, batch, ctx):
    if (ctx.rank, ctx.training, ctx.iteration) == (1, True, 4):
        ctx.request_save()
    if (ctx.rank, ctx.training, ctx.iteration) == (1, True, 7):
        signal.raise_signal(signal.SIGTERM)
    return weighted(model, batch)


def maybe_nan(model, batch):
    return by_parts(model, batch) * (float("nan") if getattr(Trouble, "now", None) == "nan" else 1)


class Stream(IterableDataset):
    """With `lengths`, each rank has samples of its own."""

    def __init__(self, lengths=None):
        self.lengths = lengths

    def __iter__(self):
        rank, lengths = (int(os.environ["RANK"]), self.lengths) if self.lengths else (0, [23])
        start = sum(lengths[:rank])
        return map(Points(noisy=not self.lengths).__getitem__, range(start, start + lengths[rank]))


def mean_index(model, batch):
    return {"loss": by_parts(model, batch), "index": batch[2].double().mean()}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 1, 8, 0.0), 2, enable_nested_tensor=False)
        self.body.layers[0].requires_grad_(False)
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1, bias=False))

    def forward(self, inputs):
        return self.head(self.body(inputs[None])[0])


def in_place():
    return nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 1), nn.Flatten())


class Skips(Stack):
    def forward(self, inputs):
        return self.head(self.blocks[2 + int(os.environ["RANK"])](self.first(inputs)))


UNUSUAL = {"encoder": Encoder, "in place": in_place, "skips": Skips}


def penalized(model, batch):
    return by_parts(model, batch) + sum(each.square().sum() for each in model.parameters())


def passes_of(layout):
    return max(PASSES, LAYOUTS[layout][0])


def make(run, layout, *, stop=(), model=None, step=None, trainer=None, parallel=None, kind="", argument=None):
    ranks, of_trainer, of_parallel = LAYOUTS[layout]
    if kind in CASES:
        config = case_job(run, kind, passes_of(layout), of_trainer | (trainer or {}), of_parallel | (parallel or {}))
        config.trainer.callbacks.stop = StopAt(*stop)
        return config
    fields = {"clip_grad_norm": 0.5, "global_batch_size": 24 if ranks == 3 or kind == "24" else 8, "ema": {"beta": 0.8}}
    fields |= {"validation_iter": 4, "max_iter": 7, **of_trainer, **(trainer or {})}
    config = job(run, batch=2, callbacks={"stop": StopAt(*stop) if stop else None}, **fields)
    config.model, config.step = L(Stack)(**(model or {})), globals()[step or "weighted"]
    config.optimizer.lr, config.dataloader_val.dataset.length = 3e-3, 7 + bool(model and model.get("batch_norm"))
    config.model_parallel = {
        "tensor_plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"},
        **of_parallel,
        **(parallel or {}),
    }
    if kind == "of rank":
        config.trainer.callbacks.own = L(OfRank)()
    elif kind == "ready-made":
        torch.manual_seed(int(os.environ.get("RANK", "0")))
        config.model = Stack()
        config.optimizer = torch.optim.AdamW(config.model.parameters(), lr=3e-3)
    elif kind == "thaws":
        config.model = L(frozen_head)()
        config.trainer.callbacks.thaws = L(Thaws)()
    elif kind == "trouble":
        config.trainer.callbacks.trouble, config.checkpoint.save_iter = Trouble(*argument), 2
    elif kind == "stream":
        config.dataloader_train = L(DataLoader)(dataset=L(Stream)(lengths=argument), batch_size=2)
        config.dataloader_val = L(DataLoader)(dataset=L(Stream)(lengths=argument), batch_size=2)
    elif kind in UNUSUAL:
        config.model, config.model_parallel.tensor_plan = L(UNUSUAL[kind])(), {}
    elif kind in ("llama", "gpt2"):
        use_language_model(config, kind)
    elif kind == "counts":
        config.trainer.callbacks.counts = L(CountsCalls)()
    elif kind == "differs":
        config.optimizer.lr += int(os.environ["RANK"])
    elif kind == "warm":
        config.checkpoint.load_path = argument
    elif kind == "cache":
        with main_process_first(), Path("cache").open("a") as file:
            file.write(os.environ["RANK"])
    return config


def language_model(kind):
    """With its head tied to its embeddings."""
    import transformers

    sizes = {"vocab_size": 19, "hidden_size": 16, "num_hidden_layers": 5, "num_attention_heads": 2}
    if kind == "llama":
        given = transformers.LlamaConfig(**sizes, intermediate_size=24, tie_word_embeddings=True)
    else:
        given = transformers.GPT2Config(**sizes, n_positions=16, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return transformers.AutoModelForCausalLM.from_config(given)


def padded(rows):
    codes = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": codes, "attention_mask": (codes > 0).long(), "labels": codes.masked_fill(codes == 0, -100)}


def use_language_model(config, kind):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 19, (3 + number % 11,), generator=generator) for number in range(23)]
    config.model, config.step = L(language_model)(kind=kind), None
    config.optimizer = L(torch.optim.SGD)(lr=0.1, momentum=0.9)
    config.dataloader_train = DataLoader(rows, batch_size=2, shuffle=True, collate_fn=padded)
    config.dataloader_val = DataLoader(rows[:5], batch_size=2, collate_fn=padded)
    styles = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
    config.model_parallel.tensor_plan = {f"model.layers.*.mlp.{name}": style for name, style in styles.items()}


class CountsCalls(Callback):
    calls = 0

    def on_before_forward(self, ctx):
        self.calls += ctx.training

    def on_iteration_end(self, ctx):
        ctx.log(calls=self.calls)


def frozen_head():
    (model := Stack()).head.requires_grad_(False)
    return model


def on_ranks(*launches):
    """Each launch is a list of `make`'s arguments, for one number of ranks. Returns the errors, by run and rank."""
    Path("launches.json").write_text(json.dumps(launches))
    process = start_python(__file__, GLOO_SOCKET_IFNAME="lo")
    try:
        result = finish(process, timeout=1500)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert result.code == 0, result.err
    return json.loads(result.out)


def train_as_a_script(arguments):
    """Each job stands for a program of its own, which the stop of an earlier one has not ended."""
    with contextlib.ExitStack() as stack:
        if arguments.get("kind") == "trouble":
            Trouble.clock, Trouble.storage = Clock().start(), Storage()
            stack.callback(Trouble.clock.stop)
            stack.callback(Trouble.storage.mend)
        names = {"__name__": "__main__", "__file__": __file__, "train": train, "config": make(**arguments)}
        exec(compile("train(config)", __file__, "exec"), names)


def be_rank(rank, count, steps, store):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), ONWARD_STORE_FILE=store)
    failures = {}
    with Path(f"rank{rank}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    for arguments in steps:
        print(arguments, time.process_time(), file=sys.stderr)
        try:
            train_as_a_script(arguments)
        except OnwardError as error:
            failures[arguments["run"]] = f"{type(error).__name__}: {error}"
    Path(f"rank{rank}.json").write_text(json.dumps(failures))


def launch(steps, store):
    count, fork = LAYOUTS[steps[0]["layout"]][0], multiprocessing.get_context("fork")
    running = [fork.Process(target=be_rank, args=(rank, count, steps, store)) for rank in range(count)]
    for process in running:
        process.start()
    while running:
        multiprocessing.connection.wait([each.sentinel for each in running])
        if any(each.exitcode for each in running):
            for each in running:
                each.kill()
            sys.exit("\n".join(Path(f"rank{rank}.log").read_text()[-3000:] for rank in range(count)))
        running = [each for each in running if each.exitcode != 0]
    errors = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(count)]
    return {run: [each.get(run) for each in errors] for of_rank in errors for run in of_rank}


if __name__ == "__main__":
    # With more ranks than cores, gloo's thread spins when it preempts the one that holds its lock. This stops that.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for module in ("onward.train.training", "onward.parallel.replicated", "onward.parallel.split", "torch._dynamo"):
        importlib.import_module(module)  # Once, for all ranks.
    # What a process pays for only once is paid before the forks, and no rank waits for the disk.
    os.fsync = os.fdatasync = lambda descriptor: None
    start_autograd()
    train(make("warm-up", "one", trainer={"max_iter": 1, **COMPILED}))
    torch._dynamo.reset()
    gc.collect()
    gc.freeze()
    errors = {}
    for number, steps in enumerate(json.loads(Path("launches.json").read_text())):
        errors |= launch(steps, str(Path(f"store{number}").absolute()))
    print(json.dumps(errors))
