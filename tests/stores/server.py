"""A folder as a bucket on loopback, with added delay, faults and counts.

One port speaks S3, GCS and plain HTTP, as far as clients of data use them. It checks no signature;
the tests on MinIO do. As a proxy it answers by itself, and forwards nothing. It needs only the
standard library, so that `in_own_process` starts quickly.
"""

import asyncio
import contextlib
import dataclasses
import email.utils
import functools
import hashlib
import html
import http
import json
import os
import pathlib
import random
import re
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
import uuid

BUCKET = "bucket"
KEY, SECRET = "made-up-key", "made-up-secret"


def environment(endpoint):
    """Returns the variables that send `s3://` and `gs://` to `endpoint`, and nowhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "STORAGE_EMULATOR_HOST": endpoint,
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": endpoint,  # For Google's C++ client, in ArrayRecord.
        "GCE_METADATA_ROOT": endpoint.removeprefix("http://"),
        "AWS_METADATA_ENDPOINT": endpoint,
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": endpoint.removeprefix("http://"),
        "GCE_METADATA_IP": endpoint.removeprefix("http://"),
        "CLOUDSDK_CONFIG": os.devnull,
        "https_proxy": endpoint,  # TensorFlow's own client of gs:// has no other setting.
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "made-up-token",
        "no_proxy": "127.0.0.1",
    }


@dataclasses.dataclass
class Request:
    method: str  # HTTP's, or "LIST", "COPY" or "DESCRIBE".
    key: str  # The object, or the prefix of a list.
    query: dict
    headers: dict  # By their names in lower case.
    body: bytes = dataclasses.field(repr=False)
    sent: int = 0  # The bytes of the answer's body.


class _Address:
    def url(self, name="", scheme="s3"):
        """Returns the URL of a name in the folder. `scheme` is "s3", "gs" or "http"."""
        root = f"{self.endpoint}/{BUCKET}" if scheme == "http" else f"{scheme}://{BUCKET}"
        return f"{root}/{name}".rstrip("/")

    @property
    def environment(self):
        return environment(self.endpoint)


class Server(_Address):
    """Serves `folder` from a thread, within a `with` block. Settings may change at any time.

    Attributes:
        delay: Seconds added to each request.
        page: The most names on a page of a list.
        md5: Whether ETags are MD5 sums. They are not after an upload in parts, or with KMS.
        failing, slow: The shares of requests that fail in some passing way, and that take 2 s.
        fault: Takes a `Request`, and returns None, a status, seconds to wait (a float), "reset",
            "short" (half the body), "whole" (Range is ignored), or (status, headers, body).
        tls: An `ssl.SSLContext` with which to answer as a proxy. None refuses such requests.
        log: The requests since `reset`.
        in_series: The longest chain of them in which each began after the last was answered.
        most_at_once: The most that were unanswered at one time.
    """

    def __init__(self, folder, *, delay=0.0, page=1000, md5=True, failing=0.0, slow=0.0):
        self.folder = pathlib.Path(folder)
        self.delay, self.page, self.md5, self.failing, self.slow = delay, page, md5, failing, slow
        self.fault, self.tls = lambda request: None, None
        self._random, self._parts, self._open, self._connections = random.Random(0), {}, 0, set()
        self.reset()

    def reset(self):
        self.log, self.in_series, self.most_at_once = [], 0, 0

    def counts(self):
        """Returns the requests since `reset`, and the bytes of the bodies sent and received."""
        return {
            "requests": len(self.log),
            "in_series": self.in_series,
            "most_at_once": self.most_at_once,
            "bytes": sum(request.sent for request in self.log),
            "uploaded": sum(len(r.body) for r in self.log if r.method == "PUT"),
        }

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        start = self.loop.create_server(lambda: _Connection(self), "127.0.0.1", 0, backlog=2048)
        self._server = self.loop.run_until_complete(start)
        self.endpoint = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        def close():
            self._server.close()
            for transport in list(self._connections):
                transport.abort()
            self.loop.call_soon(self.loop.stop)

        self.loop.call_soon_threadsafe(close)
        self._thread.join()
        self.loop.close()

    def _receive(self, connection, method, target, headers, body):
        path, _, query = target.partition("?")
        query = dict(urllib.parse.parse_qsl(query, keep_blank_values=True)) if query else {}
        if described := path.startswith("/storage/v1/b/"):  # GCS's JSON, for one object.
            path = path.removeprefix("/storage/v1/b/").replace("/o/", "/", 1)
        bucket, _, key = urllib.parse.unquote(path).lstrip("/").partition("/")
        if bucket == "_control":
            counts = json.dumps(self.counts()).encode()
            if method == "POST":
                vars(self).update(json.loads(body))
                self.reset()
            return connection.transport.write(_head(200, {}, len(counts)) + counts)
        if described and query.get("alt") != "media":
            method = "DESCRIBE"
        elif "list-type" in query:
            method, key = "LIST", query.get("prefix", "")
        elif headers.keys() & {"x-amz-copy-source", "x-goog-copy-source"}:
            method = "COPY"
        request = Request(method, key, query, headers, body)
        self.log.append(request)
        self._open += 1
        self.most_at_once = max(self.most_at_once, self._open)
        fault, draw = self.fault(request), self._random.random()
        if fault is None and draw < self.failing:
            fault = self._random.choice([429, 500, 503, "reset", "short"])
        elif fault is None and draw < self.failing + self.slow:
            fault = 2.0
        elif fault is None and bucket != BUCKET:
            fault = _refusal(404, "NoSuchBucket")
        wait = self.delay + (fault if isinstance(fault, float) else 0)
        self.loop.call_later(wait, self._send, connection, request, fault, self.log, self.in_series)

    def _send(self, connection, request, fault, log, before):
        transport = connection.transport
        self._open -= 1
        if log is self.log:
            self.in_series = max(self.in_series, before + 1)
        if fault == "reset" or transport.is_closing():
            return transport.abort()
        if isinstance(fault, int):
            fault = _refusal(fault, http.HTTPStatus(fault).phrase.replace(" ", ""))
        if fault == "whole":
            request.headers.pop("range", None)
        try:
            answer = getattr(self, f"_{request.method.lower()}")
            status, headers, body = fault if isinstance(fault, tuple) else answer(request)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            status, headers, body = _refusal(404, "NoSuchKey")
        size = headers.pop("size", len(body))
        if request.method == "HEAD" or fault == "short":
            body = body[: len(body) // 2 * (request.method != "HEAD")]
        request.sent = len(body)
        transport.write(_head(status, headers, size) + body)
        if fault == "short":
            transport.close()

    def _tag(self, path, status):
        return _etag(path, self.md5, status.st_ino, status.st_size, status.st_ctime_ns)

    def _head(self, request):
        with open(path := f"{self.folder}/{request.key}", "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            headers = {"ETag": self._tag(path, status), "Last-Modified": _date(status.st_mtime)}
            code, start, end = 200, 0, status.st_size
            if wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", "")):
                first, last = wanted.groups()
                start = int(first) if first else max(end - int(last), 0)
                code, end = 206, min(int(last) + 1, end) if first and last else end
                if start >= end:
                    return _refusal(416, "InvalidRange")
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
            body = os.pread(file.fileno(), end - start, start) if request.method == "GET" else b""
        return code, {**headers, "Accept-Ranges": "bytes", "size": end - start}, body

    _get = _head

    def _describe(self, request):
        size = self._head(request)[1]["size"]
        facts = {"size": str(size), "generation": "1", "updated": "2020-01-01T00:00:00.000Z"}
        return 200, {}, json.dumps(facts).encode()

    def _list(self, request):
        query, found = request.query, {}
        for home, _, names in os.walk(self.folder / request.key.rpartition("/")[0]):
            for name in names:
                key = (path := f"{home}/{name}")[len(str(self.folder)) + 1 :]
                if key.startswith(request.key):
                    first, inner, _ = key[len(request.key) :].partition("/")
                    common = inner and query.get("delimiter")
                    found[f"{request.key}{first}/" if common else key] = path
        after = query.get("continuation-token") or query.get("start-after", "")
        keys = sorted(key for key in found if key > after)
        page = keys[: min(self.page, int(query.get("max-keys", self.page)))]
        items = [self._item(key, found[key]) for key in sorted(page, key=lambda k: k[-1] == "/")]
        if more := len(page) < len(keys):
            items.append(f"<NextContinuationToken>{html.escape(page[-1])}</NextContinuationToken>")
        items.append(f"<IsTruncated>{str(more).lower()}</IsTruncated>")
        return _xml("ListBucketResult", f"<KeyCount>{len(page)}</KeyCount>{''.join(items)}")

    def _item(self, key, path):
        if key.endswith("/"):
            return f"<CommonPrefixes><Prefix>{html.escape(key)}</Prefix></CommonPrefixes>"
        status = os.stat(path)
        date = time.strftime("%Y-%m-%dT%H:%M:%S.500Z", time.gmtime(status.st_mtime))
        return (
            f"<Contents><Key>{html.escape(key)}</Key><Size>{status.st_size}</Size><LastModified>"
            f"{date}</LastModified><ETag>{self._tag(path, status)}</ETag></Contents>"
        )

    def _stored(self, key, data, root=None):
        (path := self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        tag = self._tag(str(path), path.stat())
        return 200, {"ETag": tag}, _xml(root, f"<ETag>{tag}</ETag>")[2] if root else b""

    def _put(self, request):
        if "uploadId" not in request.query:
            return self._stored(request.key, request.body)
        self._parts[request.query["uploadId"]][int(request.query["partNumber"])] = request.body
        return 200, {"ETag": '"part"'}, b""

    def _copy(self, request):
        source = request.headers.get("x-amz-copy-source") or request.headers["x-goog-copy-source"]
        path = self.folder / urllib.parse.unquote(source).lstrip("/").partition("/")[2]
        return self._stored(request.key, path.read_bytes(), "CopyObjectResult")

    def _post(self, request):
        if "uploads" in request.query:
            self._parts[upload := uuid.uuid4().hex] = {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{upload}</UploadId>")
        if "uploadId" in request.query:
            parts = self._parts[request.query["uploadId"]]
            data = b"".join(parts[number] for number in sorted(parts))
            return self._stored(request.key, data, "CompleteMultipartUploadResult")
        keys = re.findall("<Key>(.*?)</Key>", request.body.decode())
        for key in keys:
            self._remove(html.unescape(key))
        return _xml("DeleteResult", "".join(f"<Deleted><Key>{k}</Key></Deleted>" for k in keys))

    def _delete(self, request):
        if "uploadId" not in request.query:
            self._remove(request.key)
        return 204, {}, b""

    def _remove(self, key):
        with contextlib.suppress(OSError):
            (self.folder / key).unlink()
            for parent in pathlib.Path(key).parents[:-1]:  # A folder goes with its last object.
                (self.folder / parent).rmdir()


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self.server, self.data = server, bytearray()

    def connection_made(self, transport):
        self.transport = transport
        self.server._connections.add(transport)

    def connection_lost(self, error):
        self.server._connections.discard(self.transport)

    def data_received(self, data):
        self.data += data
        if (end := self.data.find(b"\r\n\r\n")) < 0:
            return
        first, *lines = self.data[:end].decode().split("\r\n")
        headers = {name.lower(): v for name, _, v in (line.partition(": ") for line in lines)}
        if len(self.data) >= end + 4 + int(headers.get("content-length", 0)):
            body, self.data = bytes(self.data[end + 4 :]), bytearray()
            if first.startswith("CONNECT") and self.server.tls:
                self.transport.pause_reading()
                self.transport.write(b"HTTP/1.1 200 -\r\n\r\n")
                self.handshake = self.server.loop.create_task(self._encrypt())
            else:
                self.server._receive(self, *first.split()[:2], headers, body)

    async def _encrypt(self):
        start = self.server.loop.start_tls
        self.transport = await start(self.transport, self, self.server.tls, server_side=True)


_date = functools.lru_cache(4096)(functools.partial(email.utils.formatdate, usegmt=True))


@functools.lru_cache(2**16)
def _etag(path, md5, *version):
    data = pathlib.Path(path).read_bytes() if md5 else repr(version).encode()
    return f'"{hashlib.md5(data).hexdigest()}{"" if md5 else "-2"}"'


def _head(status, headers, size):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} -\r\n{lines}Content-Length: {size}\r\n\r\n".encode()


def _xml(root, inner):
    return 200, {}, f"<{root}>{inner}</{root}>".encode()


def _refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


class Remote(_Address):
    """A `Server` in another process, by its endpoint. It pickles."""

    def __init__(self, endpoint):
        self.endpoint = endpoint

    def counts(self, body=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.endpoint}/_control", body) as answer:
            return json.load(answer)

    def reset(self, **settings):
        """Starts the counts again, and changes settings such as `delay` or `failing`."""
        self.counts(json.dumps(settings).encode())


@contextlib.contextmanager
def in_own_process(folder, **settings):
    """Yields a `Remote`, whose work does not count as this process's. It ends with the block."""
    command = [sys.executable, __file__, os.fspath(folder), json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Remote(process.stdout.readline().decode().strip())
        finally:
            process.kill()


if __name__ == "__main__":
    with Server(sys.argv[1], **json.loads(sys.argv[2])) as running:
        running._list(Request("LIST", "", {"max-keys": 10**9}, {}, b""))  # Sums files beforehand.
        print(running.endpoint, flush=True)
        sys.stdin.read()  # Ends when the parent does.
