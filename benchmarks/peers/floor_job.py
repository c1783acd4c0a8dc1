"""The floor: consume and decode, and nothing else. Prints events a second."""

import gc
import sys
import time
from datetime import datetime

import msgspec
from confluent_kafka import Consumer, Message, TopicPartition

bootstrap, topic, count = sys.argv[1], sys.argv[2], int(sys.argv[3])


class Outcome(msgspec.Struct, gc=False):
    individual: str
    value: float
    id: str | None = None
    arm: str | None = None
    time: datetime | None = None


gc.set_threshold(200_000)  # As the worker does.
decode = msgspec.json.Decoder(Outcome).decode
consumer = Consumer({"bootstrap.servers": bootstrap, "group.id": "floor", "fetch.queue.backoff.ms": 5})
partitions = consumer.list_topics(topic).topics[topic].partitions
seen = first = began = 0
consumer.assign([TopicPartition(topic, partition, 0) for partition in partitions])
while seen < count:
    seen += len(list(map(decode, map(Message.value, consumer.consume(min(10_000, count - seen), 0.02)))))
    if not first:
        first, began = seen, time.perf_counter()
print((count - first) / (time.perf_counter() - began))
