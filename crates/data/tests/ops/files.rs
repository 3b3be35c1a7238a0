//! Decoding: parts of an image equal the whole, and no file can do worse than fail.

use std::io::Cursor;

use image::{ImageFormat, RgbImage};
use jpeg_encoder::{ColorType, Encoder, SamplingFactor};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::json;

use crate::geometry::any_move;
use crate::memory::Memory;
use crate::{first, fused_and_unfused, load, noise, seeded};

/// Smooth on the left and noisy on the right, so that there are both short and full blocks.
fn picture(height: usize, width: usize, channels: usize) -> Vec<u8> {
    let pixel = |(at, noise): (usize, u8)| match (at / channels / width, at / channels % width) {
        (_, x) if x > width / 2 => noise,
        (y, x) => (y + x * (1 + at % channels)).min(255) as u8,
    };
    noise(height * width * channels, 1).into_iter().enumerate().map(pixel).collect()
}

fn any_jpeg() -> impl Strategy<Value = Vec<u8>> {
    use SamplingFactor::*;
    let colours = [(ColorType::Luma, 1), (ColorType::Rgb, 3), (ColorType::CmykAsYcck, 4)];
    let sampling = select(&[F_1_1, F_2_1, F_1_2, F_2_2, F_4_1, F_2_4][..]);
    let coding = (select(&[30, 90, 100][..]), 0..4u16, 0..4);
    ((1..100u16, 1..100u16), select(colours.to_vec()), sampling, coding).prop_map(
        |((height, width), (colour, channels), sampling, (quality, restart, kind))| {
            let mut file = Vec::new();
            let mut encoder = Encoder::new(&mut file, quality);
            encoder.set_sampling_factor(sampling);
            encoder.set_restart_interval(restart * 2);
            encoder.set_progressive(kind == 0);
            encoder.set_optimized_huffman_tables(kind == 1 && restart == 0);
            let pixels = picture(height.into(), width.into(), channels);
            encoder.encode(&pixels, width, height, colour).unwrap();
            file
        },
    )
}

const LOSSLESS: [ImageFormat; 5] =
    [ImageFormat::Png, ImageFormat::WebP, ImageFormat::Bmp, ImageFormat::Tiff, ImageFormat::Pnm];

fn encoded(format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    RgbImage::from_vec(20, 30, picture(30, 20, 3)).unwrap().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn any_other() -> impl Strategy<Value = Vec<u8>> {
    select([&LOSSLESS[..], &[ImageFormat::Gif]].concat()).prop_map(encoded)
}

fn decode(file: &[u8]) -> Result<Vec<u8>, String> {
    let image = first(&Memory::files([file.into()]), json!([{ "op": "decode_image" }]));
    image.map(|image| image.bytes).map_err(|error| error.to_string())
}

proptest! {
    #![proptest_config(seeded(400))]

    /// Sound or damaged, a file gives the same error or the same pixels, whichever part of it is
    /// read, and whatever was decoded before it.
    #[test]
    fn a_part_equals_the_whole(
        mut file in prop_oneof![4 => any_jpeg(), 1 => any_other()],
        before in any_jpeg(),
        damage in prop::collection::vec(any::<(Index, u8)>(), 0..4),
        mode in select(&["RGB", "L"][..]),
        mut ops in prop::collection::vec(any_move(), 1..3),
    ) {
        for (at, byte) in damage {
            *at.get_mut(&mut file) = byte;
        }
        ops.insert(0, json!({ "op": "decode_image", "mode": mode, "max_pixels": 100_000 }));
        let memory = Memory::files([before, file]);
        let [mut fused, mut unfused] = fused_and_unfused(&ops).map(|ops| memory.ops(ops).unwrap());
        let part = load(&mut *fused, &[0, 1]).map(|samples| samples[1][0].clone());
        prop_assert_eq!(part, load(&mut *unfused, &[1]).map(|samples| samples[0][0].clone()));
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_jpeg_cut_anywhere_is_truncated(file in any_jpeg(), cut: Index) {
        prop_assert!(decode(&file).is_ok());
        let error = decode(&file[..cut.index(file.len()).max(3)]).unwrap_err();
        prop_assert_eq!(error, "cannot decode sample 0: the file ends inside the image data");
    }
}

#[test]
fn lossless_formats_give_their_pixels_back() {
    for format in LOSSLESS {
        assert_eq!(decode(&encoded(format)), Ok(picture(30, 20, 3)), "{format:?}");
    }
}

#[test]
fn a_file_cut_in_half_is_an_error() {
    for format in [&LOSSLESS[..], &[ImageFormat::Gif]].concat() {
        let file = encoded(format);
        let error = decode(&file[..file.len() / 2]).unwrap_err();
        assert!(error.starts_with("cannot decode sample 0: "), "{format:?}: {error}");
    }
}

#[test]
fn what_is_no_image_is_described() {
    assert_eq!(decode(b"").unwrap_err(), "cannot decode sample 0: the file is empty");
    assert!(decode(b"<html>\n").unwrap_err().ends_with("it starts with \"<html>\\n\""));
    let error = decode(b"P6 60000 60000 255 abc").unwrap_err();
    assert!(
        error.contains("claims 60000 x 60000 pixels") && error.contains("max_pixels"),
        "{error}"
    );
}
