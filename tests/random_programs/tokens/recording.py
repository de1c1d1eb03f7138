"""Records the ATen graph of a call on real tensors, in a tenth of the time that AOTAutograd takes to trace it.

It has Fusewright's decompositions, and fake tensors as its values. It serves only static sizes with no gradients.
"""

import operator

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.capture.passes.decompositions import decompositions

aten = torch.ops.aten
# PyTorch's own composite ops use these, on temporaries that have no views.
_OUT_OF_PLACE = {aten.masked_fill_.Scalar: aten.masked_fill.Scalar, aten.add_.Scalar: aten.add.Scalar}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.root, self.graph, self.nodes = torch.nn.Module(), fx.Graph(), {}
        self._fake_mode, self._storages = FakeTensorMode(shape_env=ShapeEnv()), {}
        self._decompositions = decompositions()

    def _fake(self, tensor):
        """Views of one storage stay so."""
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            self._storages[storage._cdata] = torch.UntypedStorage(storage.nbytes(), device="meta")
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        meta = torch.empty(0, dtype=tensor.dtype, device="meta").set_(self._storages[storage._cdata], *layout)
        return FakeTensor(self._fake_mode, meta, tensor.device)

    def bind(self, node, result):
        if isinstance(result, torch.Tensor):
            node.meta["val"], self.nodes[result] = self._fake(result), node
        else:
            parts = [self.graph.call_function(operator.getitem, (node, at)) for at in range(len(result))]
            node.meta["val"] = type(result)(map(self.bind, parts, result))
        return node.meta["val"]

    def _constant(self, tensor):
        name = f"_tensor_constant{len(self.nodes)}"
        self.root.register_buffer(name, tensor)
        self.bind(self.graph.get_attr(name), tensor)

    def node_of(self, value):
        return self.nodes[value] if isinstance(value, torch.Tensor) else value

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            with self:
                result = _OUT_OF_PLACE[op](*args, **kwargs)
            self.nodes[args[0]] = self.nodes[result]
            return args[0].copy_(result)
        if op is aten.lift_fresh.default:
            self._constant(args[0])
            op = aten.lift_fresh_copy.default
        if op in (aten.alias.default, aten.detach.default):
            result = op(*args)
            self.nodes[result] = self.nodes[args[0]]
            return result
        with self:
            if (result := self._decompositions.get(op, op.decompose)(*args, **kwargs)) is not NotImplemented:
                return result
        result = op(*args, **kwargs)
        self.bind(self.graph.call_function(op, *fx.node.map_aggregate((args, kwargs), self.node_of)), result)
        return result


def record(function, inputs):
    recorder = _Recorder()
    for at, tensor in enumerate(inputs):
        recorder.bind(recorder.graph.placeholder(f"arg{at}"), tensor)
    with enable_python_dispatcher(), recorder:
        results = function(*inputs)
    recorder.graph.output(tuple(map(recorder.node_of, results)))
    recorder.graph.eliminate_dead_code()
    return fx.GraphModule(recorder.root, recorder.graph)
