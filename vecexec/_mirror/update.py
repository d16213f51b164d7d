"""A worker takes the caller's changes.

A value is replaced only when the caller has changed it, so that what envs have made of the others
is kept. It is changed in place if it was in the caller, and names that share an object there do so
here too.
"""

from __future__ import annotations

import collections
import logging
import os
import re
import time
import types
from pathlib import Path
from typing import Any

import numpy as np

from vecexec._mirror import items, residence
from vecexec._mirror.entries import Key, Offer
from vecexec._mirror.items import ABSENT
from vecexec._mirror.residence import KNOWN, TWINS, Known, Twin, digest_of, look_up
from vecexec._util import own_code, pickling
from vecexec._util.trees import IMMUTABLE

# What envs keep counts and logs in.
_TALLIES = {*IMMUTABLE, list, tuple, set, dict, np.ndarray, collections.deque, collections.Counter}
_TEMPORARY = re.compile(r"tmp\w{8}")  # as `tempfile` names things
_STARTED = time.time()


class _NotYet(Exception):
    """A value is needed that the caller has not sent."""


def update(offers: dict[Key, Offer], values: dict[Key, bytes | None], modest: bool) -> list[Key]:
    """Return the entries that the caller must add to `values`, to then call this again.

    With `modest`, the caller steps envs too. A tally that has changed both there and here is then
    taken to be the work of envs, and ours stays.
    """
    work = _Update(offers, values, modest)
    for key in offers:
        work.visit(key)
    work.finish()
    return work.wanted


class _Update:
    def __init__(self, offers: dict[Key, Offer], values: dict[Key, Any], modest: bool) -> None:
        self.wanted: list[Key] = []
        self._offers = offers
        self._values = values
        self._modest = modest
        self._visited: set[Key] = set()
        self._passed_over: set[Key] = set()  # and so are their items
        self._waiting: set[Key] = set()  # for values that are wanted
        self._arrived: set[Key] = set()  # whose items have come with them
        self._needed: set[Key] = set()
        self._changed: list[Key] = []
        self._claimed = {id(twin.value) for twin in TWINS.values()}

    def visit(self, key: Key, needed: bool = False) -> None:
        """`needed`: another value refers to it, so we must have it."""
        if key in self._visited and not needed:
            return
        self._visited.add(key)
        offer, known, container = self._offers[key], KNOWN.get(key), _container(key)
        if not key[1]:
            self._remove_items(look_up(key), known, offer)
            KNOWN[key] = Known(offer, "")
            return
        if container in self._passed_over or self._is_item_of_envs(key):
            self._passed_over.add(key)
            return
        if container in self._arrived:
            self._arrived.add(key)
            known = None
        if known is not None and known.offer[:3] == offer[:3] and not needed:
            KNOWN[key] = known._replace(offer=offer)
            return

        ours = look_up(key, create=needed)
        if ours is ABSENT and not needed and not _has_place(key):
            KNOWN[key] = Known(offer, None, frozenset(offer.items or ()))
        elif self._keeps(key, ours, known):
            KNOWN[key] = Known(offer, "kept")
            self._passed_over.add(key)
        else:
            try:
                self._follow(key, ours, known)
            except _NotYet:
                self._passed_over.add(key)
                self._waiting.add(key)

    def _is_item_of_envs(self, key: Key) -> bool:
        outer = KNOWN.get(_container(key))
        return outer is not None and outer.offer.grows and key[1][-1] not in outer.shared

    def _keeps(self, key: Key, ours: Any, known: Known | None) -> bool:
        if known is None:
            return not key[0].copied and key not in self._arrived and _is_of_this_process(ours)
        if not self._modest or self._offers[key].firm or known.mine is None:
            return False
        return type(ours) in _TALLIES and digest_of(ours, known.offer) != known.mine

    def _follow(self, key: Key, ours: Any, known: Known | None) -> None:
        offer = self._offers[key]
        value = self._counterpart(key, ours, known)
        if value is ABSENT:
            KNOWN[key] = Known(offer, None)
            self._passed_over.add(key)
            return
        if value is not ours:
            items.put(look_up(_container(key)), key[1][-1], value)
        if offer.identity:
            TWINS[offer.identity] = Twin(value, offer.digest)
            self._claimed.add(id(value))
        shared = frozenset(offer.items or ())
        if offer.grows:
            is_same = known is not None and known.offer.identity == offer.identity
            shared = known.shared if known and is_same else shared & value.keys()
        elif offer.items is not None:
            self._remove_items(value, known, offer)
        KNOWN[key] = Known(offer, digest_of(value, offer), shared)
        self._changed.append(key)

    def _counterpart(self, key: Key, ours: Any, known: Known | None) -> Any:
        """The object that is to stand under `key`, or ABSENT to leave things as they are."""
        offer = self._offers[key]
        twin = TWINS.get(offer.identity)
        if twin is not None and twin.digest == offer.digest:
            return twin.value
        is_free = ours is not ABSENT and twin is None and id(ours) not in self._claimed
        may_adopt = is_free and (known is None or not offer.identity)
        if may_adopt and (key in self._arrived or digest_of(ours, offer) == offer.digest):
            return ours
        if key not in self._values:
            self.wanted.append(key)
            raise _NotYet
        if self._values[key] is None and offer.items is not None:  # some of its items can come
            return ours if digest_of(ours, offer) == offer.digest else ABSENT
        new = self._load(key)
        self._arrived.add(key)
        if twin is not None and items.overwrite(twin.value, new):
            return twin.value
        # Where the file has changed since the caller's import, decorators may hold the function.
        is_function = may_adopt and type(ours) is type(new) is types.FunctionType
        if is_function and ours.__qualname__ == new.__qualname__ and items.overwrite(ours, new):
            return ours
        return new

    def _load(self, key: Key) -> Any:
        owner, path = key
        try:
            if self._values[key] is None:
                raise TypeError("it cannot be pickled")
            arrival = residence.ToStay(imported=not owner.copied)
            return pickling.loads(self._values[key], arrival, self._referred_to)
        except _NotYet:
            raise
        except Exception as error:
            logging.getLogger("vecexec").warning(
                "A worker keeps its own %s of %s, as the caller's did not arrive: %r",
                *(path[0], owner.module, error),
            )
            return ABSENT

    def _referred_to(self, key: Key) -> Any:
        self.visit(key)
        if look_up(key) is ABSENT and key not in self._needed:
            self._needed.add(key)
            self.visit(key, needed=True)
        if key in self._waiting:
            raise _NotYet
        if (found := look_up(key)) is ABSENT:
            raise LookupError(f"it refers to {key[1][0]}")
        return found

    def _remove_items(self, container: Any, known: Known | None, offer: Offer) -> None:
        if known is not None and known.offer.items is not None:
            before = known.offer.items
        else:
            before = tuple(items.items_of(container) or ())
        for name in set(before).difference(offer.items or ()):
            items.remove(container, name)

    def finish(self) -> None:
        residence.forget_unused_twins()
        for key in self._changed:
            order, value = self._offers[key].items, look_up(key)
            if order and type(value) is dict and not self._offers[key].grows:
                value.update({name: value.pop(name) for name in order if name in value})
        if replaced := {path[0] for _, path in self._arrived}:
            for key in self._offers:
                _clear_cache(look_up(key), replaced)


def _container(key: Key) -> Key:
    return key[0], key[1][:-1]


def _has_place(key: Key) -> bool:
    """A global that copied code lacks comes with the code that names it."""
    owner, path = key
    is_copied_global = owner.copied and not owner.cls and len(path) == 1
    return not is_copied_global and look_up(_container(key)) is not ABSENT


def _is_of_this_process(value: Any) -> bool:
    """Whether our import has made it from our process id, or as a temporary file or folder."""
    if type(value) is int:
        return value == os.getpid()
    name = value.name if type(value).__module__ == "tempfile" else value
    if not isinstance(name, str | Path) or len(str(name)) > 4096:
        return False
    if str(os.getpid()) in re.findall(r"\d{3,}", str(name)):
        return True
    places = [each for each in (Path(name), *Path(name).parents) if _TEMPORARY.match(each.name)]
    return any(os.path.exists(each) and each.stat().st_ctime >= _STARTED - 0.1 for each in places)


def _clear_cache(value: Any, replaced: set[str]) -> None:
    """Of a function under `functools.cache` that reads a global which has just been replaced."""
    function = getattr(value, "__wrapped__", None) if hasattr(type(value), "cache_clear") else None
    if (
        type(function) is types.FunctionType
        and replaced & own_code.names_in(function.__code__).words
    ):
        value.cache_clear()
