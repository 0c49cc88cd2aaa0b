"""A service in another language that knows nothing of the library.

Usage: pika_peer.py URL. Reads one JSON command a line, and prints one JSON answer for each.
"""

import datetime
import decimal
import gzip
import json
import sys
import uuid
import zlib

import pika

PATIENCE = 10
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress}

connection = pika.BlockingConnection(pika.URLParameters(sys.argv[1]))
channel = connection.channel()
channel.confirm_delivery()


def messages(queue, count):
    for index, (method, properties, body) in enumerate(channel.consume(queue, inactivity_timeout=PATIENCE), 1):
        if method is None:
            raise TimeoutError(f"message {index} of {count} did not come to {queue}")
        channel.basic_ack(method.delivery_tag)
        yield method, properties, body
        if index == count:
            break
    channel.cancel()


def describe(method, properties, body):
    if properties.content_encoding == "gzip":
        body = gzip.decompress(body)
    return {
        "exchange": method.exchange,
        "routing_key": method.routing_key,
        "properties": {name: value for name, value in vars(properties).items() if value is not None},
        "body": json.loads(body) if body and properties.content_type == "application/json" else body.hex(),
    }


def publish(key, text="", exchange="", charset="utf-8", compress=None, properties=None):
    body = COMPRESSORS.get(compress, bytes)(text.encode(charset))
    channel.basic_publish(exchange, key, body, pika.BasicProperties(**(properties or {})), mandatory=True)


def publish_typed_headers(key):
    headers = {
        "text": "żółw",
        "large": 2**40,
        "flag": True,
        "nothing": None,
        "bytes": b"\x00\xff",
        "price": decimal.Decimal("12.5"),
        "at": datetime.datetime(2024, 1, 2, 3, 4, 5),
        "nested": {"list": [1, "two"]},
    }
    publish(key, "{}", properties={"headers": headers})


def bind(queue, exchange, key):
    channel.queue_declare(queue, durable=True)
    if exchange:
        channel.queue_bind(queue, exchange, key)


def read(queue, count):
    return [describe(*message) for message in messages(queue, count)]


def call(key, text):
    replies = channel.queue_declare("", exclusive=True).method.queue
    correlation_id = str(uuid.uuid4())
    publish(key, text, properties={"reply_to": replies, "correlation_id": correlation_id})
    [reply] = read(replies, 1)
    if reply["properties"].pop("correlation_id") != correlation_id:
        raise ValueError("the reply has another correlation id")
    return reply


def serve(queue, count):
    """Answers each request, a list of numbers, with its sum and no property but the correlation id."""
    for _, properties, body in messages(queue, count):
        answer = json.dumps({"sum": sum(json.loads(body))})
        channel.basic_publish("", properties.reply_to, answer, pika.BasicProperties(correlation_id=properties.correlation_id))


COMMANDS = {command.__name__: command for command in (publish, publish_typed_headers, bind, read, call, serve)}

for line in sys.stdin:
    name, arguments = json.loads(line)
    print(json.dumps(COMMANDS[name](**arguments), default=repr), flush=True)
connection.close()
