"""Loading a config file, with the environment on top."""

import os
import traceback

import pytest

from stream_rita.config import load_config
from stream_rita.core.errors import RitaError

MINIMAL = '[experiment]\nname = "hints"\narms = ["A", "B"]\nmeasure = "mean"\n'
SOURCE = '[source]\ntopic = "events"\nfields = { individual = "userId", value = "result.correct" }\n'
SECRET = "hunter2"


@pytest.fixture
def load(tmp_path, monkeypatch):
    for variable in [variable for variable in os.environ if variable.startswith("STREAM_RITA_")]:
        monkeypatch.delenv(variable)

    def load(content=MINIMAL, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"STREAM_RITA_{name}", value)
        path = tmp_path / "rita.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


@pytest.fixture
def refusal(load):
    """All that would be printed if nothing caught the error."""

    def refusal(*content, **variables):
        with pytest.raises(RitaError) as raised:
            load(*content, **variables)
        return "".join(traceback.format_exception(raised.value, limit=0))

    return refusal


def test_defaults(load):
    config = load()
    assert config.experiment.model_dump() == {
        "name": "hints",
        "arms": ("A", "B"),
        "measure": "mean",
        "salt": "hints",
        "policy": "rita",
        "context": None,
        "goal": "maximize",
        "holdout": 0,
        "shards": 1,
        "bounds": (0.05, 0.95),
        "caliper": None,
        "min_ranked": 2,
        "range": None,
        "default": None,
        "metric": "value",
        "guardrails": (),
        "judge": None,
        "on_harm": "alert",
        "enroll": "outcome",
        "eligible": {},
        "traffic": 1,
        "layer": None,
        "schedule": None,
    }
    assert config.kafka_settings == {"bootstrap.servers": "localhost:9092"}
    assert config.redis.url.get_secret_value() == "redis://localhost:6379/0"


@pytest.mark.parametrize(("shards", "partitions"), [(1, 12), (4, 12), (5, 15), (16, 16)])
def test_default_partitions_fit_the_shards(load, shards, partitions):
    assert load(f"{MINIMAL}shards = {shards}").partitions == partitions


def test_a_file_saved_on_windows(load):
    assert load(b"\xef\xbb\xbf" + MINIMAL.replace("\n", "\r\n").encode()) == load()


def test_kafka_settings_pass_through_however_they_are_typed(load):
    kafka = """[kafka]
    "bootstrap.servers" = ["a:1", "b:2"]
    sasl.mechanism = "SCRAM-SHA-512"
    "enable.ssl.certificate.verification" = false
    "linger.ms" = 5
    log_level = 3
    """
    assert load(MINIMAL + kafka).kafka_settings == {
        "bootstrap.servers": "a:1,b:2",
        "sasl.mechanism": "SCRAM-SHA-512",
        "enable.ssl.certificate.verification": "false",
        "linger.ms": "5",
        "log_level": "3",
    }


def test_the_environment_overrides_the_file_key_by_key(load):
    config = load(
        MINIMAL + 'caliper = 0.1\n[kafka]\n"bootstrap.servers" = "file:1"\nsasl.username = "file"\n'
        'sasl.password = "file"\n[redis]\nurl = "redis://file"',
        EXPERIMENT__CALIPER="0.2",
        EXPERIMENT__BOUNDS="[0.1, 0.9]",
        KAFKA__BOOTSTRAP_SERVERS="env:1",
        KAFKA__SASL_PASSWORD="env",
        REDIS__URL="rediss://:p%40ss@env/1",
    )
    experiment = config.experiment
    assert (experiment.name, experiment.caliper, experiment.bounds) == ("hints", 0.2, (0.1, 0.9))
    assert config.kafka_settings == {
        "bootstrap.servers": "env:1",
        "sasl.username": "file",
        "sasl.password": "env",
    }
    assert config.redis.url.get_secret_value() == "rediss://:p%40ss@env/1"


@pytest.mark.parametrize(
    "password",
    ["1e5", "007", "1.10", "true", "null", '"quoted"', '{"a": 1}', "[1, 2]", " a__b=$c#\\ ", "пароль"],
)
def test_a_password_in_the_environment_stays_as_typed(load, password):
    config = load(
        MINIMAL + SOURCE,
        KAFKA__SASL_PASSWORD=password,
        SERVE__TOKEN=password,
        SOURCE__SCHEMA_REGISTRY__BASIC_AUTH_USER_INFO=password,
    )
    assert config.kafka_settings["sasl.password"] == password
    assert config.serve.token.get_secret_value() == password.strip()  # As a header would be.
    assert config.source.schema_registry["basic.auth.user.info"].get_secret_value() == password


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("REDIS_URL", "the nearest is STREAM_RITA_REDIS__URL"),
        ("KAFKA_BOOTSTRAP_SERVERS", "the nearest is STREAM_RITA_KAFKA__BOOTSTRAP_SERVERS"),
        ("KAKFA__SASL_PASSWORD", "the nearest is STREAM_RITA_KAFKA__SASL_PASSWORD"),
        ("REDIS__URI", "the nearest is redis.url"),
        ("EXPERIMENT__ARMS", "Write a list as JSON"),
        ("REDIS", "variable is not valid"),
    ],
)
def test_a_bad_variable_is_refused(refusal, variable, message):
    printed = refusal(**{variable: SECRET})
    assert message in printed
    assert SECRET not in printed


def test_variables_that_kubernetes_sets_for_services_are_ignored(load):
    assert load() == load(
        PORT="tcp://10.0.0.1:80", REDIS_SERVICE_HOST="10.0.0.2", KAFKA_PORT="tcp://10.0.0.3:1"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "experiment is missing"),
        (MINIMAL.replace('measure = "mean"', ""), 'experiment.measure must be "level"'),
        (MINIMAL.replace("measure", "mesure"), "mesure is not a setting; the nearest is experiment.measure"),
        (MINIMAL + "calliper = 0.1", "the nearest is experiment.caliper"),
        (MINIMAL + "[redis]\ncaliper = 0.1", "the nearest is experiment.caliper"),
        ('[project]\nname = "app"\nholdout = 0.1', "the nearest is experiments.NAME.holdout"),
        (MINIMAL + "[kakfa]", "the nearest is kafka"),
        ('_env_file = "x"\n' + MINIMAL, "is not a setting"),
        (MINIMAL.replace("hints", "my hints"), "letters, digits, - and _"),
        (MINIMAL.replace("hints", "_hints"), "starts with a letter or digit"),
        (MINIMAL + 'layer = "_lesson"', "experiment.layer must be text of up to 100 letters"),
        ('project.name = "app"\nmetrics._x.measure = "sum"', "starts with a letter or digit"),
        ('project.name = "app"\nexperiments.measure = {arms = ["A", "B"], default = "C"}', "default is 'C'"),
        (MINIMAL.replace('"B"', '"B", "C"'), "RITA is defined for two arms"),
        (MINIMAL.replace('"B"', '"A"'), "two different arms"),
        (MINIMAL.replace('"B"', '"best"'), "give that arm another name"),
        (MINIMAL.replace('"B"', ", ".join(f'"{number}"' for number in range(100))), "defined for two arms"),
        (MINIMAL + 'policy = "os"', "policy 'os' is unknown"),
        (MINIMAL + "caliper = false", "leave it out"),
        (MINIMAL + "caliper = nan", "experiment.caliper"),
        (MINIMAL + "holdout = 10", "experiment.holdout: Input should be less than 1"),
        (MINIMAL + "shards = 65", "less than or equal to 64"),
        (MINIMAL + "bounds = [5, 95]", "give two probabilities"),
        (MINIMAL + "bounds = [0.9, 0.1]", "the lower first"),
        (MINIMAL + "range = [1, 0]", "give the lowest value"),
        (MINIMAL + "range = [0, nan]", "give the lowest value"),
        (MINIMAL + "range = [1e200, 1e300]", "give the lowest value"),
        (MINIMAL + "shards = 5\n[topics]\npartitions = 12", "a multiple of shards"),
        (MINIMAL + '[schedule]\ncron = "daily"', "is every midnight"),
        (MINIMAL + '[schedule]\ncron = "0 0 * * *"\ntimezone = "America"', "invalid timezone"),
        (MINIMAL + '[redis]\nurl = "redis://cache/0?decode_responses=true"', "take decode_responses out"),
        (MINIMAL + '[serve]\ntoken = ""', "serve.token"),
        (MINIMAL.replace('"hints"', "\u201chints\u201d"), "straight double quotes"),
        (MINIMAL.replace('"hints"', "hints"), "straight double quotes"),
        (MINIMAL + "[experiment]", "Correct it there"),
        (MINIMAL.encode("utf-16"), "Save it as UTF-8"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (MINIMAL.ljust(1024 * 1024 + 1), "over 1 MiB"),
    ],
    ids=lambda text: ascii(text[-30:]),
)
def test_a_refusal_names_the_file_and_the_cause(refusal, content, message):
    printed = refusal(content)
    assert "rita.toml" in printed
    assert message in printed


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(RitaError, match="stream-rita init"):
        load_config(tmp_path / "absent.toml")
    with pytest.raises(RitaError, match="cannot be read"):
        load_config(tmp_path)


@pytest.mark.parametrize("password", ["a#b", "12#b", "/b", "12/b", "?b", "a[b"])
def test_a_redis_password_that_needs_encoding_is_refused(refusal, password):
    printed = refusal(REDIS__URL=f"redis://user:{password}{SECRET}@host:6379/0")
    assert "percent-encoded" in printed
    assert SECRET not in printed


@pytest.mark.parametrize(
    "url", ["redis://:p@ss@host", "rediss://host/0?ssl_ca_certs=/home/a@b/ca.pem", "unix:///run/redis@1.sock"]
)
def test_other_at_signs_in_a_redis_url_are_fine(load, url):
    assert load(REDIS__URL=url).redis.url.get_secret_value() == url


@pytest.mark.parametrize(
    "tables",
    [
        f'[redis]\nurl = "http://:{SECRET}@host"',
        f'[redis]\npassword = "{SECRET}"',
        f'[serve]\ntoken = ["{SECRET}"]',
        f'[kafka]\n"sasl.password" = {SECRET}',
        f'[kafka]\n"sasl.password" = "{SECRET}',
        f'[[kafka]]\n"sasl.password" = "{SECRET}"',
        f'shards = 5\n[topics]\npartitions = 12\n[kafka]\n"sasl.password" = "{SECRET}"',
    ],
)
def test_no_refusal_shows_a_secret(refusal, tables):
    assert SECRET not in refusal(MINIMAL + tables)


def test_a_printed_config_shows_no_secret(load):
    config = load(KAFKA__SASL_PASSWORD=SECRET, REDIS__URL=f"redis://:{SECRET}@host", SERVE__TOKEN=SECRET)
    assert SECRET not in f"{config} {config!r} {config.model_dump_json()}"
