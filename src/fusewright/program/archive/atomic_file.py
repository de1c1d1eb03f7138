"""Replaces a file all at once."""

import contextlib
import errno
import functools
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_MOST_LINKS = 40  # as in Linux


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole, or else leaves no trace.

    Names are relative to the open folder, since a legal path may be too long to add anything to, or to make absolute.
    Windows opens no folders, so there they are whole paths.
    """
    with contextlib.ExitStack() as cleanup:
        folder, name, mode = _destination(path, cleanup)
        unfinished = os.path.join(os.path.dirname(name), f".fusewright.{secrets.token_hex(6)}.tmp")
        try:
            with open(unfinished, "xb", opener=functools.partial(os.open, mode=0o666, dir_fd=folder)) as file:
                if sys.platform != "win32" and mode is not None:
                    os.fchmod(file.fileno(), mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(unfinished, dir_fd=folder)


def _destination(path: Path, cleanup: contextlib.ExitStack) -> tuple[int | None, str, int | None]:
    """Follows links to an open folder and a name in it, with the permissions of the file there if there is one."""
    folder = None
    for _ in range(_MOST_LINKS + 1):
        if sys.platform == "win32":
            name = str(path)
        else:
            # Where there is O_PATH, a folder that may be written but not listed opens too.
            flags = os.O_DIRECTORY | getattr(os, "O_PATH", os.O_RDONLY)
            folder = os.open(path.parent, flags, dir_fd=folder)
            name = path.name or os.curdir
            cleanup.callback(os.close, folder)
        try:
            mode = os.lstat(name, dir_fd=folder).st_mode
        except FileNotFoundError:
            return folder, name, None
        if stat.S_ISREG(mode):
            return folder, name, stat.S_IMODE(mode)
        if stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISLNK(mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        path = Path(name).parent / os.readlink(name, dir_fd=folder)
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
