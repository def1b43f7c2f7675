"""What a pipeline's stage leaves for later layers, without the ranks that `test_layouts.py` has."""

import dataclasses
import functools
import types
import weakref

import pytest
import torch
from torch import nn

from onward.parallel.outputs import tensors_in
from onward.parallel.reach import ReachWatch

SHARED = {}


@dataclasses.dataclass(slots=True)
class Slotted:
    hidden: object = None


class Odd(dict):
    __slots__ = ()
    __module__ = None

    def __getattr__(self, name):
        return self[name]

    def values(self):
        yield from ()


class Plain(nn.Module):
    def __init__(self, held=None):
        super().__init__()
        self.held = held


class InComprehension(nn.Module):
    def forward(self, keys):
        return [SHARED[key] for key in keys]


class InProperty(nn.Module):
    @property
    def earlier(self):
        return SHARED["hidden"]


class InDefault(nn.Module):
    def forward(self, shared=SHARED):
        return shared


def verdicts(later, write, batch_size=2, passes=1):
    SHARED.clear()
    watch, found = ReachWatch([Plain(), later], 1), []
    for number in range(passes):
        hidden = torch.randn(batch_size, 5, 4)
        watch.begin([hidden], is_checked=not number)
        write(hidden)
        found.append(watch.finds_activation(hidden))
    return found


def share(hidden):
    SHARED["hidden"] = hidden


@pytest.mark.parametrize(
    "later", [InComprehension(), InProperty(), InDefault(), Plain(SHARED.get), Plain(functools.partial(dict, SHARED))]
)
def test_a_global_is_found_however_a_layer_names_it(later):
    assert verdicts(later, share) == [True]


def test_a_global_that_no_later_layer_names_is_let_be():
    assert verdicts(Plain(), share, passes=2) == [False, False]


def test_slots_and_writes_in_place_are_found():
    holder, buffer = Slotted(), torch.zeros(2, 5, 4)
    assert verdicts(Plain(holder), lambda hidden: setattr(holder, "hidden", hidden)) == [True]
    assert verdicts(Plain(weakref.ref(buffer)), buffer.copy_) == [True]


def test_with_one_sample_only_the_second_pass_tells_a_cache_from_an_activation():
    assert verdicts(InDefault(), lambda _: SHARED.setdefault("cos", torch.ones(1, 5, 4)), 1, 3) == [False] * 3
    assert verdicts(InDefault(), share, 1, 2) == [False, True]


def test_odd_objects_are_looked_into_without_running_their_code():
    odd = Odd(dead=weakref.proxy(Plain()))
    assert verdicts(Plain(odd), lambda hidden: odd.update(hidden=hidden)) == [True]


@pytest.mark.parametrize("container", [list, tuple, lambda each: dict(enumerate(each))])
def test_each_layers_own_entry_of_a_cache_stays_shut(container):
    entry = types.SimpleNamespace(keys=torch.ones(1))
    assert tensors_in(types.SimpleNamespace(layers=container([entry]))) == []
    assert tensors_in(types.SimpleNamespace(inner=entry)) == [entry.keys]
