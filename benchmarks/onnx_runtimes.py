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


def save_optimised(path, folder):
    """A copy that starts sooner: it needs no optimising, and its weights lie in a file that is mapped."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimised.onnx"), 3
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimised.data")
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return folder / "optimised.onnx"


def _session(path, threads, is_optimised=False):
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if is_optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def onnxruntime_calls(path, batches, threads, is_optimised=False):
    """A call of one session for each of `batches`, which are lists of arrays."""
    session = _session(path, threads, is_optimised)
    inputs, outputs = ([entry.name for entry in each] for each in (session.get_inputs(), session.get_outputs()))
    return [partial(session.run, outputs, dict(zip(inputs, arrays, strict=True))) for arrays in batches]


def onnxruntime_call(path, arrays, threads, is_optimised=False):
    return onnxruntime_calls(path, [arrays], threads, is_optimised)[0]


def onnxruntime_bound_call(path, arrays, threads):
    """With IOBinding: inputs are bound once, and every call writes into the same results."""
    session = _session(path, threads)
    binding, feed = session.io_binding(), dict(zip((entry.name for entry in session.get_inputs()), arrays, strict=True))
    results = [result.copy() for result in session.run(None, feed)]
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for entry, result in zip(session.get_outputs(), results, strict=True):
        result.fill(0)  # so that the check against eager sees what the bound call wrote
        binding.bind_output(entry.name, "cpu", 0, result.dtype, result.shape, result.ctypes.data)

    def call():
        session.run_with_iobinding(binding)
        return results

    return call


def openvino_calls(model, batches, threads):
    """`model` is the path of a file, or an `openvino.Model`. It is compiled once for all `batches`."""
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Left alone, OpenVINO computes in bfloat16 wherever the CPU can.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    compiled = import_openvino().Core().compile_model(model, "CPU", config)

    def call_with(arrays):
        request = compiled.create_infer_request()
        return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()

    return list(map(call_with, batches))


def openvino_call(model, arrays, threads):
    return openvino_calls(model, [arrays], threads)[0]
