"""Every private PyTorch name that Fusewright uses, each resolved on first use."""

import contextlib
import functools
import importlib
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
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
    "TracingContext": "torch._guards:TracingContext",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "dynamo_utils": "torch._dynamo:utils",
    "place_of_slice_bound": "torch._subclasses.fake_impls:_compute_slice_index",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "empty_strided_cpu": "torch:_C._dynamo.guards._empty_strided_cpu",
    "empty_strided_cuda": "torch:_C._dynamo.guards._empty_strided_cuda",
    "storage_use_count": "torch:_C._storage_Use_Count",
    "reinterpret_tensor": "torch:_C._dynamo.guards._reinterpret_tensor",
    "pytree_nodes": "torch.utils._pytree:SUPPORTED_NODES",
    "register_pytree_node": "torch.utils._pytree:register_pytree_node",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "symbolic_config": "torch.fx.experimental.symbolic_shapes:config",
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
# Their functions compute results in Python. Other modules' are the machinery of tracing, checks and messages.
_COMPUTING_MODULES = ("_tensor", "functional", "nn", "linalg", "special", "fft", "masked", "signal", "_lowrank")
_DECOMPOSING_MODULES = ("torch._refs", "torch._refs.nn.functional", "torch._prims", "torch._decomp.decompositions")
_COMPUTING_KEYS = ("CPU", "CUDA", "CompositeExplicitAutograd")
# Each of these loggers reports an error of tracing, often with a traceback, which is then also raised.
TRACING_LOGS = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes", "torch.export._trace")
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
    """Unlike `mock.patch.dict`, this keeps what is registered meanwhile."""
    original, table[key] = table[key], value
    try:
        yield
    finally:
        table[key] = original


def import_dynamo() -> None:
    importlib.import_module("torch._dynamo")


def schema(op: Any) -> Any:
    """An operator's schema, or None for any other callable."""
    return getattr(op, "_schema", None)


def is_composite(op: Any) -> bool:
    """Whether an operator is written in terms of others, as `reshape` is."""
    return bool(op._can_decompose())


def call_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the C++ code that writes an operator in terms of others, whatever Python has put in its place."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def is_composite_everywhere(op: Any) -> bool:
    """Whether every device runs an operator as other operators."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, _COMPUTING_KEYS))


def has_python_kernel(namespace: str, name: str) -> bool:
    """Whether Python code computes some overload of an operator."""
    pattern = re.compile(rf"{namespace}/{name}(\.\w+)?/({'|'.join(_COMPUTING_KEYS)})")
    return any(map(pattern.fullmatch, torch.library._impls))


def call_below_modes(op: Any, tensors: Sequence[Any], args: Any, kwargs: Any) -> Any:
    """Enters an operator's own code without passing the dispatch modes, which then see the calls that it makes."""
    keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors))
    return op.redispatch(keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python), *args, **kwargs)


def is_traced_within(tracer: Any, kind: Any) -> bool:
    """Whether Dynamo is tracing code under a function mode of this kind, or is inside that mode's own handler."""
    frame = getattr(tracer, "current_tx", None)
    if frame is not None and any(mode.python_type() is kind for mode in frame.symbolic_torch_function_state.mode_stack):
        return True
    while frame is not None and frame.f_code is not kind.__torch_function__.__code__:
        frame = getattr(frame, "parent", None)
    return frame is not None


def run_graph_through(tracer: Any, caller: Callable[..., Any]) -> None:
    """Has each call of the graph that Dynamo is tracing be made as `caller(compiled graph, *inputs)`."""

    def compile_graph(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        compiled = type(tracer).call_user_compiler(tracer, *args, **kwargs)
        return lambda *inputs: caller(compiled, *inputs)

    tracer.call_user_compiler = compile_graph


def storage_id(storage: Any) -> int:
    return int(storage._cdata)


def storage_of(value: object) -> int | None:
    """The `storage_id` of a strided tensor, or None for anything else."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return storage_id(value.untyped_storage())
    return None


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


def objects_being_traced() -> list[Any]:
    """The mutable objects, such as modules, that Dynamo has met in the frame that this thread is compiling."""
    frame = getattr(__getattr__("dynamo_frames"), "current_tx", None)
    return [] if frame is None else list(frame.output.side_effects.keepalive)


def traced_code() -> list[Any]:
    """The code of the frame that this thread is compiling, and then that of each call which Dynamo has followed."""
    return list(__getattr__("TracingContext").get_traced_code() or ())


def calling_modules(node: Any) -> list[int]:
    """The `id` of each module whose call a node of Dynamo's graph lies in."""
    keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))
    return [int(key) for key in keys if key.isdigit()]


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
    """False for fake tensors, subclasses that wrap others, and the tensors of `torch.func` transforms."""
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


def guard_dual_level() -> None:
    """Has Dynamo compile the frame that it is tracing again if it is called at another level of forward mode."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def may_skip_frame() -> bool:
    """Whether this thread is compiling a frame that Dynamo is allowed to leave to eager."""
    frame = getattr(__getattr__("dynamo_frames"), "current_tx", None)
    return frame is not None and not frame.one_graph


def is_cut_for_ddp() -> bool:
    """Whether the graph that is being handed over is one of several that `DDPOptimizer` has cut a frame's into."""
    context = __getattr__("TracingContext").try_get()
    return context is not None and bool(context.fakify_first_call)


@contextlib.contextmanager
def hidden_from_ddp_optimizer() -> Iterator[None]:
    """Has AOTAutograd compile as it does without `DDPOptimizer`, and that conclude that AOTAutograd did not run."""
    context, counts = __getattr__("TracingContext").get(), __getattr__("dynamo_counters")["aot_autograd"]
    # Each backward would otherwise look itself up in a list that only the other way of compiling fills.
    context.ddp_optimizer_ctx = None
    # Running the piece before on fake tensors has left its sizes from data waiting for a node to define them.
    context.fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()
    with mock.patch.object(context, "fakify_first_call", False), mock.patch.dict(counts):
        yield


def is_frame_input(placeholder: Any) -> bool:
    """Whether Dynamo found the value in the frame, and so guards it."""
    return "grapharg" in placeholder.meta


def is_nested_int(value: object) -> bool:
    """Whether it stands for the ragged size of a jagged tensor, or for a multiple of that, and so is no number."""
    return isinstance(value, torch.SymInt) and (value.node.is_nested_int() or isinstance(value.node.hint, torch.SymInt))


@contextlib.contextmanager
def python_kernels(op: Any, kernels: Mapping[Any, Any]) -> Iterator[None]:
    """Replaces, by dispatch key, all the kernels that tracing runs in place of an operator's own."""
    original, op.py_kernels = op.py_kernels, dict(kernels)
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels = original
        op._dispatch_cache.clear()


@contextlib.contextmanager
def keeping_ops_without_results() -> Iterator[None]:
    """Has the removal of dead code spare each operator that returns nothing, or only a token."""
    listed = torch.fx.node._side_effectful_functions

    class Spared(set[Any]):
        add, discard = listed.add, listed.discard  # what is registered meanwhile stays registered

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
    was_enabled, torch.backends.mha._is_fastpath_enabled = torch.backends.mha._is_fastpath_enabled, is_enabled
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


def has_tracing_hooks() -> bool:
    """Whether code of the user's that is in no graph may take part in tracing."""
    modes = [each for each in __getattr__("function_modes")() if not type(each).__module__.startswith("torch._dynamo")]
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return bool(modes or has_hooks or torch._C._len_torch_dispatch_stack() or __getattr__("is_in_transform")())


def tracing_settings() -> list[object]:
    """The process's settings that tracing reads."""
    backends = torch.backends
    configs = (__getattr__(name) for name in ("aot_config", "dynamo_config", "symbolic_config"))
    entries = [entry for each in configs for entry in sorted(each.save_config_portable().items())]
    return [
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),  # grad mode, autocast, the default dtype and more
        # The order of a set differs between processes.
        [(name, sorted(map(repr, value)) if isinstance(value, set) else value) for name, value in entries],
        torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True),
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        (backends.mkldnn.enabled, backends.mha.get_fastpath_enabled(), backends.opt_einsum.enabled),
        (torch.is_inference_mode_enabled(), torch.is_anomaly_enabled(), torch._C._is_view_replay_enabled()),
        (torch.get_float32_matmul_precision(), backends.cpu.get_cpu_capability(), torch.compiler.config.cache_key_tag),
    ]


def facts_on_sizes() -> list[object]:
    """All that the frame which is being compiled knows of its symbols, but for their examples."""
    env = __getattr__("TracingContext").get().fake_mode.shape_env
    asserted = [each.expr for found in env.deferred_runtime_asserts.values() for each in found]
    facts = env.var_to_range.items(), env.replacements.items(), [each.expr for each in env.guards], asserted
    return [sorted(map(str, each)) for each in (*facts, __getattr__("fixed_floats"))]


def holds_for_example(shape_env: Any, condition: Any) -> bool:
    """Asking adds no guard."""
    examples = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return condition.free_symbols <= examples.keys() and bool(condition.xreplace(examples))


def is_module_buffer(placeholder: Any) -> bool:
    """Asks where Dynamo found it, since its name cannot tell `kv._buffers["a"]` from `kv_buffers["a"]`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return getattr(getattr(source, "base", None), "member", None) == "_buffers"


def is_gathered_by_fsdp(placeholder: Any) -> bool:
    """Whether Dynamo found it in a module whose weights FSDP shards."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    while source is not None and type(source).__name__ != "FSDPNNModuleSource":
        source = getattr(source, "base", None)
    return source is not None


def dotted_name(placeholder: Any) -> str:
    """A weight's name in `named_parameters` of the outermost module that the frame reaches it through."""
    source, parts = getattr(placeholder.meta.get("grapharg"), "source", None), []
    while (base := getattr(source, "base", None)) is not None:
        if getattr(base, "member", None) in ("_modules", "_parameters", "_buffers"):
            parts.append(str(getattr(source, "index", "")))
        source = base
    return ".".join(reversed(parts)) or str(placeholder.name)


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
    """Asks Linux, which ends a process that touches a tile register without having asked."""
    return bool(torch.cpu._init_amx())


def is_zero_tensor(tensor: Any) -> bool:
    """Whether it is one of autograd's zero tensors, which have no memory."""
    return bool(tensor._is_zerotensor())


def contents(tensor: Any) -> tuple[int, int, int]:
    """Differs after a change in place that PyTorch has counted, after new `.data`, and after `swap_tensors`."""
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr(), tensor._cdata


def version(tensor: Any) -> int:
    """How many in-place changes PyTorch has counted. It counts none for an inference tensor."""
    return 0 if tensor.is_inference() else int(tensor._version)


def plain_tensors_in(value: Any) -> list[torch.Tensor]:
    """A plain tensor itself, or those that a subclass wraps."""
    if is_plain(value):
        return [value]
    if not isinstance(value, torch.Tensor) or not hasattr(value, "__tensor_flatten__"):
        return []
    return [each for name in value.__tensor_flatten__()[0] for each in plain_tensors_in(getattr(value, name))]


def _operators(prefix: str) -> Iterator[Any]:
    for name in __getattr__("all_operator_names")():
        if name.startswith(prefix):
            namespace, _, name = name.partition("::")
            packet, _, overload = name.partition(".")
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def uncounted_writers() -> list[Any]:
    """The fused optimizers and the collectives, as far as PyTorch does not count their updates."""
    fused = [op for op in _operators("aten::_fused_") if op._opname.endswith("_")]
    collectives = [op for op in _operators("c10d::") if op._opname.endswith("_")]
    is_counted = torch._C._dispatch_has_kernel_for_dispatch_key
    return [op for op in (*fused, *collectives) if not is_counted(op.name(), "ADInplaceOrView")]


def call_below_version_counting(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Goes on from a kernel for `ADInplaceOrView`, which was given the `keys`."""
    return op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args, **kwargs)


@functools.cache
def operator_names() -> list[str]:
    """ATen's, with their overloads, as in `aten::add.Tensor`."""
    return [name for name in __getattr__("all_operator_names")() if name.startswith("aten::")]


def kernel_registrations() -> object:
    """Changes whenever Python registers or removes a kernel, and whenever a library or package may have."""
    packages = frozenset(name for name in list(sys.modules) if "." not in name and name not in sys.stdlib_module_names)
    return frozenset(torch.library._impls), frozenset(torch.ops.loaded_libraries), packages


def computes_in_python(module: str) -> bool:
    package, _, rest = module.partition(".")
    return package == "torch" and rest.partition(".")[0] in _COMPUTING_MODULES


def decomposition_modules() -> list[Any]:
    return list(map(importlib.import_module, _DECOMPOSING_MODULES))


def tracing_kernels() -> list[Any]:
    """The Python that tracing runs in place of ATen's operators."""
    tables = __getattr__("decomposition_table"), __getattr__("meta_table")
    kernels = [kernel for table in tables for op, kernel in table.items() if getattr(op, "namespace", "") == "aten"]
    packets = (getattr(torch.ops.aten, name) for name in torch.ops.aten._dir)
    overloads = (getattr(packet, name) for packet in packets for name in packet._dir)
    return [*kernels, *(kernel for op in overloads for kernel in op.py_kernels.values())]


def is_own_callable_object(value: object) -> bool:
    """Whether it is one of the few callables in PyTorch's modules that are no function, class or operator."""
    return type(value).__module__ == "typing" or isinstance(value, __getattr__("HigherOrderOperator"))
