"""Signs in to Amazon MSK with IAM. librdkafka needs a callback for that, which no text setting can give."""

import os
import time
from functools import lru_cache
from typing import Any

from stream_rita.core.errors import RitaError, Unavailable

REGION = "msk.iam.region"  # The one key under [kafka] that is ours and not librdkafka's.
# Some commands make many clients, and each new token would ask AWS for credentials again.
_REUSE_S = 60


def with_iam(settings: dict[str, Any]) -> dict[str, Any]:
    """Replaces our key with the librdkafka settings that it stands for."""
    if REGION not in settings:
        return settings
    region = settings[REGION]

    def token(_: str = "") -> tuple[str, float]:
        return _signed_token(region, time.time() // _REUSE_S)

    token()  # Inside the callback, an error would show only as a timeout.
    others = {key: value for key, value in settings.items() if key != REGION}
    return {"security.protocol": "SASL_SSL", **others, "sasl.mechanism": "OAUTHBEARER", "oauth_cb": token}


@lru_cache(maxsize=4)
def _signed_token(region: str, _interval: float) -> tuple[str, float]:
    """The token, and the Unix time at which it expires."""
    try:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    except ModuleNotFoundError:
        raise RitaError(
            f'kafka.{REGION} needs an extra. In your checkout of stream-rita, run: pip install ".[msk]"'
        ) from None
    # AWS's default name for a role's session holds the time, and MSK refuses a renewal under another name.
    os.environ.setdefault("AWS_ROLE_SESSION_NAME", "stream-rita")
    try:
        token, expires_ms = generate_auth_token(region)
    except Exception as error:  # Its errors share no base class. With no credentials it is an AttributeError.
        why = "none were found" if isinstance(error, AttributeError) else error
        raise Unavailable(
            f"Signing in to MSK needs AWS credentials ({why}). "
            "Give this process an IAM role, or set AWS_PROFILE or the AWS access key variables."
        ) from None
    return token, expires_ms / 1000
