"""http:// and https:// paths."""

import datetime
import functools
import http.server
import ipaddress
import os
import shutil
import ssl

import pytest

import ringfeed
from servers import Bucket, Proxy, Server, mischief, read, running, spec, with_variables, write_tar
from vocabularies import trained

SHUFFLED = {"shuffle": True, "shuffle_blocks": 2}


@pytest.fixture
def proxy(tmp_path):
    """Serves two shards under /any/."""
    for number in range(2):
        write_tar(tmp_path / f"{number}.tar", 30, 40_000)
    with running(Bucket(tmp_path, 0)) as bucket, running(Proxy(bucket.endpoint)) as proxy:
        yield proxy


@pytest.fixture
def equals_local(daemon, tmp_path):
    def compare(top, query="", reader=daemon):
        remote = read(reader, spec("tar", f"{top}/{{0..1}}.tar{query}", **SHUFFLED))
        return remote == read(daemon, spec("tar", tmp_path / "*.tar", **SHUFFLED))

    return compare


def test_a_stream_equals_the_local_one_through_faults(serve, proxy, equals_local):
    proxy.rule = mischief()
    reader = serve("--workers", 2, wrapper=with_variables(RINGFEED_RETRY_SECONDS=3))
    assert equals_local(f"{proxy.endpoint}/any", "?sig=a%2Fb&x=1", reader)
    assert all(target.endswith(".tar?sig=a%2Fb&x=1") for target, _, _ in proxy.log)
    assert proxy.rule.seen == proxy.rule.all


def test_redirects_are_followed_without_the_password(proxy, equals_local):
    with running(Proxy(proxy.upstream)) as hub:
        hub.rule = lambda it: it.refuse(302, location=f"{proxy.endpoint}{it.target}?n={it.number}")
        # A signature is good for two requests.
        uses = lambda it: sum(target == it.target for target, _, _ in proxy.log)  # noqa: E731
        proxy.rule = lambda it: uses(it) > 2 and it.refuse(403)
        assert equals_local(f"{hub.endpoint.replace('://', '://me:word@')}/any")
    assert all("authorization" in asked for _, asked, _ in hub.log)
    assert not any("authorization" in asked for _, asked, _ in proxy.log)


def test_python_s_own_server_will_do(proxy, equals_local, tmp_path):
    """It has neither ranges nor ETags."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with running(Server(functools.partial(Handler, directory=tmp_path))) as server:
        for seed in [1, 2]:
            for number in range(2):
                write_tar(tmp_path / f"{number}.tar", 30, 40_000, seed)
                os.utime(tmp_path / f"{number}.tar", (seed, seed))
            assert equals_local(server.endpoint)


def test_nothing_stale_is_read_from_a_server_that_tells_no_version(proxy, equals_local, tmp_path):
    proxy.rule = lambda it: it.headers.update({"etag": None, "last-modified": None})
    for seed in [1, 2]:
        write_tar(tmp_path / "0.tar", 30, 40_000, seed)
        assert equals_local(f"{proxy.endpoint}/any")


@pytest.mark.parametrize("hidden", ["etag", "last-modified"])
def test_a_file_that_changes_is_an_error(serve, proxy, tmp_path, hidden):
    proxy.rule = lambda it: it.headers.pop(hidden)
    daemon = serve("--workers", 1, wrapper=with_variables(RINGFEED_DISK_CACHE="0B"))
    write_tar(tmp_path / "0.tar", 9, 5 << 20)
    os.utime(tmp_path / "0.tar", (1, 1))
    stream = spec("tar", f"{proxy.endpoint}/any/0.tar", 1, prefetch=2, on_error="skip")
    with daemon.loader(stream) as loader:
        os.utime(tmp_path / "0.tar", (2, 2))
        with pytest.raises(ringfeed.SampleError, match=r"any/0\.tar: the file was changed after"):
            list(loader)


def test_a_file_that_is_stored_with_an_encoding_is_read_as_stored(daemon, proxy, tmp_path):
    write_tar(tmp_path / "z.tar.gz", 5, 100)
    shutil.copy(tmp_path / "z.tar.gz", tmp_path / "z.tar")
    proxy.rule = lambda it: it.headers.update({"content-encoding": "gzip"})
    remote = read(daemon, spec("tar", f"{proxy.endpoint}/any/z.tar"))
    assert remote == read(daemon, spec("tar", tmp_path / "z.tar.gz"))


def streamed(it):
    it.status, it.headers = 200, {"content-length": None, "content-encoding": "gzip"}


@pytest.mark.parametrize(
    ("path", "rule", "words"),
    [
        ("9.tar", None, r"/any/9\.tar: it does not exist: the server answered 404"),
        ("", None, "folders cannot be listed"),
        ("*.tar", None, "folders cannot be listed"),
        ("0.tar", lambda it: it.refuse(401), "access is denied"),
        ("0.tar", lambda it: it.refuse(302, location="0.tar"), "redirects more than 10 times"),
        ("0.tar", lambda it: it.refuse(302, location="file:///a"), "from http to file"),
        ("0.tar", streamed, "compresses it on the way"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(daemon, proxy, path, rule, words):
    proxy.rule = rule or proxy.rule
    with pytest.raises(ringfeed.SpecError, match=words):
        daemon.loader(spec("tar", f"{proxy.endpoint}/any/{path}"))


def certify(path):
    """Writes a key, and a certificate for 127.0.0.1 that it has signed itself."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name.from_rfc4514_string(f"CN={path.name}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
    form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    path.write_bytes(key.private_bytes(pem, *form) + certificate.public_bytes(pem))
    return path


def test_a_tokenizer_s_url_names_its_file(daemon, proxy, tmp_path):
    (tmp_path / "a.txt").write_text("the cat\na dog\n")

    def tokens(tokenizer):
        ops = [{"op": "tokenize", "tokenizer": tokenizer}]
        return read(daemon, spec("lines", tmp_path / "a.txt", ops=ops))

    assert tokens(trained(tmp_path)) == tokens(f"{proxy.endpoint}/any/tokenizer.json")
    with pytest.raises(ringfeed.SpecError, match=r"must name the tokenizer\.json itself"):
        tokens(f"{proxy.endpoint}/any/gpt2")


def test_tls_needs_a_trusted_certificate(serve, proxy, equals_local, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certify(tmp_path / "own.pem"))
    secure = Proxy(proxy.upstream)
    secure.socket = context.wrap_socket(secure.socket, True, do_handshake_on_connect=False)
    endpoint = secure.endpoint.replace("http", "https")

    def trusting(path):
        variables = with_variables(SSL_CERT_FILE=path, SSL_CERT_DIR="", AWS_ENDPOINT_URL=endpoint)
        return serve("--workers", 1, wrapper=variables)

    with running(secure):
        trusts, doubts = trusting(tmp_path / "own.pem"), trusting(certify(tmp_path / "other.pem"))
        for top in [f"{endpoint}/any", "s3://any"]:
            assert equals_local(top, reader=trusts)
            with pytest.raises(ringfeed.SpecError, match="certificate is not trusted"):
                equals_local(top, reader=doubts)
        secure.rule = lambda it: it.refuse(302, location=f"{proxy.endpoint}{it.target}")
        with pytest.raises(ringfeed.SpecError, match="redirects from https to http"):
            equals_local(f"{endpoint}/any", reader=trusts)
