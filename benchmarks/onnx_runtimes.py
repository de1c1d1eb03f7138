"""Calls into ONNX Runtime and OpenVINO. PyTorch is not imported, so their memory can be measured alone."""

import os
import sys
from functools import partial


def import_onnxruntime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_openvino():
    # The optional model converter sends telemetry as it is imported. The runtime reads ONNX without it.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino

    return openvino


def onnxruntime_call(path, arrays, threads):
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    feed = {entry.name: array for entry, array in zip(session.get_inputs(), arrays, strict=True)}
    return partial(session.run, [entry.name for entry in session.get_outputs()], feed)


def openvino_call(path, arrays, threads):
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Left alone, OpenVINO computes in bfloat16 wherever the CPU can.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = import_openvino().Core().compile_model(str(path), "CPU", config).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()
