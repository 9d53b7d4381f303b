"""A Griffe extension, so that the API reference shows a class's inherited options too."""

import inspect
import re
from importlib import import_module
from typing import Any

import attrs
import griffe

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
ARGS = re.compile(r"^Args:((?:\n    .+)+)", re.MULTILINE)
ENTRY = re.compile(r"^    (\w+):.*(?:\n     .+)*", re.MULTILINE)


class FullSignatures(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:  # outside an Examples section, Markdown would read >>> as a quotation
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        def documented(cls: type) -> griffe.Class:
            return pkg.modules_collection[f"{cls.__module__}.{cls.__qualname__}"]

        package = import_module(pkg.name)
        for cls in filter(_has_options, (getattr(package, name) for name in package.__all__)):
            page = documented(cls)
            page.set_member("__init__", _constructor("__init__", cls, page))
            for name in list(page.attributes):
                if name in page.members and _has_options(factory := getattr(cls, name, None)):
                    # A class that is called like a method, as `from_datasets` is.
                    method = _constructor(name, factory, documented(factory))
                    method.docstring = griffe.Docstring(
                        documented(factory).docstring.value,
                        parent=method,
                        parser="google",
                        parser_options=page.docstring.parser_options,
                    )
                    page.set_member(name, method)


def _has_options(value: Any) -> bool:
    return isinstance(value, type) and (attrs.has(value) or hasattr(value, "_fields"))


def _constructor(name: str, cls: type, page: griffe.Class) -> griffe.Function:
    """attrs and NamedTuple write it at run time, where a reader of the source cannot see it."""
    fields = {field.alias: field.name for field in attrs.fields(cls)} if attrs.has(cls) else {}
    function = cls.__init__ if attrs.has(cls) else cls.__new__
    parameters = griffe.Parameters()
    for option, parameter in list(inspect.signature(function).parameters.items())[1:]:
        default = getattr(parameter.default, "__name__", repr(parameter.default))
        parameters.add(
            griffe.Parameter(
                option,
                annotation=_annotation(fields.get(option, option), page),
                kind=griffe.ParameterKind[parameter.kind.name.lower()],
                default=None if parameter.default is parameter.empty else default,
            )
        )
    _add_inherited_arguments(page, parameters)
    return griffe.Function(name, parameters=parameters)


def _annotation(name: str, page: griffe.Class) -> Any:
    declared = (getattr(cls.members.get(name), "annotation", None) for cls in (page, *page.mro()))
    return next(filter(None, declared), None)


def _add_inherited_arguments(page: griffe.Class, parameters: griffe.Parameters) -> None:
    """Extend the class's `Args:` by what its bases say of the options that it inherits."""
    entries: dict[str, str] = {}
    for cls in (page, *page.mro()):
        section = ARGS.search(cls.docstring.value) if cls.docstring else None
        for entry in ENTRY.finditer(section[1] if section else ""):
            if entry[1] in parameters:
                entries.setdefault(entry[1], entry[0])
    if entries and page.docstring:
        text, merged = page.docstring.value, "\n".join(["Args:", *entries.values()])
        own = ARGS.search(text)
        start, end = own.span() if own else (len(text), len(text))
        page.docstring.value = f"{text[:start].rstrip()}\n\n{merged}{text[end:]}"
