//! The contact sheet: for each field that holds images, a grid of its rows under their numbers.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use ringfeed::Batch;
use ringfeed::ndarray::{Array3, Axis, Ix3, s};
use ringfeed_array::FieldKind;
use ringfeed_protocol::form::{Output, Role};
use serde_json::Value;

use super::cells::{self, Cell};
use super::tones::Tones;
use crate::support::{Result, interrupt};

/// The rows that are drawn at the most.
const TILES: usize = 1024;

/// Images are shrunk by a whole factor until a grid's sides are within this. Small ones are enlarged
/// by a whole factor, up to `SMALL`.
const SIDE: usize = 4096;
const SMALL: usize = 96;

/// An array of two axes with a shorter side is a table, such as boxes, and no grey image.
const LEAST_SIDE: usize = 8;

/// Between tiles, and above each for its number.
const GAP: usize = 4;
const CAPTION: usize = 14;

/// Not black, so that padding shows.
const BACKGROUND: [u8; 3] = [58, 64, 86];

/// The digits, each as five rows of three dots.
const DIGITS: [u16; 10] =
    [0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71111, 0o75757, 0o75717];

/// How a sample's axes lie.
#[derive(Clone, Copy)]
enum Axes {
    Grey,
    /// Frames by bands. It is drawn with time running right and the low bands below.
    Spectrogram,
    ChannelsFirst,
    ChannelsLast,
}

/// One field's images.
struct Images<'a> {
    /// Each real row, with its batch.
    rows: &'a [(&'a Batch, usize)],
    at: usize,
    output: &'a Output,
    axes: Axes,
}

impl<'a> Images<'a> {
    fn find(
        rows: &'a [(&'a Batch, usize)],
        at: usize,
        output: &'a Output,
        ops: &Value,
    ) -> Option<Self> {
        let (Output { field, role, .. }, &(batch, row)) = (output, rows.first()?);
        if field.kind != FieldKind::Array || !matches!(role, Role::Field(_)) {
            return None;
        }
        let has_mel = ops.as_array().into_iter().flatten().any(|op| op["op"] == "log_mel");
        let axes = match Cell::of_row(batch, at, output, row, true).shape()[..] {
            [_, (LEAST_SIDE..)] if has_mel && !field.dtype.is_integer() => Axes::Spectrogram,
            [(LEAST_SIDE..), (LEAST_SIDE..)] => Axes::Grey,
            [1..=4, _, (5..)] => Axes::ChannelsFirst,
            [_, _, 1..=4] => Axes::ChannelsLast,
            _ => return None,
        };
        Some(Images { rows, at, output, axes })
    }

    /// Height by width by channels.
    fn read(&self, &(batch, row): &(&Batch, usize), is_padded: bool) -> Result<Array3<f64>> {
        interrupt::check()?;
        let cell = Cell::of_row(batch, self.at, self.output, row, is_padded);
        let values = cell.read(batch, self.output)?.values;
        let values = match self.axes {
            Axes::Grey | Axes::Spectrogram => values.insert_axis(Axis(2)),
            Axes::ChannelsFirst | Axes::ChannelsLast => values,
        };
        let values = values.into_dimensionality::<Ix3>()?;
        Ok(match self.axes {
            Axes::Spectrogram => values.permuted_axes([1, 0, 2]).slice_move(s![..;-1, .., ..]),
            Axes::ChannelsFirst => values.permuted_axes([1, 2, 0]),
            Axes::Grey | Axes::ChannelsLast => values,
        })
    }

    /// The grid, and what it shows.
    fn draw(&self, ops: &Value) -> Result<(Array3<u8>, String)> {
        let (mut ends, mut height, mut width) = (Vec::<Vec<f64>>::new(), 1, 1);
        for row in self.rows {
            for (channel, values) in self.read(row, false)?.axis_iter(Axis(2)).enumerate() {
                ends.resize(ends.len().max(channel + 1), Vec::new());
                ends[channel].extend(cells::span(values).into_iter().flat_map(<[f64; 2]>::from));
            }
            let (tall, wide, _) = self.read(row, true)?.dim();
            (height, width) = (height.max(tall), width.max(wide));
        }
        let spans = Vec::from_iter(ends.iter().map(|all| cells::span(all).unwrap_or_default()));
        let field = &self.output.field;
        let tones = Tones::of(&field.name, field.dtype, &spans, ops);

        let count = self.rows.len();
        let across =
            (((count * height) as f64 / width as f64).sqrt().ceil() as usize).clamp(1, count);
        let down = count.div_ceil(across);
        let shrink = (across * width).max(down * height).div_ceil(SIDE);
        let zoom = (SMALL / height.max(width)).max(1);
        let scaled = |side: usize| (side * zoom).div_ceil(shrink);
        let (pitch_y, pitch_x) = (CAPTION + scaled(height) + GAP, scaled(width).max(32) + GAP);
        let mut grid = blank(down * pitch_y, GAP + across * pitch_x);
        for (number, row) in self.rows.iter().enumerate() {
            let (top, left) = (number / across * pitch_y, GAP + number % across * pitch_x);
            caption(&mut grid, top + 2, left, number);
            let image = self.read(row, true)?;
            let (tall, wide, channels) = image.dim();
            let mut tile = grid.slice_mut(s![top + CAPTION.., left.., ..]);
            let under =
                |at: usize, side: usize| at * shrink / zoom..side.min(at * shrink / zoom + shrink);
            for ((y, x, colour), level) in
                tile.slice_mut(s![..scaled(tall), ..scaled(wide), ..]).indexed_iter_mut()
            {
                let channel = if channels >= 3 { colour } else { 0 };
                let (ys, xs) = (under(y, tall), under(x, wide));
                let pixels = ys.clone().flat_map(|y| xs.clone().map(move |x| (y, x, channel)));
                let sum: f64 = pixels.map(|pixel| image.get(pixel).unwrap_or(&0.0)).sum();
                *level = tones.level(sum / (ys.len() * xs.len()) as f64, channel).round() as u8;
            }
        }
        let scale = match (zoom, shrink) {
            (1, 1) => String::new(),
            (_, 1) => format!(", enlarged {zoom} times"),
            _ => format!(", shrunk {shrink} times"),
        };
        Ok((grid, format!("rows 0 to {} of {}, {}{scale}", count - 1, field.name, tones.how)))
    }
}

fn blank(height: usize, width: usize) -> Array3<u8> {
    Array3::from_shape_fn((height, width, 3), |(.., colour)| BACKGROUND[colour])
}

fn caption(grid: &mut Array3<u8>, top: usize, left: usize, number: usize) {
    for (place, digit) in number.to_string().bytes().enumerate() {
        let dots = (0..15).filter(|dot| DIGITS[usize::from(digit - b'0')] >> (14 - dot) & 1 == 1);
        for dot in dots {
            let (y, x) = (top + dot / 3 * 2, left + place * 8 + dot % 3 * 2);
            grid.slice_mut(s![y..y + 2, x..x + 2, ..]).fill(255);
        }
    }
}

/// Returns what each grid shows, from the top.
pub fn write(
    path: &Path,
    batches: &[Batch],
    outputs: &[Output],
    ops: &Value,
) -> Result<Vec<String>> {
    let rows =
        batches.iter().flat_map(|batch| (0..batch.indices().len()).map(move |row| (batch, row)));
    let rows = Vec::from_iter(rows.take(TILES));
    if rows.is_empty() {
        return Err("the batch has no real row for --png".into());
    }
    let fields =
        outputs.iter().enumerate().filter_map(|(at, own)| Images::find(&rows, at, own, ops));
    let (grids, legend): (Vec<_>, Vec<_>) =
        fields.map(|images| images.draw(ops)).collect::<Result<_>>()?;
    let width = grids.iter().map(|grid| grid.dim().1).max();
    let width =
        width.ok_or("the batch has no image for --png; a file needs the op decode_image")?;
    let (mut sheet, mut top) = (blank(grids.iter().map(|grid| grid.dim().0).sum(), width), 0);
    for grid in &grids {
        let (tall, wide, _) = grid.dim();
        sheet.slice_mut(s![top..top + tall, ..wide, ..]).assign(grid);
        top += tall;
    }
    let save = || -> Result {
        let mut encoder =
            png::Encoder::new(BufWriter::new(File::create(path)?), width as u32, top as u32);
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::Fast);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(sheet.as_slice().expect("a new array is contiguous"))?;
        Ok(writer.finish()?)
    };
    save().map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    Ok(legend)
}
