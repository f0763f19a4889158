"""Any callable is an action with the right schema, or is rejected when it is declared."""

import asyncio
import functools
import inspect
from dataclasses import dataclass
from functools import Placeholder, partial, partialmethod
from typing import TYPE_CHECKING, Annotated, Optional

import pytest
from pydantic import BaseModel, Field
from support.single_agent import get_last_results, make_clerk
from typing_extensions import Doc

from delta_agents import (
    Branch,
    ConfigurationError,
    Context,
    Delegate,
    Delta,
    Phase,
    Step,
    Workflow,
    action,
    tool,
)
from delta_agents.testing import ScriptedModel, call

if TYPE_CHECKING:
    from sqlite3 import Connection


class Customer(BaseModel):
    region: str


type CustomerContext = Context[Customer]
type GenericContext[T] = Context[T]
type Sku = Annotated[str, "The product code."]


def get_stock(sku: str, region: str) -> str:
    return f"{sku} {region}"


async def query_stock(region: Connection, sku: str) -> str:
    return f"{sku} {region}"


def get_local_stock(sku: str) -> Connection:
    return f"{sku} north"


def get_quoted_stock(sku: "Sku") -> "list[Connection]":  # noqa: UP037
    return f"{sku} north"


def get_positional_stock(sku: str, /) -> str:
    return f"{sku} north"


def get_generic_stock[T: str](sku: T) -> T:
    return f"{sku} north"


def forward_arguments(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def inject_region(function):
    @functools.wraps(function)
    def wrapper(sku):
        return function(sku, "north")

    return wrapper


def publish_signature(**arguments):
    return f"{arguments['sku']} north"


publish_signature.__signature__ = inspect.Signature(
    [inspect.Parameter("sku", inspect.Parameter.KEYWORD_ONLY, annotation=str)]
)


class Warehouse:
    region = "north"

    def __call__(self, sku: str) -> str:
        return f"{sku} {self.region}"

    def get_stock(self, sku: str, region: str) -> str:
        return f"{sku} {region}"

    get_north_stock = partialmethod(get_stock, region="north")

    @forward_arguments
    async def get_decorated_stock(self, sku: str) -> str:
        return f"{sku} {self.region}"

    @classmethod
    def get_class_stock(cls, sku: str) -> str:
        return f"{sku} {cls.region}"


class AsyncWarehouse:
    async def __call__(self, sku: str) -> str:
        await asyncio.sleep(0)
        return f"{sku} north"


@dataclass
class StockQuery:
    sku: str
    region: str


def build_context_reader(annotation):
    def read_region(sku: str, ctx: annotation) -> str:
        return f"{sku} {ctx.deps.region}"

    return read_region


CALLABLES = {
    "partial by keyword": partial(get_stock, region="north"),
    "async partial by position": partial(query_stock, "north"),
    "partial of the first parameter by keyword": partial(query_stock, region="north"),
    "partial with a placeholder": partial(get_stock, Placeholder, "north"),
    "partial with update_wrapper": functools.update_wrapper(
        partial(query_stock, "north"), query_stock
    ),
    "partial of a wrapper": partial(forward_arguments(get_stock), region="north"),
    "wrapper of a partial": forward_arguments(partial(get_stock, region="north")),
    "partialmethod": Warehouse().get_north_stock,
    "decorated async method": Warehouse().get_decorated_stock,
    "classmethod": Warehouse.get_class_stock,
    "staticmethod object": staticmethod(get_local_stock),
    "callable object": Warehouse(),
    "async callable object": AsyncWarehouse(),
    "class": partial(StockQuery, region="north"),
    "cached function": functools.cache(get_local_stock),
    "singledispatch": functools.singledispatch(get_local_stock),
    "wrapper that injects an argument": inject_region(get_stock),
    "__signature__": publish_signature,
    "return type for type checking only": get_local_stock,
    "string annotations": get_quoted_stock,
    "positional-only": get_positional_stock,
    "type parameter": get_generic_stock,
    "alias of Context": build_context_reader(CustomerContext),
    "generic alias of Context": build_context_reader(GenericContext[Customer]),
    "annotated Context": build_context_reader(Annotated[Context[Customer], "The context."]),
    "optional Context": build_context_reader(Context[Customer] | None),
}


@pytest.mark.parametrize("form", CALLABLES)
async def test_a_callable_runs_and_exposes_only_its_unbound_parameters(form):
    declared = tool(CALLABLES[form], name="stock")
    assert list(declared.spec.parameters["properties"]) == ["sku"]
    model = ScriptedModel(
        [call("stock", sku="K7"), call("stock", sku="K7", region="south"), "Done"]
    )
    async with Delta(make_clerk(declared), model, ":memory:") as delta:
        await delta.send("Go", deps={"region": "north"})
    accepted, overridden = get_last_results(model)
    assert accepted == ('{"sku":"K7","region":"north"}' if form == "class" else "K7 north")
    assert "region: Extra inputs are not permitted" in overridden


def test_a_partial_and_an_instance_take_the_name_and_docstring_of_what_they_call():
    def find(sku: str, region: str):
        """Find a product."""

    class Finder:
        """Find a product."""

        def __call__(self, sku: str): ...

    declared = [tool(partial(find, region="north")), tool(Finder())]
    assert [each.name for each in declared] == ["find", "Finder"]
    assert [each.description for each in declared] == ["Find a product."] * 2


def take_variadic(*skus: str): ...
def take_unannotated(sku): ...
def take_unimported(connection: Connection): ...
def take_two_contexts(first: Context, second: CustomerContext): ...
def take_object(warehouse: Warehouse): ...


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (take_variadic, "named parameters"),
        (take_unannotated, "`sku: str`"),
        (take_unimported, "outside `if TYPE_CHECKING:`"),
        (take_two_contexts, "keep one"),
        (take_object, "ctx.resources"),
        (Warehouse.get_stock, "bound method"),
        (lambda: None, "pass name="),
        (partial(get_stock, colour="red"), "unexpected keyword argument 'colour'"),
        (max, "wrap it in a `def`"),
        ("refund", "must be callable"),
    ],
)
def test_an_unsupported_callable_raises_at_declaration_and_names_the_remedy(function, remedy):
    with pytest.raises(ConfigurationError) as raised:
        action(function)
    assert remedy in str(raised.value)


@pytest.mark.parametrize(
    ("annotation", "default"),
    [(str, None), (list[int], None), (Sku, None), (Customer, Field(default=None))],
)
def test_a_parameter_that_defaults_to_none_accepts_null(annotation, default):
    def search(status: annotation = default): ...

    assert tool(search).parse('{"status": null}') == {"status": None}


@pytest.mark.parametrize(
    ("annotation", "default"),
    [
        (Annotated[str, "The product code."], ""),
        (Annotated[str, Doc("The product code.")], ""),
        (Annotated[str, Field(description="The product code.")], ""),
        (Optional[Annotated[str, "The product code."]], None),  # noqa: UP045
        (Sku, ""),
        (str, Field(description="The product code.")),
    ],
)
def test_a_description_in_an_annotation_is_kept_beside_the_docstring(annotation, default):
    def search(sku: annotation = default):
        """Search.

        Args:
            sku: Upper case.
        """

    described = tool(search).spec.parameters["properties"]["sku"]
    assert described["description"] == "The product code.\nUpper case."


DOCSTRINGS = {
    "google": "Args:\n    sku (str): The product\n        code.\n\nWarning:\n    Slow.",
    "google, then prose": "Arguments:\n    sku: The product code.\n\nSlow.",
    "google with bullets": "Parameters:\n    - sku: The product code.\n\nNote: Slow.",
    "keyword arguments": "Keyword Args:\n    sku: The product code.\n\nRaises:\n    Error: Slow.",
    "numpy": "Parameters\n----------\nsku : str\n    The product code.\n\nNotes\n-----\nSlow.",
    "sphinx": ":param sku: The product\n    code.\n:type sku: str\n:returns: Slow.",
    "epydoc": "@param sku: The product code.\n@note: Slow.",
}


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_each_part_of_a_docstring_reaches_the_model_once(style):
    def search(sku: str): ...

    search.__doc__ = f"Search.\n\n{DOCSTRINGS[style]}"
    spec = tool(search).spec
    assert spec.parameters["properties"]["sku"]["description"].split() == [
        *("The", "product", "code.")
    ]
    assert spec.description.startswith("Search.") and spec.description.endswith("Slow.")
    assert "sku" not in spec.description


def test_a_malformed_parameter_section_stays_in_the_description():
    def search(sku: str):
        """Search.

        Args:
            sku -- the product code
        """

    assert "sku -- the product code" in tool(search).description


DECLARATIONS = {
    "approval": lambda callback: action(get_stock, approval=callback),
    "Step": lambda callback: Step("get_stock", callback),
    "Delegate": lambda callback: Delegate("billing", callback),
    "Branch": lambda callback: Branch(callback, then="next"),
    "output": lambda callback: Workflow("flow", [Phase("one", [get_stock])], output=callback),
    "on_error": lambda callback: Delta(on_error=callback),
}


@pytest.mark.parametrize("option", DECLARATIONS)
def test_a_callback_is_checked_against_its_call_when_it_is_declared(option):
    declare = DECLARATIONS[option]
    for valid in (lambda one: 1, lambda one, two=2: 1, lambda *all: 1, bool, print, Warehouse()):
        declare(valid)
    valid_only_for_approval = (
        lambda one, two: 1,
        forward_arguments(get_stock),
        AsyncWarehouse(),
        partial(query_stock, "north"),
    )
    for invalid in (
        lambda: 1,
        lambda one, two, three: 1,
        lambda *, one: 1,
        lambda one: (yield),
        *(() if option == "approval" else valid_only_for_approval),
    ):
        with pytest.raises(ConfigurationError, match=f"{option}.* must be a plain function of"):
            declare(invalid)


def test_a_script_function_without_a_request_parameter_is_rejected():
    with pytest.raises(ConfigurationError, match=r"function of \(request\)"):
        ScriptedModel(lambda: "Done")
