"""s3:// paths, against moto's server behind a proxy that injects faults."""

import json
import logging
import re
import socket

import numpy as np
import pytest

import ringfeed
from harness import Daemon, numbered
from servers import Moto, Proxy, gist, mischief, read, running, spec, with_variables, write_tar
from users import ALICE, Trainer, needs_root

SECRETS = {
    "AWS_ACCESS_KEY_ID": "AKIDhush1",
    "AWS_SECRET_ACCESS_KEY": "hush2",
    "AWS_SESSION_TOKEN": "hush3",
}
SHUFFLED = {"shuffle": True, "seed": 3, "shuffle_blocks": 2}


@pytest.fixture(scope="module")
def moto():
    moto = Moto()
    yield moto
    moto.server.stop()


@pytest.fixture(scope="module")
def front():
    with running(Proxy()) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def proxy(front, moto):
    front.reset(moto.endpoint)
    return front


@pytest.fixture(scope="module")
def daemon(front):
    """The proxy in its environment refuses every connection, so loopback must pass it by."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        wrapper = with_variables(
            **SECRETS,
            AWS_ENDPOINT_URL=front.endpoint,
            RINGFEED_RETRY_SECONDS=3,
            RINGFEED_LOG="trace",
            HTTP_PROXY=f"http://127.0.0.1:{closed.getsockname()[1]}",
            NO_PROXY="",
            no_proxy="",
        )
        with Daemon("--workers", 2, wrapper=wrapper) as daemon:
            yield daemon


def write_shard(path, number):
    rows = [{"id": 30 * number + at, "text": f"row {at} " * 900} for at in range(30)]
    if path.suffix == ".npz":
        np.savez(path, x=numbered(30, 9000) + number, y=np.arange(30))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=10)
    else:
        write_tar(path, 30, 40_000)


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "npz", "jsonl", "parquet"])
def test_a_stream_equals_the_local_one_through_faults(daemon, moto, proxy, tmp_path, ending):
    for number in range(4):
        write_shard(tmp_path / f"part-{number}.{ending}", number)
    kind, proxy.rule = ending.split(".")[0], mischief()
    remote = read(daemon, spec(kind, f"{moto.upload(tmp_path)}/part-{{0..3}}.{ending}", **SHUFFLED))
    assert remote == read(daemon, spec(kind, tmp_path, **SHUFFLED))
    assert proxy.rule.seen == proxy.rule.all


def test_a_local_state_resumes_on_s3(daemon, moto, tmp_path):
    for number in range(3):
        write_tar(tmp_path / f"{number}.tar", 20, 100)
    with daemon.loader(spec("tar", tmp_path, **SHUFFLED)) as local:
        batches = iter(local)
        next(batches)
        state, rest = local.state_dict(), [gist(batch) for batch in batches]
    with daemon.loader(spec("tar", moto.upload(tmp_path), **SHUFFLED)) as remote:
        remote.load_state_dict(state)
        assert [gist(batch) for batch in remote] == rest != []


def said(caplog, *places):
    """The warnings so far, without where the data lies."""
    lines = [record.getMessage() for record in caplog.records if record.name == "ringfeed"]
    caplog.clear()
    return [re.sub("|".join(map(re.escape, map(str, places))), "", line) for line in lines]


def test_globs_and_folders_find_what_they_do_locally(daemon, moto, tmp_path, caplog):
    names = ["p10.tar", "p9.tar", "._p9.tar", "README.md", "a/p1.tar", "a/b/p2.tar", ".git/p3.tar"]
    names += ["a-b/p4.tar", "é +%20&=#?.tar", "x[1]/p5.tar", "x1/p6.tar", "{0,1}.tar"]
    for name in names:
        write_tar(tmp_path / name, 1, 10)
    url = moto.upload(tmp_path)
    patterns = ["", "/", "/*.tar", "/**/p*.tar", "/*/p1.tar", "/a*", "/x[1]/*", "/x[0-9]/*"]
    caplog.set_level(logging.WARNING)
    for pattern in [*patterns, "/p{9..10}.tar", "/{0,1}.tar", "/é +%20&=#?.tar", "/a/../p9.tar"]:
        local = read(daemon, spec("tar", f"{tmp_path}{pattern}")), said(caplog, tmp_path)
        remote = read(daemon, spec("tar", url + pattern)), said(caplog, url)
        assert remote == local, pattern
        assert pattern or "README.md" in remote[1][0]


def test_a_listing_has_all_its_pages(daemon, moto, proxy):
    for at in range(1005):
        moto.put(f"many/cat/{at}.jpg", b"%d" % at)
    with daemon.loader(spec("image_folder", "s3://data/many", 1, prefetch=2)) as loader:
        assert len(loader) == 1005
    assert any("continuation-token" in target for target, _, _ in proxy.log)


@pytest.mark.parametrize(("kind", "ending"), [("image_folder", "jpg"), ("audio_folder", "wav")])
def test_a_folder_of_classes_equals_the_local_one(daemon, moto, tmp_path, caplog, kind, ending):
    names = ["b/2", "b/10", "b/a/1", "b/a-b/1", "b/a/c/1", "b/z", "B/é 1", "b-c/1", "loose"]
    for name in [*names, "b/._1", "b/.cache/1", "__MACOSX/b/1"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.{ending}").write_text(name)
    (tmp_path / f"b/empty.{ending}").touch()
    (tmp_path / "b/notes.txt").touch()
    (tmp_path / "a").mkdir()
    url, found = moto.upload(tmp_path), []
    for place in [tmp_path, url, tmp_path / "B", f"{url}/B"]:
        with daemon.loader(spec(kind, place, 2, shuffle=True)) as loader:
            batches = [gist(batch) for batch in loader]
            found.append((batches, loader.classes, loader.state_dict(), said(caplog, place)))
    assert found[0][1] == ["B", "a", "b", "b-c"]
    assert (found[1], found[3]) == (found[0], found[2])


def test_arrays_equal_the_local_ones(daemon, moto, proxy, tmp_path):
    for at in range(2):
        np.save(tmp_path / f"x{at}.npy", numbered(20, 3) + at)
    np.save(tmp_path / "values.npy", np.arange(45))
    np.save(tmp_path / "offsets.npy", np.cumsum(np.arange(10)))
    np.save(tmp_path / "sizes.npy", np.arange(1, 10))
    np.arange(999, dtype="u2").tofile(tmp_path / "raw.bin")

    def streams(top):
        ragged = {name: f"{top}/{name}.npy" for name in ["values", "offsets", "sizes"]}
        sources = [
            {"kind": "npy", "fields": {"x": f"{top}/x*.npy"}},
            {"kind": "ragged", **ragged},
            {"kind": "tokens", "path": f"{top}/raw.bin", "dtype": "uint16", "length": 9},
        ]
        return [
            read(daemon, {"source": it, "batch": {"size": 4}, "shuffle": True}) for it in sources
        ]

    assert streams(moto.upload(tmp_path)) == streams(tmp_path)


def test_the_files_of_a_manifest_are_never_stale(daemon, moto, proxy, tmp_path):
    names = [f"clips/{at} #.bin" for at in range(20)]
    (tmp_path / "clips").mkdir()
    (tmp_path / "list.jsonl").write_text("".join(f'{{"file": "{name}"}}\n' for name in names))
    ops = [{"op": "load_file"}]
    for seed in range(2):
        for name, size in zip(names, [0, 5 << 20, *range(100, 118)], strict=True):
            (tmp_path / name).write_bytes(np.random.default_rng(seed).bytes(size))
        url = moto.upload(tmp_path)
        proxy.log.clear()
        remote = read(daemon, spec("jsonl", f"{url}/list.jsonl", ops=ops), epochs=3)
        assert remote == read(daemon, spec("jsonl", tmp_path / "list.jsonl", ops=ops), epochs=3)
        assert 20 <= sum("clips" in target for target, _, _ in proxy.log) < 60
    with pytest.raises(ringfeed.SampleError, match=r"clips/1 #\.bin: .* raise max_file_size"):
        read(daemon, spec("jsonl", url, ops=[{**ops[0], "max_file_size": "1MiB"}]))


@pytest.mark.parametrize("change", ["changed", "removed"])
@pytest.mark.parametrize("heeds_if_match", [True, False])
def test_an_object_that_changes_is_an_error(daemon, moto, proxy, tmp_path, change, heeds_if_match):
    top = tmp_path.name
    for at in range(400):
        moto.put(f"{top}/cat/{at:03}.jpg", b"old")

    def rule(it):
        if it.status == 412 and not heeds_if_match:
            it.status, it.body = 206, b"new"
            it.headers = {"etag": '"new"', "content-range": "bytes 0-2/3"}

    proxy.rule = rule
    stream = spec("image_folder", f"s3://data/{top}", 1, prefetch=2, on_error="skip")
    with daemon.loader(
        {**stream, "select": [{"view": "indices", "indices": [0] * 9 + [390]}]}
    ) as it:
        if change == "changed":
            moto.put(f"{top}/cat/390.jpg", b"new")
        else:
            moto.backend.delete_object("data", f"{top}/cat/390.jpg")
        with pytest.raises(ringfeed.SampleError, match=f"{top}/cat/390.jpg: the file was {change}"):
            list(it)


def test_a_new_loader_sees_the_new_version(daemon, moto, tmp_path):
    found = []
    for seed in range(2):
        write_tar(tmp_path / "0.tar", 5, 1000, seed)
        found.append(read(daemon, spec("tar", moto.upload(tmp_path))))
        assert found[-1] == read(daemon, spec("tar", tmp_path))
    assert found[0] != found[1]


def test_another_region_and_odd_metadata_do_no_harm(serve, moto, proxy, tmp_path):
    def rule(it):
        it.headers["x-amz-meta-author"] = it.headers["content-disposition"] = "é"
        if "/eu-west-3/s3/" not in it.asked["authorization"]:
            it.refuse(301, "PermanentRedirect", x_amz_bucket_region="eu-west-3")

    proxy.rule = rule
    write_tar(tmp_path / "0.tar", 5, 1000)
    daemon = serve("--workers", 1, wrapper=with_variables(AWS_ENDPOINT_URL=proxy.endpoint))
    assert read(daemon, spec("tar", moto.upload(tmp_path))) == read(daemon, spec("tar", tmp_path))


def test_a_public_bucket_gets_no_signature(serve, moto, proxy, tmp_path):
    write_tar(tmp_path / "0.tar", 5, 1000)
    wrapper = with_variables(AWS_ENDPOINT_URL=proxy.endpoint, AWS_SKIP_SIGNATURE="true")
    url = moto.upload(tmp_path)
    moto.put(f"{tmp_path.name}/0.tar", (tmp_path / "0.tar").read_bytes()).set_acl(public())
    read(serve("--workers", 1, wrapper=wrapper), spec("tar", f"{url}/0.tar"))
    assert not any("authorization" in asked for _, asked, _ in proxy.log)


def public():
    from moto.s3.models import get_canned_acl

    return get_canned_acl("public-read")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://data/none.tar", "s3://data/none.tar: it does not exist: .* 404 .*NoSuchKey"),
        ("s3://data/none/", "s3://data/none/ does not exist"),
        ("s3://data/none*", r"no file matches s3://data/none\*"),
        ("s3://none/a.tar", "s3://none/a.tar: .*NoSuchBucket"),
        ("s3://data/empty.tar", "s3://data/empty.tar: it is empty"),
        ("s3://data/a//b.tar", 'a key may have no control character and no "//"'),
        ("s3://me:hush/4@data/a.tar", "s3://data/a.tar: it does not start with a bucket's name"),
        ("gs://data/a.tar", "gs://data/a.tar: ringfeed reads s3://.* but not gs://"),
    ],
)
def test_what_is_not_there_is_refused_with_the_cause(daemon, moto, url, words):
    moto.put("empty.tar", b"")
    with pytest.raises(ringfeed.SpecError, match=words):
        daemon.loader(spec("tar", url))


def test_a_server_that_is_not_there_is_named(serve):
    with pytest.raises(ringfeed.SpecError, match=r"s3://data/a.tar: there is no connection \(Conn"):
        serve(wrapper=with_variables(RINGFEED_RETRY_SECONDS=3)).loader(
            spec("tar", "s3://data/a.tar")
        )


@pytest.mark.parametrize(
    ("status", "words"),
    [(403, r"access is denied: .* 403 Forbidden \(Why\)"), (503, r"503 .*, after \d+ tries")],
)
def test_a_lasting_failure_ends_with_its_cause(serve, moto, proxy, tmp_path, status, words):
    for at in range(99):
        moto.put(f"lasting/cat/{at:02}.jpg", b"x")
    proxy.rule = lambda it: it.target.endswith("/01.jpg") and it.refuse(status, "Why")
    wrapper = with_variables(AWS_ENDPOINT_URL=proxy.endpoint, RINGFEED_RETRY_SECONDS=2)
    select = [{"view": "indices", "indices": [1]}]
    stream = spec("image_folder", "s3://data/lasting", on_error="skip", select=select)
    with pytest.raises(ringfeed.SampleError, match=f"s3://data/lasting/cat/01.jpg: .*{words}"):
        read(serve("--workers", 1, wrapper=wrapper), stream)


def test_credentials_appear_nowhere(daemon, moto, proxy, tmp_path, caplog):
    write_tar(tmp_path / "0.tar", 5, 1000)
    url, texts = moto.upload(tmp_path), []
    moto.put(f"{tmp_path.name}/0.tar", (tmp_path / "0.tar").read_bytes()).set_acl(public())
    web = f"{proxy.endpoint}/data/{tmp_path.name}/0.tar?signature=hush4"
    for path in [url, web, web.replace("://", "://me:hush5@")]:
        proxy.rule = lambda it: it.number % 2 and it.refuse(503, "hush 6")
        with daemon.loader(spec("tar", path)) as loader:
            list(loader)
            texts += [loader.state_dict(), loader.stats(), daemon.status()]
        # The answer quotes the request.
        proxy.rule = lambda it: it.refuse(403, "AccessDenied")
        with pytest.raises(ringfeed.SpecError, match="AccessDenied") as error:
            daemon.loader(spec("tar", path))
        texts.append(error.value)
    sent = str(proxy.log)
    assert all(word in sent for word in ["AKIDhush1", "hush3", "hush4", "Basic "])
    files = [path.read_bytes() for path in daemon.cache.rglob("*") if path.is_file()]
    assert files
    assert not any(b"hush" in file for file in files)
    assert "hush" not in f"{texts} {caplog.text} {daemon.log.read_text()}"


@needs_root
def test_another_user_is_refused_urls(serve, proxy, runtime, tmp_path):
    runtime.parent.chmod(0o755)
    config = tmp_path / "daemon.toml"
    config.write_text(f'[daemon]\nworkers = 1\nusers = [{ALICE}]\nroots = ["{tmp_path}"]')
    wrapper = with_variables(AWS_ENDPOINT_URL=proxy.endpoint)
    daemon = serve("--config", config, socket=runtime.parent / "run/socket", wrapper=wrapper)
    paths = ["s3://data/a.tar", "s3://data/*", f"{proxy.endpoint}/data/a.tar"]
    with Trainer(ALICE) as alice:
        for stream in [spec(kind, path) for kind in ["tar", "image_folder"] for path in paths]:
            error = alice(f"ringfeed.Loader({stream!r}, socket='{daemon.socket}')")
            assert "the daemon reads no URLs for other users" in error
    assert proxy.log == []
