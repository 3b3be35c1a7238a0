"""What all sources of shards share: paths, indexes, blocks, ranks, resuming and changes."""

import glob
import gzip
import os
import re
import shutil
import signal
import tarfile

import pytest
import zstandard

import ringfeed
from harness import wait_until
from shards import numbered_shards, samples, tar_bytes


def spec(path, size=10, **keys):
    return {"source": {"kind": "tar", "path": path}, "batch": {"size": size}, **keys}


def numbers(loader):
    found = samples(loader)
    assert all(sample["txt"] == f"text {sample['cls']}" for sample in found)
    return [sample["cls"] for sample in found]


def files_in(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*")}


def test_braces_globs_folders_and_lists(loader, tmp_path):
    numbered_shards(tmp_path, 12, 1)
    for path, expected in [
        ("s-{008..011}.tar", [8, 9, 10, 11]),
        ("s-0{1,0}{1..0}.t*", [11, 10, 1, 0]),
        (".", list(range(12))),
    ]:
        assert numbers(loader(spec(str(tmp_path / path)))) == expected
    for path, words in [
        ("s-{010..012}.tar", r"s-012\.tar does not exist"),
        ("s-{0..99999999999}.tar", "more than 1000000 paths"),
        ("*.tgz", "no file matches"),
    ]:
        with pytest.raises(ringfeed.SpecError, match=words):
            loader(spec(str(tmp_path / path)))
    (tmp_path / "empty").mkdir()
    with pytest.raises(ringfeed.SpecError, match=r"found no file of this kind at .*empty"):
        loader(spec(str(tmp_path / "empty")))


@pytest.mark.parametrize(
    ("kind", "names", "content"),
    [
        ("tar", ["in1k-train-0000.tar", "in1k-validation-00.tar"], tar_bytes([("a.cls", b"1")])),
        ("jsonl", ["c4-train.00-of-02.json.gz", "c4-dev.00-of-01.json.gz"], b'{"a": 1}'),
        ("csv", ["Train.csv", "Test.csv"], b"a\n1"),
        ("lines", ["wiki.train.raw.txt", "wiki.valid.raw.txt"], b"a"),
        ("lines", ["train-clean.txt", "test-clean.txt"], b"a"),
    ],
    ids=range(5),
)
def test_a_folder_of_several_splits_is_refused(loader, tmp_path, kind, names, content):
    def count(path):
        return len(samples(loader({"source": {"kind": kind, "path": path}, "batch": {"size": 1}})))

    for name in names:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ringfeed.SpecError, match="several splits") as refusal:
        count(str(tmp_path))
    one, every = re.search(r"such as (\S+), or all with (\S+)", str(refusal.value)).groups()
    assert glob.glob(one) == [str(tmp_path / names[0])]
    assert (count(one), count(every)) == (1, 2)
    (tmp_path / names[1]).rename(tmp_path / f"more_{names[0]}")
    assert count(str(tmp_path)) == 2


def test_zeros_after_gzip_are_padding_and_other_bytes_are_damage(loader, tmp_path):
    whole = tar_bytes([("0.txt", b"text 0"), ("0.cls", b"0")])
    padded = gzip.compress(whole[:700]) + bytes(3) + gzip.compress(whole[700:]) + bytes(200_000)
    assert gzip.decompress(padded) == whole
    (tmp_path / "a.tgz").write_bytes(padded)
    assert numbers(loader(spec(str(tmp_path / "a.tgz")))) == [0]
    (tmp_path / "b.tgz").write_bytes(padded + b"more")
    with pytest.raises(ringfeed.SpecError, match=r"b\.tgz: .*damaged or cut short"):
        loader(spec(str(tmp_path / "b.tgz")))


def test_every_file_that_cannot_be_indexed_is_named(loader, tmp_path):
    path = numbered_shards(tmp_path, 4, 2)
    for name in ["s-001.tar", "s-003.tar"]:
        (tmp_path / name).write_text("no tar")
    with pytest.raises(ringfeed.SpecError, match=r"(?s)s-001\.tar.*s-003\.tar"):
        loader(spec(path))


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_ranks_share_one_shard_and_resume_at_another_world_size(loader, tmp_path, ending):
    stream = spec(numbered_shards(tmp_path / "a", 1, 120, ending), 4, shuffle=True)
    ranks = [loader(stream, rank=rank, world_size=3) for rank in range(3)]
    first = [n for rank in ranks for n in next(iter(rank))["cls"].tolist()]
    state = ranks[0].state_dict()
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b")
    for rank in range(2):
        resumed = loader(spec(str(moved), 4, shuffle=True), rank=rank, world_size=2)
        resumed.load_state_dict(state)
        first += numbers(resumed)
    assert sorted(first) == list(range(120))
    assert first != sorted(first)


def test_a_state_is_refused_for_other_shards(loader, tmp_path):
    stream = spec(numbered_shards(tmp_path, 2, 5))
    state = loader(stream).state_dict()
    shard = tmp_path / "s-001.tar"
    shard.write_bytes(shard.read_bytes().replace(b"text 5", b"text 0"))
    with pytest.raises(ringfeed.Error, match="other data"):
        loader(stream).load_state_dict(state)


def test_compressed_shards_are_shuffled_in_runs_of_eight(loader, tmp_path):
    plain = spec(numbered_shards(tmp_path, 24, 10), shuffle=True)
    order = numbers(loader(spec(numbered_shards(tmp_path, 24, 10, ".zst"), shuffle=True)))
    assert order == numbers(loader(plain | {"shuffle_blocks": 8}))
    assert [len({n // 10 for n in order[at : at + 80]}) for at in (0, 80, 160)] == [8, 8, 8]
    assert len({n // 10 for n in numbers(loader(plain))[:80]}) > 16


def test_workers_decode_each_block_once_and_leave_nothing(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("RINGFEED_LOG", "debug")
    daemon = serve("--workers", 3)
    with daemon.loader(spec(numbered_shards(tmp_path, 40, 50, ".gz"), shuffle=True)) as loader:
        assert sorted(numbers(loader)) == list(range(2000))
        assert all(worker["samples_loaded"] for worker in daemon.status()["workers"])
        # Prefetching has gone on into the next epoch.
        assert 40 <= daemon.log.read_text().count("decoding block") <= 40 + 24
    wait_until(lambda: not files_in(daemon.cache / "ringfeed/blocks"))


def test_killed_workers_and_a_spoilt_cache_change_no_sample(serve, tmp_path):
    daemon = serve("--workers", 2)
    stream = spec(numbered_shards(tmp_path, 20, 100, ".zst"), shuffle=True, prefetch=2)
    with daemon.loader(stream) as loader:
        expected = numbers(loader)
        loader.set_epoch(0)
        found = []
        for batch in loader:
            found += batch["cls"].tolist()
            if batch.step == 30:
                pids = daemon.worker_pids(2)
                for pid in pids:
                    os.kill(pid, signal.SIGSTOP)
                for block in (daemon.cache / "ringfeed/blocks").iterdir():
                    block.write_bytes(b"7" * block.stat().st_size)
                for pid in pids:
                    os.kill(pid, signal.SIGKILL)
    assert found == expected


def test_an_index_is_reused_until_its_file_changes(serve, tmp_path):
    daemon = serve("--workers", 1)
    stream, indexes = spec(numbered_shards(tmp_path, 3, 2)), daemon.cache / "ringfeed/indexes"

    def read():
        with daemon.loader(stream) as loader:
            return [sample["txt"] for sample in samples(loader)]

    expected, before = read(), files_in(indexes)
    assert (read(), files_in(indexes), len(before)) == (expected, before, 3)

    # The same size, and the time put back.
    shard = tmp_path / "s-002.tar"
    times = shard.stat()
    shard.write_bytes(tar_bytes([("9.cls", b"9"), ("9.txt", b"new")]))
    os.utime(shard, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert shard.stat().st_size == times.st_size
    assert read() == [*expected[:4], "new"]
    assert len(before.items() & files_in(indexes).items()) == 2

    for index in indexes.iterdir():
        index.write_bytes(index.read_bytes()[:-9])
    assert read() == [*expected[:4], "new"]


def test_a_cache_that_cannot_be_written_costs_only_time(serve, tmp_path, caplog):
    daemon = serve("--workers", 2)
    daemon.cache.write_text("not a folder")
    with daemon.loader(spec(numbered_shards(tmp_path, 3, 10, ".gz"))) as loader:
        assert numbers(loader) == list(range(30))
    assert "set XDG_CACHE_HOME" in caplog.text


@pytest.mark.parametrize("ending", ["", ".gz"])
@pytest.mark.parametrize("change", ["cut short", "replaced", "removed"])
def test_a_shard_that_changes_is_never_skipped_or_read(loader, tmp_path, ending, change):
    stream = spec(numbered_shards(tmp_path, 1, 200, ending), prefetch=1, on_error="skip")
    batches, shard = iter(loader(stream)), tmp_path / f"s-000.tar{ending}"
    next(batches)
    if change == "cut short":
        os.truncate(shard, 100)
    elif change == "replaced":
        shutil.copy(shard, tmp_path / "copy")
        os.replace(tmp_path / "copy", shard)
    else:
        shard.unlink()
    with pytest.raises(ringfeed.SampleError, match=rf"s-000\.tar{ending}: the file was {change}"):
        list(batches)


def test_more_shards_than_descriptors(serve, tmp_path):
    daemon = serve("--workers", 1, wrapper=["prlimit", "--nofile=128"])
    for ending in ["", ".gz"]:
        path = numbered_shards(tmp_path, 200, 2, ending)
        with daemon.loader(spec(path, 200, shuffle=True)) as loader:
            assert sorted(numbers(loader)) == list(range(400))


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_a_bomb_is_refused_in_little_memory(serve, tmp_path, pack):
    member = tarfile.TarInfo("0.bin")
    member.size = 64 << 30
    (tmp_path / "a.tar").write_bytes(pack(member.tobuf()) + pack(bytes(16 << 20)) * 1024)
    daemon = serve("--workers", 1, wrapper=["prlimit", f"--data={300 << 20}", "--cpu=5"])
    with pytest.raises(ringfeed.SpecError, match=r"a\.tar: .*raise source\.max_expansion"):
        daemon.loader(spec(str(tmp_path)))
