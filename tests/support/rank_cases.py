"""Models that are hard on a layout, each small enough to be trained by a plain loop too."""

import functools
import os
import types
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from onward import Callback, Config
from onward import LazyCall as L

ITERATIONS, PASSES = 4, 2  # In the global batch; a layout of more data-parallel ranks doubles the passes.
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def between(self, hidden):
        return hidden.tanh()

    def forward(self, hidden):
        return hidden + self.down(self.between(self.up(hidden)))


class Net(nn.Module):
    def __init__(self, block=Block, depth=2):
        super().__init__()
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def error(model, batch, iteration):
    return (model(batch) - batch.sum(-1, keepdim=True)).square().mean()


class Rotates(Block):
    def __init__(self):
        super().__init__()
        self.turn = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.register_buffer("phase", torch.randn(4, dtype=torch.complex64))

    def forward(self, hidden):
        return (super().forward(hidden) * self.turn * self.phase).real.contiguous()


class Grows(Block):
    """Its tables follow the longest sequence that this rank has seen."""

    def __init__(self):
        super().__init__()
        self.register_buffer("saved", torch.zeros(1, 1))
        self.register_buffer("cached", torch.zeros(1, 1), persistent=False)

    def forward(self, hidden):
        length = hidden.shape[1]
        if length > len(self.saved):
            self.saved = torch.arange(float(length)).sin()[:, None]
        if length > len(self.cached):
            self.cached = torch.arange(float(length)).cos()[:, None]
        return super().forward(hidden + self.saved[:length] * self.cached[:length])


class WideNorm(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4, dtype=torch.float64)

    def forward(self, hidden):
        return super().forward(self.norm(hidden.double()).float())


class Adapted(Block):
    """An adapter on a larger frozen base of a narrower type."""

    def __init__(self):
        super().__init__()
        self.base = nn.Embedding(100, 4, dtype=torch.bfloat16).requires_grad_(False)

    def forward(self, hidden):
        return super().forward(hidden + self.base.weight[:50].float().mean(0))


class Experts(Block):
    """Sequences of each length have an expert, and one expert has none."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({str(number): nn.Linear(4, 4) for number in range(4)})

    def forward(self, hidden):
        return super().forward(self.experts[str(hidden.shape[1] % 3)](hidden))


class NormsHeads(Block):
    """All heads have the same norm, whose weight each tensor-parallel rank holds whole."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)

    def between(self, hidden):
        return self.norm(hidden.unflatten(-1, (-1, 4))).flatten(-2)


class Gated(Block):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 8)

    def forward(self, hidden):
        return self.down(self.up(hidden) * self.gate(hidden).chunk(2, -1)[0])


class CommonNoise(Block):
    def between(self, hidden):
        return hidden * torch.rand(hidden.shape)


class Attends(Block):
    """All heads get the same input, so only their dropout can tell them apart."""

    def between(self, hidden):
        heads = (hidden * 0 + 1).unflatten(-1, (-1, 4)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
        with Path(f"heads{os.environ['RANK']}").open("a") as file:
            print(mixed.tolist(), file=file)
        return mixed.transpose(1, 2).flatten(-2)


class Router(nn.Linear):
    balance = None

    def forward(self, hidden):
        gates = super().forward(hidden).softmax(-1)
        self.balance = gates.mean((0, 1)).square().sum()
        return hidden * gates[..., :1]


class Routed(Block):
    """Leaves terms for the loss in attributes. `spare` is the only way to the gradient of `probe`."""

    def __init__(self):
        super().__init__()
        self.router, self.probe, self.size = Router(4, 2), nn.Linear(4, 1), 0.0

    def forward(self, hidden):
        self.size, self.spare = hidden.square().mean(), self.probe(hidden).square().mean()
        self.kept = hidden.repeat(300, 1, 1)  # Too large to be sent.
        return super().forward(self.router(hidden))


def with_terms(model, batch, iteration):
    loss = error(model, batch, iteration) + sum(each.size * each.router.balance for each in model.blocks)
    return loss + model.blocks[0].spare if iteration == 2 else loss


def with_found_terms(model, batch, iteration):
    return error(model, batch, iteration) + sum(each.balance for each in model.modules() if isinstance(each, Router))


def with_kept_activations(model, batch, iteration):
    return error(model, batch, iteration) + model.blocks[0].kept.mean()


def with_late_activations(model, batch, iteration):
    loss = error(model, batch, iteration)
    return loss + getattr(model.blocks[0], "kept", loss * 0).mean() if iteration == 2 else loss


def with_penalty(model, batch, iteration):
    return error(model, batch, iteration) + model.blocks[0].up.weight.square().sum()


def with_late_penalty(model, batch, iteration):
    return error(model, batch, iteration) + sum(each.square().sum() for each in model.parameters() if iteration == 2)


def with_hooked_term(model, batch, iteration, layer=0):
    terms = []
    with model.blocks[layer].up.register_forward_hook(lambda _, args, output: terms.append(output.square().mean())):
        return error(model, batch, iteration) + sum(terms)


class GivesTerm(Block):
    def forward(self, hidden):
        return super().forward(hidden), hidden.square().mean()


class SumsTerms(Net):
    def forward(self, inputs):
        hidden, total = self.first(inputs), 0
        for block in self.blocks:
            hidden, term = block(hidden)
            total = total + term
        return self.head(hidden) + total


class Conditioned(Block):
    """It uses a weight twice, takes a product of two weights, and shares its condition with the other layers."""

    def __init__(self):
        super().__init__()
        self.twice, self.mix, self.query = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(torch.randn(1, 1, 4))

    def forward(self, hidden, condition):
        return super().forward(self.twice(self.twice(hidden).tanh() * condition) + self.mix(self.query))


class Conditions(Net):
    def forward(self, inputs):
        hidden = self.first(inputs)
        condition = self.first(inputs.mean(1, keepdim=True)).sigmoid()
        for block in self.blocks:
            hidden = block(hidden, condition)
        return self.head(hidden)


class Recomputes(Block):
    def __init__(self, reentrant):
        super().__init__()
        self.after, self.reentrant = nn.Linear(4, 4), reentrant

    def forward(self, hidden):
        return self.after(checkpoint(super().forward, hidden, use_reentrant=self.reentrant))


class Drops(Block):
    """The length of its output depends on its input's values."""

    def forward(self, hidden):
        return super().forward(torch.cat([hidden[:, :1], hidden[:, hidden[0, :, 0] > 0]], 1))


def size_of_output(model, batch, iteration):
    return model(batch).square().mean()


class KeepsState(Net):
    """What comes before its layers has a buffer, a counter and a generator, which each call in training advances."""

    def __init__(self):
        super().__init__(depth=4)
        self.register_buffer("mean", torch.zeros(4))
        self.calls, self.generator = 0, torch.Generator().manual_seed(0)

    def forward(self, inputs):
        if torch.is_grad_enabled():
            self.calls += 1
            self.mean.lerp_(inputs.mean((0, 1)) + torch.rand(4, generator=self.generator), 0.5)
        return super().forward(inputs - self.mean + self.calls / 10) + self.mean.sum()


def changing_its_batch(model, batch, iteration):
    return error(model, batch.mul_(0.5) if torch.is_grad_enabled() else batch, iteration)


NOISE = torch.Generator()


def with_own_noise(model, batch, iteration):
    return error(model, batch + torch.randn(batch.shape, generator=NOISE), iteration)


class Detaches(Block):
    def forward(self, hidden):
        return super().forward(hidden.detach())


def detached():
    """No gradient reaches its first two layers, so they must not decay either."""
    model = Net(depth=4)
    model.blocks[2] = Detaches()
    return model


class HalvesInPlace(torch.autograd.Function):
    """Its backward pass writes over the gradient that it is given, as some fused kernels do."""

    @staticmethod
    def forward(ctx, hidden):
        return hidden / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.div_(2)


class Fused(Block):
    def forward(self, hidden):
        return HalvesInPlace.apply(hidden) + self.down(self.up(hidden).tanh())


class Masked(Block):
    def forward(self, hidden, mask=None):
        if mask is None:
            return super().forward(hidden), (hidden > 0).repeat(300, 1, 1)
        return super().forward(hidden * mask[:2])


class SharesMask(Net):
    """The first layer makes a mask for the others, which is larger than its output."""

    def forward(self, inputs):
        hidden, mask = self.blocks[0](self.first(inputs))
        for block in self.blocks[1:]:
            hidden = block(hidden, mask)
        return self.head(hidden)


class TakesSkip(Block):
    def forward(self, hidden, skip=0):
        return super().forward(hidden + skip)


class LongSkip(Net):
    def forward(self, inputs):
        hidden = skip = self.blocks[0](self.first(inputs))
        for block in self.blocks[1:-1]:
            hidden = block(hidden)
        return self.head(self.blocks[-1](hidden, skip))


class ReusesValues(Block):
    def forward(self, hidden, shared):
        return super().forward(hidden + shared.setdefault("values", hidden.tanh()))


class SharesDict(Net):
    def forward(self, inputs):
        hidden, shared = self.first(inputs), {}
        for block in self.blocks:
            hidden = block(hidden, shared)
        return self.head(hidden)


class ReusesAttribute(Block):
    def forward(self, hidden, shared):
        return super().forward(hidden + vars(shared).setdefault("values", hidden.tanh()))


class SharesObject(Net):
    def forward(self, inputs):
        hidden, shared = self.first(inputs), types.SimpleNamespace()
        for block in self.blocks:
            hidden = block(hidden, shared)
        return self.head(hidden)


class SharesNested(Net):
    def forward(self, inputs):
        hidden, shared = self.first(inputs), types.SimpleNamespace(inner=types.SimpleNamespace())
        for block in self.blocks:
            hidden = block(hidden, shared)
        return self.head(hidden)


class ReusesNested(ReusesAttribute):
    def forward(self, hidden, shared):
        return super().forward(hidden, shared.inner)


LEFT_BEHIND = {}


def swapped(holder, hidden):
    """What the layer before has left there."""
    earlier, holder["hidden"] = holder.get("hidden"), hidden
    return earlier if earlier is not None and earlier.shape == hidden.shape else 0


class ReusesGlobal(Block):
    def forward(self, hidden):
        return super().forward(hidden + swapped(LEFT_BEHIND, hidden.detach()))


class ReusesHolder(Block):
    def forward(self, hidden):
        holder = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return super().forward(hidden + swapped(holder, hidden.mean(1, keepdim=True)))


def sharing(holder):
    model = Net(ReusesHolder, 4)
    for block in model.blocks:
        block.holder = holder
    return model


class CachesInGlobal(Block):
    def forward(self, hidden):
        length = hidden.shape[1]
        return super().forward(hidden + LEFT_BEHIND.setdefault(length, torch.arange(length)[:, None].cos()))


def shares_frozen():
    model = SharesDict(ReusesValues, 4).requires_grad_(False)
    model.head.requires_grad_(True)
    return model


def with_slope(model, batch, iteration, first=0):
    """The input also reaches the output round the layers, so torch finds a gradient without them."""
    if iteration < first or not torch.is_grad_enabled():
        return error(model, batch, iteration)
    output = model(batch.requires_grad_()) + batch.sum(-1, keepdim=True)
    (slope,) = torch.autograd.grad(output.sum(), batch, create_graph=True)
    return output.square().mean() + slope.square().mean()


class Decays(Net):
    def __init__(self, size):
        super().__init__()
        self.scale = nn.Parameter(torch.full((size,), 2.0))

    def forward(self, inputs):
        output = super().forward(inputs)
        self.scale.data.mul_(0.9 if torch.is_grad_enabled() else 1)
        return output * self.scale.mean()


def bare():
    """Its stages end on a tensor-parallel share, or on a sum of shares that is still under way."""
    return nn.Sequential(*(nn.Linear(*sizes) for sizes in ((4, 8), (8, 4), (4, 8), (8, 1))))


def frozen():
    model = Net(depth=4)
    for part in (model.first, model.blocks[0], model.blocks[1].down):
        part.requires_grad_(False)
    return model


def thaw(model, iteration):
    """What is frozen at first trains from the second iteration on, and the head rests for the third."""
    for name, parameter in model.named_parameters():
        if iteration:
            parameter.requires_grad_(iteration != 2 or not name.startswith("head"))


def thawing(model, batch, iteration):
    thaw(model, iteration)
    return error(model, batch, iteration)


class Case(NamedTuple):
    layouts: str
    model: Callable
    step: Callable = error
    before: Callable = lambda model, iteration: None
    refusal: str = ""
    plan: dict = PLAN


DEEP = functools.partial(Net, depth=4)  # Enough for two stages on each of two ranks.
TWO_STAGES = "pp2-interleaved pp2-zero"
CASES = {
    "complex": Case("ddp2 fsdp2", lambda: Net(Rotates)),
    "growing buffers": Case("ddp2 fsdp2 pp2 pp2-interleaved", lambda: DEEP(Grows)),
    "two trained dtypes": Case("ddp2 fsdp2 hybrid", lambda: Net(WideNorm)),
    "frozen dtype": Case("fsdp2", lambda: Net(Adapted)),
    "thawed": Case("ddp2 fsdp2 tp2 pp2 hybrid fsdp-pp fsdp-pp-zero", frozen, before=thaw),
    "thawed in the step": Case("ddp2 fsdp2", frozen, thawing),
    "experts": Case("ddp2 fsdp2 ddp4", lambda: Net(Experts)),
    "experts by rank": Case("hybrid", lambda: Net(Experts), refusal="use ddp"),
    "norm of heads": Case("tp2 fsdp-tp", lambda: Net(NormsHeads)),
    "attention dropout": Case("", lambda: Net(Attends)),
    "whole gate": Case("tp2", lambda: Net(Gated), refusal="tensor_plan too"),
    "common noise": Case("tp2", lambda: Net(CommonNoise), refusal="rand_like"),
    "terms in attributes": Case(f"pp2 pp4 tp-pp fsdp-pp {TWO_STAGES}", lambda: DEEP(Routed), with_terms),
    "terms in outputs": Case(f"pp2 pp4 {TWO_STAGES}", lambda: SumsTerms(GivesTerm, 4)),
    "found terms": Case("pp2 pp2-interleaved", lambda: DEEP(Routed), with_found_terms),
    "kept activations": Case("pp2 pp2-zero", lambda: DEEP(Routed), with_kept_activations, refusal="in its layer"),
    "late activations": Case("pp2 pp2-zero", lambda: DEEP(Routed), with_late_activations, refusal="in its layer"),
    "penalty": Case("pp2 pp2-zero", DEEP, with_penalty, refusal="in its layer"),
    "late penalty": Case("pp2 pp2-zero", DEEP, with_late_penalty, refusal="in its layer"),
    "hooked term": Case("pp2 pp2-zero", DEEP, with_hooked_term, refusal="in its layer"),
    "hooked second layer": Case("pp2-zero", DEEP, functools.partial(with_hooked_term, layer=1), refusal="in its layer"),
    "shared condition": Case("pp2-zero fsdp-pp-zero", lambda: Conditions(Conditioned, 4)),
    "own recomputation": Case("fsdp-pp-zero", lambda: DEEP(lambda: Recomputes(False))),
    "reentrant recomputation": Case("pp2-zero", lambda: DEEP(lambda: Recomputes(True))),
    "shapes from values": Case("pp2 pp2-zero", lambda: DEEP(Drops), size_of_output),
    "state before the layers": Case("pp2 pp2-interleaved", KeepsState, changing_its_batch),
    "detached": Case("pp2 fsdp-pp-zero", detached),
    "overwritten gradient": Case("pp2-zero", lambda: DEEP(Fused)),
    "large mask": Case("pp2", lambda: SharesMask(Masked, 4)),
    "long skip": Case("pp2-zero", lambda: LongSkip(TakesSkip, 4), refusal="skip ahead"),
    "shared dict": Case("pp2", lambda: SharesDict(ReusesValues, 4), refusal="list or dict"),
    "shared while frozen": Case("pp2", shares_frozen, refusal="list or dict"),
    "shared object": Case("pp2", lambda: SharesObject(ReusesAttribute, 4), refusal="another object"),
    "shared nested object": Case("pp2", lambda: SharesNested(ReusesNested, 4), refusal="another object"),
    "shared global": Case("pp2 pp2-zero", lambda: Net(ReusesGlobal, 4), refusal="into a global"),
    "shared attribute": Case("pp2", lambda: sharing({}), refusal="that layers share"),
    "shared module": Case("pp2", lambda: sharing(nn.Module()), refusal="that layers share"),
    "cache in a global": Case("pp2", lambda: Net(CachesInGlobal, 4)),
    "slope": Case("pp2 pp2-zero", DEEP, with_slope, refusal="autograd.grad"),
    "late slope": Case("pp2", DEEP, functools.partial(with_slope, first=1), refusal="autograd.grad"),
    "decaying scale": Case("pp2", lambda: Decays(1)),
    "decaying table": Case("pp2", lambda: Decays(5000), refusal="writes to a large parameter"),
    "bare": Case("tp-pp-zero", bare, plan={"[02]": "colwise", "[13]": "rowwise"}),
    "own noise": Case("pp2-interleaved", DEEP, with_own_noise, refusal="use the 1f1b schedule"),
}


def batches(passes):
    """Of sequences whose lengths differ, and mostly grow."""
    generator = torch.Generator().manual_seed(0)
    lengths = [2 + number + 2 * (number % 2) for number in range(ITERATIONS * passes)]
    return [torch.randn(2, length, 4, generator=generator) for length in lengths]


def optimizer_of(model):
    """With decay and momentum, a gradient of 0 is not the same as none, and one that is not averaged shows."""
    return torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=0.1)


def plain_loop(name, passes):
    """Returns the parameters, and the last validation loss."""
    case, data = CASES[name], batches(passes)
    torch.manual_seed(0)
    optimizer = optimizer_of(model := case.model())
    for iteration in range(ITERATIONS):
        case.before(model, iteration)
        optimizer.zero_grad()
        for batch in data[iteration * passes : (iteration + 1) * passes]:
            (case.step(model, batch.clone(), iteration) / passes).backward()
        optimizer.step()
    with torch.no_grad():
        return dict(model.named_parameters()), float(case.step(model, data[0], ITERATIONS))


class Before(Callback):
    def __init__(self, name):
        self.action = CASES[name].before

    def on_iteration_start(self, ctx):
        self.action(ctx.model, ctx.iteration)


def case_job(run, name, passes, trainer, parallel):
    case, data = CASES[name], batches(passes)
    trainer = {"seed": 0, "max_iter": ITERATIONS, "global_batch_size": 2 * passes, "device": "cpu", **trainer}
    return Config(
        model=L(model_of)(name=name),
        step=lambda model, batch, ctx: case.step(model, batch, ctx.iteration),
        optimizer=L(optimizer_of)(),
        dataloader_train=DataLoader([row for batch in data for row in batch], batch_size=2),
        dataloader_val=DataLoader(data[0], batch_size=2),
        job={"run_dir": run},
        checkpoint={"early_sanity_check": -1},
        trainer={**trainer, "skip_first_validation": True, "callbacks": {"before": L(Before)(name=name)}},
        model_parallel={"tensor_plan": case.plan, **parallel},
    )


def model_of(name):
    return CASES[name].model()
