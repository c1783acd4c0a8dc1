"""What one relay process reports to Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stream_rita.backends.kafka.relay_position import FATES
from stream_rita.relay.service import Relay

HELP = {
    "relay_records": "Source events that this process has committed, by fate.",
    "relay_rejections": "The rejected events, by reason.",
    "relay_lost_offsets": "Offsets that aged out unread, and that --skip-lost passed over.",
    "relay_restarts": "Times this relay left the group after a failure, and tried again.",
    "relay_partitions": "Source partitions that this relay reads.",
    "relay_lag_records": "Offsets of those partitions not yet relayed.",
}


class RelayMetrics(Collector):
    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def collect(self) -> Iterator[Metric]:
        relay, project = self._relay, self._relay.config.name
        for name, label, counts in (
            ("relay_records", "fate", dict.fromkeys(FATES, 0) | relay.counts.fates),
            ("relay_rejections", "reason", relay.counts.rejections),
        ):
            family = CounterMetricFamily(f"rita_{name}", HELP[name], labels=["project", "experiment", label])
            for key, count in counts.items():
                family.add_metric([project, project, key], count)
            yield family
        for kind, name, value in (
            (CounterMetricFamily, "relay_lost_offsets", relay.lost_offsets),
            (CounterMetricFamily, "relay_restarts", relay.restarts),
            (GaugeMetricFamily, "relay_partitions", relay.partitions),
            (GaugeMetricFamily, "relay_lag_records", relay.lag),
        ):
            single = kind(f"rita_{name}", HELP[name], labels=["project", "experiment"])
            single.add_metric([project, project], value)
            yield single
