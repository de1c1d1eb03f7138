"""What Fusewright asks of Dynamo through private names: the frame that it is tracing, and where its inputs lie."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from fusewright.support import torch_private
from fusewright.support.precision import Precision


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


def objects_being_traced() -> list[Any]:
    """The mutable objects, such as modules, that Dynamo has met in the frame that this thread is compiling."""
    frame = getattr(torch_private.dynamo_frames, "current_tx", None)
    return [] if frame is None else list(frame.output.side_effects.keepalive)


def traced_code() -> list[Any]:
    """The code of the frame that this thread is compiling, and then that of each call which Dynamo has followed."""
    return list(torch_private.TracingContext.get_traced_code() or ())


def calling_modules(node: Any) -> list[int]:
    """The `id` of each module whose call a node of Dynamo's graph lies in."""
    keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))
    return [int(key) for key in keys if key.isdigit()]


def guard_dual_level() -> None:
    """Has Dynamo compile the frame that it is tracing again if it is called at another level of forward mode."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def guard_precision(precision: Precision) -> None:
    """Has Dynamo compile the frame that it is tracing again if it is called at another precision."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def float32_precision(builder: Any, guard: Any) -> None:
        code = [f"___float32_precision() == {tuple(precision)}"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, {"___float32_precision": Precision.in_force})

    install_guard(GlobalStateSource().make_guard(float32_precision))


def may_skip_frame() -> bool:
    """Whether this thread is compiling a frame that Dynamo is allowed to leave to eager."""
    frame = getattr(torch_private.dynamo_frames, "current_tx", None)
    return frame is not None and not frame.one_graph


def is_cut_for_ddp() -> bool:
    """Whether the graph that is being handed over is one of several that `DDPOptimizer` has cut a frame's into."""
    context = torch_private.TracingContext.try_get()
    return context is not None and bool(context.fakify_first_call)


@contextlib.contextmanager
def hidden_from_ddp_optimizer() -> Iterator[None]:
    """Has AOTAutograd compile as it does without `DDPOptimizer`, and that conclude that AOTAutograd did not run."""
    context = torch_private.TracingContext.get()
    counts = torch_private.dynamo_counters["aot_autograd"]
    # Each backward would otherwise look itself up in a list that only the other way of compiling fills.
    context.ddp_optimizer_ctx = None
    # Running the piece before on fake tensors has left its sizes from data waiting for a node to define them.
    context.fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()
    with mock.patch.object(context, "fakify_first_call", False), mock.patch.dict(counts):
        yield


def is_frame_input(placeholder: Any) -> bool:
    """Whether Dynamo found the value in the frame, and so guards it."""
    return "grapharg" in placeholder.meta


def has_tracing_hooks() -> bool:
    """Whether code of the user's that is in no graph may take part in tracing."""
    modes = [each for each in torch_private.function_modes() if not type(each).__module__.startswith("torch._dynamo")]
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return bool(modes or has_hooks or torch_private.count_dispatch_modes() or torch_private.is_in_transform())


def tracing_settings() -> list[object]:
    """The process's settings that tracing reads."""
    backends = torch.backends
    configs = (getattr(torch_private, name) for name in ("aot_config", "dynamo_config", "symbolic_config"))
    entries = [entry for each in configs for entry in sorted(each.save_config_portable().items())]
    return [
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),  # grad mode, autocast, the default dtype and more
        # The order of a set differs between processes.
        [(name, sorted(map(repr, value)) if isinstance(value, set) else value) for name, value in entries],
        torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True),
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        (backends.mkldnn.enabled, backends.mha.get_fastpath_enabled(), backends.opt_einsum.enabled),
        (torch.is_inference_mode_enabled(), torch.is_anomaly_enabled(), torch._C._is_view_replay_enabled()),
        (Precision.in_force(), backends.cpu.get_cpu_capability(), torch.compiler.config.cache_key_tag),
    ]


def facts_on_sizes() -> list[object]:
    """All that the frame which is being compiled knows of its symbols, but for their examples."""
    env = torch_private.TracingContext.get().fake_mode.shape_env
    asserted = [each.expr for found in env.deferred_runtime_asserts.values() for each in found]
    facts = env.var_to_range.items(), env.replacements.items(), [each.expr for each in env.guards], asserted
    return [sorted(map(str, each)) for each in (*facts, torch_private.fixed_floats)]


def is_module_buffer(placeholder: Any) -> bool:
    """Whether an input is a module's buffer.

    It asks where Dynamo found it, since its name cannot tell `kv._buffers["a"]` from `kv_buffers["a"]`.
    """
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return getattr(getattr(source, "base", None), "member", None) == "_buffers"


def is_gathered_by_fsdp(placeholder: Any) -> bool:
    """Whether Dynamo found an input in a module whose weights FSDP shards."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    while source is not None and type(source).__name__ != "FSDPNNModuleSource":
        source = getattr(source, "base", None)
    return source is not None


def dotted_name(placeholder: Any) -> str:
    """A weight's name in `named_parameters` of the outermost module that the frame reaches it through."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    parts = []
    while (base := getattr(source, "base", None)) is not None:
        if getattr(base, "member", None) in ("_modules", "_parameters", "_buffers"):
            parts.append(str(getattr(source, "index", "")))
        source = base
    return ".".join(reversed(parts)) or str(placeholder.name)
