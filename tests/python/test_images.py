"""decode_image against Pillow, on files that Pillow writes."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import ringfeed
from pictures import encode, patched, picture, pillow, segments

# Heights and widths on both sides of a block, of an MCU and of a vector.
SIZES = [(1, 1), (2, 3), (9, 4), (8, 5), (16, 16), (17, 33), (47, 130), (120, 161)]


@pytest.fixture
def decode(loader, tmp_path_factory):
    """Decodes files with ringfeed. All are named .JPEG, whatever they hold."""

    def decode(files, *ops, **keys):
        root = tmp_path_factory.mktemp("images")
        (root / "class").mkdir()
        for n, file in enumerate(files):
            (root / "class" / f"{n:04}.JPEG").write_bytes(file)
        spec = {
            "source": {"kind": "image_folder", "path": str(root)},
            "ops": [{"op": "decode_image", **keys}, *ops],
            "batch": {"size": 1},
        }
        return [np.array(batch["image"][0]) for batch in loader(spec)]

    return decode


def assert_like_pillow(decode, files, tolerance=0):
    for mode in ["RGB", "L"]:
        for n, (got, file) in enumerate(zip(decode(files, mode=mode), files, strict=True)):
            expected = pillow(file, mode)
            assert (got.shape, got.dtype) == (expected.shape, np.uint8)
            assert np.abs(got.astype(int) - expected).max() <= tolerance, f"file {n} as {mode}"


@pytest.mark.parametrize(
    "coding",
    [
        {},
        {"optimize": True},
        {"progressive": True},
        {"restart_marker_blocks": 3},
        {"restart_marker_rows": 1, "progressive": True},
    ],
    ids=str,
)
def test_jpegs_equal_pillow(decode, coding):
    kinds = [("L", 0), ("L", 2), ("RGB", 0), ("RGB", 1), ("RGB", 2), ("CMYK", 0), ("CMYK", 2)]
    files = [
        encode(picture(*size, mode), "JPEG", quality=quality, subsampling=subsampling, **coding)
        for size in SIZES
        for mode, subsampling in kinds
        for quality in [20, 96]
    ]
    assert_like_pillow(decode, files)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("restart_marker_blocks", [0, 5])
def test_a_crop_of_a_jpeg_equals_that_part_of_pillows(decode, progressive, restart_marker_blocks):
    coding = {"progressive": progressive, "restart_marker_blocks": restart_marker_blocks}
    files = [
        encode(picture(100 + 2 * n, 90 + 4 * n), "JPEG", quality=95, subsampling=n % 3, **coding)
        for n in range(18)
    ]
    crops = decode(files, {"op": "center_crop", "size": [20, 30]})
    for n, (got, file) in enumerate(zip(crops, files, strict=True)):
        np.testing.assert_array_equal(got, pillow(file)[40 + n :, 30 + 2 * n :][:20, :30])


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("by", [2, 4, 8])
def test_a_draft_is_nearly_pillows(decode, by, progressive):
    kinds = [("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2), ("CMYK", 0)]
    files = [
        encode(picture(88, 136, mode), "JPEG", subsampling=subsampling, progressive=progressive)
        for mode, subsampling in kinds
    ]
    drafts = decode(files, {"op": "resize", "size": 88 // by}, draft=True)
    for n, (got, file) in enumerate(zip(drafts, files, strict=True)):
        image = Image.open(io.BytesIO(file))
        image.draft(None, (136 // by, 88 // by))
        assert np.abs(got.astype(int) - np.asarray(image.convert("RGB"))).max() <= 3, n


@pytest.mark.parametrize("op", ["resize", "random_resized_crop"])
def test_a_draft_shows_the_same_part_of_the_picture(decode, op):
    """The waves are so steep that half a pixel of the result would show, at any orientation."""
    y, x = np.mgrid[:331, :397]
    waves = np.stack([np.sin(y / 25), np.sin(x / 25), np.sin((x + y) / 35)], -1)
    image, files = Image.fromarray((128 + 100 * waves).astype(np.uint8)), []
    for orientation in [*range(1, 9)] * 4:
        (exif := Image.Exif())[0x112] = orientation
        files.append(encode(image, "JPEG", quality=98, subsampling=0, exif=exif))
    drafts, wholes = (
        decode(files, {"op": op, "size": 32}, exif=True, draft=it) for it in (True, False)
    )
    errors = [
        np.abs(draft.astype(int) - whole) for draft, whole in zip(drafts, wholes, strict=True)
    ]
    assert all(0 < error.mean() < 1.5 for error in errors)


def test_a_draft_leaves_other_formats_and_small_jpegs_as_they_are(decode):
    files, resize = (
        [encode(picture(200, 200), "PNG"), encode(picture(), "JPEG")],
        {"op": "resize", "size": [24, 24]},
    )
    np.testing.assert_array_equal(decode(files, resize, draft=True), decode(files, resize))
    with pytest.raises(ringfeed.SpecError, match="draft: the next op must be resize or"):
        decode(files, {"op": "random_hflip"}, resize, draft=True)


def test_unusual_jpegs_equal_pillow(decode):
    plain = encode(picture(), "JPEG")
    tables = list(segments(plain, 0xC4))
    thumbnail = b"Exif\0\0" + encode(picture(8, 8), "JPEG")
    # Pillow writes neither YCCK nor these samplings. A file that is relabelled shows another
    # picture, but it is as sound, so long as its blocks per MCU and its MCUs stay the same.
    ycck = patched(encode(picture(mode="CMYK"), "JPEG"), 0xEE, 11, b"\2")
    wide, square = (encode(picture(64, 64), "JPEG", subsampling=n) for n in [1, 2])
    files = [
        ycck,
        patched(wide, 0xC0, 7, b"\x12"),
        patched(square, 0xC0, 7, b"\x41"),
        patched(square, 0xC0, 7, b"\x14"),
        encode(picture(), "JPEG", keep_rgb=True),
        encode(picture(), "JPEG", qtables=[[300] * 64]),
        encode(picture(), "MPO", save_all=True, append_images=[picture(9, 9)]),
        plain[: tables[0][0]] + plain[tables[-1][1] :],  # A frame of motion JPEG.
        plain + b"\0\xff\xd8 trailing bytes \xff",
        plain[: tables[0][0]] + b"stray\xff\xff" + plain[tables[0][0] :],
        plain[:2] + b"\xff\xe1" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + plain[2:],
    ]
    assert_like_pillow(decode, files)


def test_a_jpeg_that_is_ended_early_is_grey_below_as_in_pillow(decode):
    file = encode(picture(120, 161), "JPEG")
    file = file[: len(file) // 2] + b"\xff\xd9"
    (got,) = decode([file])
    np.testing.assert_array_equal(got[:32], pillow(file)[:32])
    np.testing.assert_array_equal(got[-16:], pillow(file)[-16:])


@pytest.mark.parametrize(
    ("format", "modes", "options"),
    [
        ("PNG", ["1", "L", "LA", "P", "RGB", "RGBA"], {}),
        ("PNG", ["L", "P"], {"transparency": 3}),
        ("PNG", ["P"], {"bits": 4}),
        ("PNG", ["RGB"], {"save_all": True, "append_images": [picture().rotate(90)]}),
        ("WEBP", ["RGB", "RGBA"], {"lossless": True}),
        ("WEBP", ["RGB", "RGBA"], {"quality": 80}),
        ("WEBP", ["RGB"], {"save_all": True, "append_images": [picture().rotate(90)]}),
        ("BMP", ["1", "L", "P", "RGB", "RGBA"], {}),
        ("GIF", ["L", "P"], {"interlace": True}),
        ("GIF", ["P"], {"transparency": 0}),
        ("GIF", ["P"], {"save_all": True, "append_images": [picture().rotate(90)]}),
        ("PPM", ["1", "L", "RGB"], {}),
        ("TIFF", ["1", "L", "RGB", "RGBA"], {"compression": "tiff_lzw"}),
    ],
)
def test_other_formats_equal_pillow(decode, format, modes, options):
    assert_like_pillow(decode, [encode(picture(mode=mode), format, **options) for mode in modes])


def test_a_cmyk_tiff_is_within_one_of_pillow(decode):
    assert_like_pillow(decode, [encode(picture(mode="CMYK"), "TIFF")], tolerance=1)


def png(width, height, depth, colour, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def test_16_bit_pngs_keep_their_high_bytes(decode):
    values = np.random.default_rng(0).integers(65536, size=(5, 7, 3)).astype(">u2")
    assert_like_pillow(decode, [png(7, 5, 16, 2, values)])
    # Pillow clips 16-bit grey to 255 instead, which leaves a white picture.
    (grey,) = decode([png(7, 5, 16, 0, values[..., 0])], mode="L")
    np.testing.assert_array_equal(grey, values[..., :1] >> 8)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_applied_only_when_asked(decode, format):
    files = []
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files.append(encode(picture(), format, exif=exif))
    assert_like_pillow(decode, files)
    upright = [np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(file)))) for file in files]
    for got, expected in zip(decode(files, exif=True), upright, strict=True):
        np.testing.assert_array_equal(got, expected)
    # 47 - 20 and 70 - 21 are odd, so the middle is another one when seen from the other side.
    crops = decode(files, {"op": "center_crop", "size": [20, 21]}, exif=True)
    for got, expected in zip(crops, upright, strict=True):
        top, left = round((expected.shape[0] - 20) / 2), round((expected.shape[1] - 21) / 2)
        np.testing.assert_array_equal(got, expected[top : top + 20, left : left + 21])


@pytest.mark.parametrize(
    ("format", "options"),
    [(format, {}) for format in ["JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF"]]
    + [("JPEG", {"progressive": True}), ("WEBP", {"lossless": True})],
)
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.97])
def test_a_truncated_file_is_an_error_whatever_the_crop(decode, format, options, share):
    file = encode(picture(120, 161), format, **options)
    with pytest.raises(ringfeed.SampleError, match=r"cannot decode .*class/0000\.JPEG: "):
        decode([file[: int(len(file) * share)]], {"op": "center_crop", "size": 1})


def test_a_thumbnail_does_not_hide_truncation(decode):
    file = encode(picture(), "JPEG", exif=b"Exif\0\0" + encode(picture(8, 8), "JPEG"))
    with pytest.raises(ringfeed.SampleError, match="the file ends inside the image data"):
        decode([file[:-50]])


@pytest.mark.parametrize(
    "file",
    [
        patched(encode(picture(), "JPEG"), 0xC0, 1, struct.pack(">HH", 60_000, 60_000)),
        png(60_000, 60_000, 8, 2, []),
        b"GIF89a" + struct.pack("<HH", 60_000, 60_000) + encode(picture(), "GIF")[10:],
        encode(picture(), "BMP").replace(
            struct.pack("<II", 70, 47), struct.pack("<II", *[60_000] * 2)
        ),
    ],
    ids=["JPEG", "PNG", "GIF", "BMP"],
)
def test_a_giant_image_is_refused_by_its_header(decode, file):
    with pytest.raises(ringfeed.SampleError, match=r"0000\.JPEG.* 178956970.* max_pixels"):
        decode([file])


def test_max_pixels_sets_the_limit(decode):
    file = encode(picture(10, 10), "JPEG")
    assert decode([file], max_pixels=100)[0].shape == (10, 10, 3)
    with pytest.raises(ringfeed.SampleError, match="10 x 10 pixels, over the limit of 99"):
        decode([file], max_pixels=99)
