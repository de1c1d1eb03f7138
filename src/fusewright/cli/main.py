"""The `fusewright` command."""

import typer
from rich.console import Console
from rich.table import Table

from fusewright.cli.demo import run_demo

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def commands() -> None:
    """A fusion compiler and static runtime for PyTorch."""


@app.command()
def demo() -> None:
    """Compile a small built-in transformer, check it against eager PyTorch, and time both."""
    console = Console(highlight=False, markup=False)
    try:
        with console.status("Compiling"):
            rows = run_demo()
    except Exception as error:
        typer.echo(f"fusewright: {_one_line(error)}", err=True)
        raise typer.Exit(1) from error
    table = Table(show_header=False, box=None)
    for label, text in rows.items():
        table.add_row(label, text)
    console.print(table)


def _one_line(error: BaseException) -> str:
    # Dynamo wraps a backend's error in advice of its own.
    error = getattr(error, "inner_exception", error)
    return str(error).strip().partition("\n")[0] or type(error).__name__


def main() -> None:
    app(prog_name="fusewright")
