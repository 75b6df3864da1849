"""Clients that know one port for each region, of which west has three nodes, and clients that name a listener."""

import pulsar

from checks import Check, call, eventually, expect, given, numbers, owner, receive, refused, same, send
from failover import Traffic, _make_namespace

REGIONS = ("WEST", "EAST", "THIRD")


def _came_through_the_balancer(topic: str, at: str) -> None:
    stats = call("GET", topic + "/stats", at=at)
    clients = stats["publishers"] + [each for s in stats["subscriptions"].values() for each in s["consumers"]]
    same({client["address"].split(":")[0].lstrip("/") for client in clients}, {given("SOURCE")})


def _await_served(traffic: Traffic, region: str) -> None:
    traffic.await_served_in(region)
    _came_through_the_balancer(traffic.topic, region.upper() + "_HTTP")


def _partitions(c: Check, url: str) -> None:
    """The partitions have several owners, and each message is larger than what a relay holds at once."""
    call("PUT", c.topic + "/partitions", 8)
    client = c.connect(url)
    consumer = c.consumer(client=client)
    values = [number * 20_000 for number in numbers(0, 40)]
    send(c.producer(client=client), values)
    same(sorted(receive(consumer).data() for _ in values), values)
    for i in range(8):
        _came_through_the_balancer(f"{c.topic}-partition-{i}", "WEST_HTTP")


def partitions_over_binary(c: Check) -> None:
    _partitions(c, "WEST_PULSAR")


def partitions_over_http(c: Check) -> None:
    _partitions(c, "WEST_HTTP")


def _moved(c: Check, url: str) -> None:
    namespace, at = _make_namespace(c, "west", "east"), ("--url", given("WEST_HTTP"))
    traffic = Traffic(c, url, "t")
    _await_served(traffic, "east")
    traffic.run_during("failover", namespace, "--from", "east", "--to", "west", *at)
    _await_served(traffic, "west")
    traffic.run_during("admin", "namespaces", "unload", namespace, *at)
    _await_served(traffic, "west")
    traffic.run_during("failover", namespace, "--undo", *at)
    _await_served(traffic, "east")
    same(traffic.read, numbers(0, traffic.sent))


def moved_over_binary(c: Check) -> None:
    _moved(c, "EAST_PULSAR")


def moved_over_http(c: Check) -> None:
    _moved(c, "EAST_HTTP")


def lost_nodes_and_then_a_region(c: Check) -> None:
    """Each node of west is killed in turn, which is every relay and every owner. Then it takes over from east."""
    namespace, fault = _make_namespace(c, "west", "east", "third"), ("fault", "--dir", given("DEPLOYMENT"))
    traffics = [Traffic(c, "WEST_PULSAR", "binary"), Traffic(c, "WEST_HTTP", "http")]
    for node in ("west-1", "west-2", "west-3"):
        traffics[0].run_during(*fault, "kill", node)
        for traffic in traffics:
            _await_served(traffic, "west")
        traffics[1].run_during(*fault, "start", node)

    call("POST", f"namespaces/{namespace}/remoteAcks", 1)
    call("POST", f"namespaces/{namespace}/autoFailover", {"regions": ["east", "west"], "afterSeconds": 3})
    eventually(
        "east is the home",
        lambda: all(owner(traffics[0].topic, at + "_HTTP") == given("EAST_PULSAR") for at in REGIONS),
    )
    traffics = [Traffic(c, "ALL_PULSAR", "guarded-binary"), Traffic(c, "ALL_HTTP", "guarded-http")]
    for traffic in traffics:
        _await_served(traffic, "east")
    traffics[0].run_during(*fault, "kill", "east")
    _await_served(traffics[0], "west")
    # Over HTTP the client fails a new reader if the dead region's balancer takes its lookup and hangs up.
    traffics[1].send_some()
    traffics[1].await_heard()
    _came_through_the_balancer(traffics[1].topic, "WEST_HTTP")


def listener_name(c: Check) -> None:
    client = c.connect("STANDALONE_PULSAR", listener_name="outside")
    send(c.producer(client=client), numbers(0, 3))
    expect(c.consumer(client=client), numbers(0, 3))
    _came_through_the_balancer(c.topic, "STANDALONE_HTTP")
    with refused(pulsar.PulsarException):
        c.producer(client=c.connect("STANDALONE_PULSAR", listener_name="inside", operation_timeout_seconds=5))
