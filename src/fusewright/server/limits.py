"""How much the server takes. The limits of a prompt, a schema and a recording are those of the task."""

from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True)
class Limits:
    requests: int = 256  # at once, whether arriving, waiting or running
    json_bytes: int = 4 * MIB
    upload_bytes: int = 25 * MIB
    held_bytes: int = 256 * MIB  # in the bodies of all requests together
    recordings: int = 16  # that are decoded at once. One may be a hundred times as large as its upload.
    # A client has this long to send its body, and to make room for each part of its answer.
    patience_seconds: float = 60.0
