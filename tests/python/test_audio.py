"""decode_audio against soundfile and soxr, on files that soundfile writes."""

import struct

import numpy as np
import pytest
import soxr
from numpy.testing import assert_allclose, assert_array_equal

import ringfeed
from sounds import encode, folder, outcomes, read, shard, sound

LOSSY = 1e-5
ID3 = b"ID3\4\0\0\0\0\1\4" + b"\xff\xfb\x90\0" * 33
ID3V1 = b"TAG" + bytes(125)


@pytest.fixture
def decode(loader, tmp_path_factory):
    """Each file's samples, or its error."""

    def decode(files, **keys):
        source = folder(tmp_path_factory.mktemp("audio"), files)
        ops = [{"op": "decode_audio", "mono": False, **keys}]
        return outcomes(loader({"source": source, "ops": ops, "batch": {"size": 1}}), "audio")

    return decode


def assert_all_equal(found, expected, tolerance=0):
    for n, (one, other) in enumerate(zip(found, expected, strict=True)):
        assert not isinstance(one, str), one
        assert_allclose(one, other, rtol=0, atol=tolerance, err_msg=f"file {n}", strict=True)


def assert_refused(decode, cases, **keys):
    """`cases` are files, each with words of its error."""
    errors = decode([file for file, _ in cases], **keys)
    for n, (error, (_, words)) in enumerate(zip(errors, cases, strict=True)):
        assert isinstance(error, str), f"file {n} was read"
        assert f"{n:04}.WAV" in error
        assert words in error


def patched(file, at, data):
    return file[:at] + data + file[at + len(data) :]


def with_flac_length(file, length):
    word = int.from_bytes(file[21:26], "big") >> 36 << 36 | length
    return patched(file, 21, word.to_bytes(5, "big"))


def ogg_pages(file):
    pages = []
    while file:
        size = 27 + file[26] + sum(file[27 : 27 + file[26]])
        pages.append(file[:size])
        file = file[size:]
    return pages


def sealed(page):
    """An Ogg page with the right checksum."""
    crc = 0
    for byte in patched(page, 22, bytes(4)):
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    return patched(page, 22, struct.pack("<I", crc))


def repaged(packets, segments):
    """Ogg pages of so many segments, for packets that each have the granule at their end."""
    pieces = [
        (packet[at : at + 255], granule)
        for packet, granule in packets
        for at in range(0, len(packet) + 1, 255)
    ]
    parts = [pieces[:1], *(pieces[at : at + segments] for at in range(1, len(pieces), segments))]
    file, continues = b"", False
    for number, part in enumerate(parts):
        flags = continues + 2 * (number == 0) + 4 * (number == len(parts) - 1)
        granule = [-1, *(granule for piece, granule in part if len(piece) < 255)][-1]
        header = struct.pack("<4sxBqIIIB", b"OggS", flags, granule, 7, number, 0, len(part))
        sizes = bytes(len(piece) for piece, _ in part)
        file += sealed(header + sizes + b"".join(piece for piece, _ in part))
        continues = sizes[-1] == 255
    return file


def test_wav_equals_soundfile(decode):
    subtypes = ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
    forms = [("WAV", 1, "FILE"), ("WAV", 2, "BIG"), ("WAVEX", 3, "FILE"), ("RF64", 2, "FILE")]
    ramp = np.linspace(-1, 1, 20_001)[:, None]
    files = [
        encode(ramp * [1, -0.5, 0.1][:channels], format, subtype, endian=endian)
        for subtype in subtypes
        for format, channels, endian in forms
    ]
    assert_all_equal(decode(files), map(read, files))


def test_wav_is_bounded_by_its_real_size_and_may_have_odd_chunks(decode):
    file = encode(sound(1001, 2), "WAV", "PCM_16")
    whole, (head, data) = read(file), (file[:36], file[36:])
    odd = b"note\3\0\0\0abc"
    cases = [
        (file[:-401], whole[:-101]),
        (patched(file, 40, b"\xff" * 4), whole),
        (patched(patched(file, 40, bytes(4)), 4, bytes(4)), whole),
        (head + odd + b"\0" + data + odd + b"\0", whole),
        (head + odd + data, whole),
        (file[:12] + data + head[12:], whole),
        (ID3 + file, whole),
        (head + b"data\0\0\0\0" + odd + b"\0", whole[:0]),
    ]
    assert_all_equal(decode([file for file, _ in cases]), [wave for _, wave in cases])
    assert_array_equal(read(cases[0][0]), cases[0][1])


def test_flac_equals_soundfile(decode):
    noise = np.random.default_rng(0).uniform(-1, 1, (5000, 2))
    alike = sound(9000) * [1, 0.9] + sound(9000, 2, seed=1) / 50
    waves = [sound(1), sound(33), sound(4096), sound(70_001), sound(9000, 3), sound(5000, 8)]
    files = [
        encode(wave, "FLAC", subtype, rate, compression_level=level)
        for wave in [*waves, noise, alike, np.round(alike * 16) / 16]
        for subtype, rate, level in [
            ("PCM_S8", 8000, 0.5),
            ("PCM_16", 11025, 0),
            ("PCM_16", 16000, 0.65),
            ("PCM_16", 44100, 1),
            ("PCM_24", 50000, 1),
        ]
    ]
    assert_all_equal(decode(files), map(read, files))


def test_flac_may_have_tags_no_length_or_an_ogg_around_it(decode):
    file = encode(sound(9000))
    unknown = with_flac_length(file, 0)
    in_ogg = repaged([(b"\x7fFLAC\1\0\0\1" + file[:42], 0), (file[42:], 9000)], 10)
    files = [ID3 + ID3 + file, file + ID3V1, unknown, ID3 + unknown + ID3V1, in_ogg]
    assert_all_equal(decode(files), [read(file)] * len(files))


def test_mp3_and_vorbis_have_soundfiles_length_and_nearly_its_values(decode):
    shapes = [(1, 1, 8000), (700, 2, 11025), (20_000, 1, 16000), (9001, 2, 24000)]
    shapes += [(30_000, 2, 44100), (9000, 1, 48000)]
    files = [
        encode(sound(len, channels), format, rate=rate)
        for format in ["MP3", "OGG"]
        for len, channels, rate in shapes
    ]
    files += [encode(sound(3000, channels), "OGG") for channels in range(3, 9)]
    files.append(encode(sound(9000), "MP3", bitrate_mode="CONSTANT", compression_level=0.5))
    files.append(ID3 + files[2] + ID3V1)
    assert_all_equal(decode(files), map(read, files), LOSSY)


def test_vorbis_that_the_decoder_would_garble_is_refused(decode):
    kinds = [(n, rate, level) for n in [2, 3, 6] for rate in [16000, 48000] for level in range(11)]
    files = [
        encode(sound(3000, channels), "OGG", rate=rate, compression_level=level / 10)
        for channels, rate, level in kinds
    ]
    refused = []
    for (channels, _, level), file, found in zip(kinds, files, decode(files), strict=True):
        if isinstance(found, str):
            assert f"its {channels} Vorbis channels are coded is not supported" in found
            refused.append((channels, level))
        else:
            assert_all_equal([found], [read(file)], LOSSY)
    assert {channels for channels, _ in refused} == {3, 6}
    assert min(level for _, level in refused) >= 5


def test_mp3_without_its_encoders_note_keeps_every_frame(decode):
    file = encode(sound(9000), "MP3", rate=32000, bitrate_mode="CONSTANT", compression_level=0.5)
    frames = file[file.index(file[:3], 4) :]
    whole, cut, padded, joined = decode([frames, frames[:-9], bytes(99) + frames, file + file])
    assert_all_equal([whole, cut, padded], [read(frames), whole[:-1152], whole], LOSSY)
    assert len(joined) > 18_000


def test_vorbis_may_start_late_or_hide_its_first_samples(decode):
    file = encode(sound(60_000), "OGG")
    pages = ogg_pages(file)

    def moved(by):
        granules = (struct.unpack_from("<q", page, 6)[0] + by for page in pages[2:])
        later = (
            patched(p, 6, struct.pack("<q", g)) for p, g in zip(pages[2:], granules, strict=True)
        )
        return b"".join([*pages[:2], *map(sealed, later)])

    assert_all_equal(decode([moved(5000), moved(-100)]), [read(file), read(file)[100:]], LOSSY)


def test_mono_is_the_mean_of_the_channels(decode):
    formats = [("WAV", 1), ("WAV", 3), ("FLAC", 2), ("FLAC", 5), ("MP3", 2), ("OGG", 3)]
    files = [encode(sound(9000, channels), format) for format, channels in formats]
    assert_all_equal(decode(files, mono=None), [wave.mean(axis=1) for wave in decode(files)])


@pytest.mark.parametrize("rate", [None, 22050])
@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_span_is_the_slice_of_the_whole(loader, decode, tmp_path, format, rate):
    file = encode(sound(80_000, 2), format)
    [whole] = decode([file], sample_rate=rate)
    spans = [(0, 0.02), (0, 9), (1, 0), (4.99, 1), (2.048, 0.256), (3, np.inf)]
    spans += list(np.random.default_rng(0).uniform(0, [5, 0.3], (20, 2)))
    samples = [{"bin": file, "at.npy": np.float64(a), "for.npy": np.float32(b)} for a, b in spans]
    op = {"op": "decode_audio", "field": "bin", "mono": False, "sample_rate": rate}
    ops = [{**op, "offset": "at.npy", "duration": "for.npy"}, {"op": "keep", "fields": ["bin"]}]
    spec = {"source": shard(tmp_path / "a.tar", samples), "ops": ops, "batch": {"size": 1}}
    per_second = rate or 16000
    counts = [[int(min(x, 9) * per_second + 0.5) for x in span] for span in spans]
    assert_all_equal(outcomes(loader(spec), "bin"), [whole[a : a + b] for a, b in counts])
    given = decode([file], sample_rate=rate, offset=1, duration=0.5)
    assert_all_equal(given, [whole[per_second : per_second * 3 // 2]])


def test_a_span_is_read_without_what_lies_before_it(decode):
    files = [encode(sound(160_000), format) for format in ["FLAC", "OGG"]]
    damaged = [patched(file, len(file) // 3, b"damage") for file in files]
    assert_all_equal(decode(damaged, offset=9), [wave[144_000:] for wave in decode(files)])
    assert_refused(decode, [(file, "damaged") for file in damaged])


def test_a_bad_span_is_refused(loader, decode, tmp_path):
    file = encode(sound(8000))
    assert_refused(decode, [(file, "offset is 0.5 s, but the audio ends at 0.5 s")], offset=0.5)
    samples = [{"bin": file, "npy": np.float32(x), "cls": 0, "txt": "a"} for x in [-1, np.nan]]

    def spec(**keys):
        ops = [{"op": "decode_audio", "field": "bin", **keys}]
        return {"source": source, "ops": ops, "batch": {"size": 1}}

    source = shard(tmp_path / "a.tar", samples)
    negative, nan = outcomes(loader(spec(offset="cls", duration="npy")), "bin")
    assert 'field "npy" holds -1' in negative
    assert 'field "npy" holds NaN' in nan
    for offset, words in [(-1, "seconds from 0 up"), ("txt", "not a number"), ("clss", "cls")]:
        with pytest.raises(ringfeed.SpecError, match=rf"ops\[0\].offset.*{words}"):
            loader(spec(offset=offset))


@pytest.mark.parametrize("to", [16000, 44100])
def test_resampling_keeps_the_band_and_agrees_with_soxr(decode, to):
    def tones(hertz, rate):
        time = np.arange(rate // 5 * 2)[:, None] / rate
        swell = np.sin(np.pi * np.minimum(time / 0.39, 1)) ** 2
        return (np.sin(2 * np.pi * np.array(hertz) * time + 1) * swell).astype(np.float32)

    rates = [8000, 11025, 16001, 22050, 44099, 48000, 96000]
    bands = [[share * min(rate, to) / 2 for share in [0.01, 0.3, 0.9]] for rate in rates]
    waves = [tones(band, rate) for band, rate in zip(bands, rates, strict=True)]
    files = [encode(wave, "WAV", "FLOAT", rate) for wave, rate in zip(waves, rates, strict=True)]
    above = encode(tones([0.501 * to, 0.7 * to], 96000), "WAV", "FLOAT", 96000)
    *found, removed = decode([*files, above], sample_rate=to)
    assert np.abs(removed).max() < 1e-4
    assert_all_equal(found, map(soxr.resample, waves, rates, [to] * len(rates)), 2e-3)
    exact = [tones(band, to)[: len(wave)] for band, wave in zip(bands, found, strict=True)]
    assert_all_equal(found, exact, 1e-4)


def test_resampled_lengths_are_soxrs(decode):
    cases = [(len, rate) for len in [0, 1, 2, 3, 5, 441, 1000] for rate in [8000, 32000, 44100]]
    found = decode([encode(sound(len), "WAV", rate=rate) for len, rate in cases], sample_rate=16000)
    expected = [soxr.resample(sound(len), rate, 16000).shape for len, rate in cases]
    assert [wave.shape for wave in found] == expected


def test_a_result_does_not_depend_on_the_files_before(decode):
    files = [
        encode(sound(5000 + 999 * n, 1 + n % 2, n), format, rate=rate)
        for n, format in enumerate(["FLAC", "MP3", "OGG", "WAV"] * 2)
        for rate in [8000, 44100]
    ]
    cut = [file[:-20] for file in files]
    mixed = decode(
        [file for pair in zip(cut, files, strict=True) for file in pair], sample_rate=16000
    )
    assert_all_equal(mixed[1::2], decode(files[::-1], sample_rate=16000)[::-1])


@pytest.mark.parametrize("format", ["FLAC", "OGG"])
def test_damage_is_an_error_or_changes_no_sample(decode, format):
    file = encode(sound(20_000), format)
    random = np.random.default_rng(0)
    cuts = [file[:at] for at in [*random.integers(4, len(file), 30), len(file) - 1]]
    assert_refused(decode, [(cut, "truncated") for cut in cuts], duration=0.01)
    places = [*range(60), *random.integers(len(file), size=100)]
    changed = [patched(file, at, bytes([file[at] ^ 1 << at % 8])) for at in places]
    whole, *found = decode([file, *changed])
    kept = [wave for wave in found if not isinstance(wave, str)]
    assert len(kept) < 60
    assert_all_equal(kept, [whole] * len(kept))


def test_a_gap_or_a_second_stream_is_an_error(decode):
    flac, ogg, mp3 = (encode(sound(60_000), format) for format in ["FLAC", "OGG", "MP3"])
    pages = ogg_pages(ogg)
    cases = [
        (flac + flac, "more than the 60000 samples"),
        (with_flac_length(flac, 8192), "more than the 8192 samples"),
        (with_flac_length(flac, 60_001), "truncated"),
        (with_flac_length(flac, 0)[:-1], "truncated"),
        (b"".join(pages[:-1]), "truncated"),
        (b"".join(pages[:3] + pages[4:]), "damaged after page 2"),
        (ogg + ogg, "chain"),
        (mp3[:-1], "truncated"),
        (mp3[:2000] + mp3[2011:], "damaged"),
        (mp3[:400] + mp3[411:], "damaged"),
        (mp3 + encode(sound(9000), "MP3", rate=8000), "changes its rate"),
    ]
    assert_refused(decode, cases)


def test_nonsense_behind_sound_headers_never_takes_a_worker_down(daemon, decode):
    random, pids = np.random.default_rng(0), daemon.worker_pids(2)

    def shaken(data, start, end):
        for at in random.integers(start, end, 3):
            data = patched(data, at, random.bytes(1))
        return data

    wav, mp3, ogg = (encode(sound(2000, 2), format) for format in ["WAVEX", "MP3", "OGG"])
    first, setup, last = ogg_pages(ogg)
    files = [shaken(wav, 12, 80) for _ in range(60)] + [shaken(mp3, 0, len(mp3)) for _ in range(60)]
    files += [first + sealed(shaken(setup, 100, len(setup))) + last for _ in range(20)]
    files += [first + setup + sealed(shaken(last, 6, len(last))) for _ in range(40)]
    errors = [error for error in decode(files) if isinstance(error, str)]
    assert len(errors) > 20
    assert all(error.count("cannot decode") == 1 for error in errors)
    assert daemon.worker_pids(2) == pids


def test_other_codecs_are_named(decode):
    wave = sound(2000)
    cases = [
        (encode(wave, "OGG", "OPUS"), "it is Opus, which is not supported"),
        (encode(wave, "WAV", "IMA_ADPCM"), "IMA ADPCM"),
        (encode(wave, "WAV", "GSM610"), "GSM"),
        (encode(wave, "AIFF"), "AIFF"),
        (encode(wave, "NIST"), "SPHERE"),
        (b"\0\0\0\x20ftypM4A " + bytes(99), "MP4"),
        (b"\xff\xf1\x50\x80" + bytes(99), "AAC"),
        (b"\xff\xfd\x90\0" + bytes(999), "MP2"),
        (b"", "empty"),
        (b"<html>", "not a WAV, FLAC, MP3 or Ogg file"),
        (encode(wave, "WAV")[:30], "no data chunk"),
    ]
    assert_refused(decode, cases)


def test_absurd_claims_are_refused_by_their_limits(decode):
    wav, flac, silence = encode(sound(99), "WAV"), encode(sound(99)), encode(np.zeros(200_000))
    cases = [
        (with_flac_length(flac, 2**36 - 1), "the limit is 100000000"),
        (patched(wav, 24, struct.pack("<I", 1)), "1 Hz; the limits are 1000 and 768000"),
        (patched(wav, 24, b"\xff" * 4), "4294967295 Hz"),
        (patched(wav, 22, bytes(2)), "0 channels; the limits are 1 and 256"),
        (patched(wav, 22, b"\xff\xff"), "65535 channels"),
        (patched(wav, 24, struct.pack("<I", 767_999)), "choose another sample_rate"),
        (encode(np.float32([0, np.nan]), "WAV", "FLOAT", 8000), "NaN"),
    ]
    assert_refused(decode, cases, sample_rate=16000)
    small = [silence, with_flac_length(silence, 0), encode(sound(60_000, 2), "WAV")]
    cases = [(file, "raise max_samples") for file in small]
    assert_refused(decode, cases, max_samples=100_000, mono=True)
    assert_refused(decode, cases, max_samples=300_000, sample_rate=48000)
    assert [len(wave) for wave in decode(small, max_samples=100_000, duration=1)] == [16000] * 3


def test_an_audio_folder_is_batched_by_samples_and_may_skip_a_bad_file(loader, tmp_path):
    names = ["cat/a.wav", "cat/deep/b.FLAC", "dog/c.mp3", "dog/d.oga", "dog/e.ogg"]
    formats = ["WAV", "FLAC", "MP3", "OGG", "OGG"]
    files = [encode(sound(1000 * n + 500), format) for n, format in enumerate(formats)]
    for name, file in zip(
        [*names, "cat/._a.wav", "dog/notes.txt"], [*files, b"", b""], strict=True
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(file)
    spec = {
        "source": {"kind": "audio_folder", "path": str(tmp_path)},
        "ops": [{"op": "decode_audio"}],
        "batch": {"key": "audio", "max_elements": 6000},
    }

    def epoch(loader):
        found = {}
        for batch in loader:
            for row, (index, length) in enumerate(
                zip(batch.indices, batch.lengths("audio"), strict=True)
            ):
                assert_allclose(batch["audio"][row, :length], read(files[index])[:, 0], atol=LOSSY)
                assert not batch["audio"][row, length:].any()
                found[index] = (length, batch["label"][row])
        return found

    measured, expected = loader(spec), {n: (1000 * n + 500, n > 1) for n in range(5)}
    assert measured.classes == ["cat", "dog"]
    assert 1 < len(measured) < 5
    assert epoch(measured) == expected
    (tmp_path / names[1]).write_bytes(files[1][:-1])
    del expected[1]
    assert epoch(loader({**spec, "on_error": "skip"})) == expected
