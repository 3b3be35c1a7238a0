//! Any bytes as a JPEG. Nothing panics, and crops are parts of the whole with any entry points.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/data/src/buffer.rs"]
mod buffer;
#[allow(dead_code, unused_imports)]
#[path = "../../crates/data/src/image/mod.rs"]
mod image;
#[path = "../../crates/data/src/simd.rs"]
mod simd;

use image::{DecodeOptions, Decoder, EntryStore, Rect, Strips, View};

struct Kept(Vec<u64>);

impl EntryStore for Kept {
    fn recall(&mut self, _: &[u8], entries: &mut [u64]) -> bool {
        entries.iter_mut().zip(&self.0).for_each(|(entry, kept)| *entry = *kept);
        true
    }

    fn keep(&mut self, entries: &[u64]) {
        self.0 = entries.into();
    }
}

fn pixels(image: &mut dyn Strips, rect: Rect) -> Vec<u8> {
    let mut bytes = Vec::new();
    image.read(rect, &mut |_, strip| {
        (0..strip.size.height).for_each(|y| bytes.extend_from_slice(strip.row(y)));
    });
    bytes
}

// libFuzzer's hook aborts at a panic, before the decoder can turn it into an error.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((file, choices)) = bytes.split_last_chunk::<13>() else { return };
    let by = [None, Some(2), Some(4), Some(8)][usize::from(choices[12] % 4)];
    let reduce = |image: &mut dyn Strips| _ = by.and_then(|by| image.reduce(by));
    let options = DecodeOptions { channels: 3, exif: choices[12] > 127, max_pixels: 40_000 };
    let (mut decoder, mut kept) = (Decoder::default(), Kept(Vec::new()));
    let whole = |image: &mut dyn Strips| {
        reduce(image);
        let size = image.size();
        (size, pixels(image, size.at(0, 0)))
    };
    let Ok((size, whole)) = decoder.open(file, options, &mut kept, whole) else { return };
    let rects = choices.as_chunks::<4>().0.iter().map(|crop| {
        let [top, left, height, width] = crop.map(usize::from);
        let (top, left) = (top * size.height / 256, left * size.width / 256);
        let (height, width) =
            (height * (size.height - top) / 256, width * (size.width - left) / 256);
        Rect { top, left, height: height + 1, width: width + 1 }
    });
    let mut part = |kept: &mut Kept, rect| {
        decoder.open(file, options, kept, |image| {
            reduce(image);
            pixels(image, rect)
        })
    };
    for rect in rects.clone() {
        assert!(part(&mut kept, rect) == Ok(pixels(&mut View::packed(&whole, size, 3), rect)));
    }
    // Entries that are wrong give wrong pixels, and nothing worse.
    let noise = file.as_chunks().0.iter().rev().map(|word| u64::from_le_bytes(*word) >> 16);
    kept.0 = noise.collect();
    for rect in rects {
        assert!(part(&mut kept, rect).is_ok());
    }
});
