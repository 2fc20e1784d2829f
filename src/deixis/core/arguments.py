"""Naming the argument whose type made a public function fail."""

import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, TypeAliasType, Union, get_args, get_origin

from deixis.core.errors import ArgumentError

_NUMBER_TYPES = {int: Integral, float: Real}  # NumPy's scalars are valid too


def diagnose_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """If a call fails and an argument contradicts its annotation, raise an ArgumentError.

    Annotations are read only after a failure, so a valid call pays nothing for the check.
    """

    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except (TypeError, AttributeError, ValueError) as error:
            for message in _describe_mismatches(function, arguments, keywords):
                raise ArgumentError(message) from error
            raise

    return call_function


def _describe_mismatches(
    function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Iterator[str]:
    parameters = inspect.signature(function).parameters
    for name, value in [*zip(parameters, arguments, strict=False), *keywords.items()]:
        # An annotation may name a type that is imported for type checkers only.
        with suppress(NameError, KeyError, TypeError):
            annotation = parameters[name].annotation
            if isinstance(annotation, str):
                annotation = eval(annotation, function.__globals__)
            if not _matches_annotation(value, annotation):
                expected = " or ".join(dict.fromkeys(map(_format_type, _list_types(annotation))))
                yield f"{name} must be {expected}, got {reprlib.repr(value)}."


def _list_types(annotation: Any) -> list[Any]:
    if isinstance(annotation, TypeAliasType):
        return _list_types(annotation.__value__)
    if get_origin(annotation) in (Union, UnionType):
        return [member for part in get_args(annotation) for member in _list_types(part)]
    return [annotation]


def _matches_annotation(value: object, annotation: Any) -> bool:
    for member in _list_types(annotation):
        origin, item_types = get_origin(member) or member, get_args(member)
        if origin in (Any, inspect.Parameter.empty) or not isinstance(origin, type):
            return True
        if not isinstance(value, _NUMBER_TYPES.get(origin, origin)):
            continue
        if isinstance(value, Mapping) and len(item_types) == 2:
            items = list(value.values())
        else:
            items = list(value) if isinstance(value, list | tuple) and len(item_types) == 1 else []
        if all(_matches_annotation(item, item_types[-1]) for item in items):
            return True
    return False


def _format_type(annotation: Any) -> str:
    origin, item_types = get_origin(annotation) or annotation, get_args(annotation)
    name = "None" if origin is NoneType else getattr(origin, "__name__", str(origin))
    if item_types and name in ("Iterable", "Sequence", "Mapping", "list", "dict"):
        return f"{name} of {' | '.join(map(_format_type, _list_types(item_types[-1])))}"
    return name
