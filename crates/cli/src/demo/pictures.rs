//! The JPEGs that the demo makes when it is given none.

use std::fs;
use std::path::{Path, PathBuf};

use jpeg_encoder::{ColorType, Encoder};

use crate::support::{Result, interrupt};

pub const COUNT: usize = 250;
const CLASSES: [&str; 2] = ["checks", "rings"];
const WIDTH: usize = 500;
const HEIGHT: usize = 375;

/// Fills `folder` with a subfolder for each class, and returns it.
pub fn make(folder: &Path) -> Result<PathBuf> {
    let mut pixels = Vec::new();
    for number in 0..COUNT {
        interrupt::check()?;
        let class = number % CLASSES.len();
        pixels.clear();
        for at in 0..WIDTH * HEIGHT {
            let (x, y) = ((at % WIDTH).abs_diff(number * 2), (at / WIDTH).abs_diff(number));
            let pattern = if class == 0 { x ^ y } else { (x * x + y * y) / 128 };
            // Some grain, so that decoding costs about what a photograph does.
            let grain = (at + number).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60;
            pixels.extend([pattern, pattern + x / 2, y + number].map(|v| (v % 240 + grain) as u8));
        }
        let folder = folder.join(CLASSES[class]);
        fs::create_dir_all(&folder)?;
        let encoder = Encoder::new_file(folder.join(format!("{number:03}.jpg")), 89)?;
        encoder.encode(&pixels, WIDTH as u16, HEIGHT as u16, ColorType::Rgb)?;
    }
    Ok(folder.into())
}
