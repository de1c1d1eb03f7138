"""Runs the model that Fusewright has built into this folder. It needs NumPy alone.

    results = load()(*arrays)

NumPy has no bfloat16, so such an argument may be float32, which is rounded, and such a result comes as float32.
"""

from __future__ import annotations

import collections
import ctypes
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

NAME = "model"
_ABI_VERSION = 1
_CPU = 1
_KINDS = "iuf?Vcb"  # NumPy's letter for each of DLPack's codes
_BFLOAT = 4
_END_OF_PHRASE = -1
_Tree = dict[str, Any]


class Error(RuntimeError):
    """The library has refused a call."""


class ArgumentError(Error, TypeError, ValueError):
    """The model was called with something that it was not compiled for."""


class SizeError(Error, IndexError, ValueError):
    """An op refuses the sizes of a call."""


class KernelIndexError(Error, IndexError):
    """An index in the data is out of range."""


class KernelZeroDivisionError(Error, ZeroDivisionError):
    """An integer was divided by zero."""


class AllocationError(Error, MemoryError):
    """A call needs more memory than the system will give."""


_ERRORS = dict(enumerate([ArgumentError, SizeError, KernelIndexError, KernelZeroDivisionError, AllocationError], 1))


def _structure(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


_Words = POINTER(c_int64)
_DType = _structure("DLDataType", code=c_uint8, bits=c_uint8, lanes=c_uint16)
_Tensor = _structure(
    "DLTensor", data=c_void_p, device=c_int32, device_id=c_int32, ndim=c_int32, dtype=_DType, shape=_Words,
    strides=_Words, byte_offset=c_uint64,
)  # fmt: skip
_Managed = _structure("DLManagedTensor", tensor=_Tensor, context=c_void_p, deleter=ctypes.CFUNCTYPE(None, c_void_p))
_Info = _structure(
    "fw_tensor_info", name=c_char_p, text=c_char_p, dtype=_DType, ndim=c_int32, shape=_Words, is_updated=c_int32
)
_Description = _structure(
    "fw_description", argument_count=c_size_t, arguments=POINTER(_Info), result_count=c_size_t, results=POINTER(_Info),
    nesting=c_char_p,
)  # fmt: skip
_Setting = _structure("fw_setting", name=c_char_p, values=POINTER(c_double), count=c_size_t)
_Request = _structure(
    "fw_request", source=POINTER(_Tensor), prompt=_Words, prompt_length=c_size_t, settings=POINTER(_Setting),
    setting_count=c_size_t, seed=POINTER(c_uint64),
)  # fmt: skip
_Callback = ctypes.CFUNCTYPE(ctypes.c_int, c_int64, c_void_p)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "abi_version": (c_int32,),
    "describe": (POINTER(_Description),),
    "open": (c_int32, c_char_p, c_int32, POINTER(c_void_p)),
    "run": (c_int32, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t),
    "run_into": (c_int32, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t),
    "describe_source": (POINTER(_Info),),
    "generate_from": (c_int32, c_void_p, POINTER(_Request), _Callback, c_void_p),
    "reset": (c_int32, c_void_p),
    "seed": (c_int32, c_void_p, c_uint64),
    "interrupt": (None, c_void_p),
    "instruction_set": (c_char_p, c_void_p),
    "last_error": (c_char_p,),
    "close": (None, c_void_p),
}


class _Library:
    def __init__(self) -> None:
        suffix = {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")
        library = ctypes.CDLL(os.path.join(_FOLDER, f"lib{NAME}{suffix}"))
        self.functions: dict[str, Any] = {}
        for name, (result, *parameters) in _FUNCTIONS.items():
            if (function := getattr(library, f"{NAME}_{name}", None)) is not None:
                function.restype = result
                function.argtypes = parameters
                self.functions[name] = function
        if self.functions["abi_version"]() != _ABI_VERSION:
            raise Error(f"lib{NAME}{suffix} and {NAME}.py are from different builds")

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.functions[name](*arguments):
            raise _ERRORS.get(status, Error)(self.functions["last_error"]().decode(errors="replace"))


_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _Handle:
    """Owns an open model. Each call holds it, so the model is not closed under one."""

    def __init__(self, library: _Library, weights: str | os.PathLike[str] | None, threads: int) -> None:
        self._as_parameter_ = c_void_p()
        self._close = library.functions["close"]
        library.call("open", None if weights is None else os.fsencode(weights), threads, self._as_parameter_)

    def __del__(self) -> None:
        self._close(self._as_parameter_)


class _Result:
    """Owns a result's memory for the arrays over it."""

    def __init__(self, managed: Any) -> None:
        tensor = managed.tensor
        self._free = managed.deleter
        self._address = ctypes.addressof(managed)
        kind = "u" if tensor.dtype.code == _BFLOAT else _KINDS[tensor.dtype.code]
        layout = {"shape": tuple(tensor.shape[: tensor.ndim]), "typestr": f"<{kind}{tensor.dtype.bits // 8}"}
        self.__array_interface__ = layout | {"data": (tensor.data, False), "version": 3}

    def __del__(self) -> None:
        self._free(self._address)


class Record(dict[Any, Any]):
    """Stands for an object of the model's, such as a dataclass. Its fields answer to names and to positions."""

    def __getattribute__(self, name: str) -> Any:
        return self[name] if name in self else super().__getattribute__(name)

    def __missing__(self, position: Any) -> Any:
        if not isinstance(position, int):
            raise KeyError(position)
        return list(dict.values(self))[position]


def _kinds(tree: _Tree) -> list[str]:
    return [kind for each in tree["children"] for kind in _kinds(each)] if "children" in tree else [tree["kind"]]


def _flatten(tree: _Tree, value: Any, path: str) -> Iterator[Any]:
    if tree["kind"] == "fixed":
        if repr(value) != tree["repr"]:
            raise ArgumentError(
                f"{path} must be {tree['repr']}, which was fixed when the program was compiled, but got {value!r}"
            )
    elif "children" not in tree:
        yield value
    elif isinstance(value, tuple | list) and tree["kind"] != "dict" and len(value) == len(tree["children"]):
        for at, (child, part) in enumerate(zip(tree["children"], value, strict=True)):
            yield from _flatten(child, part, f"{path}[{at}]")
    elif isinstance(value, Mapping) and tree["kind"] not in ("tuple", "list") and set(value) == set(tree["keys"]):
        _check_order(path, tree["keys"] if tree["ordered"] else [], value)
        for child, key in zip(tree["children"], tree["keys"], strict=True):
            yield from _flatten(child, value[key], f"{path}[{key!r}]")
    else:
        wanted = f"dict with {tree['keys']}" if tree["keys"] else f"{tree['kind']} of {len(tree['children'])} items"
        raise ArgumentError(f"{path} must be a {wanted}, but got {type(value).__name__}")


def _check_order(what: str, keys: Sequence[Any], given: Mapping[Any, Any]) -> None:
    if (found := [key for key in given if key in keys]) != keys:
        raise ArgumentError(
            f"the model iterates over {what}, so the keys must come in the example's order, {keys}, but got {found}"
        )


def _nester(tree: _Tree) -> Callable[[Iterator[Any]], Any]:
    kind = tree["kind"]
    keys = tree.get("keys", ())
    if "children" not in tree:
        return {"tensor": next, "number": lambda leaves: next(leaves).item(), "fixed": lambda _: tree["value"]}[kind]  # type: ignore[return-value]
    parts = [_nester(each) for each in tree["children"]]
    if kind in ("dict", "object"):
        mapping = dict if kind == "dict" else Record
        return lambda leaves: mapping({key: part(leaves) for key, part in zip(keys, parts, strict=True)})
    sequence: Any = {"tuple": tuple, "list": list}.get(kind)
    sequence = sequence or collections.namedtuple("Result", map(str, keys), rename=True)._make  # type: ignore[attr-defined]
    return lambda leaves: sequence([part(leaves) for part in parts])


def _to_bfloat16(array: Any) -> Any:
    """Rounds float32 to the nearest, with ties to even."""
    bits = np.where(np.isnan(array), np.float32("nan"), array).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _from_bfloat16(bits: Any) -> Any:
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def _describe(tensor: Any, value: Any, info: Any, *, is_written: bool) -> Any:
    """Fills in the DLTensor, and returns the array that must outlive it."""
    array = np.asarray(value)
    dtype = array.dtype
    code = _BFLOAT if array.dtype.name == "bfloat16" else _KINDS.replace("V", "?").find(array.dtype.kind)
    if code < 0 or dtype.itemsize > 16:
        came = f"an array of {dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise ArgumentError(f"{info.name.decode()} must be an array of numbers, but got {came}")
    is_usable = dtype.isnative and not any(stride % dtype.itemsize for stride in array.strides)
    if is_written and not (is_usable and isinstance(value, np.ndarray) and array.flags.writeable):
        raise ArgumentError(f"{info.name.decode()} is written to, so it must be a plain array that is writeable")
    if not is_usable:
        array = array.astype(dtype.newbyteorder("="))
    if info.dtype.code == _BFLOAT and array.dtype == np.float32 and not is_written:
        array = _to_bfloat16(array)
        code = _BFLOAT
    words = c_int64 * array.ndim
    itemsize = array.itemsize
    tensor.data = array.ctypes.data
    tensor.device = _CPU
    tensor.ndim = array.ndim
    tensor.dtype = (code, 8 * itemsize, 1)
    tensor.shape = words(*array.shape)
    if not array.flags.c_contiguous:
        tensor.strides = words(*(stride // itemsize for stride in array.strides))
    return array


def _seed_bits(seed: Any) -> int:
    """Any integer as a seed that the library takes."""
    if not isinstance(seed, int | np.integer):
        raise ArgumentError(f"seed must be an integer, not {seed!r}")
    return int(seed) % 2**64


def _setting(name: str, value: Any) -> Any:
    """A setting as the numbers that the library takes. The library knows which settings there are, and checks them."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    several: list[Any] = [] if value is None else list(value) if isinstance(value, list | tuple | range) else [value]
    if name == "bad_words_ids":
        if not all(isinstance(each, list | tuple) and _END_OF_PHRASE not in each for each in several):
            raise ArgumentError(f"{name} must be a list of lists of tokens, but got {value!r}")
        several = [token for phrase in several for token in (*phrase, _END_OF_PHRASE)]
    try:
        return _Setting(name.encode(), (c_double * len(several))(*several), len(several))
    except (TypeError, OverflowError):
        advice = "; it has no tokenizer, so stop from on_token" if name == "stop_strings" else ""
        raise ArgumentError(f"a built library does not support {name}={value!r}{advice}") from None


def _one_row(name: str, value: Any) -> Any:
    given = np.asarray(value)
    if (given.size and given.dtype.kind not in "iu") or given.shape[:-1] not in ((), (1,)) or not given.ndim:
        raise ArgumentError(f"{name} must be one row of integers, but got {given.dtype}{list(given.shape)}")
    return given.astype(np.int64).ravel()


def _source(value: Any, info: Any) -> Any:
    """An encoder's input as a DLTensor. It may come as a batch of one."""
    if _KINDS[info.dtype.code] == "i":
        array = _one_row("the source", value)
    else:
        array = np.asarray(value)
        array = array[0] if array.ndim == info.ndim + 1 and len(array) == 1 else array
        if array.dtype.kind == "f":
            array = array.astype(np.float32 if info.dtype.code == _BFLOAT else f"f{info.dtype.bits // 8}", copy=False)
    tensor = _Tensor()
    tensor.array = _describe(tensor, array, info, is_written=False)
    return tensor


class Model:
    """An open model. Call it as the original was called, or with all its arrays in a row, from any thread."""

    def __init__(self, weights: str | os.PathLike[str] | None = None, threads: int | None = None) -> None:
        if threads is not None and (type(threads) is not int or threads < 1):
            raise ArgumentError(f"threads must be a positive integer or None, not {threads!r}")
        library = _Library()
        self._library = library
        self._handle: _Handle | None = _Handle(library, weights, min(threads or 0, 2**31 - 1))
        about = library.functions["describe"]().contents
        self._arguments = about.arguments[: about.argument_count]
        self._results = about.results[: about.result_count]
        nesting = json.loads(about.nesting)
        self._parameters = nesting["parameters"]
        self._ordered_keywords = nesting["ordered_keywords"]
        self._result_tree = nesting["results"]
        self._nest = _nester(self._result_tree)
        self._optional = {name for name, tree in self._parameters.items() if set(_kinds(tree)) <= {"fixed"}}

    def __repr__(self) -> str:
        return f"<{NAME}({', '.join(f'{each.name.decode()}: {each.text.decode()}' for each in self._arguments)})>"

    def _open(self) -> _Handle:
        if (handle := self._handle) is None:
            raise Error("the model is closed")
        return handle

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        names = list(self._parameters)
        is_flat = not kwargs and not any(isinstance(each, tuple | list | Mapping) for each in args)
        if is_flat and (len(args) == len(self._arguments) or not self._optional):
            return args
        given = dict(zip(names, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() | self._optional != set(names):
            came = ", ".join([f"{len(args)} by position", *kwargs])
            raise ArgumentError(f"the program takes {len(names)} arguments ({', '.join(names)}), but got {came}")
        _check_order("its keyword arguments", [key for key in self._ordered_keywords if key in given], given)
        return [leaf for name in names if name in given for leaf in _flatten(self._parameters[name], given[name], name)]

    def _tensors(self, values: Sequence[Any], infos: Sequence[Any], *, are_results: bool = False) -> Any:
        """The values as an array of DLTensors. The library refuses a wrong count before it looks at any."""
        tensors = (_Tensor * len(values))()
        tensors.arrays = [
            _describe(tensors[at], value, info, is_written=are_results or info.is_updated)
            for at, (value, info) in enumerate(zip(values, infos, strict=False))
        ]
        return tensors

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self._tensors(self._leaves(args, kwargs), self._arguments)
        made = (POINTER(_Managed) * len(self._results))()
        self._library.call("run", self._open(), arguments, len(arguments), made, len(made))
        arrays = [np.asarray(each) for each in [_Result(each.contents) for each in made]]
        pairs = zip(arrays, self._results, strict=True)
        return self._nest(_from_bfloat16(each) if info.dtype.code == _BFLOAT else each for each, info in pairs)

    def run_into(self, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Writes the results into `outputs` and returns that. It nests as the results do, or is a flat sequence."""
        is_flat = isinstance(outputs, tuple | list) and all(isinstance(each, np.ndarray) for each in outputs)
        flat = outputs if is_flat else list(_flatten(self._result_tree, outputs, "outputs"))
        arguments = self._tensors(self._leaves(args, kwargs), self._arguments)
        results = self._tensors(flat, self._results, are_results=True)
        self._library.call("run_into", self._open(), arguments, len(arguments), results, len(results))
        return outputs

    def generate(
        self,
        prompt: Any,
        on_token: Callable[[int], object] | None = None,
        *,
        decoder_input_ids: Any = None,
        seed: int | None = None,
        **settings: Any,
    ) -> Any:
        """Continues one row of tokens with a language model, and returns the whole row.

        For an encoder-decoder, `prompt` is the encoder's tokens or features, and the row is the decoder's.
        `on_token` gets each token that was not given, and stops generation by returning True. The header lists the
        settings. Without a `seed`, sampling draws from the model's own random numbers.
        """
        if "generate_from" not in self._library.functions:
            raise Error("only a library that was built from a Generator can generate")
        request = _Request(setting_count=len(settings))
        named = [_setting(name, value) for name, value in settings.items()]
        request.settings = (_Setting * len(named))(*named)
        if seed is not None:
            request.seed = ctypes.pointer(c_uint64(_seed_bits(seed)))
        if encoder := self._library.functions["describe_source"]():
            request.source = ctypes.pointer(_source(prompt, encoder.contents))
            tokens = _one_row("decoder_input_ids", [] if decoder_input_ids is None else decoder_input_ids)
        elif decoder_input_ids is None:
            tokens = _one_row("the prompt", prompt)
        else:
            raise ArgumentError("the model has no encoder, so it takes no decoder_input_ids")
        request.prompt = tokens.ctypes.data_as(_Words)
        request.prompt_length = len(tokens)
        is_batch = np.ndim(prompt) > (encoder.contents.ndim if encoder else 1)
        text = tokens.tolist()
        errors = list[BaseException]()

        def take(token: int, _: object) -> bool:
            try:
                text.append(token)
                stops = on_token is not None and on_token(token)
                return isinstance(stops, bool | np.bool_) and bool(stops)
            except BaseException as error:  # it cannot pass through C
                errors.append(error)
                return True

        self._library.call("generate_from", self._open(), request, _Callback(take), None)
        if errors:
            raise errors[0]
        return np.array([text] if is_batch else text, np.int64)

    @property
    def instruction_set(self) -> str:
        """The instruction set that was chosen for this CPU."""
        return str(self._library.functions["instruction_set"](self._open()).decode())

    def reset(self) -> None:
        """Puts the model's state back as it was when it was compiled, and its random numbers back to any seed."""
        self._library.call("reset", self._open())

    def seed(self, seed: int) -> None:
        """Makes random ops and sampling repeatable. Until then they differ in each open model and each process."""
        self._library.call("seed", self._open(), _seed_bits(seed))

    def interrupt(self) -> None:
        """Ends the calls that other threads are now making, at the next iteration of a loop."""
        self._library.call("interrupt", self._open())

    def close(self) -> None:
        """Frees the model once no call is running. So does dropping it."""
        self._handle = None


def load(weights: str | os.PathLike[str] | None = None, threads: int | None = None) -> Model:
    """Opens the model, with state of its own. By default its weights lie beside it, and a call may use every core."""
    return Model(weights, threads)
