"""Growth of resident memory over many calls, once pools and caches have filled."""

import sys

from benchmarks.probes.process import send
from benchmarks.probes.server import import_runtime, resident_bytes

CALLS_TO_SETTLE = 2000


def main(server, count):
    call = import_runtime(*server)()
    for _ in range(CALLS_TO_SETTLE):
        call()
    before = resident_bytes()
    for _ in range(count):
        call()
    send(resident_bytes() - before)


if __name__ == "__main__":
    main(sys.argv[1:-1], int(sys.argv[-1]))
