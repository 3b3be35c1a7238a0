//! One frame: its header, and each channel's predictor and residual.

use super::bits::Bits;
use super::crc::{crc8, crc16};
use super::predict::{Lane, MAX_ORDER, Predictor};

/// What all frames of a stream have in common.
#[derive(Clone, Copy)]
pub struct Info {
    pub rate: u32,
    pub channels: usize,
    pub bits: u32,
}

/// What a frame's two channels hold. A side is the left less the right.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coupling {
    None,
    LeftSide,
    SideRight,
    MidSide,
}

#[derive(Clone, Copy)]
pub struct Header {
    /// That of the first sample if `counts_samples`, and else the frame's own.
    pub number: u64,
    pub counts_samples: bool,
    /// The samples in each channel.
    pub len: usize,
    pub coupling: Coupling,
    size: usize,
}

const RATES: [u32; 11] =
    [88_200, 176_400, 192_000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000];

const FIXED: [&[i32]; 5] = [&[], &[1], &[2, -1], &[3, -3, 1], &[4, -6, 4, -1]];

impl Header {
    /// The header at the start of `bytes`, if it is sound and agrees with `info`.
    pub fn read(bytes: &[u8], info: Info) -> Option<Header> {
        let mut bits = Bits::new(bytes, 0);
        if bits.take(15) != 0x7ffc {
            return None;
        }
        let [counts_samples, len, rate, layout, depth, _] =
            [1, 4, 4, 4, 3, 1].map(|n| bits.take(n));
        // The number is coded as in UTF-8.
        let lead = bits.take(8) as u8;
        let ones = Some(lead.leading_ones()).filter(|ones| ![1, 8].contains(ones))?;
        let number = (1..ones).fold(u64::from(lead & 0x7f >> ones), |number, _| {
            number << 6 | u64::from(bits.take(8) & 0x3f)
        });
        let len = match len {
            0 => return None,
            1 => 192,
            2..=5 => 144 << len,
            6 => bits.take(8) + 1,
            7 => bits.take(16) + 1,
            _ => 1 << len,
        };
        let rate = match rate {
            0 => info.rate,
            12 => 1000 * bits.take(8),
            13 => bits.take(16),
            14 => 10 * bits.take(16),
            _ => *RATES.get(rate as usize - 1)?,
        };
        let (channels, coupling) = match layout {
            0..8 => (layout as usize + 1, Coupling::None),
            8 => (2, Coupling::LeftSide),
            9 => (2, Coupling::SideRight),
            10 => (2, Coupling::MidSide),
            _ => return None,
        };
        let depth = [info.bits, 8, 12, 0, 16, 20, 24, 32][depth as usize];
        let (size, len) = (bits.position / 8 + 1, len as usize);
        let is_sound = crc8(bytes.get(..size)?) == 0
            && (rate, channels, depth) == (info.rate, info.channels, info.bits);
        is_sound.then_some(Header {
            number,
            counts_samples: counts_samples == 1,
            len,
            coupling,
            size,
        })
    }

    /// Reads the frame at the start of `bytes`, a channel into each of `lanes`. Returns its size, if
    /// it is whole and its checksum is right.
    #[inline(always)]
    pub fn read_frame(&self, bytes: &[u8], info: Info, lanes: &mut [Lane]) -> Option<usize> {
        let mut bits = Bits::new(bytes, 8 * self.size);
        for (channel, lane) in lanes.iter_mut().enumerate() {
            let is_side = match self.coupling {
                Coupling::None => false,
                Coupling::SideRight => channel == 0,
                Coupling::LeftSide | Coupling::MidSide => channel == 1,
            };
            lane.len = self.len;
            subframe(&mut bits, info.bits + u32::from(is_side), lane)?;
        }
        let size = bits.position.div_ceil(8) + 2;
        (crc16(bytes.get(..size)?) == 0).then_some(size)
    }
}

#[inline(always)]
fn subframe(bits: &mut Bits<'_>, depth: u32, lane: &mut Lane) -> Option<()> {
    let kind = bits.take(7) as usize;
    lane.wasted = if bits.take(1) == 1 { bits.unary().checked_add(1)? } else { 0 };
    let depth = depth.checked_sub(lane.wasted).filter(|&depth| depth > 0)?;
    let samples = &mut lane.samples[..lane.len];
    lane.predictor = Predictor::default();
    let (plain, order) = match kind {
        0 => {
            samples.fill(bits.signed(depth));
            return Some(());
        }
        1 => (samples.len(), None),
        8..=12 => (kind - 8, Some(kind - 8)),
        32..64 => (kind - 31, Some(kind - 31)),
        _ => return None,
    };
    for sample in samples.get_mut(..plain)? {
        *sample = bits.signed(depth);
    }
    let Some(order) = order else { return Some(()) };
    lane.predictor = if kind < 32 {
        Predictor::new(FIXED[order], 0, depth)
    } else {
        let precision = Some(bits.take(4) + 1).filter(|&precision| precision < 16)?;
        let shift = u32::try_from(bits.signed(5)).ok()?;
        let mut weights = [0; MAX_ORDER];
        weights[..order].fill_with(|| bits.signed(precision));
        Predictor::new(&weights[..order], shift, depth)
    };
    residual(bits, samples, order)
}

/// Fills `samples` after the first `order`.
#[inline(always)]
fn residual(bits: &mut Bits<'_>, samples: &mut [i32], order: usize) -> Option<()> {
    let width = Some(4 + bits.take(2)).filter(|&width| width <= 5)?;
    let parts = 1 << bits.take(4);
    if !samples.len().is_multiple_of(parts) {
        return None;
    }
    let mut skipped = order;
    for part in samples.chunks_exact_mut(samples.len() / parts) {
        let part = part.get_mut(std::mem::take(&mut skipped)..)?;
        let low = bits.take(width);
        if low + 1 < 1 << width {
            bits.rice(low, part);
        } else {
            let depth = bits.take(5);
            for folded in part {
                let value = bits.signed(depth);
                *folded = value << 1 ^ value >> 31;
            }
        }
    }
    for value in &mut samples[order..] {
        *value = (*value as u32 >> 1) as i32 ^ -(*value & 1);
    }
    Some(())
}
