//! Streams from an encoder that makes every choice at random, as no real one does.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRng};

use super::crc::{crc8, crc16};
use super::*;

#[derive(Default)]
struct Writer {
    bytes: Vec<u8>,
    len: usize,
}

impl Writer {
    fn put(&mut self, count: u32, value: i64) {
        for bit in (0..count).rev() {
            self.bytes.resize(self.len / 8 + 1, 0);
            self.bytes[self.len / 8] |= ((value >> bit & 1) as u8) << (7 - self.len % 8);
            self.len += 1;
        }
    }

    fn unary(&mut self, zeros: i64) {
        self.len += zeros as usize;
        self.put(1, 1);
    }
}

/// A number from 0 up to `end`.
fn below(rng: &mut TestRng, end: usize) -> usize {
    rng.next_u32() as usize % end
}

fn signed(rng: &mut TestRng, bits: u32) -> i64 {
    i64::from(rng.next_u32() as i32 >> (32 - bits))
}

fn width(value: i64) -> u32 {
    65 - (value ^ value >> 63).leading_zeros()
}

fn subframe(out: &mut Writer, rng: &mut TestRng, samples: &[i64], depth: u32) {
    let wasted = samples.iter().fold(1 << (depth - 1), |all, x| all | x).trailing_zeros();
    let (samples, depth) = (Vec::from_iter(samples.iter().map(|x| x >> wasted)), depth - wasted);
    let (order, precision) =
        (1 + below(rng, 32) % [8, 12, 32][below(rng, 3)], 1 + below(rng, 15) as u32);
    let fixed: [&[i64]; 5] = [&[], &[1], &[2, -1], &[3, -3, 1], &[4, -6, 4, -1]];
    let (mut kind, weights, shift) = match below(rng, 12) {
        at @ 0..5 => (8 + at, fixed[at].to_vec(), 0),
        _ => (31 + order, Vec::from_iter((0..order).map(|_| signed(rng, precision))), precision),
    };
    let order = weights.len();
    let guess =
        |at: usize| (0..order).map(|k| weights[k] * samples[at - 1 - k]).sum::<i64>() >> shift;
    if samples.iter().all(|&x| x == samples[0]) {
        kind = 0;
    } else if order >= samples.len() || below(rng, 10) == 0 {
        kind = 1;
    }
    out.put(8, 2 * kind as i64 + i64::from(wasted > 0));
    if wasted > 0 {
        out.unary(i64::from(wasted) - 1);
    }
    let plain = [1, samples.len()].get(kind).copied().unwrap_or(order);
    samples[..plain].iter().for_each(|&x| out.put(depth, x));
    if kind < 2 {
        return;
    } else if kind >= 32 {
        out.put(4, i64::from(precision) - 1);
        out.put(5, shift.into());
        weights.iter().for_each(|&weight| out.put(precision, weight));
    }
    let mut splits = (below(rng, 4) as u32).min(samples.len().trailing_zeros());
    while samples.len() >> splits <= order {
        splits -= 1;
    }
    let (field, each) = (4 + below(rng, 2) as u32, samples.len() >> splits);
    out.put(2, i64::from(field) - 4);
    out.put(4, splits.into());
    for start in (0..samples.len()).step_by(each) {
        let part =
            Vec::from_iter((start.max(order)..start + each).map(|at| samples[at] - guess(at)));
        let bits = part.iter().map(|&x| if x == 0 { 0 } else { width(x) }).max().unwrap_or(0);
        // Up to 127 zeros, which is more than a word holds.
        let (low, escape) = (bits.saturating_sub([1, 2, 3, 7][below(rng, 4)]), (1 << field) - 1);
        if low >= escape || below(rng, 8) == 0 {
            out.put(field, escape.into());
            out.put(5, bits.into());
            part.iter().for_each(|&x| out.put(bits, x));
            continue;
        }
        out.put(field, low.into());
        for folded in part.iter().map(|x| x << 1 ^ x >> 63) {
            out.unary(folded >> low);
            out.put(low, folded);
        }
    }
}

#[derive(Debug)]
struct Stream {
    file: Vec<u8>,
    /// Where each frame starts.
    starts: Vec<usize>,
    channels: usize,
    /// Time first.
    samples: Vec<f32>,
}

fn stream(mut rng: TestRng) -> Stream {
    let rng = &mut rng;
    let (channels, depth) =
        ([1, 1, 2, 2, 3, 8][below(rng, 6)], [8, 12, 16, 16, 20, 24][below(rng, 6)]);
    let (is_variable, usual, count) =
        (below(rng, 2), 8 * (2 + below(rng, 40)), 2 + below(rng, 40 / channels));
    let (mut frames, mut starts, mut samples) = (Vec::new(), Vec::new(), Vec::new());
    for frame in 0..count {
        let len =
            if is_variable == 1 || frame + 1 == count { 1 + below(rng, usual) } else { usual };
        let mut planes = Vec::from_iter((0..channels).map(|_| {
            let (loud, wasted) =
                (1 + below(rng, depth as usize) as u32, below(rng, 9).saturating_sub(5));
            let (first, is_constant) = (signed(rng, loud), below(rng, 10) == 0);
            let mut next = || if is_constant { first } else { signed(rng, loud) };
            Vec::from_iter((0..len).map(|_| next() >> wasted << wasted))
        }));
        let number = if is_variable == 1 { samples.len() / channels } else { frame };
        let scale = (1 << (depth - 1)) as f32;
        samples.extend(
            (0..len * channels).map(|at| planes[at % channels][at / channels] as f32 / scale),
        );
        let layout = if channels == 2 { [1, 8, 9, 10][below(rng, 4)] } else { channels - 1 };
        let side = [8, 9, 10].contains(&layout).then_some(usize::from(layout != 9));
        for at in side.map_or(0..0, |_| 0..len) {
            let (a, b) = (planes[0][at], planes[1][at]);
            (planes[0][at], planes[1][at]) =
                [(a, a - b), (a - b, b), ((a + b) >> 1, a - b)][layout - 8];
        }
        let mut out = Writer::default();
        out.put(32, (0xfff8_7000 + (is_variable << 16) + (layout << 4)) as i64);
        let number = char::from_u32(number as u32).expect("it is below the surrogates");
        number.to_string().bytes().for_each(|byte| out.put(8, byte.into()));
        out.put(16, len as i64 - 1);
        out.put(8, crc8(&out.bytes).into());
        for (channel, plane) in planes.iter().enumerate() {
            subframe(&mut out, rng, plane, depth + u32::from(side == Some(channel)));
        }
        starts.push(42 + frames.len());
        frames.extend(out.bytes.iter().copied().chain(crc16(&out.bytes).to_be_bytes()));
    }
    let mut out = Writer::default();
    let len = if below(rng, 4) == 0 { 0 } else { (samples.len() / channels) as i64 };
    let format = [(20, 8000), (3, channels as i64 - 1), (5, i64::from(depth) - 1), (36, len)];
    let header =
        [(32, 0x8000_0022), (16, 16), (16, usual as i64), (48, 0)].into_iter().chain(format);
    header.chain([(64, 0), (64, 0)]).for_each(|(count, value)| out.put(count, value));
    Stream { file: [b"fLaC", &out.bytes[..], &frames].concat(), starts, channels, samples }
}

fn streams() -> impl Strategy<Value = Stream> {
    Just(()).prop_perturb(|(), rng| stream(rng))
}

/// The part of `file` between two shares of its length, and where that starts.
fn decode(file: &[u8], simd: Simd, shares: [f64; 2]) -> Result<(usize, Vec<f32>), String> {
    let mut scratch = Scratch { simd, ..Scratch::default() };
    let flac = Flac::open(file, &mut scratch)?;
    let Format { len, channels, .. } = flac.format;
    let [start, end] = shares.map(|share| (share * len.min(1 << 16) as f64) as usize);
    let mut out = vec![f32::NAN; (end - start) * channels];
    let span = start as u64..end as u64;
    flac.read(&mut scratch, &mut Sink { span, channels, mixes: false, out: &mut out })?;
    Ok((start, out))
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_coding_gives_its_samples_back(stream in streams(), a in 0.0..1.0, b in 0.0..1.0) {
        for simd in [Simd::BASELINE, Simd::detect()] {
            prop_assert!(decode(&stream.file, simd, [0.0, 1.0]) == Ok((0, stream.samples.clone())));
            let (start, span) = decode(&stream.file, simd, [f64::min(a, b), f64::max(a, b)]).unwrap();
            prop_assert!(span == stream.samples[start * stream.channels..][..span.len()]);
        }
    }

    #[test]
    fn damage_is_refused(stream in streams(), place: usize, flip in 1..=255u8) {
        let Stream { file, starts, .. } = stream;
        let is_refused = |file: &[u8], end| decode(file, Simd::detect(), [0.0, end]).is_err();
        let (at, frame) = (42 + place % (file.len() - 42), 1 + place % (starts.len() - 1));
        let mut changed = file.clone();
        changed[at] ^= flip;
        prop_assert!(is_refused(&changed, 1.0));
        // With no length, a cut between two frames leaves a sound file.
        if file[22..26] != [0; 4] || !starts.contains(&at) {
            prop_assert!(is_refused(&file[..at], 1.0) && is_refused(&file[..at], 0.1));
        }
        let repeated = [&file[..starts[frame]], &file[starts[frame - 1]..]].concat();
        prop_assert!(is_refused(&repeated, 1.0));
        if frame > 1 {
            let gap = [&file[..starts[frame - 1]], &file[starts[frame]..]].concat();
            prop_assert!(is_refused(&gap, 1.0));
        }
    }

    #[test]
    fn nonsense_with_the_right_checksum_is_the_same_on_every_processor(
        stream in streams(),
        changes in prop::collection::vec(any::<(usize, u8)>(), 1..4),
    ) {
        let Stream { mut file, starts, .. } = stream;
        let frame = &mut file[starts[0]..starts[1]];
        let (body, checksum) = frame.split_at_mut(frame.len() - 2);
        for (place, byte) in changes {
            body[8 + place % (body.len() - 8).min(80)] = byte;
        }
        checksum.copy_from_slice(&crc16(body).to_be_bytes());
        let [plain, fast] = [Simd::BASELINE, Simd::detect()].map(|simd| decode(&file, simd, [0.0, 1.0]));
        prop_assert!(plain == fast);
    }
}
