//! The decoder as a whole: entry points change no pixel, and drafts can be cropped too.

use jpeg_encoder::{ColorType, Encoder, SamplingFactor};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

/// It holds one file's entries, or with `None` no file's.
#[derive(Default)]
struct Kept(Option<Vec<u64>>);

impl EntryStore for Kept {
    fn recall(&mut self, _: &[u8], entries: &mut [u64]) -> bool {
        self.0.iter().flatten().zip(entries).for_each(|(kept, entry)| *entry = *kept);
        self.0.is_some()
    }

    fn keep(&mut self, entries: &[u64]) {
        self.0 = Some(entries.into());
    }
}

const OPTIONS: DecodeOptions = DecodeOptions { channels: 3, exif: false, max_pixels: 1 << 20 };

fn jpeg(size: [u16; 2], colour: ColorType, sampling: SamplingFactor, restart: u16) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = Encoder::new(&mut file, 97);
    encoder.set_sampling_factor(sampling);
    encoder.set_restart_interval(restart);
    let level =
        |at: u64| (at / 9 + ringfeed_plan::key(ringfeed_plan::Purpose::Op, &[at]) % 99) as u8;
    let pixels = Vec::from_iter((0..4 * u64::from(size[0]) * u64::from(size[1])).map(level));
    encoder.encode(&pixels, size[1], size[0], colour).unwrap();
    file
}

fn any_jpeg() -> impl Strategy<Value = Vec<u8>> {
    use SamplingFactor::*;
    let colour = select(&[ColorType::Luma, ColorType::Rgb, ColorType::Rgb, ColorType::Cmyk][..]);
    let sampling = select(&[F_1_1, F_2_1, F_1_2, F_2_2, F_4_1, F_4_2, F_1_4, F_2_4][..]);
    let size = prop::array::uniform2(90..170u16);
    (size, colour, sampling, select(&[0, 0, 1, 7, 40][..]))
        .prop_map(|(size, colour, sampling, restart)| jpeg(size, colour, sampling, restart))
}

fn pixels(image: &mut dyn Strips, rect: Rect) -> Vec<u8> {
    let mut bytes = Vec::new();
    image.read(rect, &mut |_, strip| {
        (0..strip.size.height).for_each(|y| bytes.extend_from_slice(strip.row(y)));
    });
    bytes
}

fn within(size: Size, [top, left, height, width]: [Index; 4]) -> Rect {
    let (top, left) = (top.index(size.height), left.index(size.width));
    let (height, width) = (height.index(size.height - top), width.index(size.width - left));
    Rect { top, left, height: height + 1, width: width + 1 }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn a_crop_is_that_part_of_the_whole_with_any_entry_points(
        mut file in any_jpeg(),
        damage in prop::collection::vec(any::<(Index, u8)>(), 0..3),
        by in select(&[None, None, Some(2), Some(4), Some(8)][..]),
        crops in prop::collection::vec(any::<[Index; 4]>(), 40),
    ) {
        for (at, byte) in damage {
            *at.get_mut(&mut file) = byte;
        }
        let mut decoder = Decoder::default();
        let whole = decoder.open(&file, OPTIONS, &mut Kept(None), |image| {
            by.and_then(|by| image.reduce(by));
            let size = image.size();
            (size, pixels(image, size.at(0, 0)))
        });
        let (Ok((size, whole)), mut kept) = (whole, Kept(Some(Vec::new()))) else { return Ok(()) };
        for rect in crops.into_iter().map(|crop| within(size, crop)) {
            let part = decoder.open(&file, OPTIONS, &mut kept, |image| {
                by.and_then(|by| image.reduce(by));
                pixels(image, rect)
            });
            prop_assert!(part == Ok(pixels(&mut View::packed(&whole, size, 3), rect)), "{:?}", rect);
        }
    }

    #[test]
    fn no_entry_can_cause_a_panic(
        words in prop::collection::vec((any::<u64>(), 0..40u32), 100),
        crop: [Index; 4],
    ) {
        static FILE: std::sync::LazyLock<Vec<u8>> =
            std::sync::LazyLock::new(|| jpeg([99, 99], ColorType::Rgb, SamplingFactor::F_1_1, 20));
        let mut kept = Kept(Some(words.into_iter().map(|(word, shift)| word >> shift).collect()));
        let read = |image: &mut dyn Strips| {
            let rect = within(image.size(), crop);
            pixels(image, rect)
        };
        prop_assert!(Decoder::default().open(&FILE, OPTIONS, &mut kept, read).is_ok());
    }
}

#[test]
fn with_entry_points_the_blocks_above_a_crop_are_not_read() {
    let (file, mut kept) = (jpeg([160, 160], ColorType::Rgb, SamplingFactor::F_2_2, 0), Kept(None));
    let mut damaged = file.clone();
    let early = damaged[file.len() / 4..][..50].iter_mut();
    early.filter(|byte| (1..0xfe).contains(*byte)).for_each(|byte| *byte = 1);
    let corner = |file: &[u8], kept: &mut Kept| {
        let rect = Size { height: 20, width: 20 }.at(130, 130);
        Decoder::default().open(file, OPTIONS, kept, |image| pixels(image, rect)).unwrap()
    };
    assert!(corner(&damaged, &mut kept) != corner(&file, &mut kept));
    kept.0 = Some(Vec::new());
    assert!(corner(&file, &mut kept) == corner(&damaged, &mut kept));
}

#[test]
#[cfg(feature = "pnm")]
fn a_panic_is_an_error_and_the_decoder_goes_on() {
    let (mut decoder, file, kept) = (Decoder::default(), b"P5 2 1 255 ab", &mut Kept(None));
    let outcome: Result<(), _> = decoder.open(file, OPTIONS, kept, |_| panic!("a bug"));
    assert!(outcome.unwrap_err().contains("panicked"));
    assert_eq!(decoder.open(file, OPTIONS, kept, |image| image.size().width), Ok(2));
}
