"""Where a bucket is, and who asks: from each provider's own library, variables and files.

obstore's own search reads no AWS profile, ignores the switches that keep a client from a cloud's
metadata service, and fails where there are no credentials. So it is always given the answer.
"""

from __future__ import annotations

import datetime
import functools
import os
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

from tfinputs.errors import ConfigError

# The variables that the settings follow begin so.
VARIABLES = ("AWS_", "GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")
REMEDIES = {
    "s3": "AWS_PROFILE, ~/.aws/credentials, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`",
}

# obstore asks again a few minutes before the end. The provider's library knows when to renew.
_LIFE = datetime.timedelta(minutes=6)
_GCS_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"


def settings(scheme: str) -> dict[str, Any]:
    """Returns the arguments of obstore's store for "s3" or "gs". Unsigned, if nobody is known."""
    try:
        found = _aws() if scheme == "s3" else _google()
        fresh = found.pop("fresh")
        fresh()  # A login that has expired fails here, and is not retried.
        return {**found, "credential_provider": functools.partial(_renewed, fresh)}
    except ConfigError:
        raise
    except Exception as error:
        # These libraries quote files and the output of programs, which may hold keys.
        why = error if type(error).__name__ == "ProfileNotFound" else type(error).__name__
    raise ConfigError(
        f"The credentials for {scheme}:// cannot be loaded ({why}). Log in again, or check "
        f"{REMEDIES[scheme]}."
    )


def _switch(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "on", "yes", "y")


def _renewed(fresh: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return {**fresh(), "expires_at": datetime.datetime.now(datetime.timezone.utc) + _LIFE}
    except Exception as error:  # `Failure` takes these first words for a fault that may pass.
        raise OSError(f"HTTP error: no new credentials ({type(error).__name__})") from None


def _aws() -> dict[str, Any]:
    import botocore.session

    session = botocore.session.Session()
    profile = session.get_scoped_config()
    service = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    named = map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
    filed = service.get("endpoint_url"), profile.get("endpoint_url")
    endpoint = next(filter(None, (*named, *filed)), "")
    if endpoint and not endpoint.startswith(("https://", "http://")):
        raise ConfigError("The S3 endpoint is not a URL. Begin AWS_ENDPOINT_URL with https://.")
    if endpoint.startswith("http://") and not _switch("AWS_ALLOW_HTTP"):
        raise ConfigError(
            f"The S3 endpoint {endpoint} is not encrypted. Use https://, or set "
            "AWS_ALLOW_HTTP=true."
        )
    keys = None if _switch("AWS_SKIP_SIGNATURE") else session.get_credentials()

    def fresh() -> dict[str, Any]:
        key, secret, token, *_ = keys.get_frozen_credentials() if keys else ("", "", None)
        return {"access_key_id": key, "secret_access_key": secret, "token": token}

    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    found = {"region": region or "us-east-1", "skip_signature": keys is None, "fresh": fresh}
    return {**found, "endpoint": endpoint} if endpoint else found


def bucket_region(bucket: str, found: dict[str, Any]) -> str | None:
    """Returns the region of an S3 bucket, which S3 tells anybody, even in a refusal."""
    endpoint = found.get("endpoint", f"https://s3.{found['region']}.amazonaws.com").rstrip("/")
    request = urllib.request.Request(f"{endpoint}/{bucket}", method="HEAD")
    try:
        answer = urllib.request.urlopen(request, timeout=10)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.headers.get("x-amz-bucket-region")


def _google() -> dict[str, Any]:
    found: dict[str, Any] = {"skip_signature": True, "fresh": lambda: {"token": ""}}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/"):
        return {**found, "base_url": emulator if "://" in emulator else f"http://{emulator}"}
    if _switch("GOOGLE_SKIP_SIGNATURE"):
        return found

    import google.auth.exceptions
    import google.auth.transport.requests

    try:
        identity, _ = google.auth.default(scopes=[_GCS_SCOPE])
    except google.auth.exceptions.DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return found

    def fresh() -> dict[str, Any]:
        if not identity.valid:
            identity.refresh(google.auth.transport.requests.Request())
        return {"token": identity.token}

    return {"skip_signature": False, "fresh": fresh}
