"""Parsing of a pickle's opcodes into a syntax tree, without importing or calling anything."""

import dataclasses
import io
import pickletools
from typing import Any

from sb3_dpg.serialization.archive import FileReader, PickleRequiredError
from sb3_dpg.serialization.migrations import migrate_class_name

_MODULE_ALIASES = {"__builtin__": "builtins", "cloudpickle.cloudpickle_fast": "cloudpickle.cloudpickle"}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERAL_OPCODES = frozenset(
    ("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
) | {"SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"}


@dataclasses.dataclass(frozen=True, slots=True)
class Global:
    """A reference to a class or a function."""

    module: str
    name: str


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Call:
    """A call of `function`, with the list `items`, dict `pairs` and `state` that the pickle then adds to the result."""

    function: Any
    args: Any = ()
    is_new: bool = False
    """Whether the pickle calls `function.__new__` instead."""
    items: list[Any] = dataclasses.field(default_factory=list)
    pairs: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    state: Any = None


_LIST, _DICT, _SET, _FROZENSET = (Global("builtins", name) for name in ("list", "dict", "set", "frozenset"))
STORAGE = Global("torch", "<persistent id>")
"""The `Call.function` of a torch storage, which a pickle refers to by a persistent id."""


def make_global(module_name: Any, name: Any) -> Global:
    """Return the reference to `name` in `module_name`, with both migrated to their current values."""
    if type(module_name) is not str or type(name) is not str or len(module_name) + len(name) > 1000:
        raise ValueError("invalid global name in pickle")
    module_name = _MODULE_ALIASES.get(module_name, module_name).replace("numpy.core.", "numpy._core.")
    return Global(*migrate_class_name(module_name, name))


def parse_pickle(data: bytes | bytearray | memoryview, reader: FileReader) -> Any:
    """Return the syntax tree of a pickle: literals, tuples, `Global` and `Call`. Opcodes count against `reader`."""
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[int, Any] = {}

    def pop_to_mark() -> list[Any]:
        nonlocal stack
        items, stack = stack, outer_stacks.pop()
        return items

    def pop_items(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    argument: Any
    for opcode, argument, _ in pickletools.genops(io.BytesIO(data)):
        reader.count_items(1)
        match name := opcode.name:
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case _ if name in _LITERAL_OPCODES:
                stack.append(argument)
            case _ if name in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[name])
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = pop_to_mark() if name == "TUPLE" else pop_items(int(name[-1]))
                stack.append(tuple(items))
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
                stack.append(Call({"EMPTY_LIST": _LIST, "EMPTY_DICT": _DICT, "EMPTY_SET": _SET}[name]))
            case "FROZENSET":
                items = pop_to_mark()
                stack.append(Call(_FROZENSET, items=items))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = pop_items(1) if name == "APPEND" else pop_to_mark()
                stack[-1].items.extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop_items(2) if name == "SETITEM" else pop_to_mark()
                stack[-1].pairs.extend(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL":
                stack.append(make_global(*argument.split(" ")))
            case "STACK_GLOBAL":
                stack.append(make_global(*pop_items(2)))
            case "REDUCE" | "NEWOBJ":
                function, args = pop_items(2)
                stack.append(Call(function, args, is_new=name == "NEWOBJ"))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack.append(Call(STORAGE, stack.pop()))
            case "POP":
                stack.pop()
            case "POP_MARK":
                pop_to_mark()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                raise PickleRequiredError(f"its pickle uses the opcode {name}")
    return stack.pop()


def get_dict_entries(tree: Any) -> dict[str, Any]:
    """Return the unbuilt values of a dict's syntax tree by their string keys. Any other tree has no entries."""
    return {key: value for key, value in tree.pairs if type(key) is str} if type(tree) is Call else {}
