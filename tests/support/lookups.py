"""Asks `serve` for arms, and puts its answers, the client's and the published decisions in one form."""

import http.client
import json
from contextlib import closing

TOKEN = "a-token-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
KNOWN = [f"u{n}" for n in range(300)]


def post(server, path, body, headers=BEARER):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request("POST", f"/ofrep/v1/evaluate/flags{path}", body, headers)
        answer = connection.getresponse()
        return answer.status, json.loads(answer.read() or b"null"), answer.headers


def asking(individual):
    return json.dumps({"context": {"targetingKey": individual}})


def facts(decision):
    return decision["arm"], decision["period"], decision["probability"], decision["reason"]


def facts_of_flag(flag):
    return facts({"arm": flag["value"], **flag["metadata"]})


def told(arm):
    return str(arm), arm.period, arm.probability, arm.reason
