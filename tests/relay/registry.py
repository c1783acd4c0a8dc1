"""A small stand-in for a Schema Registry on loopback, and a Protobuf schema to put in it."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

PROTO_FILE = text_format.Parse(
    """
    name: "app.proto" package: "app" syntax: "proto3" dependency: "google/protobuf/timestamp.proto"
    enum_type { name: "Type" value { name: "page_viewed" number: 0 } value { name: "exercise_done" number:
    1 } }
    message_type {
      name: "Event"
      field { name: "type" number: 1 type: TYPE_ENUM type_name: ".app.Type" }
      field { name: "user_id" number: 2 type: TYPE_STRING }
      field { name: "ts" number: 3 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
      field { name: "result" number: 4 type: TYPE_MESSAGE type_name: ".app.Result" }
      field { name: "device" number: 5 type: TYPE_MESSAGE type_name: ".app.Device" }
      field { name: "path" number: 6 type: TYPE_STRING }
      field { name: "flags" number: 7 label: LABEL_REPEATED type_name: ".app.Event.FlagsEntry" type:
      TYPE_MESSAGE }
      nested_type {
        name: "FlagsEntry" options { map_entry: true }
        field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type: TYPE_STRING }
      }
    }
    message_type {
      name: "Result"
      field { name: "correct" number: 1 type: TYPE_BOOL }
      field { name: "seconds" number: 2 type: TYPE_DOUBLE }
      field { name: "answers" number: 3 label: LABEL_REPEATED type: TYPE_INT32 }
    }
    message_type {
      name: "Device"
      field { name: "system" number: 1 type: TYPE_STRING }
      field { name: "screen" number: 2 label: LABEL_REPEATED type: TYPE_INT32 }
      field { name: "locale" number: 3 type: TYPE_STRING }
    }
    message_type {
      name: "Batch"
      field { name: "events" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".app.Event" }
    }
    """,
    descriptor_pb2.FileDescriptorProto(),
)
_POOL = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
_POOL.Add(PROTO_FILE)


def proto_class(name):
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"app.{name}"))


def serialized(file):
    return {"schemaType": "PROTOBUF", "schema": base64.b64encode(file.SerializeToString()).decode()}


@contextmanager
def stand_in_registry(schemas):
    """It fails while `down`, and answers everything with 404 while `behind_a_proxy`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 404, {"error_code": 40403, "message": "Schema not found"}
            asked = re.match(r"/schemas/ids/(\d+)", self.path)
            if server.behind_a_proxy or (asked and int(asked[1]) >= 2**31):
                body = {"error_code": 404, "message": "HTTP 404 Not Found"}
                server.refusals += 1
            elif server.down:
                server.refusals += 1
                status, body = 500, {"error_code": 50001, "message": "Error in the backend data store"}
            elif asked and int(asked[1]) in schemas:
                status, body = 200, schemas[int(asked[1])]
                if body.get("schemaType") == "PROTOBUF" and "format=serialized" not in self.path:
                    body = body | {"schema": 'syntax = "proto3";'}  # A registry gives the source by default.
            elif self.path.startswith("/subjects"):
                status, body = 200, ["events-value"]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_POST(self):
            """A serializer registers its schema, which must be among `schemas` already."""
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            found = next(
                id for id, each in schemas.items() if each.get("schemaType") == sent.get("schemaType")
            )
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": found}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.down, server.behind_a_proxy, server.refusals, server.schemas = False, False, 0, schemas
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
