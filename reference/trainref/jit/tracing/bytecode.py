"""Follows one frame's bytecode, instruction by instruction, to learn which attributes and items it reads.

Python does not expose a frame's value stack, so this keeps a copy of its top. An instruction with no method
here makes everything on that copy escape. So the opcodes of a new Python cost more guards, but miss no read.
"""

import dis
import functools
import importlib.util
import itertools
import operator
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from logging import Logger
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from trainref.jit.tracing import attributes, c_calls, unguardable
from trainref.jit.tracing.external_objects import UNKNOWN
from trainref.jit.tracing.guard_builder import GuardBuilder, PendingCall
from trainref.jit.tracing.guards import ABSENT

# The slot beside a function that is called without `self`.
_NULL: Any = object()
_NO_EFFECT = ("NOP", "PRECALL", "RESUME", "NOT_TAKEN", "JUMP_FORWARD", "JUMP_BACKWARD", "DELETE_FAST")
_MAY_GO_UNREPORTED = ("RESUME", "NOT_TAKEN", "END_FOR", "END_SEND", "POP_TOP", "POP_ITER")
# These take their operands off the stack, and put one value on it.
_ONE_RESULT = ("BINARY_", "UNARY_", "BUILD_", "FORMAT_", "COMPARE_OP", "GET_ITER", "MAKE_FUNCTION")
_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}


class FrameFollower:
    """With `is_own`, the code is trainref's, whose globals need no guards."""

    def __init__(
        self,
        frame: FrameType,
        builder: GuardBuilder,
        is_followed: Callable[[FunctionType], bool],
        is_own: bool,
    ) -> None:
        self._frame, self._builder, self._is_followed, self._is_own = frame, builder, is_followed, is_own
        self._instructions = _instructions_of(frame.f_code)
        self._stack: list[Any] = []
        self._latest: dis.Instruction | None = None
        # Where the next instruction may be; None for anywhere. From Python 3.13, an untraced thread that runs
        # the same code turns the reports off.
        self._successors = _successors_in(frame.f_code)
        self._expected = self._successors.get(frame.f_lasti)
        self._has_gap = False
        self._has_keywords = False
        self._imported: tuple[str, int] = ("", 0)
        self._callee: Any = None
        # The code whose result will be the top of the stack.
        self.awaited: CodeType | None = None

    def step(self) -> None:
        """The frame is about to run an instruction."""
        instruction = self._instructions[self._frame.f_lasti]
        if instruction is self._latest and (instruction.arg or 0) > 255:
            return  # it was done at its EXTENDED_ARG
        self._has_gap |= self._expected is not None and instruction.offset not in self._expected
        self._latest, self.awaited = instruction, None
        self._expected = self._successors.get(instruction.offset)
        if self._callee is not None:
            self._builder.cached_results(*self._callee)
            self._callee = None
        _handler_of(instruction.opname)(self, instruction)

    def deliver(self, result: Any) -> None:
        # None is also what a frame gives that ends by an exception.
        self._stack[-1], self.awaited = UNKNOWN if result is None else result, None

    def may_go_anywhere(self) -> None:
        self._expected = None

    def has_missed_something(self) -> bool:
        instruction = self._instructions.get(self._frame.f_lasti)
        is_return = instruction is not None and instruction.opname in ("RETURN_VALUE", "RETURN_CONST")
        return self._has_gap or (is_return and instruction is not self._latest)

    def _pop(self, count: int) -> list[Any]:
        taken = self._stack[-count:] if count else []
        del self._stack[len(self._stack) - len(taken) :]
        return [UNKNOWN] * (count - len(taken)) + taken

    def _push(self, value: Any) -> None:
        if isinstance(value, PendingCall):
            self._await(*value)
        else:
            self._stack.append(UNKNOWN if value is ABSENT else value)

    def _await(self, function: FunctionType, arguments: Any) -> None:
        if not self._is_followed(function):
            self.escape(function, *arguments)
        self._stack.append(UNKNOWN)
        self.awaited = function.__code__

    def escape(self, *values: Any) -> None:
        self._builder.escape(*(each for each in values if each is not _NULL))

    # Instructions in general

    def _any(self, instruction: dis.Instruction) -> None:
        self.escape(*self._pop(len(self._stack)))

    def _nothing(self, instruction: dis.Instruction) -> None:
        pass

    def _one_result(self, instruction: dis.Instruction) -> None:
        operands = self._pop(1 - dis.stack_effect(instruction.opcode, instruction.arg))
        self.escape(*operands)
        self._stack.append(_computed(instruction, operands))

    def _pop_top(self, instruction: dis.Instruction) -> None:
        self._pop(-dis.stack_effect(instruction.opcode, instruction.arg))

    _store_fast = _store_fast_store_fast = _return_value = _pop_top
    _pop_jump_if_none = _pop_jump_if_not_none = _pop_top

    def _copy(self, instruction: dis.Instruction) -> None:
        values = self._pop(instruction.argval)
        self._stack += [*values, values[0]]

    def _swap(self, instruction: dis.Instruction) -> None:
        first, *middle, last = self._pop(instruction.argval)
        self._stack += [last, *middle, first]

    def _is_op(self, instruction: dis.Instruction) -> None:
        self._pop(2)
        self._push(UNKNOWN)

    def _pop_jump_if_true(self, instruction: dis.Instruction) -> None:
        (value,) = self._pop(1)
        if isinstance(value, dict | list | tuple | set):
            self._builder.length(value)
        else:
            self._builder.escape(value)

    _pop_jump_if_false = _pop_jump_if_true

    def _to_bool(self, instruction: dis.Instruction) -> None:
        self._pop_jump_if_true(instruction)
        self._push(UNKNOWN)

    _unary_not = _to_bool

    def _match_class(self, instruction: dis.Instruction) -> None:
        self._builder.every_attribute(self._pop(3)[0])
        self._push(UNKNOWN)

    # Variables

    def _load_const(self, instruction: dis.Instruction) -> None:
        self._push(instruction.argval)

    _load_small_int = _load_const

    def _load_closure(self, instruction: dis.Instruction) -> None:
        self._push(UNKNOWN)

    def _load_fast(self, instruction: dis.Instruction) -> None:
        names, code = instruction.argval, self._frame.f_code
        for name in names if isinstance(names, tuple) else [names]:
            is_cell = name in code.co_cellvars or name in code.co_freevars
            # An inlined comprehension's variable may have the name of a cell.
            value = self._frame.f_locals.get(name, UNKNOWN)
            if is_cell and not self._loads_closure(instruction):
                self.escape(value)
            self._push(UNKNOWN if is_cell else value)

    def _loads_closure(self, instruction: dis.Instruction) -> bool:
        """Python 3.13 loads the cells for a new function as it loads variables."""
        later = (each for each in self._instructions.values() if each.offset > instruction.offset)
        return next(each.opname for each in later if not each.opname.startswith("LOAD_FAST")) == "BUILD_TUPLE"

    def _store_fast_load_fast(self, instruction: dis.Instruction) -> None:
        (value,), (stored, loaded) = self._pop(1), instruction.argval
        self._push(value if stored == loaded else self._frame.f_locals.get(loaded, UNKNOWN))

    def _load_deref(self, instruction: dis.Instruction) -> None:
        self._push(self._frame.f_locals.get(instruction.argval, UNKNOWN))

    def _store_deref(self, instruction: dis.Instruction) -> None:
        self._pop_top(instruction)
        if instruction.argval in self._frame.f_code.co_freevars:
            self._builder.set_variable(instruction.argval)

    _delete_deref = _store_deref

    def _load_global(self, instruction: dis.Instruction) -> None:
        frame, name = self._frame, instruction.argval
        if dis.stack_effect(instruction.opcode, instruction.arg) == 2:
            self._push(_NULL)
        names = frame.f_globals
        value = names.get(name, ABSENT) if self._is_own else self._builder.entry(names, name, name)
        if value is ABSENT:
            value = frame.f_builtins.get(name, UNKNOWN)
        if value is super and frame.f_code.co_argcount:
            self._escape_self()
        self._push(value)

    def _escape_self(self) -> None:
        """`super()` takes it from the frame."""
        self._builder.escape(self._frame.f_locals.get(self._frame.f_code.co_varnames[0]))

    def _load_super_attr(self, instruction: dis.Instruction) -> None:
        self._builder.any_attribute(instruction.argval)
        self._any(instruction)

    def _load_name(self, instruction: dis.Instruction) -> None:
        variables = self._frame.f_locals
        if variables is not self._frame.f_globals and instruction.argval in variables:
            self._push(variables[instruction.argval])
        else:
            self._load_global(instruction)

    def _store_global(self, instruction: dis.Instruction) -> None:
        self._pop_top(instruction)
        if not self._is_own:
            name = instruction.argval
            self._builder.set_entry(self._frame.f_globals, name, name).is_variable = True

    _delete_global = _store_global

    def _import_name(self, instruction: dis.Instruction) -> None:
        level, _ = self._pop(2)
        self._imported = instruction.argval, level if isinstance(level, int) else 0
        self._push(UNKNOWN)

    def _import_from(self, instruction: dis.Instruction) -> None:
        (name, level), package = self._imported, self._frame.f_globals.get("__package__")
        module = sys.modules.get(importlib.util.resolve_name("." * level + name, package), UNKNOWN)
        self._push(self._attribute(module, instruction.argval))

    # Attributes and items

    def _attribute(self, holder: Any, name: str) -> Any:
        if self._is_own and isinstance(holder, ModuleType):
            return vars(holder).get(name, UNKNOWN)
        return self._builder.attribute(holder, name)

    def _load_attr(self, instruction: dis.Instruction) -> None:
        (holder,) = self._pop(1)
        if dis.stack_effect(instruction.opcode, instruction.arg) == 1:
            self._push(_NULL)
        self._push(self._attribute(holder, instruction.argval))

    _load_method = _load_attr

    def _store_attr(self, instruction: dis.Instruction) -> None:
        *value, holder = self._pop(-dis.stack_effect(instruction.opcode, instruction.arg))
        self._builder.escape(*value)
        self._builder.set_attribute(holder, instruction.argval)

    _delete_attr = _store_attr

    def _binary_subscr(self, instruction: dis.Instruction) -> None:
        self._push(self._builder.item(*self._pop(2)))

    def _binary_op(self, instruction: dis.Instruction) -> None:
        (self._binary_subscr if instruction.argrepr == "[]" else self._one_result)(instruction)

    def _binary_slice(self, instruction: dis.Instruction) -> None:
        holder, start, stop = self._pop(3)
        self._push(self._builder.item(holder, slice(start, stop)))

    def _store_subscr(self, instruction: dis.Instruction) -> None:
        *value, holder, key = self._pop(-dis.stack_effect(instruction.opcode, instruction.arg))
        self._builder.escape(*value)
        self._builder.set_item(holder, key)

    _delete_subscr = _store_subscr

    def _contains_op(self, instruction: dis.Instruction) -> None:
        key, holder = self._pop(2)
        self._builder.membership(holder, key)
        self._push(UNKNOWN)

    def _dict_merge(self, instruction: dis.Instruction) -> None:
        """`f(**kwargs)` passes on what it was given, which need not escape by that."""
        if instruction.arg != 1:
            return self._any(instruction)
        target, given = self._pop(2)
        if type(target) is dict and type(given) is dict and not self._builder.is_external(given):
            return self._push({**target, **given})
        self.escape(target, given)
        return self._push(UNKNOWN)

    # Calls

    def _push_null(self, instruction: dis.Instruction) -> None:
        self._push(_NULL)

    def _kw_names(self, instruction: dis.Instruction) -> None:
        self._has_keywords = True

    def _call(self, instruction: dis.Instruction) -> None:
        function, *arguments = (each for each in self._pop(instruction.argval + 2) if each is not _NULL)
        has_keywords, self._has_keywords = self._has_keywords, False
        if unguardable.is_unseeded(function, arguments):
            self._builder.random_sources.append(f"{function.__name__}() without a seed")
        self._invoke(function, arguments, is_positional=not has_keywords)

    def _call_kw(self, instruction: dis.Instruction) -> None:
        self._pop(1)
        self._has_keywords = True
        self._call(instruction)

    def _call_function_ex(self, instruction: dis.Instruction) -> None:
        operands = self._pop(1 - dis.stack_effect(instruction.opcode, instruction.arg))
        function, *packed = (each for each in operands if each is not _NULL)
        self.escape(*(each for each in packed if self._builder.is_external(each)))
        self._invoke(function, packed, is_positional=False)

    def _invoke(self, function: Any, arguments: list[Any], is_positional: bool) -> None:
        if isinstance(function, MethodType):
            function, arguments = function.__func__, [function.__self__, *arguments]
        if not isinstance(function, type) and (method := attributes.python_method(function, "__call__")):
            function, arguments = method, [function, *arguments]
        if function is Logger.isEnabledFor and is_positional:
            self._builder.answer(function, *arguments)
        if unguardable.is_unguardable_function(function):
            self._builder.unguarded.append(f"{function.__name__}()")
        if isinstance(function, FunctionType):
            return self._await(function, arguments)
        self._callee = function, arguments if is_positional else [UNKNOWN]
        if is_positional:
            return self._push(
                c_calls.result_of(function, arguments, self._frame, self._builder, self._is_own)
            )
        self.escape(function, *arguments)
        return self._push(UNKNOWN)


def _computed(instruction: dis.Instruction, operands: list[Any]) -> Any:
    """The result, if it may be a key or a name: what is done with one decides how much must be guarded."""
    name = instruction.opname
    if name == "BUILD_MAP" and not operands:
        return {}
    if any(each is UNKNOWN for each in operands):
        return UNKNOWN
    if name in ("BUILD_TUPLE", "BUILD_SLICE"):
        return tuple(operands) if name == "BUILD_TUPLE" else slice(*operands)
    if all(type(each) in (int, str) for each in operands):
        if name in ("BUILD_STRING", "FORMAT_SIMPLE") or (name == "FORMAT_VALUE" and not instruction.arg):
            return "".join(map(str, operands))
        if name == "BINARY_OP" and instruction.argrepr in _ARITHMETIC:
            with suppress(ArithmeticError, TypeError, ValueError):
                return _ARITHMETIC[instruction.argrepr](*operands)
    return UNKNOWN


@functools.cache
def _handler_of(name: str) -> Callable[[FrameFollower, dis.Instruction], None]:
    if name in _NO_EFFECT:
        return FrameFollower._nothing
    name = "LOAD_FAST" if name.startswith("LOAD_FAST") else re.sub("_FORWARD|_BACKWARD", "", name)
    otherwise = FrameFollower._one_result if name.startswith(_ONE_RESULT) else FrameFollower._any
    return getattr(FrameFollower, f"_{name.lower()}", otherwise)


@functools.lru_cache(4096)
def _instructions_of(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset. An EXTENDED_ARG stands for its instruction, of which Python 3.11 gives no notice."""
    found: dict[int, dis.Instruction] = {}
    offsets = []
    for instruction in dis.get_instructions(code):
        offsets.append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            found |= dict.fromkeys(offsets, instruction)
            offsets.clear()
    return found


@functools.lru_cache(4096)
def _successors_in(code: CodeType) -> dict[int, set[int]]:
    """By offset, the instructions that may be reported next, for all but those that raise."""
    by_offset = _instructions_of(code)
    ordered = [each for offset, each in by_offset.items() if offset == each.offset]
    following = {each.offset: later for each, later in itertools.pairwise(ordered)}

    def from_here(instruction: dis.Instruction | None) -> set[int]:
        if instruction is None:
            return set()
        may_skip = instruction.opname in _MAY_GO_UNREPORTED
        return {instruction.offset} | from_here(following.get(instruction.offset) if may_skip else None)

    return {
        each.offset: from_here(following.get(each.offset))
        | from_here(by_offset[each.argval] if each.opcode in dis.hasjrel else None)
        for each in ordered
        if each.opname not in ("RERAISE", "RAISE_VARARGS", "CLEANUP_THROW", "END_ASYNC_FOR")
    }
