"""Static checks of the package's import graph and of its use of other libraries' private state."""

import ast
import fnmatch
import functools
import importlib.util
from pathlib import Path

import pytest

PACKAGE = "sb3_dpg"
PACKAGE_DIRECTORY = Path(__file__).parents[1] / PACKAGE

# A component may import from its own layer and from later ones, unless both are in INDEPENDENT_COMPONENTS.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"benchmark", "trading"},
    {"zoo"},
    {"online", "deep", "envs"},
    {"common", "buffers", "serialization"},
    {"jit", "compat"},
]
INDEPENDENT_COMPONENTS = {"online", "deep", "envs"}
LAYER_INDICES = {component: index for index, layer in enumerate(LAYERS) for component in layer}

KERNEL_MODULES = [
    "jit.*",
    "buffers.sampling",
    "common.actions",
    "common.activations",
    "common.running_stats",
    "deep.cpu.blocking",
    "deep.cpu.convolution",
    "deep.cpu.dense_gemm",
    "deep.cpu.elementwise",
    "deep.cpu.gemm_intrinsics",
    "deep.cpu.kernels",
    "deep.cpu.norm_activation",
    "deep.cpu.sparse_gemm",
    "online.agent",
    "online.encoder",
    "online.features.*",
    "online.network",
    "online.rules.*",
    "online.steps",
    "online.vector_ops",
]
TORCH_MODULES = ["deep.networks", "deep.torch_layers"]
# Documented standard library names with a leading underscore: NamedTuple's API and `os._exit`.
PUBLIC_UNDERSCORE_NAMES = {"_asdict", "_exit", "_field_defaults", "_fields", "_make", "_replace"}


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")


MODULE_PATHS = {get_module_name(path): path for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))}


@functools.cache
def get_nodes(module):
    return list(ast.walk(ast.parse(MODULE_PATHS[module].read_text(encoding="utf-8"))))


def is_within(module, package):
    return module == package or module.startswith(f"{package}.")


def find_modules(pattern):
    """Return the modules that match a glob relative to the package, and fail if there is none."""
    modules = fnmatch.filter(MODULE_PATHS, f"{PACKAGE}.{pattern}")
    assert modules, f"No module matches {pattern!r}"
    return modules


def find_component_modules(component):
    return [module for module in MODULE_PATHS if is_within(module, f"{PACKAGE}.{component}")]


def get_direct_imports(module):
    """Return the modules that `module` imports anywhere, including inside functions, and its parent subpackage.

    The root package counts only if it is imported explicitly, since Python runs it before every module.
    """
    parent = module.rpartition(".")[0]
    imports = set() if parent in ("", PACKAGE) else {parent}
    for node in get_nodes(module):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            anchor = module if MODULE_PATHS[module].stem == "__init__" else parent
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), anchor)
            names = {f"{source}.{alias.name}" for alias in node.names}
            imports |= {name if name in MODULE_PATHS else source for name in names}
    return imports


def find_import_chains(modules, is_forbidden):
    """Return the shortest import chain, as "a -> b -> c", from `modules` to each reachable forbidden module."""
    chains = {module: module for module in modules}
    queue = list(modules)
    for module in queue:
        for imported in sorted(get_direct_imports(module) - chains.keys()):
            chains[imported] = f"{chains[module]} -> {imported}"
            if imported in MODULE_PATHS and not is_forbidden(imported):
                queue.append(imported)
    return [chain for module, chain in chains.items() if is_forbidden(module)]


def assert_never_imports(modules, packages):
    chains = find_import_chains(modules, lambda module: any(is_within(module, package) for package in packages))
    assert not chains, "\n".join(chains)


def test_layers_list_exactly_the_existing_components():
    assert {module.split(".")[1] for module in MODULE_PATHS if module != PACKAGE} == LAYER_INDICES.keys()


def test_import_chains_include_root_package_and_function_level_imports():
    """`sb3_dpg.register` imports the Zoo integration inside the function."""
    assert find_import_chains([PACKAGE], lambda module: module == "sb3_dpg.zoo") == ["sb3_dpg -> sb3_dpg.zoo"]
    assert find_import_chains([PACKAGE], lambda module: module == "numba")


@pytest.mark.parametrize("component", sorted(LAYER_INDICES))
def test_imports_follow_layer_order(component):
    modules = find_component_modules(component)
    assert modules, f"{PACKAGE}.{component} does not exist"
    forbidden = {name for name, index in LAYER_INDICES.items() if index < LAYER_INDICES[component]}
    if component in INDEPENDENT_COMPONENTS:
        forbidden |= INDEPENDENT_COMPONENTS - {component}
    # The repository's top-level `benchmark` and `tests` packages are not in the wheel.
    assert_never_imports(modules, ["benchmark", "tests", *(f"{PACKAGE}.{name}" for name in forbidden)])


@pytest.mark.parametrize("component", sorted(INDEPENDENT_COMPONENTS | {"common", "buffers", "serialization", "jit"}))
def test_core_components_import_neither_zoo_nor_optuna(component):
    assert_never_imports(find_component_modules(component), ["rl_zoo3", "optuna"])


@pytest.mark.parametrize("pattern", KERNEL_MODULES)
def test_kernel_modules_import_neither_torch_nor_sb3(pattern):
    assert_never_imports(find_modules(pattern), ["torch", "stable_baselines3"])


@pytest.mark.parametrize("pattern", TORCH_MODULES)
def test_torch_modules_import_neither_cpu_kernels_nor_backends(pattern):
    assert_never_imports(find_modules(pattern), ["sb3_dpg.deep.cpu", "sb3_dpg.deep.backends"])


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_self_reference(node):
    """Return whether the expression is `self`, `cls` or `super()`."""
    return ast.unparse(node) in ("self", "cls", "super()")


def iter_defined_names(module):
    """Yield the names of the functions, classes, variables and instance attributes that `module` defines."""
    for node in get_nodes(module):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store()) if is_self_reference(owner):
                yield name


def iter_accessed_names(module):
    """Yield (line number, name) for each attribute that `module` accesses on another object or imports by name."""
    for node in get_nodes(module):
        match node:
            case ast.Attribute(value=owner, attr=name) if not is_self_reference(owner):
                yield node.lineno, name
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr" | "delattr"),
                args=[owner, ast.Constant(value=str(name)), *_],
            ) if not is_self_reference(owner):
                yield node.lineno, name
            case ast.ImportFrom(module=source, names=aliases):
                for name in (*(source or "").split("."), *(alias.name for alias in aliases)):
                    yield node.lineno, name


def test_private_state_of_other_libraries_is_accessed_only_in_compat():
    """A private name belongs to another library if no module outside compat/ defines it."""
    modules = [module for module in MODULE_PATHS if not is_within(module, "sb3_dpg.compat")]
    allowed_names = PUBLIC_UNDERSCORE_NAMES.union(*map(iter_defined_names, modules))
    violations = [
        f"{module}:{line_number}: {name}"
        for module in modules
        for line_number, name in iter_accessed_names(module)
        if is_private(name) and name not in allowed_names
    ]
    assert not violations, "\n".join(violations)
