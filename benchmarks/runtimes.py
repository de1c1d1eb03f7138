"""The contenders that compile a model once and then serve it."""

import warnings
from functools import partial

import torch

import fusewright
from benchmarks.onnx_files import onnx_file
from benchmarks.onnx_runtimes import onnxruntime_call, openvino_call


def _static_runtime(model, args):
    # TorchScript, the only way into Static Runtime, warns that it is deprecated.
    with warnings.catch_warnings(action="ignore"):
        return torch._C._jit_to_static_module(torch.jit.freeze(torch.jit.trace(model, args))._c)


def prepare_call(contender, name, workload):
    """A ready call, with the inputs already in the form that the contender takes."""
    model, args, dynamic_shapes = workload
    match contender:
        case "fusewright":
            return partial(fusewright.compile(model, args), *args)
        case "fusewright-dynamic":
            return partial(fusewright.compile(model, args, dynamic_shapes=dynamic_shapes), *args)
        case "static-runtime":
            return partial(_static_runtime(model, args), *args)
    start = {"onnxruntime": onnxruntime_call, "openvino": openvino_call}[contender]
    return start(onnx_file(name, model, args), [arg.numpy() for arg in args], torch.get_num_threads())
