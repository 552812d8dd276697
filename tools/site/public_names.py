"""A Griffe extension that describes tinynet's public names as `help` does, from the live objects.

Reading the source is not enough: decorators make the constructors of layers, and many ops are objects, not functions.
"""

import inspect
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe

import tinynet
import tinynet.sklearn

_PARSING: griffe.GoogleOptions = {"warn_missing_types": False}
_MANUAL = "".join(page.read_text(encoding="utf-8") for page in Path(__file__).resolve().parents[2].glob("docs/*.md"))
_NAMED_IN_MANUAL = set(re.findall(r"[.`](\w+)", _MANUAL))
_TITLED_BLOCK = re.compile(r"^(?!Args:|Attributes:|Raises:|Returns:)(\S.*:\n)((?:    .*\n?)+)", re.MULTILINE)


def _as_markdown(docstring: str) -> str:
    """Keep the lines and columns of an indented block, such as a layer's shapes, by making it a block of code."""
    return _TITLED_BLOCK.sub(lambda block: f"{block[1]}\n{block[2].replace('`', '')}", docstring)


def _parameters(function: Any) -> griffe.Parameters:
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name not in ("self", "_cls"):
            default = None if parameter.default is parameter.empty else repr(parameter.default)
            kind = griffe.ParameterKind[parameter.kind.name.lower()]
            parameters.append(griffe.Parameter(parameter.name, kind=kind, default=default))
    return griffe.Parameters(*parameters)


def _documented_members(cls: type) -> dict[str, Any]:
    """The methods and properties that the manual names, apart from those that a public base class explains.

    Others have no underscore either, but only because another of tinynet's packages calls them.
    """
    public_bases = [base for base in cls.__mro__[1:] if base.__name__ in tinynet.__all__]
    return {
        name: member
        for owner in reversed(cls.__mro__)
        if owner.__module__.startswith("tinynet")
        for name, member in vars(owner).items()
        if name in _NAMED_IN_MANUAL
        and not name.startswith("_")
        and not any(hasattr(base, name) for base in public_bases)
        if (inspect.isroutine(member) and callable(getattr(cls, name, None))) or isinstance(member, property)
        if member.__doc__
    }


def _describe(name: str, value: Any) -> griffe.Object:
    docstring = griffe.Docstring(_as_markdown(inspect.getdoc(value) or ""), parser="google", parser_options=_PARSING)
    if isinstance(value, ModuleType):
        module = griffe.Module(name, filepath=Path(inspect.getfile(value)), docstring=docstring)
        for inner in value.__all__:
            module.set_member(inner, _describe(inner, getattr(value, inner)))
        return module
    if isinstance(value, type):
        cls = griffe.Class(name, docstring=docstring)
        constructor = getattr(value, "__new__" if issubclass(value, tuple) else "__init__")
        if inspect.isfunction(constructor):
            cls.set_member("__init__", griffe.Function("__init__", parameters=_parameters(constructor)))
        for inner in _documented_members(value):
            cls.set_member(inner, _describe(inner, getattr(value, inner)))
        return cls
    if callable(value):
        return griffe.Function(name, parameters=_parameters(value), docstring=docstring)
    return griffe.Attribute(name, docstring=docstring)


class PublicNames(griffe.Extension):
    """Replaces what Griffe has read of each public name."""

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        plots = pkg["pictures.plots"]  # It has plain functions, and its package does not import it.
        for name in [*tinynet.__all__, "sklearn"]:
            pkg.members.pop(name, None)
            pkg.set_member(name, _describe(name, getattr(tinynet, name)))
        pkg["pictures"].set_member("plots", plots)
