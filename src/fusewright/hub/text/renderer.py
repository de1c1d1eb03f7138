"""The script of the process that renders a chat template. It imports nothing of Fusewright's, so it starts at once.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or from filling the memory.
Here either ends only this process. It reads the template and its limits as a line of JSON, and then answers each line
of variables with a line that has the `text`, or an `error`.
"""

import datetime
import faulthandler
import functools
import json
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

_LONGEST_ERROR = 500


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


def _answer(source: str, line: bytes, most_added: int) -> dict[str, str]:
    try:
        text = _compiled(source)(json.loads(line))
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:
        return {"error": str(error)[:_LONGEST_ERROR]}
    # Indented JSON may be several times as long as it came.
    return {"text": text} if len(text) <= 4 * len(line) + most_added else {"error": "it writes too much text"}


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        most = job["bytes"] if hard == resource.RLIM_INFINITY else min(job["bytes"], hard)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    for line in sys.stdin.buffer:
        # Its watchdog needs no GIL, so it also ends a single long operation.
        faulthandler.dump_traceback_later(job["seconds"], exit=True)
        answer = _answer(job["source"], line, job["characters"])
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
