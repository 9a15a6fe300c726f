"""The private parts of torch and Pyro are where we expect them, and one module alone uses them.

If an upgrade fails a test here, the test's name says which part moved.
"""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import hmm
from pyro.infer.reparam import LocScaleReparam
from pyro.ops.provenance import get_provenance, track_provenance
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from pyrofed.support import internals

INTERNALS = Path(internals.__file__)
aten = torch.ops.aten


def nodes(model):
    return poutine.trace(model).get_trace().nodes


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + shape[0]))


@pytest.mark.parametrize(
    "patch", internals.PATCHES, ids=lambda patch: f"{patch.owner.__name__}.{patch.name}"
)
def test_a_patched_attribute_exists_and_is_put_back(patch):
    before = vars(patch.owner)[patch.name]
    with internals.patched():
        assert vars(patch.owner)[patch.name] is patch.replacement
    assert vars(patch.owner)[patch.name] is before


def test_VALIDATION_ENABLED_and_validate_args_switch_validation_off():
    with pyro.validation_enabled(True), internals.patched():
        for module in (pyro.distributions, pyro.infer, pyro.poutine.util):
            assert not module.is_validation_enabled(), module.__name__
        assert dist.Normal(0.0, -1.0).scale == -1


def test_PYRO_STACK_holds_the_callers_handlers():
    with poutine.trace() as outer:
        with internals.patched():
            pyro.sample("hidden", dist.Normal(0.0, 1.0))
        pyro.sample("seen", dist.Normal(0.0, 1.0))
    assert list(outer.trace.nodes) == ["seen"]


def test_DIM_ALLOCATOR_holds_the_callers_plates():
    with pyro.plate("rows", 3), internals.patched(), pyro.plate("rows", 2):
        assert pyro.sample("x", dist.Normal(0.0, 1.0)).shape == (2,)


def test_subsample_chooses_a_plates_rows():
    with internals.patched():
        with pyro.plate("rows", 5, subsample_size=2) as rows:
            assert rows.tolist() == [0, 1, 2, 3, 4]
        with pyro.plate("none", 0) as rows:
            assert rows.tolist() == []


def test_process_message_is_what_scales_a_subsample():
    def model():
        with pyro.plate("rows", 6, subsample=torch.arange(2)):
            pyro.sample("x", dist.Normal(0.0, 1.0))

    with internals.patched():
        assert nodes(model)["x"]["scale"] == 1
    assert nodes(model)["x"]["scale"] == 3


def test_pyro_sample_is_where_a_reparametriser_makes_its_sites():
    config = {"a": LocScaleReparam(centered=0.0)}
    model = poutine.reparam(lambda: pyro.sample("a", dist.Normal(1.0, 2.0)), config)
    with internals.patched():
        assert nodes(model)["a_decentered"]["infer"][internals.STANDS_FOR] == "a"


def test_logmatmulexp_is_all_that_keeps_a_hidden_markov_model_from_vmap():
    initial, transitions, series = randn(2), randn(2, 2), randn(5)

    def log_prob(means):
        return hmm.DiscreteHMM(initial, transitions, dist.Normal(means, 1.0)).log_prob(series)

    expected = torch.stack([log_prob(means) for means in randn(3, 2)])
    with internals.patched():
        assert_close(torch.vmap(log_prob)(randn(3, 2)), expected)


def test_broadcast_shapes_gives_torchs_result():
    shapes = (), (3, 1), torch.Size([2, 1, 0])
    with internals.patched():
        ours = torch.broadcast_shapes(*shapes)
    assert type(ours) is torch.Size and ours == torch.broadcast_shapes(*shapes)


def test_deterministic_marks_its_site():
    def model():
        pyro.deterministic("twice", 2 * pyro.sample("x", dist.Normal(0.0, 1.0)))

    assert [internals.is_deterministic(nodes(model)[n]) for n in ("x", "twice")] == [False, True]


def test_enumerate_dim_and_dim_to_id_number_the_discrete_variables():
    def model():
        a, b = (pyro.sample(n, dist.Bernoulli(0.5), infer={"enumerate": "parallel"}) for n in "ab")
        pyro.sample("y", dist.Normal(a + b, 1.0), obs=torch.zeros(()))

    sites = nodes(poutine.enum(model, first_available_dim=-1))
    a, b, y = (internals.own_variable(sites[name]) for name in "aby")
    assert a != b and y is None
    assert internals.enumerated_variables(sites["y"]) == {-1: a, -2: b}


def test_mask_is_kept_by_a_masked_distribution():
    mask = torch.tensor([True, False])
    assert internals.mask_of(dist.Normal(torch.zeros(2), 1.0).mask(mask)).equal(mask)


def test_params_and_constraints_hold_the_stored_parameters():
    with pyro.get_param_store().scope():
        pyro.param("scale", torch.tensor(2.0), constraint=dist.constraints.positive)
        value, support = internals.stored_parameter("scale")
    assert value == pytest.approx(2.0) and not value.requires_grad
    assert support is dist.constraints.positive


def test_t_holds_a_tensor_without_its_provenance():
    plain = internals.without_provenance(track_provenance(torch.ones(2), frozenset("x")))
    assert not get_provenance(plain) and plain.tolist() == [1, 1]


def test_msngr_and_fn_hold_the_model_inside_a_trace():
    assert internals.handled_model(poutine.trace(randn)) is randn
    assert internals.handled_model(randn) is None


@pytest.mark.parametrize("family", [dist.Bernoulli, dist.Binomial])
@pytest.mark.parametrize("given", ["probs", "logits"])
def test_param_is_the_parameter_that_was_given(family, given):
    fn = family(**{given: torch.tensor(0.3)})
    assert fn.probs != fn.logits
    assert internals.given_parameter(fn) is getattr(fn, given)


def test_version_counts_writes_through_a_view():
    tensor = torch.zeros(3)
    before = internals.write_count(tensor)
    tensor[1:].add_(1)
    assert internals.write_count(tensor) > before


def test_cdata_identifies_a_storage():
    tensor, other = torch.zeros(0), torch.zeros(0)
    assert internals.storage_id(tensor[:0]) == internals.storage_id(tensor)
    assert internals.storage_id(other) != internals.storage_id(tensor)


def test_DisableTorchFunction_hides_operations_from_modes():
    seen, tensor = [], torch.ones(1)

    class Listing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Listing():
        with internals.without_function_modes():
            tensor.exp()
        tensor.log()
    assert seen == ["log"]


def test_pytree_lists_nested_items():
    assert internals.leaves((1, [2, {"key": 3}])) == [1, 2, 3]


def test_TorchDispatchMode_sees_operations_without_importing_dynamo():
    script = f"""
import sys
sys.path[:0] = {sys.path!r}
import torch
from pyrofed.support.internals import DispatchMode
seen, before = [], set(sys.modules)
class Listing(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {{}}))
with Listing():
    torch.ones(1).exp()
assert torch.ops.aten.exp.default in seen
assert "torch._dynamo" not in set(sys.modules) - before
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_unsafe_view_reshapes():
    assert internals.UNSAFE_VIEW(torch.arange(4), [2, 2]).tolist() == [[0, 1], [2, 3]]


def test_schema_says_what_an_operation_writes_to_and_takes():
    operations = aten.add_.Tensor, aten.zeros.default, max
    assert list(map(internals.writes_to_argument, operations)) == [True, False, False]
    assert list(map(internals.has_dtype_option, operations)) == [False, True, False]


def test_opname_and_is_view_describe_an_operation():
    operations = aten.add.Tensor, aten.t.default, max
    assert list(map(internals.operation_name, operations)) == ["add", "t", None]
    assert list(map(internals.returns_view, operations)) == [False, True, None]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_linear_pointwise_multiplies_matrices():
    left, right, bias = randn(3, 4), randn(4, 5), randn(5)
    assert_close(internals.onednn_product(left, right, bias), left @ right + bias)


def test_dynamo_takes_our_settings_and_raises_its_own_error():
    def broken_backend(graph, inputs):
        raise KeyError

    compiled = torch.compile(lambda x: x + 1, backend=broken_backend)
    with internals.compiler_settings(99), pytest.raises(internals.compiler_error()):
        assert torch._dynamo.config.recompile_limit == 99
        compiled(torch.ones(1))


#: Overriding these is the documented way to extend Pyro's `Messenger`.
HOOKS = {"_pyro_sample", "_pyro_post_sample"}
#: The documented endings of the sites that `obs_mask` makes, and pandas' own names.
NOT_TORCH_OR_PYRO = {"_observed", "_unobserved", "_orig"}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and not name.startswith("_pyrofed")


def reached(tree):
    """The private names that a module imports, spells as strings, or reads from another object."""
    f_strings = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    fragments = {part for node in f_strings for part in node.values}
    for node in set(ast.walk(tree)) - fragments:
        match node:
            case ast.Attribute(value=ast.Name("self" | "cls")):
                pass
            case ast.Attribute(attr=name) | ast.Constant(str(name)):
                yield from filter(is_private, [name])
            case ast.Import(names) | ast.ImportFrom(names=names):
                paths = [getattr(node, "module", ""), *(alias.name for alias in names)]
                yield from filter(is_private, ".".join(paths).split("."))


def defined(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def test_the_search_for_private_names_finds_each_way_to_reach_one():
    source = "import a._b\nfrom c._d import _e\nx._f.g\nx['_h']\nself._i"
    assert set(reached(ast.parse(source))) == {"_b", "_d", "_e", "_f", "_h"}


def test_no_other_file_reaches_for_a_private_name():
    package = INTERNALS.parents[1]
    trees = {path: ast.parse(path.read_text("utf-8")) for path in package.rglob("*.py")}
    libraries = set(reached(trees.pop(INTERNALS)))
    ours = {name for tree in trees.values() for name in defined(tree)} - libraries
    reaching = [
        f"{path.relative_to(package)} uses {name}"
        for path, tree in trees.items()
        for name in set(reached(tree)) - ours - HOOKS - NOT_TORCH_OR_PYRO
    ]
    assert not reaching


@pytest.mark.parametrize("shapes", [((), (3,)), ((5,), (3,)), ((2, 1), (5, 3))])
def test_the_lazy_OrderedLogistic_is_Pyros(shapes):
    predictor, cutpoints = torch.full(shapes[0], 0.3), randn(*shapes[1]).exp().cumsum(-1) - 2
    pyros = dist.OrderedLogistic(predictor, cutpoints)
    with internals.patched():
        lazy = dist.OrderedLogistic(predictor, cutpoints)
    assert isinstance(lazy, internals.OrderedLogistic)
    larger = (4, *pyros.batch_shape)
    for ours, theirs in [(lazy, pyros), (lazy.expand(larger), pyros.expand(larger))]:
        levels = theirs.enumerate_support()
        assert_close(ours.enumerate_support(), levels)
        assert_close(ours.log_prob(levels), theirs.log_prob(levels))
        assert ours.sample((2,)).shape == theirs.sample((2,)).shape


def test_a_subclass_of_OrderedLogistic_keeps_its_class():
    class Own(dist.OrderedLogistic):
        pass

    with internals.patched():
        own = Own(torch.zeros(2), torch.tensor([0.0]))
    assert type(own) is Own
    assert_close(own.probs, torch.full((2, 2), 0.5))
