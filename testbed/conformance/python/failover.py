"""Clients that run on, untouched, while their namespace is moved."""

import subprocess
import time
from pathlib import Path
from typing import Any

import pulsar

from checks import PATIENCE, Check, call, eventually, find, given, numbers, owner, rest, same


class Traffic:
    """A producer, a reader, and a consumer for each way in which the client decides that it has seen a message."""

    def __init__(self, c: Check, url: str, local: str) -> None:
        self.check, self.client, self.topic = c, c.connect(url), f"persistent://public/{c.name}/{local}"
        self.sent = 0
        self.receipts: list[tuple[pulsar.Result, bytes]] = []
        self.heard: dict[str, set[bytes]] = {}
        self.producer = c.producer(
            self.topic, self.client, send_timeout_millis=0, batching_enabled=True, max_pending_messages=100_000
        )
        self.listen("cumulative", pulsar.ConsumerType.Exclusive)
        self.listen("shared", pulsar.ConsumerType.Shared)
        seeker = self.listen("seeker", pulsar.ConsumerType.Failover)
        self.read: list[bytes] = []
        self.reader = self.client.create_reader(self.topic, pulsar.MessageId.earliest)
        self.send_some()
        self.await_heard()
        seeker.seek(pulsar.MessageId.deserialize(self.receipts[2][1]))

    def listen(self, name: str, kind: pulsar.ConsumerType) -> pulsar.Consumer:
        def listener(consumer: pulsar.Consumer, message: pulsar.Message) -> None:
            self.heard[name].add(message.data())
            ack = consumer.acknowledge if kind == pulsar.ConsumerType.Shared else consumer.acknowledge_cumulative
            ack(message)

        self.heard[name] = set()
        options = {"consumer_type": kind, "message_listener": listener, "replicate_subscription_state_enabled": True}
        return self.check.consumer(self.topic, self.client, subscription_name=name, **options)

    def send_some(self) -> None:
        for value in numbers(self.sent, self.sent + 5):
            self.producer.send_async(value, lambda result, at: self.receipts.append((result, at.serialize())))
        self.sent += 5

    def run_during(self, *words: str) -> None:
        with subprocess.Popen([given("GEMINGA"), *words]) as command:
            while command.poll() is None:
                self.send_some()
                time.sleep(0.02)
        same(command.returncode, 0)

    def await_heard(self) -> None:
        eventually("every message has a receipt", lambda: len(self.receipts) == self.sent)
        same({result for result, _ in self.receipts}, {pulsar.Result.Ok})
        try:
            eventually("all is heard", lambda: all(len(values) == self.sent for values in self.heard.values()))
        finally:
            missed = {name: sorted(set(numbers(0, self.sent)) - values) for name, values in self.heard.items()}
            same({name: values for name, values in missed.items() if values}, {})
        while len(set(self.read)) < self.sent:
            self.read.append(self.reader.read_next(PATIENCE * 1000).data())

    def await_served_in(self, region: str) -> None:
        """Sees new messages arrive, with all the clients in one region, and reads on there from an id of the first."""

        def clients(stats: Any) -> tuple[int, int]:
            subscriptions = stats.get("subscriptions", {}).values()
            return len(stats.get("publishers", [])), sum(len(each["consumers"]) for each in subscriptions)

        self.send_some()
        self.await_heard()
        at = region.upper() + "_HTTP"
        eventually(f"the clients are in {region}", lambda: clients(find(self.topic + "/stats", at)) == (1, 4))
        saved = self.client.create_reader(self.topic, pulsar.MessageId.deserialize(self.receipts[2][1]))
        same(rest(saved), numbers(3, self.sent))
        saved.close()

    def await_stored_once_in(self, region: str) -> None:
        own = given(region + "_PULSAR")
        eventually(f"{region} serves its own copy", lambda: owner(self.topic, region + "_HTTP") == own)
        reader = self.check.connect(region + "_PULSAR").create_reader(self.topic, pulsar.MessageId.earliest)
        stored: list[bytes] = []

        def read_on() -> bool:
            stored.extend(rest(reader))
            return len(stored) >= self.sent

        eventually(f"{region} has every message", read_on)
        same(stored, numbers(0, self.sent))


def _make_namespace(c: Check, *regions: str) -> str:
    namespace, forever = "public/" + c.name, {"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}
    policies = {"replication_clusters": regions, "deduplicationEnabled": True, "retention_policies": forever}
    call("PUT", "namespaces/" + namespace, policies, at=regions[0].upper() + "_HTTP")
    paths = [("namespaces/" + namespace, region.upper() + "_HTTP") for region in regions]
    eventually("every region has the namespace", lambda: all(find(*path) for path in paths))
    return namespace


def _there_and_back(c: Check, url: str, source: str, target: str) -> None:
    namespace = _make_namespace(c, "west", "east")
    move = ("failover", namespace, "--from", source, "--to", target, "--url", given("WEST_HTTP"))
    traffic = Traffic(c, url, "t")
    traffic.await_served_in(source)
    traffic.run_during(*move)
    traffic.await_served_in(target)
    traffic.run_during(*move, "--undo")
    traffic.await_served_in(source)
    same(traffic.read, numbers(0, traffic.sent))
    for region in ("WEST", "EAST"):
        traffic.await_stored_once_in(region)


def west_to_east_over_binary(c: Check) -> None:
    _there_and_back(c, "WEST_PULSAR", "west", "east")


def west_to_east_over_http(c: Check) -> None:
    _there_and_back(c, "WEST_HTTP", "west", "east")


def east_to_west_over_binary(c: Check) -> None:
    _there_and_back(c, "EAST_PULSAR", "east", "west")


def east_to_west_over_http(c: Check) -> None:
    _there_and_back(c, "EAST_HTTP", "east", "west")


def through_a_front(c: Check) -> None:
    _there_and_back(c, "FRONT_PULSAR", "west", "east")


def lost_region(c: Check) -> None:
    """It kills the region west, so it is run after all others."""
    namespace = _make_namespace(c, "west", "east")
    call("POST", f"namespaces/{namespace}/remoteAcks", 1)
    both = Traffic(c, "FRONT_PULSAR", "binary"), Traffic(c, "FRONT_HTTP", "http")
    for traffic in both:
        traffic.await_served_in("west")
    subprocess.run([given("GEMINGA"), "fault", "--dir", given("DEPLOYMENT"), "kill", "west"], check=True)
    call("DELETE", f"namespaces/{namespace}/remoteAcks", at="EAST_HTTP")
    both[0].run_during("failover", namespace, "--from", "west", "--to", "east", "--force", "--url", given("EAST_HTTP"))
    Path(given("FRONT_SWITCH")).touch()
    for traffic in both:
        traffic.await_served_in("east")

    # The front keeps the connections that it has led to east.
    subprocess.run([given("GEMINGA"), "fault", "--dir", given("DEPLOYMENT"), "start", "west"], check=True)
    Path(given("FRONT_SWITCH")).unlink()
    undo = [given("GEMINGA"), "failover", namespace, "--from", "west", "--undo", "--url", given("EAST_HTTP")]
    eventually("the move is undone", lambda: subprocess.run(undo, check=False).returncode == 0)
    for traffic in both:
        traffic.await_served_in("west")


def lost_home(c: Check) -> None:
    """Nobody runs a command or changes a service URL. It has a deployment of its own."""
    path = "namespaces/" + _make_namespace(c, "home", "standby", "third")
    call("POST", path + "/remoteAcks", 1, at="HOME_HTTP")
    call("POST", path + "/autoFailover", {"regions": ["home", "standby"], "afterSeconds": 3}, at="HOME_HTTP")
    both = Traffic(c, "ALL_PULSAR", "binary"), Traffic(c, "ALL_HTTP", "http")
    for traffic in both:
        traffic.await_served_in("home")
    for sending, verb in zip(both, ("kill", "start"), strict=True):
        sending.run_during("fault", "--dir", given("THREE_REGIONS"), verb, "home")
        for traffic in both:
            traffic.await_served_in("standby")
    # Only without the policy can each region's own copy be read.
    call("DELETE", path + "/autoFailover", at="STANDBY_HTTP")
    for traffic in both:
        for region in ("HOME", "STANDBY", "THIRD"):
            traffic.await_stored_once_in(region)
