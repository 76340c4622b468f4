"""Credentials come from the usual places, go to the server, and show nowhere else."""

import datetime
import json
import pickle
import traceback

import pytest

import tfinputs
from tests.cli.support import tfinputs_command, write_records
from tests.helpers import take
from tests.stores.server import KEY, SECRET
from tfinputs.storage import credentials, paths, store, transfers
from tfinputs.storage.files import Files

QUERY = "?X-Amz-Credential=hidden%2Fus&X-Amz-Signature=hidden"


@pytest.fixture
def bucket(bucket):
    (bucket.folder / "a").write_text("data")
    return bucket


@pytest.fixture
def aws_files(bucket, tmp_path, monkeypatch):
    """Leaves only the files in ~/.aws, with an empty home."""
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "CONFIG_FILE"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


def signature(bucket, scheme="s3"):
    bucket.reset()
    assert store.read_bytes(bucket.url("a", scheme)) == b"data"
    return bucket.log[-1].headers.get("authorization")


def test_aws_variables(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token")
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    assert f"Credential={KEY}/" in signature(bucket) and "/eu-west-3/" in signature(bucket)
    assert bucket.log[-1].headers["x-amz-security-token"] == "token"
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert signature(bucket) is None
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    with pytest.raises(tfinputs.ConfigError, match="AWS_ALLOW_HTTP=true"):
        signature(bucket)


def test_aws_files_and_profiles(bucket, aws_files, monkeypatch):
    keys = "[{0}]\naws_access_key_id = {0}-key\naws_secret_access_key = secret\n"
    (aws_files / "credentials").write_text(keys.format("default") + keys.format("lab"))
    (aws_files / "config").write_text(
        f"[profile lab]\nregion = ap-south-1\nendpoint_url = {bucket.endpoint}\n"
    )
    assert "Credential=default-key/" in signature(bucket)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert "Credential=lab-key/" in signature(bucket) and "/ap-south-1/" in signature(bucket)
    monkeypatch.setenv("AWS_PROFILE", "other")
    with pytest.raises(tfinputs.ConfigError, match=r"profile \(other\) could not be found"):
        signature(bucket)


def test_a_buckets_own_region_is_found(bucket):
    def elsewhere(request):
        if "/eu-north-1/" not in request.headers.get("authorization", ""):
            return 301, {"x-amz-bucket-region": "eu-north-1"}, b""

    bucket.fault = elsewhere
    assert "/eu-north-1/" in signature(bucket)


@pytest.fixture
def google(bucket, tmp_path, monkeypatch):
    """Leaves Google's search on, but for the metadata service."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_BASE_URL", bucket.endpoint)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", "")  # Without gcloud.


@pytest.mark.parametrize("name", ["application_default_credentials.json", "named.json"])
def test_googles_files_and_renewal(bucket, google, tmp_path, monkeypatch, name):
    (tmp_path / "subject").write_text("who")
    account = {"type": "external_account", "audience": "us", "subject_token_type": "jwt"}
    account |= {"token_url": bucket.url("token", "http")}
    account |= {"credential_source": {"file": str(tmp_path / "subject")}}
    (tmp_path / name).write_text(json.dumps(account))
    if name == "named.json":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / name))
    monkeypatch.setattr(credentials, "_LIFE", datetime.timedelta(0))
    refusals = []

    def grant(request):
        if request.key == "token":
            token = json.dumps({"access_token": granted, "expires_in": 1}).encode()
            return refusals.pop() if refusals else (200, {}, token)

    bucket.fault = grant
    for granted in ("first", "second"):
        assert signature(bucket, "gs") == f"Bearer {granted}"
        refusals += [400]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_public_bucket_needs_no_credentials(bucket, aws_files, google, scheme):
    assert signature(bucket, scheme) is None
    assert {request.key for request in bucket.log} == {"a"}
    bucket.fault = lambda request: 403
    with pytest.raises(tfinputs.DataError, match="HTTP 403.*No credentials were found"):
        signature(bucket, scheme)


def told(raised):
    return "".join(traceback.format_exception(raised.value, limit=0))


def test_broken_credentials_are_refused_and_not_quoted(
    bucket, aws_files, google, tmp_path, monkeypatch
):
    (aws_files / "credentials").write_text(f"aws_secret_access_key = {SECRET}")
    (tmp_path / "key.json").write_text(json.dumps({"type": SECRET}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    for scheme in ("s3", "gs"):
        with pytest.raises(tfinputs.ConfigError, match="cannot be loaded") as raised:
            signature(bucket, scheme)
        assert SECRET not in told(raised)


@pytest.mark.parametrize("fault", [403, 503, "reset", "short", "whole"])
def test_errors_and_logs_quote_no_query_and_no_answer(bucket, monkeypatch, caplog, fault):
    monkeypatch.setattr(transfers, "DEADLINE", 0.1)
    monkeypatch.setattr(transfers, "_WARN_AFTER", 0)
    files = Files([bucket.url("a", "http") + QUERY])
    answer = (fault, {}, b"<Error><Code>No</Code><StringToSign>hidden</StringToSign></Error>")
    bucket.fault = lambda request: answer if isinstance(fault, int) else fault
    with pytest.raises(tfinputs.DataError, match="bucket/a: ") as raised:
        files.read(0, 1, 2)
    assert "hidden" not in told(raised) + caplog.text


def test_a_password_in_a_url_is_refused_and_not_quoted(bucket):
    with pytest.raises(tfinputs.ConfigError, match="holds a password") as raised:
        tfinputs.open(bucket.url("a", "http").replace("://", "://me:hidden@"))
    assert "hidden" not in told(raised)


def test_a_query_that_chooses_the_file_keeps_files_apart(bucket):
    (bucket.folder / "b").write_text("other")
    bucket.fault = lambda request: setattr(request, "key", request.query["id"])
    files = Files([bucket.url(f"download?id={name}", "http") for name in "ab"])
    assert files.gather([0, 1], [0, 0], [4, 5]).tobytes() == b"dataother"


def test_a_signed_url_works_everywhere_and_shows_nowhere(bucket, tmp_path, caplog):
    write_records(bucket.folder / "r", [{"x": number} for number in range(8)])
    bucket.fault = lambda r: None if r.query.get("X-Amz-Signature") and r.method == "GET" else 403
    url, cache = bucket.url("r", "http") + QUERY, tmp_path / "cache"
    source = tfinputs.open(url, resources=tfinputs.Resources(cache_dir=cache))
    train = tfinputs.InputFn(source, batch_size=8, training=True)
    assert sorted(next(train.numpy())["x"]) == list(range(8))
    (bucket.folder / "t.txt").write_text("line")
    shown = [repr(tfinputs.open(bucket.url("t.txt", "http") + QUERY))]
    shown += [repr(source), str(source), repr(train), train.state(1).to_json(), caplog.text]
    for command in ("inspect", "check", "index"):
        flags = [f"--out={cache}/index"] if command == "index" else ["--json"]
        result = tfinputs_command(command, url, *flags, *["--batch_size=2"] * (command == "check"))
        assert result.status == 0, result.err
        shown += [result.out, result.err]
    shown += [f"{path} {path.read_bytes()}" for path in cache.rglob("*") if path.is_file()]
    assert [text for text in shown if "hidden" in text] == []

    pickled = pickle.dumps(Files([url]))
    paths.urls.clear()  # As in a worker process.
    assert len(pickle.loads(pickled).read(0, 0, 4)) == 4
    renewed = tfinputs.open(url.replace("hidden", "new"))
    resumed = tfinputs.InputFn(renewed, batch_size=8, training=True).resume(train.state(1))
    assert next(resumed.numpy())["x"].tolist() == take(train.numpy(), 2)[1]["x"].tolist()
