//! Turning the numbers of an image back into levels that a screen can show.

use ringfeed::DType;
use serde_json::Value;

/// How far outside 0 to 1 rounding may take a value, in bfloat16 too.
const SLACK: f64 = 0.02;

/// A level is `value * gain + bias`, with each channel's own or one for all.
pub struct Tones {
    gains: Vec<f64>,
    biases: Vec<f64>,
    /// In the user's words.
    pub how: String,
}

fn numbers(value: &Value) -> Option<Vec<f64>> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter()
        .map(|number| Some(number.as_f64()? * 255.0))
        .collect::<Option<Vec<_>>>()
        .filter(|all| !all.is_empty())
}

impl Tones {
    /// For the field `name`. `spans` has the least and the greatest real value of each channel.
    pub fn of(name: &str, dtype: DType, spans: &[(f64, f64)], ops: &Value) -> Tones {
        let linear = |gain, bias, how: &str| Tones {
            gains: vec![gain],
            biases: vec![bias],
            how: how.into(),
        };
        if dtype == DType::U8 {
            return linear(1.0, 0.0, "as they are");
        }
        // An op that names no field may be another's. Then its inverse seldom fits.
        let is_own = |op: &&Value| {
            let written = op.get("output").or(op.get("field"));
            op["op"] == "normalize" && written.is_none_or(|written| written == name)
        };
        let ops = ops.as_array().map_or(&[][..], Vec::as_slice);
        // What is erased after `normalize` need not be any level.
        let mut since = ops.iter().rev().take_while(|op| !is_own(op));
        let is_erased = since.any(|op| op["op"] == "random_erasing");
        let undone = ops.iter().rev().filter(is_own).filter_map(|op| {
            let (gains, biases) = (numbers(&op["std"])?, numbers(&op["mean"])?);
            Some(Tones { gains, biases, how: "with normalize undone".into() })
        });
        if let Some(tones) = undone.clone().next().filter(|it| is_erased && it.suits(spans)) {
            return tones;
        }
        let colours = (spans.len() >= 3).then(|| linear(1.0, 0.0, "as they are"));
        let mut likely =
            undone.chain([linear(255.0, 0.0, "with 0 black and 1 white")]).chain(colours);
        likely.find(|tones| tones.holds(spans)).unwrap_or_else(|| {
            let low = spans.iter().map(|span| span.0).fold(f64::INFINITY, f64::min);
            let high = spans.iter().map(|span| span.1).fold(low, f64::max);
            let gain = if high > low { 255.0 / (high - low) } else { 0.0 };
            linear(
                gain,
                -low * gain,
                &format!("with {} black and {} white", low as f32, high as f32),
            )
        })
    }

    fn suits(&self, spans: &[(f64, f64)]) -> bool {
        [&self.gains, &self.biases].iter().all(|each| each.len() == 1 || each.len() == spans.len())
    }

    fn holds(&self, spans: &[(f64, f64)]) -> bool {
        let fits = |level: f64| (-SLACK..=1.0 + SLACK).contains(&(level / 255.0));
        self.suits(spans)
            && (spans.iter().enumerate())
                .all(|(at, span)| fits(self.level(span.0, at)) && fits(self.level(span.1, at)))
    }

    pub fn level(&self, value: f64, channel: usize) -> f64 {
        value * self.gains[channel % self.gains.len()] + self.biases[channel % self.biases.len()]
    }
}
