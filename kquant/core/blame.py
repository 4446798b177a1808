"""Finds the few culprits among many suspects, by halving."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def culprits(
    suspects: Iterable[T], is_cured: Callable[[set[T]], bool], most: float = math.inf
) -> set[T] | None:
    """The suspects that must be set aside; None if those are more than `most`.

    Args:
        suspects: Earlier ones are cleared first, where there is a choice.
        is_cured: Whether setting these aside is enough. It must hold for all, and not for none.
    """
    pending = [list(suspects)]
    aside, blamed = set(pending[0]), 0
    while pending:
        part = pending.pop()
        if len(part) < len(aside) and is_cured(aside.difference(part)):
            aside.difference_update(part)
        elif len(part) > 1:
            pending += [part[len(part) // 2 :], part[: len(part) // 2]]
        elif (blamed := blamed + 1) > most:
            return None
    return aside
