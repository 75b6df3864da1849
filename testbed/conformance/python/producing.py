import queue
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pulsar

from checks import (
    PATIENCE,
    Check,
    await_permits,
    await_subscription,
    call,
    eventually,
    expect,
    find,
    given,
    holds,
    numbers,
    receive,
    refused,
    rest,
    same,
    send,
)


def metadata(c: Check) -> None:
    consumer = c.consumer()
    producer = c.producer(producer_name="p")
    sent = producer.send(b"v", properties={"colour": "red"}, partition_key="k", event_timestamp=42)
    m = expect(consumer, [b"v"])[0]
    same((m.partition_key(), m.properties(), m.event_timestamp(), m.producer_name()), ("k", {"colour": "red"}, 42, "p"))
    same(str(m.message_id()), str(sent))


def batches_in_every_compression(c: Check) -> None:
    consumer, values = c.consumer(), [value * 40 for value in numbers(0, 200)]
    kinds = pulsar.CompressionType.__members__.values()
    for kind in kinds:
        producer = c.producer(
            compression_type=kind,
            batching_enabled=True,
            batching_max_messages=50,
            batching_max_publish_delay_ms=3_600_000,
        )
        send(producer, values)
        expect(consumer, values)
    same(call("GET", c.topic + "/internalStats")["numberOfEntries"], 4 * len(kinds))


def partitions_through_http_lookups(c: Check) -> None:
    call("PUT", c.topic + "/partitions", 3)
    client = c.connect("WEST_HTTP")
    consumer = c.consumer(client=client)
    send(c.producer(client=client), numbers(0, 30))
    messages = [receive(consumer) for _ in range(30)]
    same(sorted(m.data() for m in messages), numbers(0, 30))
    same(sorted({m.topic_name() for m in messages}), [f"{c.topic}-partition-{i}" for i in range(3)])


def deduplication(c: Check) -> None:
    call("PUT", c.topic + "/subscription/keeper")
    call("POST", c.topic + "/deduplicationEnabled", True)
    for count, last in ((3, -1), (5, 3)):
        producer = c.producer(producer_name="p", send_timeout_millis=0)
        same(producer.last_sequence_id(), last)
        for i, value in enumerate(numbers(0, count), start=1):  # the client takes 0 for none
            producer.send(value, sequence_id=i)
        producer.close()
        call("PUT", c.topic + "/unload")
    same(rest(c.reader()), numbers(0, 5))


def access_modes(c: Check) -> None:
    modes = pulsar.ProducerAccessMode
    first = c.producer(access_mode=modes.Exclusive)
    with refused(pulsar.ProducerFenced):
        c.producer(access_mode=modes.Exclusive)
    with refused(pulsar.ProducerBusy):
        c.producer()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(c.producer, access_mode=modes.WaitForExclusive)
        first.send(b"first")
        early = waiting.done()
        first.close()
        holds(not early, "a second producer was let in")
        second = waiting.result(PATIENCE)
    second.send(b"second")
    third = c.producer(client=c.connect("WEST_PULSAR"), access_mode=modes.ExclusiveWithFencing)
    with refused(pulsar.ProducerFenced):
        second.send(b"fenced")
    third.send(b"third")
    same(rest(c.reader()), [b"first", b"second", b"third"])


def chunks(c: Check) -> None:
    large, consumer = random.Random(1).randbytes(6 << 20), c.consumer()
    with refused(pulsar.MessageTooBig):
        c.producer().send(large)
    c.producer(chunking_enabled=True).send(large)
    consumer.acknowledge(expect(consumer, [large])[0])
    await_subscription(c.topic, "every chunk is acked", lambda s: not s["msgBacklog"])


def encryption(c: Check) -> None:
    keys = pulsar.CryptoKeyReader(given("PUBLIC_KEY"), given("PRIVATE_KEY"))
    trusted = c.consumer(crypto_key_reader=keys)
    keyless = c.consumer(subscription_name="keyless", crypto_failure_action=pulsar.ConsumerCryptoFailureAction.CONSUME)
    send(c.producer(encryption_key="k", crypto_key_reader=keys, batching_enabled=True), numbers(0, 10))
    expect(trusted, numbers(0, 10))
    sealed = receive(keyless)  # its context does not keep it alive
    wrapped_keys = sealed.encryption_context().keys()
    same([key.key for key in wrapped_keys], ["k"])


def non_persistent_topics(c: Check) -> None:
    topic = "non-" + c.topic
    producer = c.producer(topic)
    producer.send(b"unheard")
    consumer = c.consumer(topic)
    await_permits(topic)
    send(producer, numbers(0, 20))
    expect(consumer, numbers(0, 20))


def four_part_names(c: Check) -> None:
    call("PUT", "namespaces/public/west%2Fpinned")
    eventually("east has the namespace", lambda: bool(find("namespaces/public/west%2Fpinned", "EAST_HTTP")))
    for url in ("WEST_PULSAR", "WEST_HTTP", "EAST_PULSAR", "EAST_HTTP"):
        call("PUT", f"persistent/public/west%2Fpinned/{c.name}{url}/partitions", 2)
        client = c.connect(url)
        for namespace in ("west/pinned", "global/default"):
            topic = f"persistent://public/{namespace}/{c.name}{url}"
            consumer = c.consumer(topic, client)
            c.producer(topic, client).send(url.encode())
            expect(consumer, [url.encode()])


def refused_sends(c: Check) -> None:
    consumer, large = c.consumer(), b"x" * 2000
    call("POST", c.topic + "/maxMessageSize", 1000)
    producer = c.producer(send_timeout_millis=0)
    results: queue.Queue[pulsar.Result] = queue.Queue()

    def outcomes(sender: pulsar.Producer, *values: bytes) -> list[pulsar.Result]:
        for value in values:
            sender.send_async(value, lambda result, _: results.put(result))
        return [results.get(timeout=PATIENCE) for _ in values]

    # A refusal that comes a second or more after its message was made has the second form,
    # and may take later sends with it.
    failures = (pulsar.Result.ChecksumError, pulsar.Result.ProducerBlockedQuotaExceededException)
    before, refusal, behind = outcomes(producer, b"before", large, b"behind")
    holds(before == pulsar.Result.Ok and refusal in failures, f"got {before} and {refusal}")
    holds(behind == pulsar.Result.Ok or refusal == failures[1], f"got {refusal} and {behind}")

    slow = c.producer(send_timeout_millis=0, batching_enabled=True, batching_max_publish_delay_ms=1500)
    same(outcomes(slow, large)[0] in failures, True)
    slow.send(b"batched")
    producer.send(b"after")

    got = [receive(consumer).data()]
    while got[-1] != b"after":
        got.append(receive(consumer).data())
    same(got, [b"before"] + [b"behind"] * (behind == pulsar.Result.Ok or b"behind" in got) + [b"batched", b"after"])


def across_regions(c: Check) -> None:
    far = c.consumer(c.replicated_topic, c.connect("EAST_PULSAR"))
    producer = c.producer(c.replicated_topic, batching_enabled=False)
    producer.send(b"local", disable_replication=True)
    send(producer, numbers(0, 100))
    expect(far, numbers(0, 100))


def tokens_over_tls(c: Check) -> None:
    def secured(url: str, token: str, timeout: int = PATIENCE) -> pulsar.Client:
        trust = {"tls_trust_certs_file_path": given("CA"), "tls_validate_hostname": True}
        return c.connect(
            url, authentication=pulsar.AuthenticationToken(token), operation_timeout_seconds=timeout, **trust
        )

    for url in ("SECURED_PULSAR", "SECURED_HTTP"):
        client = secured(url, Path(given("TOKEN")).read_text())
        consumer = c.consumer(c.topic + url, client)
        c.producer(c.topic + url, client).send(b"secret")
        expect(consumer, [b"secret"])
    with refused(pulsar.AuthorizationError):
        c.producer(client=secured("SECURED_PULSAR", Path(given("STRANGERS_TOKEN")).read_text()))
    with refused(pulsar.Timeout):  # the client tries a refused CONNECT again
        c.producer(client=secured("SECURED_PULSAR", "no.such.token", timeout=2))
