"""Generate `docs/api.md` from the package's signatures and docstrings. Run it with `make docs`.

griffe parses the source without importing it, so the page depends on neither the Python version nor the dependencies'.
"""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import griffe

ROOT = Path(__file__).parents[1]
PAGE_PATH = ROOT / "docs" / "api.md"

HEADER = """\
# API reference

<!-- Generated from the docstrings by `make docs`. Do not edit. -->

Import the algorithms from `sb3_dpg`. A constructor passes `**kwargs` to its base class. A parameter or method that is
not described under a class or its bases is as in Stable-Baselines3. `FloatOrSchedule` is a float, or a function of
`progress_remaining`. The pages on the [online](online.md) and [deep](deep.md) families explain the algorithms."""

INTERNAL_METHODS = {"dump_logs", "get_state_arrays", "is_prediction_overridden", "resolve_policy_class"}
"""Methods without a leading underscore that users do not call."""

INTERNAL_PARAMETERS = {
    *("self", "cls", "_init_setup_model"),
    *("observation_space", "action_space", "lr_schedule", "weight_names", "initial_std"),  # of policies
    *("type_index", "categorical"),  # of feature maps
}
"""Parameters that the package supplies."""


class Entry(NamedTuple):
    """An object on the page. A base class must precede its subclasses, which then omit its members."""

    path: str
    """Relative to `sb3_dpg`."""
    title: str | None = None
    """By default the object's name."""
    has_signature: bool = True
    members: tuple[str, ...] | None = None
    """By default every public member."""


POLICY_METHODS = ("predict", "exportable", "outputs", "save", "load", "parameters_to_vector", "load_from_vector")
ONLINE_ALGORITHMS = "COPDAC COPDACGQ OPDAC SarsaDAC StochasticAC OffPAC Reinforce BanditCOPDAC BanditStochasticAC"

SECTIONS = {
    "Model methods": [
        Entry("common.algorithm.BaseDPGAlgorithm", has_signature=False),
        Entry("common.pretraining.PretrainableAlgorithm", has_signature=False),
    ],
    "Online algorithms": [
        Entry("online.algorithm.OnlineAlgorithm"),
        Entry("online.algorithm.Defaults", has_signature=False),
        *map(Entry, ONLINE_ALGORITHMS.split()),
    ],
    "Deep algorithms": [Entry("deep.algorithm.DeepAlgorithm"), Entry("BatchNormDDPG"), Entry("LayerNormTD3")],
    "Policies and `policy_kwargs`": [
        Entry("common.policy.ContinuousPolicy", has_signature=False, members=POLICY_METHODS),
        Entry("online.base_policy.OnlinePolicy", has_signature=False, members=POLICY_METHODS),
        Entry("online.policies.LinearPolicy", members=()),
        Entry("online.policies.MlpPolicy", "MlpPolicy (online)", members=()),
        Entry("deep.policies.MlpPolicy", "MlpPolicy (deep)", members=()),
        Entry("deep.policies.CnnPolicy", has_signature=False, members=()),
        Entry("deep.policies.MultiInputPolicy", has_signature=False, members=()),
    ],
    "Feature maps and `features_kwargs`": [
        Entry(f"online.features.{name}.build", name) for name in ("tiles", "rbf", "fourier", "raw")
    ],
    "`sb3_dpg.trading`": [
        Entry("trading.run_backtest"),
        Entry("trading.result.BacktestResult", has_signature=False),
        Entry("trading.ConfidenceForecaster"),
        Entry("trading.TradingModel", has_signature=False),
    ],
    "Other names in `sb3_dpg`": [
        Entry("read_prices"),
        Entry("register"),
        Entry("DivergenceError", has_signature=False),
        Entry("envs", has_signature=False),
    ],
}


def format_link(title: str) -> str:
    """Return a Markdown link to the heading `title`, with GitHub's anchor."""
    anchor = "".join(char for char in title.lower() if char.isalnum() or char in "_- ").replace(" ", "-")
    return f"[{title}](#{anchor})"


def format_default(default: str | griffe.Expr) -> str:
    """Return the source of a default value. A constant of the package is replaced by its value."""
    if isinstance(default, griffe.ExprName) and default.name.isupper():
        return str(default.parent.modules_collection[default.canonical_path].value)  # type: ignore[union-attr]
    return str(default)


def format_signature(name: str, function: griffe.Function) -> str:
    """Return a code block with the parameters and defaults of `function`."""
    arguments: list[str] = []
    for parameter in function.parameters:
        if parameter.name in INTERNAL_PARAMETERS:
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in arguments:
            arguments.append("*")
        if parameter.kind is griffe.ParameterKind.var_keyword:
            arguments.append(f"**{parameter.name}")
        elif parameter.default is None:
            arguments.append(parameter.name)
        else:
            arguments.append(f"{parameter.name}={format_default(parameter.default)}")
    returns = "" if function.returns is None or str(function.returns) == "None" else f" -> {function.returns}"
    signature = textwrap.fill(f"{name}({', '.join(arguments)}){returns}", 100, subsequent_indent="    ")
    return f"```py\n{signature}\n```"  # the tests run the blocks that are marked "python"


def format_item(label: str, description: str) -> str:
    return f"- {label}: {' '.join(description.split())}"


def iter_docstring_blocks(api_object: griffe.Object, function: griffe.Function | None) -> Iterator[str]:
    """Yield the docstring of `api_object` as Markdown, with the types of the parameters of `function`."""
    if api_object.docstring is None:
        raise ValueError(f"{api_object.path} has no docstring")
    types = {parameter.name: parameter.annotation for parameter in function.parameters} if function else {}
    items = []
    for section in api_object.docstring.parse("sphinx", warnings=False):
        match section:
            case griffe.DocstringSectionText():
                yield section.value
            case griffe.DocstringSectionParameters():
                for parameter in section.value:
                    if parameter.name not in INTERNAL_PARAMETERS:
                        suffix = f" (`{types[parameter.name]}`)" if parameter.name in types else ""
                        items.append(format_item(f"`{parameter.name}`{suffix}", parameter.description))
            case griffe.DocstringSectionReturns():
                items += [format_item("Returns", value.description) for value in section.value]
            case griffe.DocstringSectionRaises():
                items += [format_item(f"Raises `{error.annotation}`", error.description) for error in section.value]
    yield "\n".join(items)


def get_members(cls: griffe.Class) -> dict[str, griffe.Object]:
    """Return the members that `cls` defines or inherits within the package, those of base classes first."""
    return {name: member for owner in reversed([cls, *cls.mro()]) for name, member in owner.members.items()}  # type: ignore[misc]


def iter_attribute_items(cls: griffe.Class, attributes: list[griffe.Attribute]) -> Iterator[str]:
    """Yield a list item for each documented property in `attributes`, and for each that holds default arguments."""
    for attribute in attributes:
        if "property" in attribute.labels and attribute.docstring:
            yield format_item(f"`{attribute.name}` (`{attribute.annotation}`)", attribute.docstring.value)
        elif attribute.value is not None and (attribute.name.endswith("_defaults") or cls.name == "Defaults"):
            yield f"- `{attribute.name} = {attribute.value}`"


def iter_class_blocks(cls: griffe.Class, entry: Entry, rendered: dict[str, griffe.Class]) -> Iterator[str]:
    """Yield the description of `cls`. `rendered` maps the title of each earlier class on the page to that class."""
    ancestors = {title: base for title, base in rendered.items() if base in cls.mro()}
    bases = [title for title, base in ancestors.items() if not any(base in other.mro() for other in ancestors.values())]
    constructor = get_members(cls).get("__init__")
    assert constructor is None or isinstance(constructor, griffe.Function)
    if constructor and entry.has_signature:
        yield format_signature(cls.name, constructor)
    if bases:
        yield f"Inherits from {' and '.join(map(format_link, bases))}."
    yield from iter_docstring_blocks(cls, constructor)

    inherited = [member for base in ancestors.values() for member in get_members(base).values()]
    members = [
        member
        for name, member in get_members(cls).items()
        if not name.startswith("_") and name not in INTERNAL_METHODS and member not in inherited
        if entry.members is None or name in entry.members
    ]
    if items := [*iter_attribute_items(cls, [member for member in members if isinstance(member, griffe.Attribute)])]:
        yield "Attributes:"
        yield "\n".join(items)
    for method in members:
        if isinstance(method, griffe.Function):
            yield f"#### `{method.name}`"
            yield format_signature(
                f"{cls.name}.{method.name}" if "classmethod" in method.labels else method.name, method
            )
            yield from iter_docstring_blocks(method, method)


def render_page() -> str:
    """Return the text of `docs/api.md`."""
    package = griffe.load("sb3_dpg", search_paths=[ROOT], allow_inspection=False)
    contents, blocks = [], []
    rendered: dict[str, griffe.Class] = {}
    for heading, entries in SECTIONS.items():
        blocks.append(f"## {heading}")
        titles = []
        for entry in entries:
            api_object = package[entry.path].final_target if package[entry.path].is_alias else package[entry.path]
            title = entry.title or api_object.name
            titles.append(title)
            blocks.append(f"### {title}")
            if isinstance(api_object, griffe.Class):
                blocks += iter_class_blocks(api_object, entry, rendered)
                rendered[title] = api_object
            elif isinstance(api_object, griffe.Function):
                blocks += [format_signature(title, api_object), *iter_docstring_blocks(api_object, api_object)]
            else:
                blocks += iter_docstring_blocks(api_object, None)
        contents.append(f"- {heading}: {', '.join(map(format_link, titles))}")
    return "\n\n".join(filter(None, [HEADER, "\n".join(contents), *blocks])) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
