"""The producer that failover-time measures. Its client has the default settings."""

import functools
import time
from pathlib import Path

import pulsar

from checks import Check, eventually, given, same


def produce(c: Check) -> None:
    """Sends numbers until the file STOP exists, and writes to RECEIPTS when each was sent and had its receipt."""
    client = c.connect("ALL_PULSAR", operation_timeout_seconds=30)
    producer = c.producer(given("TOPIC"), client, send_timeout_millis=30_000)
    results: list[pulsar.Result] = []
    with open(given("RECEIPTS"), "w", buffering=1) as receipts:

        def note(sent: int, result: pulsar.Result, _: pulsar.MessageId) -> None:
            if result == pulsar.Result.Ok:
                receipts.write(f"{sent} {_now()}\n")
            results.append(result)

        count = 0
        while not Path(given("STOP")).exists():
            producer.send_async(b"%d" % count, functools.partial(note, _now()))
            count += 1
            time.sleep(0.01)
        eventually("every send is answered", lambda: len(results) == count)
    same(set(results), {pulsar.Result.Ok})


def _now() -> int:
    return time.time_ns() // 1_000_000
