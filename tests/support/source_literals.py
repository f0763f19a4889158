"""Finds the string literals that the package's source gives to a named field.

The search follows the names of public fields, such as `code`, and not the names of functions, so
it survives refactoring and covers new call sites.
"""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import delta_agents

PACKAGE_DIRECTORY = Path(delta_agents.__file__).parent
IDENTIFIER = re.compile(r"[a-z]+(_[a-z]+)*")


@cache
def parse_nodes(*package_names):
    """Return every AST node of the named subpackages."""
    paths = [path for name in package_names for path in (PACKAGE_DIRECTORY / name).rglob("*.py")]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def get_name(node):
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(slice=key):
            return get_name(key)
    return None


def list_parameters(node):
    """Return the positional parameter names of a function, or of a class's constructor."""
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                return list_parameters(member)
        return [
            get_name(member.target)
            for member in node.body
            if isinstance(member, ast.AnnAssign) and "ClassVar" not in ast.dump(member.annotation)
        ]
    parameters = node.args.posonlyargs + node.args.args
    return [parameter.arg for parameter in parameters if parameter.arg not in ("self", "cls")]


def iter_bindings(nodes):
    """Yield (name, expression) for each assignment, argument and dict item."""
    signatures = defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            signatures[node.name].append(list_parameters(node))
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                yield from zip(map(get_name, targets), values, strict=False)
            case ast.Assign(targets=[target], value=value):
                yield get_name(target), value
            case ast.AnnAssign(target=target, annotation=annotation, value=value):
                yield get_name(target), value or annotation
            case ast.TypeAlias(name=target, value=value) | ast.keyword(arg=target, value=value):
                yield get_name(target) or target, value
            case ast.Dict(keys=keys, values=values):
                yield from zip(map(get_name, keys), values, strict=True)
            case ast.Call(func=function, args=arguments):
                for parameters in signatures[get_name(function)]:
                    yield from zip(parameters, arguments, strict=False)


def find_field_values(nodes, *field_names):
    """Return the identifier-like strings that are bound to any of `field_names`."""
    bindings = list(iter_bindings(nodes))
    constants = {name: value for name, value in bindings if name and name[:1].isupper()}

    def evaluate(node):
        match node:
            case ast.Constant(value=str(text)) if IDENTIFIER.fullmatch(text):
                return {text}
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in constants:
                return evaluate(constants[name])
            case ast.IfExp(body=first, orelse=second):
                return evaluate(first) | evaluate(second)
            case ast.BoolOp(values=options) | ast.Tuple(elts=options):
                return set().union(*map(evaluate, options))
            case ast.Subscript(value=ast.Name(id="Literal"), slice=options):
                return evaluate(options)
        return set()

    return {text for name, value in bindings if name in field_names for text in evaluate(value)}


def find_strings(nodes):
    """Return every string literal."""
    return {node.value for node in nodes if isinstance(node, ast.Constant)}
