//! `random_erasing`: with probability `p`, a random rectangle is filled with a value or with noise.

use ringfeed_array::{DType, Number, Scalar};
use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::{Graph, Layout, Work};
use super::image_keys;
use super::image_run::{Form, choose_image};
use super::op::{Effect, Fault, Input, Op};
use super::random::Draws;
use super::store::Output;
use crate::image::{Rect, Size};

/// How many shapes are drawn before the image is left as it is. It is torchvision's number.
const TRIES: usize = 10;

/// Noise is one of 2 to this power values, which are equally likely.
const NOISE_BITS: usize = 12;

struct RandomErasing {
    form: Form,
    position: usize,
    p: f64,
    /// The least and the most of the image's area.
    scale: [f64; 2],
    /// The least and the most of height over width.
    ratio: [f64; 2],
    filling: Filling,
}

enum Filling {
    /// The bytes of one pixel.
    Constant(Vec<u8>),
    /// The bytes of each value.
    Noise(Vec<u8>),
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let (image, form) = choose_image(keys, graph, &["p", "scale", "ratio", "value"], false)?;
    let filling = match keys.get("value") {
        None => Filling::Constant(vec![0; form.pixel()]),
        Some(value) if value.value.is_string() => {
            value.choice(&[("random", ())])?;
            let unfit = || value.error(format!("noise needs uint8 or floats, not {}", form.dtype));
            Filling::Noise(noise(form.dtype).ok_or_else(unfit)?)
        }
        Some(value) => Filling::Constant(image_keys::pixel(&value, form)?),
    };
    let op = RandomErasing {
        form,
        position: graph.position(),
        p: image_keys::probability(keys)?,
        scale: keys.or("scale", [0.02, 0.33], |entry| image_keys::range(entry, 0.0..=1.0))?,
        ratio: keys.or("ratio", [0.3, 3.3], |entry| image_keys::range(entry, 1e-6..=1e6))?,
        filling,
    };
    let result = form.value(&image.value, form.extents(&image.value.field.shape));
    graph.add(keys, image, result, Work::Other(Box::new(op)))
}

/// For uint8 every level, and for floats the quantiles of the standard normal distribution.
fn noise(dtype: DType) -> Option<Vec<u8>> {
    const COUNT: usize = 1 << NOISE_BITS;
    const STEP: f64 = 1.0 / 8192.0;
    if dtype == DType::U8 {
        return Some(Vec::from_iter((0..=255).cycle().take(COUNT)));
    }
    let (mut x, mut below, mut bytes) = (0.0f64, 0.0, Vec::new());
    for n in 0..COUNT / 2 {
        while below < (n as f64 + 0.5) / COUNT as f64 {
            below += STEP * (-(x + STEP / 2.0).powi(2) / 2.0).exp() / std::f64::consts::TAU.sqrt();
            x += STEP;
        }
        for value in [x, -x] {
            bytes.extend(Scalar::new(dtype, Number::Float(value))?.bytes());
        }
    }
    Some(bytes)
}

impl RandomErasing {
    fn choose(&self, from: Size, draws: &mut Draws) -> Option<Rect> {
        if draws.between(0.0, 1.0) >= self.p {
            return None;
        }
        let size = (0..TRIES).find_map(|_| {
            let [height, width] = draws.sides(from.pixels(), self.scale, self.ratio);
            (height < from.height && width < from.width).then_some(Size { height, width })
        })?;
        Some(size.at(draws.up_to(from.height - size.height), draws.up_to(from.width - size.width)))
    }

    fn erase(&self, image: &mut [u8], size: Size, rect: Rect, draws: &mut Draws) {
        let element = self.form.dtype.size();
        let is_planar = self.form.layout == Layout::ChannelsFirst;
        let pixel = if is_planar { element } else { self.form.pixel() };
        for (n, plane) in image.chunks_exact_mut(size.pixels() * pixel).enumerate() {
            for row in plane.chunks_exact_mut(size.width * pixel).skip(rect.top).take(rect.height) {
                let run = &mut row[rect.left * pixel..][..rect.width * pixel];
                match (&self.filling, element) {
                    (Filling::Constant(bytes), _) => fill(run, &bytes[n * pixel..][..pixel]),
                    (Filling::Noise(values), 1) => scatter::<1>(values, draws, run),
                    (Filling::Noise(values), 2) => scatter::<2>(values, draws, run),
                    (Filling::Noise(values), 4) => scatter::<4>(values, draws, run),
                    (Filling::Noise(values), _) => scatter::<8>(values, draws, run),
                }
            }
        }
    }
}

/// Fills `run` with `pixel`, by doubling what it has.
fn fill(run: &mut [u8], pixel: &[u8]) {
    let mut done = pixel.len().min(run.len());
    run[..done].copy_from_slice(&pixel[..done]);
    while done < run.len() {
        run.copy_within(..done.min(run.len() - done), done);
        done *= 2;
    }
}

/// Fills `run` with `values` of `N` bytes, picked at random.
fn scatter<const N: usize>(values: &[u8], draws: &mut Draws, run: &mut [u8]) {
    let values = &values.as_chunks::<N>().0[..1 << NOISE_BITS];
    for some in run.as_chunks_mut::<N>().0.chunks_mut(64 / NOISE_BITS) {
        let bits = draws.bits();
        for (n, element) in some.iter_mut().enumerate() {
            *element = values[(bits >> (n * NOISE_BITS)) as usize % (1 << NOISE_BITS)];
        }
    }
}

impl Op for RandomErasing {
    fn effect(&self) -> Effect {
        Effect::Keeps
    }

    fn works_in_place(&self) -> bool {
        true
    }

    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let (size, out) = (self.form.size(input.shape), output.room(input.shape)?);
        out[..input.bytes.len()].copy_from_slice(input.bytes);
        for (row, image) in out.chunks_mut((out.len() / input.samples.len()).max(1)).enumerate() {
            let mut draws = input.occasion(row, self.position).draws();
            if let Some(rect) = self.choose(size, &mut draws) {
                self.erase(image, size, rect, &mut draws);
            }
        }
        Ok(())
    }
}
