"""The `fusewright` command."""

import contextlib
import importlib.metadata
import io
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.segment import Segment, Segments
from rich.table import Table

import fusewright
from fusewright.cli import programs
from fusewright.cli.demo import run_demo
from fusewright.cli.exported import read_exported
from fusewright.cli.messages import explained, inert
from fusewright.report.wording import size_text
from fusewright.standalone.build import Destination
from fusewright.standalone.platforms import PLATFORMS
from fusewright.support.options import check_quantize

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
Archive = Annotated[Path, typer.Argument(metavar="MODEL.fw", help="An archive.", show_default=False)]
Threads = Annotated[int | None, typer.Option(help="The most threads that a call may use.", show_default=False)]
Recompile = Annotated[bool, typer.Option("--recompile", help="Ignore the machine code in the archive.")]
Trust = Annotated[
    bool, typer.Option("--trust", help="Treat someone else's archive as your own, which lets it run any code.")
]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"fusewright {importlib.metadata.version('fusewright')}")
        raise typer.Exit


@app.callback()
def commands(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A fusion compiler and static runtime for PyTorch."""
    # The name of a file, or one in an archive, need not be valid text.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command()
def demo() -> None:
    """Compile a small built-in transformer, check it against eager PyTorch, and time both."""
    with _step("Compiling"):
        rows = run_demo()
    _print_facts(rows)


@app.command("compile")
def compile_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A file from torch.export.save, or an archive.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Defaults to MODEL.fw, or for an archive, a name such as MODEL.int8.fw."),
    ] = None,
    threads: Threads = None,
    quantize: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Round the weights to int8, int4 or bfloat16.", show_default=False),
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time several schedules of each matmul and convolution.")
    ] = False,
    trust: Trust = False,
) -> None:
    """Compile an exported model to an archive, or an archive again.

    PyTorch unpickles parts of a .pt2 file, so it must be one you trust. Someone else's archive is checked.
    """
    start = time.perf_counter()
    with _step(f"Reading {model}"):
        programs.check_input(model)
        check_quantize(quantize)
        is_archive = programs.is_archive(model)
        output = output or model.with_suffix(f".{quantize or 'compiled'}.fw" if is_archive else ".fw")
        programs.check_destination(output, model)
        source = programs.load_either(model, recompile=False, trust=trust) if is_archive else read_exported(model)
    with _step("Compiling", spins=not (tune or quantize)):  # those have progress bars of their own
        program = programs.compile_either(source, threads=threads, quantize=quantize, tune=tune)
    with _step(f"Writing {output}"):
        program.save(output)
    typer.echo(f"Wrote {output} ({size_text(output.stat().st_size)}) in {time.perf_counter() - start:.1f} s")


@app.command()
def build(
    archive: Archive,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the files go.")] = Path("out"),
    target: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(PLATFORMS)}. Defaults to this system.", show_default=False)
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="Starts the names of the files and C functions. Defaults to MODEL.", show_default=False),
    ] = None,
    trust: Trust = False,
) -> None:
    """Build an archive into a library with a C interface, which runs without PyTorch. No code in the archive is run."""
    start = time.perf_counter()
    with _step("Building", spins=False):  # it has a progress bar of its own
        programs.check_input(archive)
        to = Destination.of(output, target, programs.name_for(archive) if name is None else name)
        programs.load_either(archive, recompile=True, trust=trust).build(output, target, to.name)
    library, weights = (size_text((output / each).stat().st_size) for each in (to.library, f"{to.name}.weights"))
    seconds = time.perf_counter() - start
    typer.echo(f"Wrote {output / to.library} ({library}) and its weights ({weights}) in {seconds:.1f} s")


@app.command()
def inspect(
    archive: Archive,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as a page.")] = None,
    trust: Trust = False,
) -> None:
    """Show an archive's arguments, kernels, fallbacks and memory. No code in the archive is run."""
    with _step(f"Compiling the graph in {archive}"):
        programs.check_input(archive)
        if html is not None:
            programs.check_destination(html, archive)
        program = fusewright.load(archive, recompile=True, trust=trust)
        facts = programs.describe(program, archive, trust=trust)
        report = program.report
        if html is not None:
            report.to_html(html)
    _print_facts(facts)
    _print("", report)
    if html is not None:
        typer.echo(f"\nWrote {html}")


@app.command()
def bench(
    archive: Archive,
    size: Annotated[
        list[str] | None, typer.Option(metavar="SYMBOL=N", help="A dynamic size, as `inspect` names it.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure for.")] = 2.0,
    threads: Threads = None,
    profile: Annotated[bool, typer.Option("--profile", help="Also show the time of each instruction.")] = False,
    recompile: Recompile = False,
    trust: Trust = False,
) -> None:
    """Time an archive on made-up inputs."""
    with _step(f"Loading {archive}"):
        programs.check_input(archive)
        program = fusewright.load(archive, recompile, threads=threads, trust=trust)
    with _step("Measuring"):
        facts, arguments = programs.measure(program, size or [], seconds)
        timings = program.clone().profile(**arguments) if profile else None
    _print_facts(facts)
    if timings is not None:
        _print("", timings)


def _console(*, stderr: bool = False) -> Console:
    return Console(highlight=False, markup=False, emoji=False, stderr=stderr)


def _print(*parts: object) -> None:
    """Prints tables whose text may come from an archive, and so must not be able to command the terminal."""
    console = _console()
    for part in parts:
        rendered = console.render(part)  # type: ignore[arg-type]
        console.print(Segments(Segment(inert(each.text), each.style) for each in rendered), end="")


def _print_facts(facts: Mapping[str, str]) -> None:
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column()
    table.add_column(overflow="fold")
    for label, text in facts.items():
        table.add_row(label, text)
    _print(table)


@contextlib.contextmanager
def _step(description: str, *, spins: bool = True) -> Iterator[None]:
    """Shows progress on a terminal, and ends the command with the cause, and no traceback, if the step fails."""
    console = _console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False))
    try:
        with Progress(
            *columns, TimeElapsedColumn(), console=console, transient=True, disable=not (spins and console.is_terminal)
        ) as progress:
            progress.add_task(description)
            yield
    except Exception as error:
        typer.echo(f"fusewright: {inert(explained(error))}", err=True)
        raise typer.Exit(1) from error


def main() -> None:
    app(prog_name="fusewright")
