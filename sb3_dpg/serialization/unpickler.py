"""The restricted unpickler for formats 1 and 2 and for SB3's files. It builds the allowed subtrees of `parse_pickle`.

Overriding `pickle.Unpickler.find_class` would not suffice: a pickle could still call an accepted class with any
arguments, or exhaust memory through its memo.
"""

import collections
import enum
import math
import pathlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sb3_dpg.serialization import allow_list, schedules
from sb3_dpg.serialization.archive import FileReader, PickleRequiredError
from sb3_dpg.serialization.nodes import make_generator, parse_dtype
from sb3_dpg.serialization.pickle_parser import STORAGE, Call, Global, get_dict_entries, make_global

_BYTES_PER_ITEM = 256
"""A pickle can refer to one string or storage many times, so each use counts against the file's item limit."""
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class RestrictedUnpickler:
    """Builds values from syntax trees, and raises `PickleRequiredError` for anything outside the allow list.

    :param reader: The file whose limits apply.
    :param restore_instance: Takes a class and its pickled attributes, and returns the instance.
    :param read_storage: Returns the bytes of a torch storage by its key.
    """

    def __init__(
        self,
        reader: FileReader,
        restore_instance: Callable[[type, dict[str, Any]], Any],
        read_storage: Callable[[str], bytearray] | None = None,
    ) -> None:
        self._reader, self._restore_instance, self._read_storage = reader, restore_instance, read_storage
        self._shared_objects: dict[Call, tuple[Any, int]] = {}
        self._active_calls: set[Call] = set()
        self._depth = self._n_items = 0

    def build(self, tree: Any, field: str = "") -> Any:
        """Return the value of `tree`, which is stored under the attribute name or dict key `field`."""
        self._count_items(1 + len(tree) // _BYTES_PER_ITEM if type(tree) in (str, bytes, bytearray) else 1)
        if type(tree) is Global:
            return self._build_global(tree, field)
        if type(tree) not in (tuple, Call):
            return tree
        self._depth += 1
        try:
            self._reader.check_depth(self._depth)
            if type(tree) is tuple:
                return tuple([self.build(item, field) for item in tree])
            if tree in self._shared_objects:
                value, n_items = self._shared_objects[tree]
                self._count_items(n_items)
                return value
            if tree in self._active_calls:
                raise PickleRequiredError("it holds a reference cycle")
            first_item = self._n_items
            self._active_calls.add(tree)
            value = self._build_call(tree, field)
            self._active_calls.remove(tree)
            if tree.is_new or isinstance(value, torch.Tensor | np.ndarray):
                self._shared_objects[tree] = value, self._n_items - first_item
            return value
        finally:
            self._depth -= 1

    def _count_items(self, n_items: int) -> None:
        self._n_items += n_items
        self._reader.count_items(n_items)

    def _get_class_name(self, tree: Any) -> Global:
        if type(tree) is Global:
            return tree
        # cloudpickle stores a class from __main__ by value. Only its name is used here.
        if type(tree) is Call and tree.function == Global("cloudpickle.cloudpickle", "_make_skeleton_class"):
            return make_global(get_dict_entries(tree.args[3]).get("__module__", "__main__"), tree.args[1])
        raise PickleRequiredError("it holds a pickled function or class definition")

    def _find_class(self, tree: Any) -> Any:
        reference = self._get_class_name(tree)
        return allow_list.find_class(reference.module, reference.name)

    def _build_global(self, tree: Global, field: str) -> Any:
        if function := allow_list.ACTIVATION_FUNCTIONS.get(f"{tree.module}.{tree.name}"):
            return function
        if tree.module == "torch" and isinstance(dtype := vars(torch).get(tree.name), torch.dtype):
            return dtype
        return allow_list.check_class(self._find_class(tree), field)

    def _build_pairs(self, call: Call) -> list[tuple[Any, Any]]:
        keys = [self.build(key) for key, _ in call.pairs]
        return [
            (key, self.build(value, key if type(key) is str else ""))
            for key, (_, value) in zip(keys, call.pairs, strict=True)
        ]

    def _build_items(self, call: Call, field: str) -> list[Any]:
        initial_items = self.build(call.args[0], field) if call.args else []
        if type(initial_items) not in (list, tuple):
            raise PickleRequiredError(f"it builds a container from a {type(initial_items).__name__}")
        return [*initial_items, *[self.build(item, field) for item in call.items]]

    def _build_call(self, call: Call, field: str) -> Any:
        if call.is_new:
            return self._build_instance(call)
        function, args = self._get_class_name(call.function), call.args
        match function.module, function.name:
            case "builtins", "dict":
                return dict(self._build_pairs(call))
            case "builtins", "list":
                return self._build_items(call, field)
            case "builtins", "set":
                return set(self._build_items(call, field))
            case "builtins", "frozenset":
                return frozenset(self._build_items(call, field))
            case "builtins", "slice":
                return slice(*self.build(args))
            case "builtins", "complex":
                return complex(*self.build(args))
            case "builtins", "bytes" if args == ():
                return b""
            case "_codecs", "encode" if args[1] == "latin1":  # protocol 2 stores bytes this way
                return str.encode(self.build(args[0]), "latin1")
            case "builtins", "getattr" if type(args[0]) is Global and type(args[1]) is str:
                if args[0] == Global("torch._C", "_VariableFunctionsClass"):
                    return self._build_global(Global("torch", args[1]), field)
                return allow_list.get_enum_members(self._find_class(args[0]))[args[1]]
            case "collections", "OrderedDict":
                ordered_dict = collections.OrderedDict(self._build_pairs(call))
                return allow_list.set_attributes(ordered_dict, self.build(call.state) or {})
            case "collections", "deque":
                return collections.deque(self._build_items(call, field), *self.build(args[1:]))
            case "functools", "partial":
                wrapped, bound_args, bound_kwargs, _ = self.build(call.state, field)
                return allow_list.make_partial(wrapped, bound_args, bound_kwargs or {})
            case "pathlib" | "pathlib._local", "PosixPath" | "WindowsPath":
                return pathlib.Path(*self.build(args))
            case "types", "SimpleNamespace":
                return types.SimpleNamespace(**self.build(call.state) or {})
            case "cloudpickle.cloudpickle", "_make_skeleton_class":
                return allow_list.check_class(self._find_class(call), field)
            case "cloudpickle.cloudpickle", _:
                raise PickleRequiredError("it holds a pickled function, such as a lambda")
            case module_name, _ if module_name.partition(".")[0] == "numpy":
                return self._build_numpy_value(function, call)
            case module_name, _ if module_name.partition(".")[0] == "torch":
                return self._build_torch_value(function, call)
        cls = self._find_class(function)
        if not issubclass(cls, enum.Enum):
            raise PickleRequiredError(f"its pickle calls {function.module}.{function.name}")
        return {member.value: member for member in allow_list.get_enum_members(cls).values()}[self.build(args[0])]

    def _build_instance(self, call: Call) -> Any:
        reference = self._get_class_name(call.function)
        if schedules.is_schedule_class(reference.module, reference.name):
            return schedules.make_schedule(reference.name, self.build(call.state))
        cls = self._find_class(reference)
        if issubclass(cls, tuple):
            return allow_list.make_named_tuple(cls, self.build(call.args))
        if call.args or call.items or call.pairs or type(state := self.build(call.state) or {}) is not dict:
            raise PickleRequiredError(f"it holds an instance of {allow_list.get_class_name(cls)}")
        return self._restore_instance(cls, state)

    def _build_array(self, data: Any, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
        if dtype.kind == "O":
            return np.fromiter(list.copy(data), object).reshape(shape)
        if type(data) not in (bytes, bytearray):
            raise TypeError(f"array data must be bytes, got {type(data).__name__}")
        return np.frombuffer(bytearray(data), dtype).reshape(shape, order=order)

    def _build_numpy_value(self, function: Global, call: Call) -> Any:
        match function.module, function.name:
            case "numpy", "dtype" if type(call.args[0]) is str and call.state[1] in ("<", ">", "|", "="):
                if call.args[0] in ("O4", "O8"):
                    return np.dtype(object)
                if call.args[0][0] not in "mM":  # the unit of a date is stored elsewhere
                    return parse_dtype(call.state[1] + call.args[0])
            case "numpy._core.multiarray", "_reconstruct" if call.args[0] == Global("numpy", "ndarray"):
                _, shape, dtype, is_fortran_order, data = self.build(call.state)
                return self._build_array(data, dtype, shape, "F" if is_fortran_order else "C")
            case "numpy._core.numeric", "_frombuffer":
                data, dtype, shape, order, *axis_order = self.build(call.args)
                if order == "K":
                    return self._build_array(data, dtype, shape, "C").transpose(*axis_order)
                return self._build_array(data, dtype, shape, order)
            case "numpy._core.multiarray", "scalar":
                dtype, data = self.build(call.args)
                return self._build_array(data, dtype, (), "C")[()]
            case "numpy.random._pickle", "__generator_ctor" if type(call.args[0]) is Call:
                state = self.build(call.args[0].state[0])
                if state["bit_generator"] == "PCG64":
                    return make_generator(state)
        raise PickleRequiredError(f"its pickle calls {function.module}.{function.name}")

    def _build_torch_value(self, function: Global, call: Call) -> Any:
        match function.module, function.name:
            case _ if function == STORAGE and self._read_storage and call.args[1].name in _STORAGE_DTYPES:
                dtype, data = _STORAGE_DTYPES[call.args[1].name], self._read_storage(str.__str__(call.args[2]))
                return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            case "torch._utils", "_rebuild_tensor_v2":
                storage, offset, shape, strides, requires_grad = self.build(call.args[:5])
                # A stride of 0 can describe a tensor that is far larger than its storage.
                tensor = torch.as_strided(storage, shape, strides, offset)
                self._count_items(math.prod(shape) * tensor.element_size() // _BYTES_PER_ITEM)
                return tensor.requires_grad_(requires_grad)
            case "torch._utils", "_rebuild_parameter":
                return torch.nn.Parameter(*self.build(call.args[:2]))
            case "torch", "device":
                return torch.device(*self.build(call.args))
            case "torch", "Size":
                return torch.Size(self._build_items(call, ""))
        raise PickleRequiredError(f"its pickle calls {function.module}.{function.name}")
