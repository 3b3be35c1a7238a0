//! A JPEG decoder that does only the work that a crop needs.
//!
//! It stops below the crop, passes over the blocks beside and above it without keeping them, and
//! hands on each row of MCUs while that is still in the cache. Blocks that it has passed
//! once it need not read again: see [`entries`]. The format is ITU-T T.81. The
//! arithmetic is that of libjpeg's defaults, so the pixels are those that Pillow gives.
//!
//! Every check is made by [`JpegDecoder::open`], on the whole file. As in libjpeg, damage within
//! the entropy-coded data is no error: it could be found only by decoding all of it.

mod bits;
mod colour;
mod entries;
mod frame;
mod huffman;
mod idct;
mod markers;
mod pairs;
mod planes;
mod progressive;
mod reduced;
mod scan;
mod sequential;
mod skips;

pub use entries::EntryStore;
use entries::{Entries, Extent};
use huffman::Tables;
use markers::Parsed;
use planes::Planes;
use scan::{Blocks, Data};

use super::{DecodeOptions, Rect, Size, Strips, View};
use crate::buffer::Buffer;
use crate::simd::Simd;

/// The coefficients of 8 x 8 samples, row by row.
type Block = [i16; 64];

/// Where each coefficient of the coded order lies in a [`Block`]. Damaged data can run past the
/// last one; that lands on the last, as in libjpeg.
static ZIGZAG: [u8; 256] = {
    let mut order = [63; 256];
    let (mut next, mut step) = (0, 0);
    while step < 15 * 8 {
        // Odd diagonals run down, and even ones up.
        let (diagonal, along) = (step / 8, step % 8);
        let row = if diagonal % 2 == 1 { along } else { 7 - along };
        if row <= diagonal && diagonal - row < 8 {
            order[next] = (row * 8 + diagonal - row) as u8;
            next += 1;
        }
        step += 1;
    }
    order
};

pub fn is_jpeg(file: &[u8]) -> bool {
    file.starts_with(&[0xff, 0xd8, 0xff])
}

/// What is kept from one file to the next.
#[derive(Default)]
pub struct JpegDecoder {
    simd: Simd,
    data: Data,
    tables: Tables,
    blocks: Buffer,
    nonzero: Buffer,
    entries: Vec<u64>,
    planes: Planes,
}

/// A file that has passed every check.
pub struct Jpeg<'a> {
    decoder: &'a mut JpegDecoder,
    file: &'a [u8],
    parsed: Parsed<'a>,
    store: &'a mut dyn EntryStore,
}

impl JpegDecoder {
    pub fn open<'a>(
        &'a mut self,
        file: &'a [u8],
        options: DecodeOptions,
        store: &'a mut dyn EntryStore,
    ) -> Result<Jpeg<'a>, String> {
        let parsed = markers::parse(file, options, &mut self.data)?;
        Ok(Jpeg { decoder: self, file, parsed, store })
    }

    pub fn trim(&mut self) {
        self.data.trim();
        self.blocks.trim();
        self.nonzero.trim();
        self.planes.trim();
    }
}

impl<'a> Jpeg<'a> {
    /// The EXIF data, from its TIFF header on.
    pub fn exif(&self) -> Option<&'a [u8]> {
        self.parsed.exif
    }
}

impl Strips for Jpeg<'_> {
    fn size(&self) -> Size {
        self.parsed.frame.size
    }

    fn pixel(&self) -> usize {
        self.parsed.frame.components.len().min(3)
    }

    fn reduce(&mut self, by: usize) -> Option<Size> {
        self.parsed.frame.reduce(by);
        Some(Size { height: 0, width: 0 })
    }

    fn read(&mut self, rect: Rect, sink: &mut dyn FnMut(usize, View<'_>)) {
        let JpegDecoder { simd, data, tables, blocks, nonzero, entries, planes } =
            &mut *self.decoder;
        let Parsed { frame, scans, colours, .. } = &self.parsed;
        let (simd, window) = (*simd, frame.window(rect));
        let mut planes = planes.start(simd, frame, *colours, &window, rect);

        // One scan with everything in it can be shown as it is read.
        if let [scan] = &scans[..]
            && !frame.progressive
            && scan.components.len() == frame.components.len()
        {
            let mut blocks = Blocks::new(frame, &window, 1, blocks);
            tables.load(scan, true);
            let mut reader = sequential::Rows::new(frame, scan, data, tables, &window, &blocks);
            if window.rows.start > 0 || window.columns.len() < frame.mcus.width {
                let extent = Extent {
                    bytes: data.len(),
                    mcus: frame.mcus.pixels(),
                    components: frame.components.len(),
                    restart_interval: scan.restart_interval,
                };
                reader.entries = Entries::recall(self.file, extent, self.store, entries);
            }
            for row in window.rows.clone() {
                reader.read(simd, row, 0, &mut blocks);
                planes.show(row, &mut blocks, 0, sink);
            }
            return reader.entries.keep(self.store);
        }

        let mut blocks = Blocks::new(frame, &window, window.rows.len(), blocks);
        let mut history =
            frame.progressive.then(|| progressive::History::new(frame, &window, nonzero));
        for scan in scans {
            tables.load(scan, !frame.progressive);
            if let Some(history) = &mut history {
                progressive::read(simd, frame, scan, data, tables, &window, history, &mut blocks);
                continue;
            }
            let mut reader = sequential::Rows::new(frame, scan, data, tables, &window, &blocks);
            for (kept, row) in reader.wanted_rows().enumerate() {
                reader.read(simd, row, kept, &mut blocks);
            }
        }
        for (kept, row) in window.rows.clone().enumerate() {
            planes.show(row, &mut blocks, kept, sink);
        }
    }
}
