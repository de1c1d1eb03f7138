"""The script of a `Sandbox`'s process. It imports nothing of Fusewright's, so it starts at once.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or from filling the memory. And a
schema can make llguidance work for minutes, or overflow its stack. Here any of that ends only this process.

It answers each line of JSON, which names one of `_JOBS`, with a line that has the `result` or an `error`.
"""

import datetime
import faulthandler
import functools
import json
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

_LONGEST_ERROR = 500
_MOST_BYTES = 1 << 30
_MOST_ADDED_CHARACTERS = 1 << 20
# Less than any thread has that will compile a grammar again.
_STACK_BYTES = 1 << 20


class _GenerationBlocks(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.cache
def _compiled(source: str) -> Callable[..., str]:
    """The function that renders a template with all that transformers offers it."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source).render


def _render(source: str, variables: dict[str, Any]) -> str:
    text = _compiled(source)(variables)
    # Indented JSON may be several times as long as it came.
    if len(text) > _MOST_ADDED_CHARACTERS and len(text) > _MOST_ADDED_CHARACTERS + 4 * len(json.dumps(variables)):
        raise ValueError("it writes too much text")
    return text


def _try_grammars(grammars: list[str]) -> list[str]:
    """Why llguidance refuses each, or nothing if it does not."""
    import llguidance

    errors = []
    for grammar in grammars:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        errors.append(matcher.get_error()[:_LONGEST_ERROR])
    return errors


_JOBS: dict[str, Callable[..., Any]] = {"render": _render, "try_grammars": _try_grammars}


def _answer(job: str, arguments: list[Any]) -> dict[str, Any]:
    try:
        return {"result": _JOBS[job](*arguments)}
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:
        return {"error": str(error)[:_LONGEST_ERROR]}


def _serve(seconds: float) -> None:
    for line in sys.stdin.buffer:
        # Its watchdog needs no GIL, so it also ends a single long operation.
        faulthandler.dump_traceback_later(seconds, exit=True)
        answer = _answer(*json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


def main() -> None:
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        most = _MOST_BYTES if hard == resource.RLIM_INFINITY else min(_MOST_BYTES, hard)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[float(sys.argv[1])]).start()


if __name__ == "__main__":
    main()
