"""Reading from a function's bytecode which names it uses."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

Chain = tuple[str, ...]  # `config.env.mass` reads the chain ("env", "mass") of `config`

_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


class Names(NamedTuple):
    """The names that a function and the functions nested in it use."""

    globals: dict[str, list[Chain]]
    variables: dict[str, list[Chain]]  # the function's locals and the variables of its closure
    words: set[str]  # every name, attribute and constant string
    imports: list[str]  # the imported modules; a relative name starts with its dots
    # The globals and attributes that the function both reads and assigns, except attributes of
    # `self`. The value says whether the function has the constant True, as code that sets a flag
    # does.
    updated: dict[str, bool]


@functools.lru_cache(4096)
def names_in(function: types.CodeType) -> Names:
    names = Names(collections.defaultdict(list), collections.defaultdict(list), set(), [], {})
    for code in _with_inner(function):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        names.words.update(code.co_names, (text for text in code.co_consts if type(text) is str))
        has_true = any(constant is True for constant in code.co_consts)
        names.updated.update(dict.fromkeys(_read_and_assigned(steps), has_true))
        for index, step in enumerate(steps):
            following = steps[index + 1 : index + 9]
            attributes = itertools.takewhile(lambda each: each.opname in _OF_ATTRIBUTES, following)
            chain = tuple(each.argval for each in attributes)
            if step.opname == "IMPORT_NAME":
                names.imports.append("." * steps[index - 2].argval + step.argval)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.globals[step.argval].append(chain)
            elif step.opname.startswith("LOAD") and step.opname.endswith("DEREF"):
                names.variables[step.argval].append(chain)
            # One instruction may load two locals, and the chain belongs to the last. A cell
            # variable is loaded this way only to be passed to a closure, so it is skipped.
            elif "LOAD_FAST" in step.opname:
                for name, its_chain in zip(reversed(_operands(step)), (chain, ())):
                    if name not in code.co_cellvars + code.co_freevars:
                        names.variables[name].append(its_chain)
    return names


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _operands(step: dis.Instruction) -> tuple[Any, ...]:
    return step.argval if type(step.argval) is tuple else (step.argval,)


def _read_and_assigned(steps: list[dis.Instruction]) -> set[str]:
    """Return the globals and attributes that these instructions both read and assign.

    `a.x = b.x` does not count, because the two objects differ. A read from `self` or from a call's
    result does count, since either may be the object that is assigned to.
    """
    owners: dict[tuple[str, str], set[Any]] = collections.defaultdict(set)
    for before, step in itertools.pairwise([steps[0], *steps]):
        is_named = step.opname.endswith("ATTR") and "LOAD" in before.opname
        owner = (None, *_operands(before))[-1] if is_named else None
        if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "STORE_GLOBAL", "STORE_ATTR"):
            owners[step.opname.split("_")[0], step.argval].add(owner)
    stores = {name: each - {"self"} for (how, name), each in owners.items() if how == "STORE"}
    both = {name: owners["LOAD", name] for name in stores if stores[name] and owners["LOAD", name]}
    return {name for name, readers in both.items() if readers <= {*stores[name], "self", None}}
