//! A batch as text: its arrays, and then each sample.

use std::ops::Range;

use ringfeed::Batch;
use ringfeed_array::{Field, FieldKind};
use ringfeed_data::Detokenizer;
use ringfeed_protocol::form::{Output, Role};
use ringfeed_protocol::message::Description;
use ringfeed_protocol::{human_size, printable};

use super::cells::{self, Cell, FIRST, Numbers};
use crate::support::{Result, interrupt, kind_name, say};

/// Longer text is shown by its two ends.
const CHARACTERS: usize = 2000;

/// A packed row, and the elements of it that are from one sample.
type Segment = (usize, Range<usize>);

pub struct Listing<'a> {
    pub outputs: &'a [Output],
    pub description: &'a Description,
    pub detokenizer: Option<Detokenizer>,
    pub is_mix: bool,
}

fn line(text: String) -> Result {
    say(printable(&text))
}

fn ends(text: &str) -> String {
    let characters = Vec::from_iter(text.chars());
    let Some(left_out @ 1..) = characters.len().checked_sub(CHARACTERS) else { return text.into() };
    let [start, end] = [0, CHARACTERS / 2 + left_out]
        .map(|from| String::from_iter(&characters[from..][..CHARACTERS / 2]));
    format!("{start} [... {left_out} more characters ...] {end}")
}

fn summary(Numbers { values, first }: &Numbers) -> String {
    let (shape, count) = (values.shape(), values.len());
    if shape.is_empty() {
        return first.concat();
    }
    let mut parts = Vec::new();
    if count <= FIRST || shape.len() == 1 {
        parts.push(first.join(" ") + if count > FIRST { " ..." } else { "" });
    }
    let finite = || values.iter().filter(|value| value.is_finite());
    if let Some((low, high)) = cells::span(values).filter(|_| count > FIRST) {
        let mean = finite().sum::<f64>() / finite().count() as f64;
        parts.push(format!("from {} to {}, mean {}", low as f32, high as f32, mean as f32));
    }
    if let odd @ 1.. = count - finite().count() {
        parts.push(format!("{odd} NaN or infinite"));
    }
    format!("{shape:?} {}", parts.join("; "))
}

impl Listing<'_> {
    /// `keys` name the samples of all `batches`, in order.
    pub fn print(&self, batches: &[Batch], keys: &[String]) -> Result {
        let (mut keys, mut first_row) = (keys.iter(), 0);
        for (chunk, batch) in batches.iter().enumerate() {
            self.arrays(batch, (batches.len() > 1).then_some((chunk, batches.len())))?;
            let titles = batch.sources().into_iter().zip(batch.indices()).zip(&mut keys);
            let titles = Vec::from_iter(titles.map(|((source, index), key)| {
                let source =
                    if self.is_mix { format!(" of source {source}") } else { String::new() };
                // A source with no names of its own calls a sample by its number.
                match key.strip_prefix("sample ").is_some_and(|rest| rest.parse::<u64>().is_ok()) {
                    true => format!("sample {index}{source}"),
                    false => format!("sample {index}{source}, {key}"),
                }
            }));
            self.samples(batch, &titles, first_row)?;
            first_row += batch.count();
        }
        Ok(())
    }

    fn arrays(&self, batch: &Batch, chunk: Option<(usize, usize)>) -> Result {
        let (epoch, step, header) = (batch.epoch(), batch.step(), batch.header());
        let chunk =
            chunk.map(|(at, all)| format!(", chunk {} of {all}", at + 1)).unwrap_or_default();
        let (real, padding) = (header.count, header.rows - header.count);
        line(format!("epoch {epoch}, step {step}{chunk}: {real} real and {padding} padding rows"))?;
        for (at, (Output { field, .. }, column)) in
            self.outputs.iter().zip(&header.columns).enumerate()
        {
            let bytes = cells::bytes(batch, at);
            let form = match field.kind {
                FieldKind::Array => format!("{} {:?}", column.dtype, &column.shape[..]),
                kind => format!("{}, {}", kind_name(kind), human_size(bytes.len() as u64)),
            };
            line(format!("  {}: {form}, crc32 {:08x}", field.name, crc32fast::hash(bytes)))?;
        }
        Ok(())
    }

    fn samples(&self, batch: &Batch, titles: &[String], first_row: usize) -> Result {
        let segments = self.segments(batch)?;
        // An empty sample leaves no trace in its packed row, so then the two are listed apart.
        let are_paired = segments.as_ref().is_none_or(|all| all.len() == titles.len());
        let place = |(row, elements): &Segment| {
            format!("row {}, {} to {}", first_row + row, elements.start, elements.end - 1)
        };
        for (at, title) in titles.iter().enumerate() {
            let segment = segments.as_ref().filter(|_| are_paired).map(|all| &all[at]);
            line(match segment {
                Some(segment) => format!("{}: {title}", place(segment)),
                None if are_paired => format!("row {}: {title}", first_row + at),
                None => title.clone(),
            })?;
            self.values(batch, Some(at), segment)?;
        }
        for segment in segments.iter().flatten().filter(|_| !are_paired) {
            line(place(segment))?;
            self.values(batch, None, Some(segment))?;
        }
        Ok(())
    }

    /// If the batch is packed: the row and the elements of each segment that has any.
    fn segments(&self, batch: &Batch) -> Result<Option<Vec<Segment>>> {
        let packed = self.outputs.iter().position(|output| matches!(output.role, Role::Packed(_)));
        let positions = self.outputs.iter().find(|output| output.role == Role::Positions);
        let Some((packed, positions)) = packed.zip(positions) else { return Ok(None) };
        let mut segments = Vec::new();
        for (row, &fill) in batch.header().columns[packed].extents.iter().enumerate() {
            let values = Cell::of_segment(row, 0..fill).read(batch, positions)?.values;
            let starts = values.iter().zip(0..).filter(|(value, _)| **value == 0.0);
            let bounds = Vec::from_iter(starts.map(|(_, at)| at).chain([fill]));
            segments.extend(bounds.windows(2).map(|pair| (row, pair[0]..pair[1])));
        }
        Ok(Some(segments))
    }

    /// Prints the fields of the batch's sample `row`, and the packed ones of `segment`.
    fn values(&self, batch: &Batch, row: Option<usize>, segment: Option<&Segment>) -> Result {
        interrupt::check()?;
        // Under `format = "hf"`, the tokens have another name, and their labels follow them.
        let tokens = self.detokenizer.as_ref().and_then(|detokenizer| {
            let field =
                self.description.fields.iter().position(|f| f.name == detokenizer.field())?;
            Some((self.outputs.iter().position(|out| out.source() == Some(field))?, detokenizer))
        });
        for (at, output) in self.outputs.iter().enumerate() {
            let Field { name, kind, dtype, .. } = &output.field;
            let cell = match (output.role, row, segment) {
                (Role::Field(_), Some(row), _) if *kind != FieldKind::Array => {
                    let lengths = &batch.header().columns[at].extents;
                    let bytes =
                        &cells::bytes(batch, at)[lengths[..row].iter().sum()..][..lengths[row]];
                    line(match kind {
                        FieldKind::Bytes => {
                            let start = bytes[..bytes.len().min(FIRST)].escape_ascii();
                            format!(
                                "  {name}: {}, starting with {start}",
                                human_size(bytes.len() as u64)
                            )
                        }
                        _ => format!("  {name}: {}", ends(&String::from_utf8_lossy(bytes))),
                    })?;
                    continue;
                }
                (Role::Field(_), Some(row), _) => Cell::of_row(batch, at, output, row, false),
                (Role::Packed(_), _, Some((row, elements))) => {
                    Cell::of_segment(*row, elements.clone())
                }
                _ => continue,
            };
            let numbers = cell.read(batch, output)?;
            let label =
                numbers.first.first().filter(|_| name == "label" && numbers.values.ndim() == 0);
            let class =
                label.and_then(|label| self.description.classes.get(label.parse::<usize>().ok()?));
            let class = class.map(|class| format!(" ({class})")).unwrap_or_default();
            line(format!("  {name}: {}{class}", summary(&numbers)))?;
            if let Some((_, detokenizer)) =
                tokens.filter(|&(own, _)| own == at && dtype.is_integer())
            {
                let ids = numbers.values.iter().filter(|id| **id >= 0.0).map(|&id| id as u32);
                line(format!("  decoded: {}", ends(&detokenizer.decode(&Vec::from_iter(ids)))))?;
            }
        }
        Ok(())
    }
}
