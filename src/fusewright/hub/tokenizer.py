"""A tokenizer or processor as files of a task. A tokenizer is read back by `tokenizers`, which imports at once."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusewright.hub.extras import require
from fusewright.program.archive.container import json_bytes, parse_json
from fusewright.support.errors import FusewrightError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"  # special tokens by role, and the like
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR = "preprocessor_config.json"  # of pictures or sound
# These tell of the machine that compiled, or name code.
_NOT_KEPT = ("auto_map", "name_or_path", "is_local", "local_files_only")


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """The files of one of transformers' tokenizers, with its chat template if it has one."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise FusewrightError(
            f"{type(tokenizer).__name__} is written in Python, and an archive holds only a tokenizer that is data "
            f"({TOKENIZER}). fusewright.hub.optimize and Generator.compile take the model without it"
        )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = (Path(folder, name) for name in (TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE))
        files = {path.name: path.read_bytes() for path in paths if path.exists()}
    if isinstance(tokenizer.chat_template, dict) and {"default", "tool_use"} <= tokenizer.chat_template.keys():
        files[CHAT_TEMPLATE] = _either_template(tokenizer.chat_template).encode()
    return files | {TOKENIZER_CONFIG: _portable(files[TOKENIZER_CONFIG])}


def processor_files(processor: Any) -> dict[str, bytes]:
    """The file of one of transformers' image processors or feature extractors."""
    return {PROCESSOR: _portable(processor.to_json_string().encode())}


def _portable(config: bytes) -> bytes:
    entries = parse_json(config).items()
    return json_bytes({key: value for key, value in entries if key not in _NOT_KEPT and not key.endswith("_file")})


def _either_template(templates: Mapping[str, str]) -> str:
    """One template that chooses as transformers does, for a model that has another for chats with tools."""
    # Jinja drops the last newline of a template and the first after a tag. A plus keeps the spaces before a tag.
    with_tools, without = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools is not none %}}\n{with_tools}{{%+ else %}}\n{without}{{%+ endif %}}"


def load_tokenizer(files: Mapping[str, bytes]) -> "Tokenizer":
    """A new tokenizer, which neither pads nor truncates, whatever it was last told to do."""
    tokenizer: Tokenizer = require("tokenizers").Tokenizer.from_buffer(files[TOKENIZER])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
