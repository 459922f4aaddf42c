"""Which check decides a claim, and on which side of its gate a value is drawn."""

from hypothesis import given
from hypothesis import strategies as st

from latentcert.checks.check import check
from latentcert.checks.reasons import deciding, margin


def made(value, op, gate, name="x", **options):
    return check(name, value, op, gate, origin="ours", measure=name, fails="", **options)


@given(
    st.floats(0, 1e6).map(lambda value: round(value, 6)),
    st.sampled_from(["<", "<=", ">", ">=", "=="]),
    st.sampled_from([0, 0.001, 0.05, 0.5, 0.8, 1, 2]),
    st.sampled_from(["number", "percent", "p"]),
)
def test_a_value_is_drawn_on_the_side_of_its_outcome(value, op, gate, form):
    one = made(value, op, gate, form=form)
    assert value == gate or (margin(one, value) > 0) == one.passed


def test_the_worst_of_one_kind_is_found_in_its_own_unit_where_each_has_a_measured_gate():
    low, high = made(0.855, ">", -0.0076), made(0.982, ">", 0.0182)
    assert deciding([high, low]) is low


def test_a_pass_is_decided_by_its_narrowest_figure_which_is_no_p_value_where_it_has_another():
    error, probe = made(0.1, "<", 0.5, "error"), made(0.82, ">=", 0.8, "probe")
    p, ratio = made(0.049, "<=", 0.05, form="p"), made(1.0, "<=", 2, scope={"bound": "upper"})
    assert deciding([p, error, probe]) is probe
    assert deciding([ratio, error]) is error
    assert deciding([p]) is p
    assert deciding([made(None, "<", 1)]) is None
