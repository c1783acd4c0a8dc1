"""OpenFeature's own providers for Python, Java and Node, and curl, against a real `serve`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext
from openfeature.exception import ErrorCode

from stream_rita.local.install import JDK, install_once, maven_jars, program
from tests.support.lookups import BEARER, KNOWN, TOKEN, asking, facts, facts_of_flag

PROGRAMS = Path(__file__).parent / "providers"
JAVA_PROVIDER, JAVA_SDK = "0.0.2", "1.20.0"
NODE_PROVIDER, NODE_SDK = "0.1.3", "1.23.0"


def output_of(*command, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_java(*arguments):
    jars = maven_jars(
        f"openfeature-java-{JAVA_PROVIDER}-{JAVA_SDK}",
        f"dev.openfeature.contrib.providers:ofrep:{JAVA_PROVIDER}",
        f"dev.openfeature:sdk:{JAVA_SDK}",
    )
    java = program("javac", JDK).resolve().with_name("java")  # Running a source file takes a whole JDK.
    return output_of(java, "--class-path", jars / "*", PROGRAMS / "Lookup.java", *arguments)


def in_node(*arguments):
    npm = program("npm", "nodejs")
    path = f"{npm.parent}{os.pathsep}{os.environ['PATH']}"  # npm needs the node that came with it.

    def install(target):
        packages = f"@openfeature/ofrep-provider@{NODE_PROVIDER}", f"@openfeature/server-sdk@{NODE_SDK}"
        output_of(npm, "install", "--prefix", target, "--ignore-scripts", "--no-audit", *packages, PATH=path)

    modules = install_once(f"openfeature-node-{NODE_PROVIDER}-{NODE_SDK}", install) / "node_modules"
    return output_of("node", PROGRAMS / "lookup.cjs", *arguments, PATH=path, NODE_PATH=modules)


def with_curl_http2(url, token, key, *individuals):
    """Like Java's HTTP client, it asks to upgrade the connection to HTTP/2 in a request that has a body."""
    curl = [program("curl", "curl"), "--http2", "--noproxy", "*", "--oauth2-bearer", token]
    flag = f"{url}/ofrep/v1/evaluate/flags/{key}"
    return "\n".join(output_of(*curl, flag, "--data", asking(name)) for name in individuals)


@pytest.mark.parametrize("look_up", [in_java, in_node, with_curl_http2])
def test_other_clients_get_each_published_decision(running, look_up):
    experiment, server = running
    names, decisions = KNOWN[:30], experiment.decisions()
    flags = look_up(f"http://127.0.0.1:{server.port}", TOKEN, experiment.name, *names).splitlines()
    assert [facts_of_flag(json.loads(flag)) for flag in flags] == [
        facts(decisions[name][-1]) for name in names
    ]


def test_the_python_provider_gets_each_published_decision(running):
    experiment, server = running
    provider = OFREPProvider(f"http://127.0.0.1:{server.port}", headers_factory=lambda: BEARER, timeout=30)
    provider.session.trust_env = False  # No proxy.
    api.set_provider_and_wait(provider, experiment.name)
    flags, decisions, reasons = api.get_client(experiment.name), experiment.decisions(), set()
    for name in KNOWN[:60]:
        details = flags.get_string_details(experiment.name, "default", EvaluationContext(name))
        assert facts({"arm": details.value, **details.flag_metadata}) == facts(decisions[name][-1])
        assert details.variant == details.value
        reasons.add((details.flag_metadata["reason"], details.reason))
    assert reasons == {("policy", "SPLIT"), ("holdout", "SPLIT"), ("override", "TARGETING_MATCH")}

    for key, context, code in [
        ("another", EvaluationContext("u1"), ErrorCode.FLAG_NOT_FOUND),
        (experiment.name, EvaluationContext(), ErrorCode.TARGETING_KEY_MISSING),
        (experiment.name, EvaluationContext("u" * 257), ErrorCode.INVALID_CONTEXT),
    ]:
        details = flags.get_string_details(key, "default", context)
        assert (details.value, details.error_code) == ("default", code)
