"""The int8 paths of ONNX Runtime and OpenVINO, each from an ONNX file and as its own guide recommends."""

import hashlib
import logging
import os
from functools import partial

import torch

from benchmarks.onnx_files import cached
from benchmarks.onnx_runtimes import import_onnxruntime, import_openvino, onnxruntime_calls, openvino_calls
from fusewright.llvm.target import host_target


def _write_for_onnxruntime(path, calibration, result, *, is_static):
    import_onnxruntime()
    import onnx
    from onnxruntime import quantization

    class Feeds(quantization.CalibrationDataReader):
        def __init__(self, names):
            self.remaining = (dict(zip(names, arrays, strict=True)) for arrays in calibration)

        def get_next(self):
            return next(self.remaining, None)

    prepared = result.with_name("prepared.onnx")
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


def _write_for_openvino(path, calibration, folder, *, is_transformer):
    os.environ["NNCF_CI"] = "1"  # sends no telemetry
    openvino = import_openvino()
    import nncf

    nncf.set_log_level(logging.ERROR)
    model = openvino.Core().read_model(path)
    feeds = [{each.any_name: array for each, array in zip(model.inputs, arrays, strict=True)} for arrays in calibration]
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    quantised = nncf.quantize(model, nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds))
    folder.mkdir()
    openvino.save_model(quantised, folder / "model.xml", compress_to_fp16=False)


def int8_calls(peer, path, batches, calibration, *, is_transformer):
    """For each of `batches`, a call that reads what its arrays hold at the time. `calibration` is other batches."""
    threads = torch.get_num_threads()
    samples = hashlib.sha256(b"".join(array.tobytes() for arrays in calibration for array in arrays)).hexdigest()
    sources = path.name, samples, is_transformer, host_target().cpu
    if peer == "openvino-int8":
        write = partial(_write_for_openvino, path, calibration, is_transformer=is_transformer)
        return openvino_calls(cached(peer, sources, ["openvino", "nncf"], write) / "model.xml", batches, threads)
    write = partial(_write_for_onnxruntime, path, calibration, is_static=not is_transformer)
    return onnxruntime_calls(cached(f"{peer}.onnx", sources, ["onnxruntime"], write), batches, threads)
