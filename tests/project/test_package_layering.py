"""The order of the Python package's layers, and what they may use of the engine."""

import ast
import graphlib

import pytest

import devbuf
from support import ROOT

SRC = ROOT / "src"
# What each layer may import, besides itself, the standard library and devbuf's public names.
MAY_IMPORT = {
    "_checkpoints": set(),
    "safetensors": {"devbuf._checkpoints"},
    "torch": {"devbuf._checkpoints", "devbuf.safetensors"},
    "transformers": {"devbuf._checkpoints", "devbuf.safetensors", "devbuf.torch"},
    "_cli": {"devbuf._checkpoints", "devbuf.safetensors"},
}
# The extras, and the only layers that may import each. The benchmark finds its peers by name.
EXTRAS = {"torch": {"torch", "transformers"}, "transformers": {"transformers"}, "numpy": set()}
# The one module of the command line that may import PyTorch and devbuf.torch.
TORCH_DEMO = "devbuf._cli.torch_demo"
PRIVATE_NATIVES = {
    "devbuf._native._as_typed": {"_checkpoints"},
    "devbuf._native._shared_bytes": set(MAY_IMPORT),
    "devbuf._native._tune": {"_cli"},
}


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each module, by its dotted name."""
    paths = {
        ".".join(path.relative_to(SRC).with_suffix("").parts): path
        for path in (SRC / "devbuf").rglob("*.py")
    }
    return {
        name.removesuffix(".__init__"): ast.parse(path.read_bytes()) for name, path in paths.items()
    }


def imports_in(tree):
    """At run time. The types of the stubs are imported only for type checkers."""
    guards = [it for it in ast.walk(tree) if isinstance(it, ast.If)]
    unrun = {node for it in guards if ast.unparse(it.test) == "TYPE_CHECKING" for node in it.body}
    for node in set(ast.walk(tree)) - unrun:
        if isinstance(node, ast.Import):
            yield from (it.name for it in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape these rules"
            yield from (f"{node.module}.{it.name}" for it in node.names)


def layer_of(name):
    return [*name.split("."), ""][1]


def test_layers_use_only_public_names_and_the_layers_below(modules):
    public = {"devbuf", *(f"devbuf.{name}" for name in devbuf.__all__)}
    for name, tree in modules.items():
        if (layer := layer_of(name)) not in MAY_IMPORT:
            continue
        for used in imports_in(tree):
            if used.startswith("devbuf") and used not in public and layer_of(used) != layer:
                allowed = f"devbuf.{layer_of(used)}" in MAY_IMPORT[layer]
                allowed |= (name, layer_of(used)) == (TORCH_DEMO, "torch")
                assert allowed or layer in PRIVATE_NATIVES.get(used, ()), f"{name} imports {used}"


def test_the_engine_imports_no_layer(modules):
    for name, tree in modules.items():
        if layer_of(name) not in {*MAY_IMPORT, "", "__main__"}:
            ours = [it for it in imports_in(tree) if it.startswith("devbuf.")]
            assert not set(map(layer_of, ours)) & set(MAY_IMPORT), name


def test_an_extra_is_imported_only_by_the_modules_named_after_it(modules):
    for name, tree in modules.items():
        for library in {it.partition(".")[0] for it in imports_in(tree)} & set(EXTRAS):
            allowed = layer_of(name) in EXTRAS[library] or (name, library) == (TORCH_DEMO, "torch")
            assert allowed, f"{name} imports {library}"


def test_the_command_line_imports_its_module_for_pytorch_only_within_a_function(modules):
    def uses_it(tree):
        return any(it.startswith(TORCH_DEMO) for it in imports_in(tree))

    users = [tree for tree in modules.values() if uses_it(tree)]
    assert users
    for tree in users:
        assert all(isinstance(it, ast.FunctionDef) for it in tree.body if uses_it(it))


def test_no_modules_of_the_layers_import_each_other_in_a_circle(modules):
    layers = {name: tree for name, tree in modules.items() if layer_of(name) in MAY_IMPORT}
    uses = {
        name: {it if it in layers else it.rpartition(".")[0] for it in imports_in(tree)}
        & set(layers) - {name}
        for name, tree in layers.items()
    }
    # The CycleError of a failure lists the modules.
    assert set(graphlib.TopologicalSorter(uses).static_order()) == set(layers)


def test_a_private_member_is_used_only_in_the_file_of_its_class(modules):
    def attributes_in(tree):
        return [it for it in ast.walk(tree) if isinstance(it, ast.Attribute)]

    checkpoint = modules["devbuf.safetensors._checkpoint"]
    private = {it.attr for it in attributes_in(checkpoint) if it.attr.startswith("_")}
    assert private
    for name, tree in modules.items():
        others = {it.attr for it in attributes_in(tree) if ast.unparse(it.value) != "self"}
        assert tree is checkpoint or not others & private, name


def test_the_build_installs_every_module():
    listed = (SRC / "meson.build").read_text()
    for path in (SRC / "devbuf").rglob("*.py"):
        assert f"'{path.relative_to(SRC).as_posix()}'" in listed
