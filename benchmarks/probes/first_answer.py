"""When a server's first answer is ready, and its peak memory. It imports nothing ahead that a server would not."""

import sys
import time

CALLS_TO_SETTLE = 20


def _loaded(contender, path, arrays, threads):
    if contender == "fusewright":
        sys.path.insert(0, path)
        model = __import__("model").load(threads=threads)
        return lambda: model(*arrays)
    from benchmarks.onnx_runtimes import onnxruntime_call

    return onnxruntime_call(path, arrays, threads, is_optimised=contender == "onnxruntime-optimised")


def main(contender, path, threads, *inputs):
    import numpy as np

    call = _loaded(contender, path, [np.load(each) for each in inputs], int(threads))
    call()
    answered = time.monotonic()  # a clock that all processes share
    for _ in range(CALLS_TO_SETTLE):
        call()
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    print(answered, peak)


if __name__ == "__main__":
    main(*sys.argv[1:])
