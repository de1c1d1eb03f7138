"""The `fusewright` command."""

import contextlib
import importlib.metadata
import io
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer
from rich.segment import Segment, Segments
from rich.table import Table

import fusewright
from fusewright.cli import programs
from fusewright.cli.chat import chat
from fusewright.cli.demo import run_demo
from fusewright.cli.exported import read_exported
from fusewright.cli.messages import inert
from fusewright.cli.serve import serve
from fusewright.cli.terminal import Kind, Quantize, Threads, Trust, logged_step, plain_console, step
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks import registry
from fusewright.hub.tasks.task import Options
from fusewright.report.wording import size_text
from fusewright.serving.program import check_threads
from fusewright.standalone.build import Destination
from fusewright.standalone.platforms import PLATFORMS
from fusewright.support.errors import OptionError
from fusewright.support.options import check_quantize

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
Archive = Annotated[Path, typer.Argument(metavar="MODEL.fw", help="An archive.", show_default=False)]
Recompile = Annotated[bool, typer.Option("--recompile", help="Ignore the machine code in the archive.")]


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
    with step("Compiling"):
        rows = run_demo()
    _print_facts(rows)


@app.command("compile")
def compile_command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A model's name on the Hugging Face hub, its folder, a file from torch.export.save, or an archive.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Defaults to MODEL.fw, or for an archive, a name such as MODEL.int8.fw."),
    ] = None,
    threads: Threads = None,
    quantize: Quantize = None,
    task: Kind = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time several schedules of each matmul and convolution.")
    ] = False,
    trust: Trust = False,
) -> None:
    """Compile a pretrained or exported model to an archive, or an archive again.

    A pretrained model is checked against eager PyTorch, and its own code is never run.

    PyTorch unpickles parts of a .pt2 file, so it must be one you trust. Someone else's archive is checked.
    """
    start = time.perf_counter()
    options = Options(quantize, threads, tune)
    with step("", spins=False):
        check_quantize(quantize)
        check_threads(threads)
        if task is not None:
            registry.check_kind(task)
        if registry.is_file(model):
            output = _compile_file(Path(model), output, task, options, trust=trust)
        else:
            output = _compile_pretrained(Pretrained(model), output, task, options)
    typer.echo(f"Wrote {output} ({size_text(output.stat().st_size)}) in {time.perf_counter() - start:.1f} s")


def _compile_file(model: Path, output: Path | None, kind: str | None, options: Options, *, trust: bool) -> Path:
    with step(f"Reading {model}"):
        programs.check_input(model)
        is_archive = programs.is_archive(model)
        if kind is not None and not is_archive:
            raise OptionError(f"--task is for a pretrained model, and {model} is an exported one")
        output = output or model.with_suffix(f".{options.quantize or 'compiled'}.fw" if is_archive else ".fw")
        programs.check_destination(output, model)
        source = registry.load_either(model, trust=trust) if is_archive else read_exported(model)
        if kind is not None:
            registry.task_in(source, model, kind).close()  # type: ignore[arg-type]
    with step("Compiling", spins=not (options.tune or options.quantize)):  # those have progress bars of their own
        program = registry.compile_either(source, **options._asdict())
    with step(f"Writing {output}"):
        program.save(output)
    return output


def _compile_pretrained(source: Pretrained, output: Path | None, kind: str | None, options: Options) -> Path:
    output = output or Path(f"{source.name.rpartition('/')[2]}.fw")
    programs.check_destination(output)
    task = registry.compile_task(source, kind, options, logged_step)
    with contextlib.closing(task), logged_step(f"Writing {output}"):
        task.save(output)
    typer.echo(f"Compiled for {task.kind}. On a few trial inputs, its relative error from eager is {task.error:.2g}")
    return output


app.command()(chat)
app.command()(serve)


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
    with step("Building", spins=False):  # it has a progress bar of its own
        programs.check_input(archive)
        to = Destination.of(output, target, programs.name_for(archive) if name is None else name)
        registry.load_either(archive, recompile=True, trust=trust).build(output, target, to.name)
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
    with step(f"Compiling the graph in {archive}"):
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
    with step(f"Loading {archive}"):
        programs.check_input(archive)
        program = fusewright.load(archive, recompile, threads=threads, trust=trust)
    with step("Measuring"):
        facts, arguments = programs.measure(program, size or [], seconds)
        timings = program.clone().profile(**arguments) if profile else None
    _print_facts(facts)
    if timings is not None:
        _print("", timings)


def _print(*parts: object) -> None:
    """Prints tables whose text may come from an archive, and so must not be able to command the terminal."""
    console = plain_console()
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


def main() -> None:
    app(prog_name="fusewright")
