import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.errors import InputError
from toolkit.hardware import (
    CoreGroup,
    Layout,
    Machine,
    default_threads,
    detect,
    plan_layout,
    propose_layouts,
)


def check(machine, layout):
    """Hold a layout to the rules."""
    assert 1 <= layout.instances * layout.threads <= (machine.usable_cpus or 1)
    if layout.cpus is None:
        assert layout.note
        return
    places = {
        cpu: (group, core) for group in machine.core_groups for core in group.cores for cpu in core
    }
    assert [len(cpus) for cpus in layout.cpus] == [layout.threads] * layout.instances
    cores = {places[cpu][1] for cpus in layout.cpus for cpu in cpus}
    assert len(cores) == layout.instances * layout.threads
    fits = any(len(g.cores) >= layout.threads and not g.efficiency for g in machine.core_groups)
    for cpus in layout.cpus:
        groups = [places[cpu][0] for cpu in cpus]
        assert len({group.numa_node for group in groups}) == 1
        if fits and "cross L3" not in layout.note:
            assert len({group.l3_group for group in groups}) == 1


def check_defaults(machine):
    proposed = propose_layouts(machine)
    assert (proposed[0].instances, proposed[0].threads) == (1, default_threads(machine))
    assert proposed[-1].threads == 1
    for layout in (*proposed, plan_layout(machine, instances="auto")):
        check(machine, layout)
        assert (layout.cpus is not None) == bool(machine.core_groups)
        assert "cross" not in layout.note


@st.composite
def machines(draw):
    smt = draw(st.integers(1, 2))
    groups, cpu = [], 0
    for node in range(draw(st.integers(1, 3))):
        for l3 in range(draw(st.integers(1, 3))):
            for efficiency in draw(st.sampled_from([[False], [False], [True], [True, False]])):
                end = cpu + draw(st.integers(1, 6)) * smt
                cores = tuple(tuple(range(n, n + smt)) for n in range(cpu, end, smt))
                groups.append(CoreGroup(cores, node, node * 3 + l3, efficiency))
                cpu = end
    usable = draw(st.just(cpu) | st.integers(1, cpu))
    return Machine(arch="x86_64", usable_cpus=usable, core_groups=tuple(groups))


@settings(deadline=None)
@given(machines(), st.none() | st.integers(1, 12), st.just("auto") | st.integers(1, 12))
def test_rules_hold_on_any_machine(machine, threads, instances):
    check_defaults(machine)
    if (threads or 1) * (1 if instances == "auto" else instances) > machine.usable_cpus:
        with pytest.raises(InputError, match="usable"):
            plan_layout(machine, threads, instances)
        return
    layout = plan_layout(machine, threads, instances)
    check(machine, layout)
    assert threads in (None, layout.threads)
    assert instances in ("auto", layout.instances)


def test_rules_hold_on_real_machines(shared):
    for name in json.loads((shared / "cpus/expected.json").read_text()):
        check_defaults(detect(shared / "cpus" / name))


def test_plans(make_capture):
    machine = detect(make_capture())
    assert plan_layout(machine) == Layout(1, 4, ((0, 1, 2, 3),))
    assert plan_layout(machine, instances="auto").cpus == ((0, 1), (4, 5), (2, 3), (6, 7))
    assert plan_layout(machine, instances=3).threads == 2
    assert plan_layout(machine, 1, 2).cpus == ((0,), (4,))
    assert plan_layout(machine, 3, "auto").cpus == ((0, 1, 2), (4, 5, 6))
    shapes = [(layout.instances, layout.threads) for layout in propose_layouts(machine)]
    assert shapes == [(1, 4), (2, 4), (4, 2), (8, 1)]


@pytest.mark.parametrize(
    ("threads", "instances", "why"),
    [(5, 1, "NUMA"), (5, "auto", "NUMA"), (16, 1, "8 physical"), (None, 9, "8 physical")],
)
def test_what_cannot_be_pinned_says_why(make_capture, threads, instances, why):
    layout = plan_layout(detect(make_capture()), threads, instances)
    assert layout.cpus is None
    assert why in layout.note


def test_l3_groups_are_crossed_only_on_demand(make_capture):
    machine = detect(make_capture(nodes=1, cores_per_l3=3))
    assert plan_layout(machine, 2, "auto") == Layout(2, 2, ((0, 1), (3, 4)))
    assert "cross L3" in plan_layout(machine, 2, 3).note


@pytest.mark.parametrize(("threads", "instances"), [(0, 1), (1, 0), (1, "all"), (17, 1), (3, 6)])
def test_bad_requests(make_capture, threads, instances):
    with pytest.raises(InputError):
        plan_layout(detect(make_capture()), threads, instances)


def test_counts_alone_give_a_shape():
    machine = Machine(arch="x86_64", numa_nodes=2, l3_groups=6, physical_cores=48, usable_cpus=96)
    layout = plan_layout(machine, instances="auto")
    assert (default_threads(machine), layout.instances, layout.threads) == (24, 6, 8)
    assert layout.cpus is None


def test_a_name_sets_no_limit():
    assert default_threads(detect("zen3")) == 1
    assert plan_layout(detect("zen3"), 8, 2).threads == 8
