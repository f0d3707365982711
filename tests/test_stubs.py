"""_native.pyi against the module. mypy's stubtest cannot read nanobind's signatures, so they are compared here."""

import ast
import re

from support import ROOT

from tilefill import _native


def parameters(function):
    """Positional-only parameters have no names in the module, so only their number counts."""
    arguments = function.args
    unnamed, named = (
        [each.arg for each in kind if each.arg != "self"] for kind in (arguments.posonlyargs, arguments.args)
    )
    return len(unnamed), named, [ast.unparse(default) for default in arguments.defaults]


def declared(scope):
    return {
        node.name: declared(node) if isinstance(node, ast.ClassDef) else parameters(node)
        for node in scope.body
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
    }


def bound(scope):
    return {
        name: bound(member) if isinstance(member, type) else parameters(signature(member))
        for name, member in vars(scope).items()
        if isinstance(member, type) or hasattr(member, "__nb_signature__")
    }


def signature(function):
    ((text, _doc, defaults),) = function.__nb_signature__
    for index, default in enumerate(defaults or ()):
        text = text.replace(f"\\{index}", repr(default))
    text = re.sub(r"ndarray\[.*?\]", "ndarray", text)  # what its brackets hold is not Python
    return ast.parse(f"{text}: ...").body[0]


def test_the_stub_declares_exactly_what_the_module_binds():
    stub = ast.parse((ROOT / "src" / "tilefill" / "_native.pyi").read_bytes())
    assert declared(stub) == bound(_native)
