"""Dividing the cores among a server's models, and listening on IPv6."""

import socket
from dataclasses import replace

import grpc
import pytest

import toolkit
from tests.marks import linux, two_cores
from tests.serving.servers import ANY_PORTS, ask, running, workers_of
from toolkit.hardware import CoreGroup, Machine, plan_layout
from toolkit.hardware.layouts import divide


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6_loopback(), reason="needs IPv6")
def test_both_ports_listen_on_an_ipv6_address(text_bundle):
    with toolkit.Server(text_bundle.path, host="[::1]", **ANY_PORTS) as server:
        assert server.url.startswith("http://[::1]:")
        assert ask(server.url, "/v2/health/ready")[0] == 200
        with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
            grpc.channel_ready_future(channel).result(60)


def test_shares_are_even_apart_and_keep_to_their_caches():
    caches = [tuple((cpu, cpu + 8) for cpu in range(at, at + 4)) for at in (0, 4)]
    groups = tuple(CoreGroup(cores, 0, index) for index, cores in enumerate(caches))
    machine = Machine(arch="x86_64", usable_cpus=16, core_groups=groups)

    def layouts(machine, count):
        return [plan_layout(share, None, "auto") for share in divide(machine, count)]

    assert [own.cpus for own in layouts(machine, 2)] == [((0, 1, 2, 3),), ((4, 5, 6, 7),)]
    assert [share.usable_cpus for share in divide(machine, 3)] == [3, 3, 2]
    assert [own.shape for own in layouts(replace(machine, usable_cpus=3), 2)] == [(1, 2), (1, 1)]
    assert {(own.shape, own.cpus) for own in layouts(machine, 9)} == {((1, 1), None)}


def test_the_shares_of_a_real_machine_use_most_of_its_cores_and_none_twice(shared):
    machine = toolkit.detect(shared / "cpus" / "epyc-7451-naples-2s.tar.gz")
    for count in (3, 5):
        layouts = [plan_layout(share, None, "auto") for share in divide(machine, count)]
        cpus = [cpu for own in layouts for instance in own.cpus for cpu in instance]
        assert len(cpus) == len(set(cpus)) >= 0.75 * machine.physical_cores


@linux
@two_cores
@pytest.mark.skipif(toolkit.detect().cpu_quota is not None, reason="a quota turns pinning off")
def test_each_models_workers_run_on_cores_of_their_own(colour_bundle, text_bundle):
    with running(colour_bundle.path, text_bundle.path, "--divide-cores") as (process, _, _):
        masks = [worker.cpu_affinity() for worker in workers_of(process.pid)]
    cpus = [cpu for mask in masks for cpu in mask]
    assert len(masks) >= 2
    assert len(cpus) == len(set(cpus))
