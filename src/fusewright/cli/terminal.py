"""What the commands share: their common options, and how they show progress and failure."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from fusewright.cli.messages import explained, inert
from fusewright.hub.tasks.registry import KINDS

Threads = Annotated[int | None, typer.Option(help="The most threads that a call may use.", show_default=False)]
Trust = Annotated[
    bool, typer.Option("--trust", help="Treat someone else's archive as your own, which lets it run any code.")
]
Quantize = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="Round the weights to int8, int4 or bfloat16.", show_default=False)
]
Kind = Annotated[
    str | None,
    typer.Option("--task", metavar="TASK", help=f"One of {', '.join(KINDS)}. Inferred by default.", show_default=False),
]


def plain_console(*, stderr: bool = False) -> Console:
    return Console(highlight=False, markup=False, emoji=False, stderr=stderr)


@contextlib.contextmanager
def step(description: str, *, spins: bool = True) -> Iterator[None]:
    """Shows progress on a terminal, and ends the command with the cause, and no traceback, if the step fails."""
    console = plain_console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False))
    try:
        with Progress(
            *columns, TimeElapsedColumn(), console=console, transient=True, disable=not (spins and console.is_terminal)
        ) as progress:
            progress.add_task(inert(description))
            yield
    except typer.Exit:  # a step within this one has failed, and has said why
        raise
    except Exception as error:
        typer.echo(f"fusewright: {inert(explained(error))}", err=True)
        raise typer.Exit(1) from error


@contextlib.contextmanager
def logged_step(description: str, *, spins: bool = True) -> Iterator[None]:
    """A step of work that takes minutes, which also leaves a line: a log has no spinner to show that it is alive."""
    typer.echo(inert(description), err=True)
    with step("", spins=spins):
        yield
