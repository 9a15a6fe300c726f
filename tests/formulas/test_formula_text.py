"""What a formula's text means, and that it can do nothing else."""

import ast
import builtins
import inspect
import json
import pickle
from pathlib import Path

import formulae.parser
import formulae.scanner
import numpy as np
import pandas as pd
import patsy
import pytest
from formula_tools import design, same_span

import pyrofed
from pyrofed.formulas import bases

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "y": RANDOM.normal(size=200),
        "x": RANDOM.uniform(1, 9, 200),
        "z": RANDOM.normal(size=200),
        "a": RANDOM.choice(["p", "q", "r"], 200),
        "b": RANDOM.choice(["u", "v"], 200),
        "k": RANDOM.integers(1, 4, 200),
    }
)


@pytest.mark.parametrize(
    "terms",
    [
        "a * x",
        "a * b * x",
        "0 + a + b",
        "a + b - 1",
        "a:b",
        "0 + a:b",
        "a:x + b:x",
        "a / x",
        "a / b",
        "(a + b + x)**2",
        "(a + b) * x - a:x",
        "C(k) * z",
        "x + I(x**2) + I(-z**2 + x / 2):z",
    ],
)
def test_terms_span_what_patsy_s_do_and_no_column_is_redundant(terms):
    ours = design(f"y ~ {terms}", ROWS)
    theirs = patsy.dmatrix(terms, ROWS)
    assert ours.shape == theirs.shape
    assert same_span(ours, theirs)


def test_a_column_holds_what_its_name_says():
    columns = {"a": pyrofed.Levels("r", "q", "p", "s")}
    text = "y ~ a * x + log(x) + I(b == 'v') + I(z^2 > 1) + `odd name`"
    ours = design(text, ROWS.assign(**{"odd name": ROWS.z}), columns=columns)
    dummies = {f"a[{level}]": ROWS.a == level for level in "qps"}
    expected = {
        "Intercept": 1,
        **dummies,
        "x": ROWS.x,
        "log(x)": np.log(ROWS.x),
        "I(b == 'v')": ROWS.b == "v",
        "I(z**2 > 1)": ROWS.z**2 > 1,
        "odd name": ROWS.z,
        **{f"{name}:x": dummy * ROWS.x for name, dummy in dummies.items()},
    }
    pd.testing.assert_frame_equal(ours, pd.DataFrame(expected).astype(float))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("bs(x, df=5)", "bs(x, knots=(4, 8), lower_bound=0, upper_bound=12)"),
        ("bs(x, knots=c(3, 5))", "bs(x, knots=(3, 5), lower_bound=0, upper_bound=12)"),
        ("ns(x, 3)", "0 + cr(x, knots=(4, 8), lower_bound=0, upper_bound=12)"),
        ("poly(x, 3)", "x + I(x**2) + I(x**3)"),
    ],
)
def test_a_spline_has_its_knots_on_the_declared_range(ours, theirs):
    matrix = design(f"y ~ {ours}", ROWS, columns={"x": pyrofed.Number(0, 12)})
    reference = patsy.dmatrix(theirs, ROWS)
    assert matrix.shape == reference.shape
    assert same_span(matrix, reference)


def test_a_spline_goes_on_as_a_line_beyond_its_range():
    basis = bases.b_spline([0.0, 1.0, 2.0])
    edge, near, far = basis(bases.grid(0, 1).new_tensor([2.0, 2.0 - 1e-7, 5.0]))
    np.testing.assert_allclose(far, edge + 3 * (edge - near) / 1e-7, atol=1e-4)


def test_levels_and_scales_do_not_depend_on_how_the_rows_are_split():
    model = pyrofed.formula("y ~ a * ns(x, 3) + scale(z) + s(z)")
    whole = model.for_clients([ROWS])
    # Each client lacks two of the levels.
    apart = model.for_clients(ROWS.groupby("a"))
    pd.testing.assert_series_equal(apart.priors, whole.priors)
    one = ROWS[ROWS.a == "r"]
    for name, values in whole.arguments(ROWS).items():
        np.testing.assert_allclose(apart.arguments(one)[name], values[one.index.tolist()], 0, 1e-12)


HOSTILE = [
    "__import__('os').system('touch {path}')",
    "open('{path}', 'w')",
    "I(open('{path}', 'w'))",
    "{{open('{path}', 'w')}}",
    "eval(`open('{path}', 'w')`)",
    "np.save('{path}', x)",
    "x.to_csv('{path}')",
    "log(x)('{path}')",
    "log(x, out=open('{path}', 'w'))",
    "offset(open('{path}', 'w'))",
    "s(open('{path}', 'w'))",
    "ns(x, df=open('{path}', 'w'))",
    "bs(x, knots=c(open('{path}', 'w')))",
    "(open('{path}', 'w') | client)",
    "(1 | open('{path}', 'w'))",
    "x; open('{path}', 'w')",
    "[open('{path}', 'w') for _ in x]",
    "I((lambda: open('{path}', 'w'))())",
    "x[open]",
    "I(True)",
]


@pytest.mark.parametrize("term", HOSTILE)
def test_a_formula_can_run_no_code(term, tmp_path, monkeypatch):
    text = term.format(path=tmp_path / "written")
    columns = {"y": pyrofed.Number(0, 1), "x": pyrofed.Number(0, 1)}
    run = []
    with monkeypatch.context() as patch:
        for name in ("eval", "exec", "compile"):
            patch.setattr(builtins, name, lambda source, *_, **__: run.append(source))
        for arguments in [(f"y ~ {text}",), (f"{text} ~ x",), ("y ~ x", "gaussian")]:
            priors = {"x": text} if len(arguments) == 2 else None
            try:
                pyrofed.formula(*arguments, columns=columns, priors=priors).for_clients([ROWS[:0]])
            except pyrofed.SettingsError:
                continue
            run.append(f"{arguments} was accepted")
    assert set(run) <= {"True"}
    assert not list(tmp_path.iterdir())


def calls_in(source):
    nodes = ast.walk(ast.parse(source))
    return [
        ast.unparse(n) for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)
    ]


def test_the_parser_s_source_evaluates_only_python_s_three_literals():
    ours = [path.read_text("utf-8") for path in Path(bases.__file__).parent.glob("*.py")]
    theirs = [inspect.getsource(module) for module in (formulae.scanner, formulae.parser)]
    calls = [call for source in ours + theirs for call in calls_in(source)]
    risky = ("eval(", "exec(", "compile(", "__import__(", "import_module(")
    assert [call for call in calls if call.startswith(risky)] == ["eval(token)"]
    guard = next(
        node
        for node in ast.walk(ast.parse(theirs[0]))
        if isinstance(node, ast.If) and "eval(token)" in ast.unparse(node.body[0])
    )
    assert ast.unparse(guard.test) == "token in ('True', 'False', 'None')"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x + z", "outcome ~ terms"),
        ("y ~ x +", "ends too soon"),
        ("y ~ x z", "'z' is out of place"),
        ("y ~ x + 1 | client", "in brackets"),
        ("y ~ `x", "backquote"),
        ("y ~ x**2", r"I\(x\*\*2\)"),
        ("y ~ 2 * x", "For arithmetic"),
        ("y ~ client", "can only form groups"),
        ("y ~ y", "both the outcome and a covariate"),
        ("y ~ a:s(x)", "a term of its own"),
        ("y ~ a * (1 | client)", "a term of its own"),
        ("y ~ logit(x)", "no function 'logit'"),
        ("y ~ ns(x)", "needs `df` or `knots`"),
        ("y ~ ns(x, knots=c(5, 3))", "must rise"),
        ("y ~ log(a)", "has levels"),
        ("y ~ I(a == 'w')", "no level 'w'"),
        ("y ~ (1 | client) + (1 | client)+ (1 + x | client)", "Two parameters"),
        ("y | trials(k) ~ x", "takes no trials"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "brackets within brackets"),
        ("y ~ " + " * ".join(f"x{i}" for i in range(40)), "at most 6 variables"),
        ("y ~ (" + " + ".join(f"x{i}" for i in range(200)) + ")**6", "too many terms"),
        ("y ~ bs(x, 100):bs(z, 100):bs(k, 100)", "over 5,000 coefficients"),
    ],
    ids=lambda value: value[:30],
)
def test_a_formula_that_makes_no_sense_is_refused_with_its_cause(text, message):
    with pytest.raises(pyrofed.SettingsError, match=message):
        pyrofed.formula(text).for_clients([ROWS])


def test_a_formula_may_have_hundreds_of_terms():
    names = [f"x{i}" for i in range(600)]
    columns = dict.fromkeys(["y", *names], pyrofed.Binary())
    model = pyrofed.formula("y ~ " + " + ".join(names), "bernoulli", columns)
    assert model.coefficients == ["Intercept", *names]


def test_a_formula_is_the_same_model_after_json_and_pickle():
    priors = {"x": "StudentT(3, -1, 0.00001)"}
    model = pyrofed.formula("y ~ a * x + s(z) + (1 | b)", priors=priors).for_clients([ROWS])
    stored = json.loads(json.dumps(model.as_data()))
    for copy in (pyrofed.Formula.from_data(stored), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_series_equal(copy.priors, model.priors)
        assert copy.arguments(ROWS)["smooth_0"].equal(model.arguments(ROWS)["smooth_0"])
    # The least and the greatest value are each one patient's.
    assert not {ROWS.x.min(), ROWS.x.max()} & set(stored["pooled"]["x"])
    for key in stored:
        with pytest.raises(pyrofed.SettingsError):
            pyrofed.Formula.from_data(stored | {key: [[3]]})


def test_a_formulas_arguments_share_no_memory_with_the_table():
    model = pyrofed.formula("y | weights(x) ~ z + offset(x)").for_clients([ROWS])
    for tensor in model.arguments(ROWS).values():
        assert not any(np.shares_memory(tensor.numpy(), ROWS[name].to_numpy()) for name in "xyz")
