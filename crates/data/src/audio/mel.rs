//! Log-mel spectrograms: centred frames under a Hann window, their power, Slaney's filters, and log10.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{RealFftPlanner, RealToComplex};

use crate::simd::Simd;

/// The frames that go through the filters together, one in each lane of a vector.
const LANES: usize = 8;

/// The least power, and its logarithm.
const FLOOR: f32 = 1e-10;
const SILENCE: f32 = -10.0;

/// A triangle, without the zeros around it.
struct Filter {
    first_bin: usize,
    weights: Vec<f32>,
}

pub struct Mel {
    simd: Simd,
    mels: usize,
    hop: usize,
    fft: Arc<dyn RealToComplex<f32>>,
    window: Vec<f32>,
    /// For `rate`.
    filters: Vec<Filter>,
    rate: u32,
    frame: Vec<f32>,
    spectrum: Vec<Complex32>,
    scratch: Vec<Complex32>,
    /// By bin, and by filter.
    power: Vec<[f32; LANES]>,
    levels: Vec<[f32; LANES]>,
}

impl Mel {
    pub fn new(mels: usize, size: usize, hop: usize) -> Mel {
        let fft = RealFftPlanner::new().plan_fft_forward(size);
        let hann = |at: usize| (0.5 - 0.5 * (TAU * at as f64 / size as f64).cos()) as f32;
        Mel {
            simd: Simd::detect(),
            mels,
            hop,
            window: (0..size).map(hann).collect(),
            filters: Vec::new(),
            rate: 0,
            frame: fft.make_input_vec(),
            spectrum: fft.make_output_vec(),
            scratch: fft.make_scratch_vec(),
            power: vec![[0.0; LANES]; size / 2 + 1],
            levels: vec![[0.0; LANES]; mels],
            fft,
        }
    }

    /// The frames in `len` samples.
    pub fn frames(&self, len: usize) -> usize {
        1 + len.saturating_sub(self.window.len() % 2) / self.hop
    }

    /// Fills `out` with the first frames of `signal`, cut or padded with zeros to `len` samples.
    pub fn run(&mut self, signal: &[f32], len: usize, rate: u32, out: &mut [f32]) {
        if rate != self.rate {
            (self.filters, self.rate) = (filters(self.mels, self.window.len(), rate), rate);
        }
        let signal = &signal[..len.min(signal.len())];
        // Frames that see only padding, even where it is mirrored at the end, need no work.
        let reach = signal.len() + self.window.len();
        let heard = if reach <= len { reach.div_ceil(self.hop) * self.mels } else { out.len() };
        let (out, silent) = out.split_at_mut(heard.min(out.len()));
        silent.fill(SILENCE);
        self.simd.run(
            #[inline(always)]
            || {
                for (tile, out) in out.chunks_mut(LANES * self.mels).enumerate() {
                    for lane in 0..out.len() / self.mels {
                        self.cut(signal, len, tile * LANES + lane);
                        self.transform(lane);
                    }
                    self.filter();
                    for (lane, out) in out.chunks_exact_mut(self.mels).enumerate() {
                        out.iter_mut()
                            .zip(&self.levels)
                            .for_each(|(out, all)| *out = all[lane % LANES]);
                    }
                }
            },
        );
    }

    /// Takes a frame's samples, under the window.
    #[inline(always)]
    fn cut(&mut self, signal: &[f32], len: usize, frame: usize) {
        let size = self.window.len();
        let start = (frame * self.hop) as isize - (size / 2) as isize;
        let places = self.frame.iter_mut().zip(&self.window);
        match usize::try_from(start).ok().and_then(|start| signal.get(start..start + size)) {
            Some(samples) => places.zip(samples).for_each(|((to, weight), x)| *to = weight * x),
            None => {
                let period = (2 * len as isize - 2).max(1);
                for ((to, weight), at) in places.zip(start..) {
                    let at = at.rem_euclid(period);
                    *to = weight * signal.get(at.min(period - at) as usize).unwrap_or(&0.0);
                }
            }
        }
    }

    #[inline(always)]
    fn transform(&mut self, lane: usize) {
        self.fft
            .process_with_scratch(&mut self.frame, &mut self.spectrum, &mut self.scratch)
            .expect("the transform made these buffers");
        for (power, bin) in self.power.iter_mut().zip(&self.spectrum) {
            power[lane % LANES] = bin.norm_sqr();
        }
    }

    #[inline(always)]
    fn filter(&mut self) {
        for (level, Filter { first_bin, weights }) in self.levels.iter_mut().zip(&self.filters) {
            let mut sum = [0.0; LANES];
            for (weight, power) in weights.iter().zip(&self.power[*first_bin..]) {
                sum.iter_mut().zip(power).for_each(|(sum, power)| *sum += weight * power);
            }
            *level = sum;
        }
        self.levels.as_flattened_mut().iter_mut().for_each(|level| *level = floored_log10(*level));
    }
}

/// Unlike the C library's, it runs in vectors. NaN and infinity stay as they are.
#[inline(always)]
fn floored_log10(power: f32) -> f32 {
    use std::f32::consts::{FRAC_1_SQRT_2, LOG10_2, LOG10_E};
    // `power` is `near_one` times a power of two.
    let exponent = (power.to_bits() as i32).wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let near_one = f32::from_bits(power.to_bits().wrapping_sub((exponent << 23) as u32));
    // The series of 2 atanh.
    let z = (near_one - 1.0) / (near_one + 1.0);
    let square = z * z;
    let ln = z * (2.0 + square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0))));
    let log = exponent as f32 * LOG10_2 + ln * LOG10_E;
    let log = if power < f32::INFINITY { log } else { power };
    if power <= FLOOR { SILENCE } else { log }
}

/// Triangles of equal area up to half of `rate`, on a scale that is linear below 1 kHz.
fn filters(mels: usize, size: usize, rate: u32) -> Vec<Filter> {
    let (per_mel, step, top) = (200.0 / 3.0, 6.4f64.ln() / 27.0, f64::from(rate) / 2.0);
    let top = if top < 1000.0 { top / per_mel } else { 15.0 + (top / 1000.0).ln() / step };
    let hertz = |corner: usize| match top * corner as f64 / (mels + 1) as f64 {
        mel @ ..15.0 => mel * per_mel,
        mel => 1000.0 * (step * (mel - 15.0)).exp(),
    };
    let per_bin = f64::from(rate) / size as f64;
    let filter = |at: usize| {
        let [low, peak, high] = [at, at + 1, at + 2].map(hertz);
        let weight = |bin: usize| {
            let hertz = bin as f64 * per_bin;
            let height = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
            (height.max(0.0) * 2.0 / (high - low)) as f32
        };
        let (first_bin, last_bin) = ((low / per_bin) as usize, (high / per_bin) as usize);
        Filter { first_bin, weights: (first_bin..=last_bin.min(size / 2)).map(weight).collect() }
    };
    (0..mels).map(filter).collect()
}
