"""Compares topic ids, which tell a topic from one that was deleted and made again under its name."""

UNKNOWN_ID = "A" * 22  # Kafka's zero id, which a broker without topic ids reports.


def same_topic(one_id: str, other_id: str) -> bool:
    """An unknown id matches any, because an upgrade of the brokers can give an old topic its first id."""
    return one_id == other_id or UNKNOWN_ID in (one_id, other_id)
