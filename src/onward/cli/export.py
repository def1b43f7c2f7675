"""`onward export`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onward.cli.shared import RunArgument
from onward.errors import RefusedError
from onward.report.wording import printable

if TYPE_CHECKING:
    from onward.runs.checkpoints import Checkpoint


def export(
    run: RunArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT.safetensors", help="The file to write.", readable=False)],
    best: Annotated[bool, typer.Option("--best", help="From the best checkpoint, not the newest.")] = False,
    iteration: Annotated[int | None, typer.Option(metavar="N", help="From that iteration's checkpoint.")] = None,
) -> None:
    """Write a checkpoint's weights under the model's own key names."""
    if out.suffix != ".safetensors":
        raise RefusedError(f"{out} would be a safetensors file; give it a name that ends in .safetensors")
    if best and iteration is not None:
        raise RefusedError("--best and --iteration each choose a checkpoint; give only one")
    checkpoint = _first_good(_candidates(run, best, iteration))

    from onward.checkpoint.export import export_weights

    if left_out := export_weights(checkpoint, out):
        print(printable(f"warning: left out {', '.join(left_out)}, which safetensors cannot hold"), file=sys.stderr)
    print(printable(f"wrote the weights of iteration {checkpoint.iteration} to {out}"), file=sys.stderr)


def _candidates(run: Path, best: bool, iteration: int | None) -> list["Checkpoint"]:
    from onward.runs.checkpoints import best_of, list_checkpoints
    from onward.runs.directory import Run

    found = list_checkpoints(Run(run).checkpoints_path)
    if not found:
        raise RefusedError(f"{run} has no checkpoint; train it until it has saved one")
    if best:
        if (chosen := best_of(found)) is None:
            raise RefusedError(f"no checkpoint of {run} has a score for checkpoint.monitor; leave out --best")
        return [chosen]
    if chosen_ones := [each for each in reversed(found) if iteration in (None, each.iteration)]:
        return chosen_ones
    kept = ", ".join(str(each.iteration) for each in found)
    raise RefusedError(f"{run} has no checkpoint of iteration {iteration}; choose one of {kept}")


def _first_good(candidates: list["Checkpoint"]) -> "Checkpoint":
    damaged: list[str] = []
    for checkpoint in candidates:
        if (damage := checkpoint.damage()) is None:
            for complaint in damaged:
                print(printable(f"warning: {complaint}; falling back to an older one"), file=sys.stderr)
            return checkpoint
        damaged.append(f"{checkpoint.path} is DAMAGED ({damage})")
    raise RefusedError(f"{damaged[0]}; restore it from a copy, or choose another checkpoint")
