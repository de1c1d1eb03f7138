"""Every private PyTorch name that Fusewright uses, each resolved on first use.

Here too is what it reads off tensors, sizes and AOTAutograd. `torch_dispatcher.py` and `torch_frames.py` have the rest.
"""

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd import forward_ad

from fusewright.support.errors import VersionError

SUPPORTED_VERSIONS = "2.11 to 2.16"

NAMES = {
    "aot_module_simplified": "torch._functorch.aot_autograd:aot_module_simplified",
    "note_inference_wrappers": "torch._functorch._aot_autograd.graph_compile:_cache_inference_info",
    "note_training_wrappers": "torch._functorch._aot_autograd.graph_compile:_cache_autograd_info",
    "AutogradResult": "torch._functorch._aot_autograd.aot_autograd_result:GenericAOTAutogradResult",
    "SerializedGraphModule": "torch._functorch._aot_autograd.aot_autograd_result:SerializedGraphModule",
    "aot_config": "torch._functorch.partitioners:config",
    "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
    "MemoryFormatMeta": "torch._functorch._aot_autograd.schemas:MemoryFormatMeta",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "choose_saved_values": "torch._functorch.partitioners:choose_saved_values_set",
    "flatten_graph_inputs": "torch._dynamo.utils:flatten_graph_inputs",
    "GmWrapper": "torch._dynamo.utils:GmWrapper",
    "clone_example": "torch._dynamo.utils:clone_input",
    "run_dynamo_node": "torch._dynamo.utils:run_node",
    "remove_effect_tokens": "torch.export._remove_effect_tokens_pass:_remove_effect_tokens",
    "call_dynamo_method": "torch._dynamo.variables.tensor:TensorVariable.call_method",
    "divide_rounding_down": "torch._meta_registrations:div_rtn",
    "dynamo_counters": "torch._dynamo.utils:counters",
    "dynamo_config": "torch._dynamo:config",
    "FloatRestart": "torch._dynamo.exc:TensorifyScalarRestartAnalysis",
    "fixed_floats": "torch._dynamo.symbolic_convert:TensorifyState.force_specializations",
    "SkipFrame": "torch._dynamo.exc:SkipFrame",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "graph_break_log": "torch._dynamo.symbolic_convert:graph_break_log",
    "logged_graph_breaks": "torch._dynamo.utils:graph_break_dup_warning_checker",
    "meta_table": "torch._decomp:meta_table",
    "decomposition_table": "torch._decomp:decomposition_table",
    "DispatchKey": "torch:_C.DispatchKey",
    "DispatchKeySet": "torch:_C.DispatchKeySet",
    "skip_code": "torch._dynamo.eval_frame:skip_code",
    "TorchDynamoException": "torch._dynamo.exc:TorchDynamoException",
    "is_in_transform": "torch:_C._are_functorch_transforms_active",
    "outside_transforms": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "is_legacy_batched": "torch:_C._functorch.is_legacy_batchedtensor",
    "add_legacy_batch_dim": "torch:_add_batch_dim",
    "remove_legacy_batch_dim": "torch:_remove_batch_dim",
    "is_batched": "torch:_C._functorch.is_batchedtensor",
    "transform_level": "torch:_C._functorch.maybe_get_level",
    "add_batch_dim": "torch:_C._functorch._add_batch_dim",
    "remove_batch_dim": "torch:_C._functorch._remove_batch_dim",
    "get_decompositions": "torch._decomp:get_decompositions",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "elementwise_order": "torch._prims_common:compute_elementwise_output_logical_to_physical_perm",
    "statically_known_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "constrain_size": "torch.fx.experimental.symbolic_shapes:_constrain_range_for_size",
    "has_sizes_from_data": "torch.fx.experimental.symbolic_shapes:free_unbacked_symbols",
    "TracingContext": "torch._guards:TracingContext",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "as_meta_tensors": "torch._subclasses.fake_tensor:in_kernel_invocation_manager",
    "share_storage": "torch:_functionalize_unsafe_set",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "dynamo_utils": "torch._dynamo:utils",
    "fake_kernels": "torch._subclasses.fake_impls:op_implementations_dict",
    "place_of_slice_bound": "torch._subclasses.fake_impls:_compute_slice_index",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "empty_strided_cpu": "torch:_C._dynamo.guards._empty_strided_cpu",
    "empty_strided_cuda": "torch:_C._dynamo.guards._empty_strided_cuda",
    "storage_use_count": "torch:_C._storage_Use_Count",
    "reinterpret_tensor": "torch:_C._dynamo.guards._reinterpret_tensor",
    "pytree_nodes": "torch.utils._pytree:SUPPORTED_NODES",
    "register_pytree_node": "torch.utils._pytree:register_pytree_node",
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "proxy_mode": "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "proxy_slot": "torch.fx.experimental.proxy_tensor:get_proxy_slot",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "symbolic_config": "torch.fx.experimental.symbolic_shapes:config",
    "SymMax": "torch.utils._sympy.functions:Max",
    "SymMin": "torch.utils._sympy.functions:Min",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "DisableAutocast": "torch:_C._DisableAutocast",
    "tracing": "torch._guards:tracing",
    "check": "torch:_check",
    "negated_view": "torch:_neg_view",
    "dispatch_keys": "torch:_C._dispatch_keys",
    "record_function": "torch:_C._profiler._RecordFunctionFast",
    "run_and_save_rng_state": "torch._prims.rng_prims:run_and_save_rng_state",
    "run_with_rng_state": "torch._prims.rng_prims:run_with_rng_state",
    "functional_collectives": "torch:ops._c10d_functional",
    "resolve_process_group": "torch.distributed.distributed_c10d:_resolve_process_group",
    "allowing_side_effects": "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
    "CheckpointFrame": "torch.utils.checkpoint:_CheckpointFrame",
    "count_dispatch_modes": "torch:_C._len_torch_dispatch_stack",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "is_fwd_grad_enabled": "torch:_C._is_fwd_grad_enabled",
    "disable_torch_function": "torch:_C.DisableTorchFunction",
    "get_artifact_logger": "torch._logging:getArtifactLogger",
    "register_log": "torch._logging._internal:register_log",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "has_kernel": "torch:_C._dispatch_has_kernel",
    "transform_depth": "torch:_C._functorch.get_dynamic_layer_stack_depth",
    "fused_encoder_layer": "torch:_transformer_encoder_layer_fwd",
    "dynamo_frames": "torch._dynamo.symbolic_convert:tls",
    "functional_custom_op": "torch._higher_order_ops.auto_functionalize:auto_functionalized_v2",
    "describe_updated_views": "torch._higher_order_ops.auto_functionalize:write_view_information_to_args",
    "view_as_slice": "torch._higher_order_ops.auto_functionalize:try_use_slice",
    "base_of": "torch._higher_order_ops.auto_functionalize:get_base",
    "new_size_of_fake": "torch._library.fake_impl:FakeImplCtx.new_dynamic_size",
    "describe_kernels": "torch:_C._dispatch_dump",
    "all_operator_names": "torch:_C._dispatch_get_all_op_names",
    "init_logs": "torch._logging._internal:_init_logs",
}
# Only a build for GPUs has these. Their public forms add Python to every call.
GPU_NAMES = {"current_gpu": "torch:_C._cuda_getDevice", "current_stream_handle": "torch:_C._cuda_getCurrentRawStream"}

HIGHER_ORDER_MODULES = ("torch._higher_order_ops", "torch._higher_order_ops.wrap")
# Their functions read tables that the process has filled, or talk to other processes.
STATEFUL_MODULES = (
    "torch._dynamo",
    "torch.distributed",
    "torch._C._distributed",
    "torch._higher_order_ops",
    "torch._library",
)
# Each of these loggers reports an error of tracing, often with a traceback, which is then also raised.
TRACING_LOGS = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes", "torch.export._trace")
# These modules pass a question about a size on, as for `bool(n)` and `max(n, 1)`.
SIZE_RELAYS = ("torch", "torch.overrides", "torch._export.non_strict_utils", "torch.fx.experimental.proxy_tensor")
# What these ask, a model asked: they are its layers, or evaluate the body of its `torch.cond`.
MODEL_MODULES = ("torch.nn.", "torch._dynamo.utils", "torch._dynamo.variables.")
# With this, a failed export prints all that it has traced.
GRAPH_PRINTER = "torch.export._trace.print"
# It defines the operators of `quantized_decomposed`.
PT2E_MODULE = "torch.ao.quantization.fx._decomposed"
# How a guard spells a square root.
SQRT_NAME = "torch._sym_sqrt"
# A global of `torch.autograd.profiler`.
PROFILER_FLAG = "_is_profiler_enabled"


def __getattr__(name: str) -> Any:
    if name in globals():  # this file's own functions call it directly
        return globals()[name]
    if (place := NAMES.get(name) or GPU_NAMES.get(name)) is None:
        raise AttributeError(name)
    module, _, path = place.partition(":")
    try:
        found = operator.attrgetter(path)(importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise VersionError(
            f"Fusewright needs {module}.{path}, which PyTorch {torch.__version__} does not have. It supports PyTorch "
            f"{SUPPORTED_VERSIONS}; install one of those, or a newer Fusewright"
        ) from error
    globals()[name] = found
    return found


def replacing(name: str, replacement: Any) -> contextlib.AbstractContextManager[object]:
    """Has PyTorch use `replacement` for one of the names. Here the name still gives the original."""
    getattr(sys.modules[__name__], name)
    return mock.patch(NAMES[name].replace(":", "."), replacement)


@contextlib.contextmanager
def replacing_item(table: dict[Any, Any], key: Any, value: Any) -> Iterator[None]:
    """Replaces one item of a table for a while. Unlike `mock.patch.dict`, it keeps what is registered meanwhile."""
    original = table[key]
    table[key] = value
    try:
        yield
    finally:
        table[key] = original


def import_dynamo() -> None:
    importlib.import_module("torch._dynamo")


def schema(op: Any) -> Any:
    """An operator's schema, or None for any other callable."""
    return getattr(op, "_schema", None)


def operator_of_fake(context: Any) -> Any:
    """The custom op whose fake kernel `torch.library.get_ctx` gave this context to."""
    return context._op


def storage_id(storage: Any) -> int:
    return int(storage._cdata)


def storage_of(value: object) -> int | None:
    """The `storage_id` of a strided tensor, or None for anything else."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return storage_id(value.untyped_storage())
    return None


def fake_in_other_memory(like: Any, owner: Any = None) -> Any:
    """A fake tensor that is laid out as `like`, in the memory of `owner` or else in its own. It adds no guard."""
    device = like.device
    with __getattr__("as_meta_tensors")(like.fake_mode):
        if owner is None:
            owner = torch.empty((like.untyped_storage().nbytes(),), dtype=torch.uint8, device="meta")
        copy = __getattr__("FakeTensor")(like.fake_mode, like, device)
        __getattr__("share_storage")(copy, owner)
    return copy


def fake_laid_out(mode: Any, dtype: torch.dtype, sizes: Any, strides: Any) -> Any:
    """A new fake tensor on the CPU, made without a trip through the mode's dispatch in Python."""
    with __getattr__("as_meta_tensors")(mode):
        meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
        return __getattr__("FakeTensor")(mode, meta, torch.device("cpu"))


def fake_view(source: Any, sizes: Any, strides: Any, offset: Any) -> Any:
    """The same for `as_strided`."""
    device = source.device
    with __getattr__("as_meta_tensors")(source.fake_mode):
        meta = source.as_strided(sizes, strides, offset)
        return __getattr__("FakeTensor")(source.fake_mode, meta, device)


def is_plain(value: object) -> bool:
    """Whether it is a strided tensor of no subclass, or the fake one that stands for such a tensor."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) and type(value) is not __getattr__("FakeTensor"):
        return False
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def impl_address(tensor: Any) -> int:
    return int(tensor._cdata)


def symbolic_parts(number: Any) -> tuple[Any, Any, int | None]:
    """A SymInt's sympy expression, its shape environment and its example value."""
    return number.node.expr, number.node.shape_env, number.node.hint


def size_from_data(fake: Any, *, least: int, most: Any) -> Any:
    """A new size for the result of an op on a fake tensor, which is expected to be near `most`.

    Unlike `new_dynamic_size`, this works whether or not Dynamo is set to capture such ops.
    """
    shape_env = fake.fake_mode.shape_env
    size = shape_env.create_unbacked_symint()
    symbol = size.node.expr
    __getattr__("constrain_size")(size, min=least, max=max(most, least) if isinstance(most, int) else None)
    if (expected := expected_value(most)) is not None:
        shape_env.var_to_hint_override[symbol] = expected
    return size


def expected_value(size: Any) -> int | None:
    """A size's value in the example. For one from data it is the hint that tracing was given, if there is any."""
    if isinstance(size, int):
        return size
    expression, shape_env, example = symbolic_parts(size)
    found = shape_env.var_to_hint_override.get(expression) if example is None else example
    return None if found is None else int(found)


def expression_of(number: Any) -> Any:
    """The sympy expression of an integer or a truth value, whether or not it is symbolic."""
    import sympy

    return sympy.sympify(number) if isinstance(number, int) else number.node.expr


class StateDictHooks(NamedTuple):
    on_saving: bool
    after_loading: bool


def state_dict_hooks(root: torch.nn.Module) -> StateDictHooks:
    """Which kinds of hook a module or any of its children has."""
    modules = list(root.modules())
    on_saving = any(each._state_dict_hooks for each in modules)
    return StateDictHooks(on_saving, any(each._load_state_dict_post_hooks for each in modules))


def forward_hooks(module: torch.nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """The module's own tables of the hooks that run before its `forward`, and after."""
    return [module._forward_pre_hooks, module._forward_hooks]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether anything but its `forward` sees the arguments of a call."""
    return any(forward_hooks(module))


def has_global_hooks() -> bool:
    """Whether anything sees the arguments of every module's calls."""
    return bool(torch.nn.modules.module._global_forward_pre_hooks or torch.nn.modules.module._global_forward_hooks)


def traced_node(tensor: torch.Tensor) -> Any:
    """The node that stands for a tensor in the graph that is being traced, or None."""
    mode = __getattr__("proxy_mode")()
    slot = mode and __getattr__("proxy_slot")(tensor, mode.tracer, None)
    return slot and slot.proxy.node


def example_of(number: Any) -> int:
    """An int itself, or the value that a SymInt had when it was traced. Asking adds no guard."""
    return number if isinstance(number, int) else int(number.node.hint or 0)


def example_of_symbol(shape_env: Any, symbol: Any) -> int | None:
    examples = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return int(examples[symbol]) if symbol in examples else None


def dim_names(shape_env: Any) -> dict[str, str]:
    """The name of the `Dim` that each symbol was exported for. A saved ExportedProgram has none."""
    declared = shape_env.source_name_to_debug_name
    # A Dim that is only used in formulas, such as `2 * n`, has no size for its source, but its own name.
    named = {declared.get(source, source): shape_env.replace(each) for source, each in shape_env.source_to_var.items()}
    return {str(each): name for name, each in named.items() if name.isidentifier() and each.is_Symbol}


def declared_ranges(tensor: Any) -> frozenset[object]:
    """The bounds that `mark_dynamic` has put on a tensor's sizes."""
    return frozenset(getattr(tensor, "_dynamo_dynamic_range", ()))


def without_compile(model: Any) -> Any:
    """The module or function that was given to `torch.compile`, if this is what came back."""
    if isinstance(model, torch.nn.Module):
        return getattr(model, "_orig_mod", model)
    return getattr(model, "_torchdynamo_orig_callable", model)


def traced_functions() -> dict[str, Any]:
    """What export records of mode changes and `vmap`, by the names that archives know them by."""
    from torch._functorch import predispatch

    vmap = "_add_batch_dim _remove_batch_dim _vmap_increment_nesting _vmap_decrement_nesting lazy_load_decompositions"
    return {
        "set_grad_enabled": torch._C._set_grad_enabled,
        "enter_autocast": torch.amp.autocast_mode._enter_autocast,
        "exit_autocast": torch.amp.autocast_mode._exit_autocast,
        **{f"vmap.{name.lstrip('_')}": getattr(predispatch, name) for name in vmap.split()},
    }


def exported_guards(program: Any) -> list[str]:
    """The conditions on sizes that an ExportedProgram keeps through saving, as Python over `L`."""
    return list(getattr(program, "_guards_code", ()))


def has_own_memory(tensor: Any) -> bool:
    """Whether a tensor holds real data.

    Fake tensors, subclasses that wrap others, and the tensors of `torch.func` transforms do not.
    """
    keys = torch._C._dispatch_keys(tensor)
    return not keys.has(torch._C.DispatchKey.Python) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def gloo_operations(group: Any, device: Any) -> int | None:
    """How many operations a process group has started on gloo, or None if another backend serves the device."""
    if device.type not in {each.type for each in group._device_types}:
        return None
    backend = group._get_backend(device)
    return int(backend._get_sequence_number_for_group()) if type(backend).__name__ == "ProcessGroupGloo" else None


def serves_cpu(group: Any) -> bool:
    """Whether a process group has a backend for tensors on the CPU."""
    return any(each.type == "cpu" for each in group._device_types)


def is_in_dual_level() -> bool:
    """Whether any tensor can have a forward-mode tangent."""
    return forward_ad._current_level >= 0


def legacy_vmap_test() -> Callable[[], bool]:
    """A builtin that says whether this thread is inside the older vmap, which `is_grads_batched` uses."""
    return functools.partial(torch._C._dispatch_tls_is_dispatch_key_included, torch._C._dispatch_key_parse("VmapMode"))


def is_nested_int(value: object) -> bool:
    """Whether it stands for the ragged size of a jagged tensor, or for a multiple of that, and so is no number."""
    return isinstance(value, torch.SymInt) and (value.node.is_nested_int() or isinstance(value.node.hint, torch.SymInt))


@contextlib.contextmanager
def keeping_ops_without_results() -> Iterator[None]:
    """Has the removal of dead code spare each operator that returns nothing, or only a token."""
    listed = torch.fx.node._side_effectful_functions

    class Spared(set[Any]):
        # What is registered meanwhile stays registered.
        add = listed.add
        discard = listed.discard

        def __contains__(self, op: object) -> bool:
            found = schema(op)
            return op in listed or (found is not None and (not found.returns or "::_functional_assert" in found.name))

    torch.fx.node._side_effectful_functions = Spared()
    try:
        yield
    finally:
        torch.fx.node._side_effectful_functions = listed


def swap_attention_fast_path(is_enabled: bool) -> bool:
    """Sets whether `torch.nn` may use its fused transformer ops, in a way that Dynamo traces. Returns the old value."""
    was_enabled = torch.backends.mha._is_fastpath_enabled
    torch.backends.mha._is_fastpath_enabled = is_enabled
    return was_enabled


def mark_boxed(function: Any) -> None:
    """Tells AOTAutograd that the function takes one list of arguments, which it may empty."""
    function._boxed_call = True


def is_view(tensor: Any) -> bool:
    return bool(tensor._is_view())


def unmark_boxed(function: Any) -> None:
    vars(function).pop("_boxed_call", None)


def forward_facts() -> Any:
    """What AOTAutograd has learnt of the inputs and results of the graph that it is handing over, if anything."""
    context = __getattr__("TracingContext").try_get()
    return context and context.fw_metadata


def donate_no_buffers(facts: Any) -> None:
    (facts.bw_donated_idxs or []).clear()


def with_graph(module: Any, graph: Any) -> Any:
    """A graph module like this one, with another graph of the same inputs and results."""
    graph.set_codegen(module.graph._codegen)
    changed = __getattr__("LazyGraphModule")(module, graph)
    changed.meta = dict(module.meta)
    return changed


def is_of_backward(node: Any) -> bool:
    """Whether a node of the joint graph of forward and backward comes from backward."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def mutates_each_input(facts: Any) -> list[bool]:
    return [each.mutates_data for each in facts.input_info]


def wraps_nothing(facts: Any, results: int) -> bool:
    """Whether AOTAutograd's wrapper would only pass on the arguments, and so many results."""
    return (
        results == len(facts.output_info)
        and not any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        and all(each.output_type.name == "non_alias" and not each.requires_grad for each in facts.output_info)
        and facts.grad_enabled_mutation is None
    )


def holds_for_example(shape_env: Any, condition: Any) -> bool:
    """Whether a condition on sizes is true of the example's. Asking adds no guard."""
    examples = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return condition.free_symbols <= examples.keys() and bool(condition.xreplace(examples))


def source_position(placeholder: Any) -> int | None:
    """Which input of the traced function an input of AOTAutograd's graph is, or is a plain tensor within."""
    origin = placeholder.meta.get("desc")
    while type(origin).__name__ == "SubclassGetAttrAOTInput":
        origin = origin.base
    return int(origin.idx) if type(origin).__name__ == "PlainAOTInput" else None


def is_quantised_subclass(value: Any) -> bool:
    """Whether it is a float tensor that wraps integers, as torchao's weights are."""
    if not isinstance(value, torch.Tensor) or not hasattr(value, "__tensor_flatten__") or value.is_nested:
        return False
    inner = (getattr(value, name) for name in value.__tensor_flatten__()[0])
    return value.is_floating_point() and any(
        isinstance(each, torch.Tensor) and not each.is_floating_point() for each in inner
    )


def may_use_amx() -> bool:
    """Asks for the use of AMX, and says if it was granted. Linux ends a process that touches a tile without asking."""
    return bool(torch.cpu._init_amx())


def is_zero_tensor(tensor: Any) -> bool:
    """Whether it is one of autograd's zero tensors, which have no memory."""
    return bool(tensor._is_zerotensor())


def contents(tensor: Any) -> tuple[int, int, int]:
    """A stamp that differs after a change in place that PyTorch has counted, new `.data`, or `swap_tensors`."""
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr(), tensor._cdata


def version(tensor: Any) -> int:
    """How many in-place changes PyTorch has counted. It counts none for an inference tensor."""
    return 0 if tensor.is_inference() else int(tensor._version)


def versions(tensors: Iterable[Any]) -> Iterator[int]:
    """`version` of many tensors, with no Python for each. None of them may be an inference tensor."""
    return map(operator.attrgetter("_version"), tensors)


def plain_tensors_in(value: Any) -> list[torch.Tensor]:
    """A plain tensor itself, or those that a subclass wraps."""
    if is_plain(value):
        return [value]
    if not isinstance(value, torch.Tensor) or not hasattr(value, "__tensor_flatten__"):
        return []
    return [each for name in value.__tensor_flatten__()[0] for each in plain_tensors_in(getattr(value, name))]
