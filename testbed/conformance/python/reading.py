import itertools
import subprocess
import time
from typing import Any

import pulsar

from checks import Check, call, eventually, expect, find, given, numbers, rest, same, send


def _fill(c: Check) -> list[pulsar.MessageId]:
    """Sends 20 messages in batches of 5, which a subscription retains."""
    keeper = c.consumer(subscription_name="keeper")
    producer = c.producer(batching_enabled=True, batching_max_messages=5, batching_max_publish_delay_ms=3_600_000)
    send(producer, numbers(0, 20))
    return [message.message_id() for message in expect(keeper, numbers(0, 20))]


def from_any_start(c: Check) -> None:
    same(rest(c.reader()), [])
    ids = _fill(c)
    same(rest(c.reader()), numbers(0, 20))
    same(rest(c.reader(ids[7])), numbers(8, 20))
    same(rest(c.reader(ids[7], start_message_id_inclusive=True)), numbers(7, 20))
    same(rest(c.reader(pulsar.MessageId.latest)), [])


def seek_by_id(c: Check) -> None:
    ids, consumer = _fill(c), c.consumer(start_message_id_inclusive=True)
    expect(consumer, numbers(0, 20))
    consumer.seek(ids[12])
    expect(consumer, numbers(12, 20))
    consumer.seek(pulsar.MessageId.earliest)
    expect(consumer, numbers(0, 20))
    same(str(consumer.get_last_message_id()), str(ids[19]))


def seek_by_time(c: Check) -> None:
    _fill(c)
    between = int(time.time() * 1000) + 1
    eventually("the clock moves on", lambda: time.time() * 1000 > between + 1)
    send(c.producer(), numbers(20, 25))
    reader = c.reader()
    reader.seek(between)
    same(rest(reader), numbers(20, 25))
    consumer = c.consumer()
    consumer.seek(between)
    expect(consumer, numbers(20, 25))


def _send_keyed(producer: pulsar.Producer, *values: bytes) -> None:
    """A value's first letter is its key. A key alone stands for a tombstone."""
    for value in values:
        producer.send(value if value[1:] else b"", partition_key=value[:1].decode())


def _compact(c: Check) -> None:
    call("PUT", c.topic + "/compaction")
    eventually("compaction ends", lambda: call("GET", c.topic + "/compaction")["status"] != "RUNNING")
    same(call("GET", c.topic + "/compaction")["status"], "SUCCESS")


def compaction_with_tombstones(c: Check) -> None:
    batching = c.producer(
        batching_enabled=True, batching_max_publish_delay_ms=3_600_000, compression_type=pulsar.CompressionType.LZ4
    )
    send(batching, [b"a1", b"b1", b"c1", b"a2"], key=lambda value: value[:1].decode())
    producer = c.producer()
    _send_keyed(producer, b"b2", b"c")
    _compact(c)
    same(rest(c.reader(is_read_compacted=True)), [b"a2", b"b2"])
    _send_keyed(producer, b"a3")
    expect(c.consumer(is_read_compacted=True), [b"a2", b"b2", b"a3"])


def _batching(c: Check, *where: Any, **options: Any) -> pulsar.Producer:
    return c.producer(*where, batching_enabled=True, batching_max_publish_delay_ms=3_600_000, **options)


def _thin(c: Check) -> list[bytes]:
    """Leaves a batch that has lost its first, a middle and its last message, and returns what survives."""
    c.consumer(subscription_name="keeper").close()
    send(_batching(c), [b"a1", b"b1", b"c1", b"d1", b"e1", b"f1"], key=lambda value: value[:1].decode())
    _send_keyed(c.producer(), b"a", b"c", b"f")
    _compact(c)
    return [b"b1", b"d1", b"e1"]


def _resend_in_part(c: Check) -> list[bytes]:
    """Leaves west with a batch from east, of which it already had the first two messages, and returns all messages."""
    c.topic, values = c.replicated_topic, numbers(1, 8)
    for at in ("WEST_HTTP", "EAST_HTTP"):
        c.consumer(client=c.connect(at), subscription_name="keeper").close()
        call("POST", c.topic + "/deduplicationEnabled", True, at)

    def send_ids(at: str, first: int, last: int) -> None:
        producer = _batching(c, c.topic, c.connect(at), producer_name="p")
        for value in values[first - 1 : last]:
            producer.send_async(value, lambda *_: None, sequence_id=int(value))
        producer.flush()
        producer.close()

    def await_entries(at: str, entries: int) -> None:
        eventually(
            "it is copied", lambda: find(c.topic + "/stats", at)["subscriptions"]["keeper"]["msgBacklog"] == entries
        )

    send_ids("WEST_HTTP", 1, 1)
    send_ids("WEST_HTTP", 1, 2)  # shows that the application chooses its ids
    await_entries("EAST_HTTP", 2)
    fault = [given("GEMINGA"), "fault", "--dir", given("DEPLOYMENT")]
    subprocess.run([*fault, "cut", "west", "east"], check=True)
    send_ids("WEST_HTTP", 3, 4)
    send_ids("EAST_HTTP", 3, 7)
    subprocess.run([*fault, "heal"], check=True)
    await_entries("WEST_HTTP", 4)
    return values


def _ack_in_every_way(c: Check, values: list[bytes], **options: Any) -> None:
    def await_no_backlog(name: str) -> None:
        eventually(f"{name} has no backlog", lambda: not find(c.topic + "/stats")["subscriptions"][name]["msgBacklog"])

    for ack, by_index in itertools.product(("acknowledge", "acknowledge_cumulative"), (False, True)):
        name = f"{ack}-{by_index}"
        consumer = c.consumer(subscription_name=name, batch_index_ack_enabled=by_index, **options)
        for message in expect(consumer, values):
            getattr(consumer, ack)(message)
        await_no_backlog(name)


def _seek_into_the_last_batch(c: Check, values: list[bytes], tombstones: list[bytes], **options: Any) -> None:
    """The client drops messages by a batch index that it does not tell the broker."""
    reader = c.reader(**options)
    ids = [reader.read_next().message_id() for _ in values]
    consumer = c.consumer(start_message_id_inclusive=True, **options)
    expect(consumer, values)
    consumer.seek(ids[-2])
    expect(consumer, values[-2:] + tombstones)
    # It never acks what it has dropped, so that is left to the next consumer.
    consumer.close()
    consumer = c.consumer(**options)
    for message in expect(consumer, values[-3:] + tombstones):
        consumer.acknowledge(message)
    eventually("there is no backlog", lambda: not find(c.topic + "/stats")["subscriptions"]["s"]["msgBacklog"])


def acks_of_a_thinned_batch(c: Check) -> None:
    _ack_in_every_way(c, _thin(c), is_read_compacted=True)


def seek_into_a_thinned_batch(c: Check) -> None:
    _seek_into_the_last_batch(c, _thin(c), [b""] * 3, is_read_compacted=True)


def lost_link_and_a_batch_resent_in_part(c: Check) -> None:
    """It cuts the regions apart, so it is run after all others."""
    values = _resend_in_part(c)
    _ack_in_every_way(c, values)
    _seek_into_the_last_batch(c, values, [])


def table_views(c: Check) -> None:
    producer = c.producer()
    _send_keyed(producer, b"a1", b"b1", b"a2", b"c1", b"c")
    _compact(c)
    view = c.client.create_table_view(c.topic)
    same([view.get(key) for key in "abc"], [b"a2", b"b1", None])
    _send_keyed(producer, b"b", b"d1")
    eventually("the view follows", lambda: [view.get(key) for key in "abd"] == [b"a2", None, b"d1"])
    view.close()
