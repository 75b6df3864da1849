"""What checks share. Each is given a Check of its own, with its own clients and topics."""

import functools
import json
import os
import queue
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pulsar

PATIENCE = 60  # seconds to wait for what must happen

_web = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def given(setting: str) -> str:
    """Returns an address or a file that the conformance command has set up."""
    return os.environ["CHECK_" + setting]


class Check:
    def __init__(self, name: str) -> None:
        self.name = name
        self.topic = f"persistent://public/default/{name}"
        self.replicated_topic = f"persistent://public/global/{name}"
        self._clients: list[pulsar.Client] = []
        self._opened: list[Any] = []  # the client closes a consumer that nothing refers to

    def connect(self, setting: str, **options: Any) -> pulsar.Client:
        options = {"operation_timeout_seconds": PATIENCE} | options
        self._clients.append(pulsar.Client(given(setting), **options))
        return self._clients[-1]

    @functools.cached_property
    def client(self) -> pulsar.Client:
        """The check's client of the region west."""
        return self.connect("WEST_PULSAR")

    def producer(self, topic: str = "", client: pulsar.Client = None, **options: Any) -> pulsar.Producer:
        options = {"block_if_queue_full": True, "send_timeout_millis": PATIENCE * 1000} | options
        return self._keep((client or self.client).create_producer(topic or self.topic, **options))

    def consumer(self, topic: Any = "", client: pulsar.Client = None, **options: Any) -> pulsar.Consumer:
        options = {"subscription_name": "s", "initial_position": pulsar.InitialPosition.Earliest} | options
        return self._keep((client or self.client).subscribe(topic or self.topic, **options))

    def reader(self, start: pulsar.MessageId = pulsar.MessageId.earliest, **options: Any) -> pulsar.Reader:
        return self._keep(self.client.create_reader(self.topic, start, **options))

    def _keep(self, opened: Any) -> Any:
        self._opened.append(opened)
        return opened

    def close(self) -> None:
        for client in self._clients:
            client.close()


def call(method: str, path: str, body: object = None, at: str = "WEST_HTTP") -> Any:
    """Makes an admin call. The path may start with a topic's full name."""
    url = f"{given(at)}/admin/v2/{path.replace('://', '/')}"
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    with _web.open(request, timeout=PATIENCE) as response:
        return json.loads(response.read() or "null")


def find(path: str, at: str = "WEST_HTTP") -> Any:
    """Gets a path of the admin API, or {} while there is nothing there."""
    try:
        return call("GET", path, at=at)
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise
        return {}


def owner(topic: str, at: str) -> Any:
    """Returns the broker URL to which a region's lookups lead, or None while they fail."""
    try:
        with _web.open(f"{given(at)}/lookup/v2/topic/{topic.replace('://', '/')}", timeout=PATIENCE) as response:
            return json.load(response)["brokerUrl"]
    except urllib.error.HTTPError:
        return None


def await_subscription(topic: str, what: str, condition: Callable[[Any], bool]) -> None:
    eventually(what, lambda: condition(call("GET", topic + "/stats")["subscriptions"]["s"]))


def await_permits(topic: str) -> None:
    await_subscription(topic, "there are permits", lambda s: all(c["availablePermits"] for c in s["consumers"]))


def numbers(start: int, end: int) -> list[bytes]:
    return [b"%05d" % i for i in range(start, end)]


def send(producer: pulsar.Producer, values: list[bytes], key: Callable[[bytes], str] | None = None) -> None:
    """Sends without waiting, so that the producer may batch, and then waits for every receipt."""
    results: queue.Queue[pulsar.Result] = queue.Queue()
    for value in values:
        producer.send_async(value, lambda result, _: results.put(result), partition_key=key(value) if key else None)
    producer.flush()
    for _ in values:
        same(results.get(timeout=PATIENCE), pulsar.Result.Ok)


def receive(consumer: pulsar.Consumer) -> pulsar.Message:
    return consumer.receive(PATIENCE * 1000)


def expect(consumer: pulsar.Consumer, values: list[bytes]) -> list[pulsar.Message]:
    """Receives exactly these values next."""
    messages = []
    for value in values:
        messages.append(receive(consumer))
        same(messages[-1].data(), value)
    return messages


def rest(reader: pulsar.Reader) -> list[bytes]:
    values = []
    while reader.has_message_available():
        values.append(reader.read_next(PATIENCE * 1000).data())
    return values


def same(got: object, want: object) -> None:
    holds(got == want, f"got {got!r:.300}, want {want!r:.300}")


def holds(condition: bool, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


@contextmanager
def refused(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"it was not refused with {kind.__name__}")


def eventually(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        holds(time.monotonic() < deadline, f"gave up waiting until {what}")
        time.sleep(0.05)
