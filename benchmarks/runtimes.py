"""The contenders that compile a model once and then serve it."""

import tempfile
import warnings
from functools import partial

import torch
from torch._inductor import aoti_compile_and_package, aoti_load_package

import fusewright
from benchmarks.onnx_files import onnx_file
from benchmarks.onnx_runtimes import import_openvino, onnxruntime_bound_call, onnxruntime_call, openvino_call

FROM_ONNX = {
    "onnxruntime": onnxruntime_call,
    "onnxruntime-iobinding": onnxruntime_bound_call,
    "openvino": openvino_call,
}


def _static_runtime(model, args):
    # TorchScript, the only way into Static Runtime, warns that it is deprecated.
    with warnings.catch_warnings(action="ignore"):
        return torch._C._jit_to_static_module(torch.jit.freeze(torch.jit.trace(model, args))._c)


def _aot_inductor(model, args):
    with tempfile.TemporaryDirectory() as folder:
        exported, path = torch.export.export(model, args), f"{folder}/model.pt2"
        return aoti_load_package(
            aoti_compile_and_package(exported, package_path=path, inductor_configs={"freezing": True})
        )


def _openvino_from_export(model, args):
    """Through the PyTorch front end itself, since `convert_model` is in the package that sends telemetry."""
    openvino = import_openvino()
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

    decoder = TorchFXPythonDecoder.from_exported_program(torch.export.export(model, args), dynamic_shapes=False)
    front_end = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
    return front_end.convert(front_end.load(decoder))


def prepare_call(contender, name, workload):
    """A ready call, with the inputs already in the form that the contender takes."""
    model, args, dynamic_shapes = workload
    arrays, threads = [arg.numpy() for arg in args], torch.get_num_threads()
    match contender:
        case "fusewright":
            return partial(fusewright.compile(model, args), *args)
        case "fusewright-dynamic":
            return partial(fusewright.compile(model, args, dynamic_shapes=dynamic_shapes), *args)
        case "static-runtime":
            return partial(_static_runtime(model, args), *args)
        case "aot-inductor":
            return partial(_aot_inductor(model, args), *args)
        case "openvino-export":
            return openvino_call(_openvino_from_export(model, args), arrays, threads)
    return FROM_ONNX[contender](onnx_file(name, model, args), arrays, threads)
