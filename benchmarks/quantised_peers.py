"""The int8 paths of ONNX Runtime and OpenVINO, each from an ONNX file and as its own guide recommends."""

import logging
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.onnx_runtimes import import_onnxruntime, import_openvino, onnxruntime_call, openvino_call
from fusewright.llvm.target import host_target


def _onnxruntime_file(path, folder, calibration, *, is_static):
    import_onnxruntime()
    import onnx
    from onnxruntime import quantization

    class Feeds(quantization.CalibrationDataReader):
        def __init__(self, names):
            self.remaining = (dict(zip(names, arrays, strict=True)) for arrays in calibration)

        def get_next(self):
            return next(self.remaining, None)

    prepared, result = Path(folder) / "prepared.onnx", Path(folder) / "int8.onnx"
    quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    model = onnx.load(prepared)
    del model.graph.value_info[:]  # the quantiser transposes weights, and then finds these shapes wrong
    onnx.save(model, prepared)
    if is_static:
        # Without VNNI, its kernels saturate on weights of a full 8 bits.
        saturates = host_target().is_x86 and host_target().features.isdisjoint({"avx512vnni", "avxvnni"})
        feeds, unsigned = Feeds([each.name for each in model.graph.input]), quantization.QuantType.QUInt8
        quantization.quantize_static(
            prepared, result, feeds, per_channel=True, reduce_range=saturates, activation_type=unsigned
        )
    else:
        quantization.quantize_dynamic(prepared, result)
    return result


def _openvino_model(path, calibration, *, is_transformer):
    os.environ["NNCF_CI"] = "1"  # sends no telemetry
    core = import_openvino().Core()
    import nncf

    nncf.set_log_level(logging.ERROR)
    model = core.read_model(path)
    feeds = [{each.any_name: array for each, array in zip(model.inputs, arrays, strict=True)} for arrays in calibration]
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    return nncf.quantize(model, nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds))


def int8_call(peer, path, arrays, calibration, *, is_transformer):
    """A call that reads whatever `arrays` hold at the time. `calibration` is other lists of such arrays."""
    threads = torch.get_num_threads()
    if peer == "openvino-int8":
        return openvino_call(_openvino_model(path, calibration, is_transformer=is_transformer), arrays, threads)
    with tempfile.TemporaryDirectory() as folder:
        return onnxruntime_call(
            _onnxruntime_file(path, folder, calibration, is_static=not is_transformer), arrays, threads
        )
