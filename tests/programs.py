"""Finds the programs that tests run and that pip cannot install.

A test whose program is missing skips, and says what to install. With `REQUIRE_TEST_PROGRAMS` set, as in CI, it fails.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

OLDEST_QEMU = (7, 2)  # the first with both AVX2 and the Neoverse N1


def _missing(what, package):
    reason = f"it needs {what}: install it, on Debian as {package}"
    if os.environ.get("REQUIRE_TEST_PROGRAMS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name, package=None):
    """The path of a program in this venv, where `make test` unpacks QEMU, or else on PATH."""
    path = shutil.which(name, path=Path(sys.prefix, "bin")) or shutil.which(name)
    return path or _missing(name, package or name)


@functools.cache
def qemu(architecture):
    path = program(f"qemu-{architecture}", "qemu-user")
    version = re.search(r"version (\d+)\.(\d+)", subprocess.check_output([path, "--version"], text=True))
    if tuple(map(int, version.groups())) < OLDEST_QEMU:
        _missing("QEMU {}.{} or later".format(*OLDEST_QEMU), "qemu-user")
    return path


def on_arm(cpu):
    """The start of a command that runs a program for Arm Linux on that emulated CPU."""
    emulator = qemu("aarch64")
    beside_emulator = Path(emulator).resolve().parents[1] / "aarch64-linux-gnu"
    for root in filter(None, (os.environ.get("QEMU_LD_PREFIX"), beside_emulator, "/")):
        if Path(root, "lib/ld-linux-aarch64.so.1").exists():
            return [emulator, "-L", root, "-cpu", cpu]
    return _missing("glibc for Arm, in /usr/aarch64-linux-gnu or QEMU_LD_PREFIX", "libc6-arm64-cross")


def under_valgrind():
    """The start of a command that fails at a stray access or a leak."""
    return [program("valgrind"), "-q", "--error-exitcode=9", "--leak-check=full"]
