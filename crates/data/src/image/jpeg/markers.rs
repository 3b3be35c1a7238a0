//! Walks a file from its start marker to its end marker, and checks all that can be wrong with it.

use super::ZIGZAG;
use super::colour::Colours;
use super::frame::Frame;
use super::huffman::Lengths;
use super::scan::{Data, Scan, ScanComponent};
use crate::image::DecodeOptions;
use crate::image::decode::TRUNCATED;

/// Each scan may cover the whole image in a few bytes. Encoders write about ten.
const MAX_SCANS: usize = 256;

pub struct Parsed<'a> {
    pub frame: Frame,
    pub scans: Vec<Scan<'a>>,
    pub colours: Colours,
    pub exif: Option<&'a [u8]>,
}

/// What the segments so far have set.
#[derive(Default)]
struct State<'a> {
    frame: Option<Frame>,
    scans: Vec<Scan<'a>>,
    steps: [Option<[i16; 64]>; 4],
    /// By class (DC, AC) and slot.
    lengths: [[Option<Lengths<'a>>; 4]; 2],
    restart_interval: usize,
    is_jfif: bool,
    adobe_transform: Option<u8>,
    exif: Option<&'a [u8]>,
}

/// Reads `file`'s headers, and puts its entropy-coded bytes in `data`.
pub fn parse<'a>(
    file: &'a [u8],
    options: DecodeOptions,
    data: &mut Data,
) -> Result<Parsed<'a>, String> {
    let damaged = |why: String| format!("this JPEG file cannot be read: {why}");
    let (mut state, mut rest) = (State::default(), &file[2..]);
    data.clear();
    loop {
        // Stray bytes between segments are common, and libjpeg passes over them too.
        let marker =
            rest.windows(2).position(|pair| pair[0] == 0xff && !matches!(pair[1], 0 | 0xff));
        let at = marker.ok_or(TRUNCATED)?;
        let code = rest[at + 1];
        rest = &rest[at + 2..];
        match code {
            0xd9 => return state.finish().map_err(damaged),
            0x01 | 0xd0..=0xd7 => continue,
            0xc0..=0xcf | 0xda..=0xdd | 0xe0..=0xef | 0xfe => {}
            _ => return Err(damaged(format!("it has the stray marker 0xff{code:02x}"))),
        }
        let len = u16::from_be_bytes(*rest.first_chunk().ok_or(TRUNCATED)?).max(2);
        let (segment, after) = rest.split_at_checked(len.into()).ok_or(TRUNCATED)?;
        rest = after;
        state.segment(code, &segment[2..]).map_err(damaged)?;
        match (code, &state.frame, state.scans.last_mut()) {
            (0xc0..=0xc2, Some(frame), _) => options.admit(frame.size)?,
            (0xda, _, Some(scan)) => {
                scan.intervals =
                    data.append(&mut rest, scan.restart_interval > 0).ok_or(TRUNCATED)?;
            }
            _ => {}
        }
    }
}

impl<'a> State<'a> {
    fn segment(&mut self, code: u8, body: &'a [u8]) -> Result<(), String> {
        let before_scans = self.scans.is_empty();
        match code {
            0xc0..=0xc2 if self.frame.is_some() => return Err("it has two frame headers".into()),
            0xc0..=0xc2 => self.frame = Some(Frame::parse(body, code == 0xc2)?),
            0xc4 => self.huffman_tables(body).ok_or("a Huffman table is damaged")?,
            0xc3..=0xcf => {
                return Err("it is lossless, hierarchical or arithmetic-coded; save it as a \
                            baseline or progressive JPEG"
                    .into());
            }
            0xda => self.scan(body)?,
            0xdb => self.quantisation_tables(body).ok_or("a quantisation table is damaged")?,
            0xdd => {
                let interval = body.try_into().map_err(|_| "its restart interval is damaged")?;
                self.restart_interval = u16::from_be_bytes(interval).into();
            }
            0xe0 if before_scans => self.is_jfif |= body.starts_with(b"JFIF\0"),
            0xe1 if before_scans => self.exif = self.exif.or(body.strip_prefix(b"Exif\0\0")),
            0xee if before_scans && body.starts_with(b"Adobe") => {
                self.adobe_transform = body.get(11).copied();
            }
            _ => {}
        }
        Ok(())
    }

    fn huffman_tables(&mut self, mut body: &'a [u8]) -> Option<()> {
        while let Some((&kind, rest)) = body.split_first() {
            let (counts, rest) = rest.split_first_chunk::<16>()?;
            let symbols;
            (symbols, body) =
                rest.split_at_checked(counts.iter().map(|&n| usize::from(n)).sum())?;
            let class = self.lengths.get_mut(usize::from(kind >> 4))?;
            *class.get_mut(usize::from(kind & 15))? = Some(Lengths { counts, symbols });
        }
        Some(())
    }

    fn quantisation_tables(&mut self, mut body: &[u8]) -> Option<()> {
        while let Some((&kind, rest)) = body.split_first() {
            let (width, values);
            width = if kind >> 4 == 0 { 1 } else { 2 };
            (values, body) = rest.split_at_checked(64 * width)?;
            let steps = self.steps.get_mut(usize::from(kind & 15))?.insert([0; 64]);
            for (value, &place) in values.chunks_exact(width).zip(&ZIGZAG) {
                steps[usize::from(place)] =
                    value.iter().fold(0, |n, &byte| n << 8 | i16::from(byte));
            }
        }
        Some(())
    }

    fn scan(&mut self, body: &[u8]) -> Result<(), String> {
        let damaged = "a scan header is damaged";
        let frame = self.frame.as_mut().ok_or("a scan comes before the frame header")?;
        if self.scans.len() == MAX_SCANS {
            return Err(format!("it has more than {MAX_SCANS} scans"));
        }
        let &[count @ 1..=4, ref selectors @ .., start, end, bits] = body else {
            return Err(damaged.into());
        };
        let (refines, shift) = (bits >> 4 != 0, bits & 15);
        let is_band = if start == 0 { end == 0 } else { start <= end && end < 64 && count == 1 };
        let is_step = shift <= 13 && (!refines || bits >> 4 == shift + 1);
        if selectors.len() != 2 * usize::from(count) || frame.progressive && !(is_band && is_step) {
            return Err(damaged.into());
        }
        let needs = match frame.progressive {
            true => [start == 0 && !refines, start > 0],
            false => [true, true],
        };
        let mut components: Vec<ScanComponent<'a>> = Vec::new();
        for &[id, slots] in selectors.as_chunks().0 {
            // Some encoders give all components one id.
            let is_free = |index: &usize| components.iter().all(|taken| taken.index != *index);
            let mut free = (0..frame.components.len()).filter(is_free);
            let index = free.find(|&index| frame.components[index].id == id).ok_or(damaged)?;
            let component = &mut frame.components[index];
            let steps = component.steps.or(*self.steps.get(component.slot).unwrap_or(&None));
            component.steps = Some(steps.ok_or("a quantisation table is missing")?);
            let mut tables = [None; 2];
            for class in (0..2).filter(|&class| needs[class]) {
                let slot = usize::from([slots >> 4, slots & 15][class]);
                let given = *self.lengths[class].get(slot).ok_or(damaged)?;
                let lengths = given.or(Lengths::typical(class, slot));
                let lengths = lengths.filter(|lengths| lengths.is_sound(class));
                tables[class] =
                    Some((slot, lengths.ok_or("a Huffman table is missing or damaged")?));
            }
            components.push(ScanComponent { index, tables });
        }
        self.scans.push(Scan {
            components,
            band: [start, end],
            refines,
            shift,
            restart_interval: self.restart_interval,
            intervals: 0..0,
        });
        Ok(())
    }

    fn finish(self) -> Result<Parsed<'a>, String> {
        let frame = self.frame.filter(|frame| frame.components.iter().all(|c| c.steps.is_some()));
        let frame = frame.ok_or("it ends before its image data")?;
        let is_named_rgb = frame.components.iter().map(|component| component.id).eq(*b"RGB");
        let colours = match (frame.components.len(), self.adobe_transform) {
            (1, _) => Colours::Grey,
            (3, Some(0)) if !self.is_jfif => Colours::Rgb,
            (3, None) if !self.is_jfif && is_named_rgb => Colours::Rgb,
            (3, _) => Colours::YCbCr,
            (_, None | Some(0)) => Colours::Cmyk,
            _ => Colours::Ycck,
        };
        Ok(Parsed { frame, scans: self.scans, colours, exif: self.exif })
    }
}
