//! A Rust trainer: a small network learns to tell three spirals apart, on data that it makes.
//!
//!     cargo build && PATH=target/debug:$PATH cargo run --example trainer
//!
//! With no daemon running, the loader starts the `ringfeed` that is on `PATH`.

use std::error::Error;
use std::f32::consts::TAU;
use std::path::Path;

use ringfeed::ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis};
use ringfeed::{Batch, Loader, Spec};
use serde_json::json;

const POINTS: usize = 6000;
const CLASSES: usize = 3;
const HIDDEN: usize = 64;
const EPOCHS: u64 = 20;
const RATE: f32 = 0.5;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (points, labels) = (folder.path().join("points.npy"), folder.path().join("labels.npy"));
    make_spirals(&points, &labels)?;

    // Two specs that differ only in `part` never share a sample.
    let connect = |part: u8| {
        let spec = Spec::from_value(&json!({
            "source": { "kind": "npy", "fields": { "point": points, "label": labels } },
            "select": [{ "view": "split", "fraction": 0.8, "part": part, "shuffle": true }],
            "shuffle": part == 0,
            "batch": { "size": 64 },
        }))?;
        Loader::builder(spec).rank(0, 1).connect()
    };
    let (mut training, mut validation) = (connect(0)?, connect(1)?);

    let mut network = Network::new();
    for epoch in 0..EPOCHS {
        for batch in training.next_epoch() {
            let batch = batch?;
            let (points, labels) = views(&batch)?;
            network.learn(points, labels);
        }
        let (mut right, mut seen) = (0, 0);
        for batch in validation.next_epoch() {
            let batch = batch?;
            let (points, labels) = views(&batch)?;
            right += network.count_right(points, labels);
            seen += batch.count();
        }
        println!("epoch {epoch}: accuracy {:.3}", right as f32 / seen as f32);
    }
    Ok(())
}

/// The arrays are views of shared memory, which goes back to the daemon when the batch is dropped.
fn views(batch: &Batch) -> Result<(ArrayView2<'_, f32>, ArrayView1<'_, u8>)> {
    Ok((batch.array("point")?.into_dimensionality()?, batch.array("label")?.into_dimensionality()?))
}

/// A number from -1 to 1 that looks random.
fn noise(seed: usize) -> f32 {
    ((seed as f64 * 12.9898).sin() * 43758.5453).fract() as f32
}

fn make_spirals(points: &Path, labels: &Path) -> Result<()> {
    let point = |at: usize| {
        let (arm, radius) = ((at % CLASSES) as f32 / CLASSES as f32, at as f32 / POINTS as f32);
        let angle = TAU * (arm + 0.7 * radius) + 0.4 * noise(at);
        [radius * angle.cos(), radius * angle.sin()]
    };
    let coordinates = (0..POINTS).flat_map(point).flat_map(f32::to_le_bytes);
    save(points, "<f4", &format!("({POINTS}, 2)"), coordinates)?;
    save(labels, "|u1", &format!("({POINTS},)"), (0..POINTS).map(|at| (at % CLASSES) as u8))
}

/// Writes an `.npy` file with a header of 128 bytes.
fn save(path: &Path, dtype: &str, shape: &str, bytes: impl Iterator<Item = u8>) -> Result<()> {
    let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape}}}");
    let mut file = b"\x93NUMPY\x01\x00\x76\x00".to_vec();
    file.extend(format!("{header:<117}\n").bytes().chain(bytes));
    Ok(std::fs::write(path, file)?)
}

struct Layer {
    weights: Array2<f32>,
    biases: Array1<f32>,
}

impl Layer {
    fn new(inputs: usize, outputs: usize) -> Layer {
        let scale = (3.0 / inputs as f32).sqrt();
        let weight = |(from, to)| scale * noise(1 + from * outputs + to);
        Layer {
            weights: Array2::from_shape_fn((inputs, outputs), weight),
            biases: Array1::zeros(outputs),
        }
    }

    fn forward(&self, input: ArrayView2<f32>) -> Array2<f32> {
        input.dot(&self.weights) + &self.biases
    }

    /// Takes one step against `slope`, the loss's gradient at the output, and returns that at the input.
    fn backward(&mut self, input: ArrayView2<f32>, slope: &Array2<f32>) -> Array2<f32> {
        let at_input = slope.dot(&self.weights.t());
        self.weights.scaled_add(-RATE, &input.t().dot(slope));
        self.biases.scaled_add(-RATE, &slope.sum_axis(Axis(0)));
        at_input
    }
}

struct Network {
    inner: Layer,
    outer: Layer,
}

impl Network {
    fn new() -> Network {
        Network { inner: Layer::new(2, HIDDEN), outer: Layer::new(HIDDEN, CLASSES) }
    }

    /// The hidden layer's values, and each class's probability.
    fn forward(&self, points: ArrayView2<f32>) -> (Array2<f32>, Array2<f32>) {
        let hidden = self.inner.forward(points).mapv(|value| value.max(0.0));
        let mut odds = self.outer.forward(hidden.view());
        for mut row in odds.rows_mut() {
            let most = row.fold(f32::MIN, |most, &score| most.max(score));
            row.mapv_inplace(|score| (score - most).exp());
            row /= row.sum();
        }
        (hidden, odds)
    }

    /// One step of gradient descent on the mean cross-entropy.
    fn learn(&mut self, points: ArrayView2<f32>, labels: ArrayView1<u8>) {
        let (hidden, mut slope) = self.forward(points);
        labels.indexed_iter().for_each(|(row, &label)| slope[(row, label.into())] -= 1.0);
        slope /= labels.len() as f32;
        let is_active = hidden.mapv(|value| f32::from(value > 0.0));
        let slope = self.outer.backward(hidden.view(), &slope) * is_active;
        self.inner.backward(points, &slope);
    }

    fn count_right(&self, points: ArrayView2<f32>, labels: ArrayView1<u8>) -> usize {
        let (_, odds) = self.forward(points);
        let rows = odds.rows().into_iter().zip(labels);
        rows.filter(|(row, label)| row.iter().all(|&other| other <= row[usize::from(**label)]))
            .count()
    }
}
