//! What the fuzz targets share: values made from the fuzzer's bytes, and a plan to run.

use std::sync::Arc;

use libfuzzer_sys::arbitrary::Unstructured;
use ringfeed_array::{DType, Field};
use ringfeed_plan::{Content, Mark, Order, Rank};
use ringfeed_protocol::message::Description;
use ringfeed_protocol::outline::{self, Extent, LengthTable, Outline};
use ringfeed_protocol::planning::Planning;
use ringfeed_protocol::spec::StreamSpec;
use serde_json::{Value, json};

/// The fuzzer's bytes, read as choices. Zeros choose what an honest peer would say.
pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Input<'a> {
        Input(Unstructured::new(bytes))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.arbitrary().unwrap_or(0)
    }

    pub fn below(&mut self, count: usize) -> usize {
        usize::from(self.byte()) % count
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn sometimes(&mut self) -> bool {
        self.byte() % 4 == 3
    }

    pub fn rarely(&mut self) -> bool {
        self.byte() % 16 == 15
    }

    /// Mostly small; otherwise near a power of two, or anything.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..240 => u64::from(small % 12),
            240..252 => {
                let power = 1u64.checked_shl(self.below(65) as u32).unwrap_or(0);
                power.wrapping_sub(self.below(3) as u64)
            }
            _ => self.0.arbitrary().unwrap_or(0),
        }
    }

    pub fn size(&mut self) -> usize {
        self.number() as usize
    }

    pub fn list<T>(&mut self, most: usize, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| item(self)).collect()
    }

    /// Overwrites a few words of `bytes`.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.below(4) {
            let at = (usize::from(self.byte()) << 8 | usize::from(self.byte())) % bytes.len();
            bytes[at..]
                .iter_mut()
                .zip(self.number().to_le_bytes())
                .for_each(|(old, new)| *old = new);
        }
    }

    /// The fields `x`, `labels` and `z`, or the first of them.
    pub fn fields(&mut self) -> Vec<Field> {
        let names = &["x", "labels", "z"][..1 + self.below(3)];
        let field = |&name| {
            let mut axis = || self.sometimes().then(|| self.size());
            let axes = [axis(), axis(), axis()];
            match self.below(8) {
                7 => Field::bytes(name),
                _ => {
                    let dtype = if self.sometimes() { self.pick(DType::ALL) } else { DType::I32 };
                    Field::array(name, dtype, axes[..self.pick(&[1, 1, 1, 2, 0, 3])].into())
                }
            }
        };
        names.iter().map(field).collect()
    }

    /// A spec that is mostly valid, with batches and windows small enough to plan quickly.
    pub fn spec(&mut self) -> Value {
        let (size, length, window) = (1 + self.below(5), 1 + self.below(20), 1 + self.below(9));
        let mut batch = match self.below(3) {
            0 => json!({ "size": size, "key": self.sometimes().then_some("x") }),
            1 => json!({
                "max_elements": self.pick(&[length, 5 * length, i64::MAX as usize]),
                "min_elements": self.sometimes().then_some(length),
                "outliers": self.pick(&["keep", "drop", "error"]),
                "window": window,
                "key": "x",
            }),
            _ => json!({
                "pack": length,
                "size": size,
                "overlong": self.pick(&["error", "split", "truncate"]),
                "pack_fields": self.rarely().then_some(["labels"]),
                "window": window,
                "key": "x",
            }),
        };
        let concat = json!({ self.pick(&["x", "labels"]): self.below(2) });
        let extras = [
            ("lengths", json!("on_load")),
            ("last", json!("pad")),
            ("last", json!("drop")),
            ("sizes", json!([1, 3])),
            ("pad_to", json!([4, 16])),
            ("accumulate", json!(3)),
            ("axis", json!("last")),
            ("format", json!("hf")),
            ("concat", concat),
        ];
        for (key, value) in self.list(3, |input| input.pick(&extras)) {
            batch[key] = value;
        }
        json!({
            "source": {},
            "batch": batch,
            "shuffle": self.sometimes(),
            "even": !self.sometimes(),
            "steps_per_epoch": self.sometimes().then(|| 1 + self.below(20)),
            "shard": self.rarely().then_some("rank"),
            "on_error": self.pick(&["fail", "skip"]),
            "prefetch": 1 + self.below(3),
            "hang_seconds": 0.1,
        })
    }
}

/// Plans the start of an epoch of a small ragged source from `mark`, as a rank would.
pub fn plan(spec: &StreamSpec, rank: Rank, epoch: u64, mark: Mark) {
    const LEN: u32 = 61;
    let fields = vec![Field::array("x", DType::I32, vec![None]), Field::fixed("y", DType::U8, &[])];
    let Ok(keys) = spec.layout_keys(&fields) else { return };
    let table = LengthTable {
        columns: vec![(0..LEN).map(|sample| sample * 7 % 23).collect()],
        fields: vec![Some(vec![Extent::Column(0)]), None],
        ..LengthTable::default()
    };
    let blob = outline::write(&Order::of(LEN.into()), Some(&table), Default::default(), &[]);
    let outline = Outline::read(Arc::new(blob)).expect("it was just written");
    let (len, classes, warnings) = (LEN.into(), Vec::new(), Vec::new());
    let description =
        Description { len, fields, filters: false, classes, warnings, lookahead: (false, 0) };
    let planning = Planning::new(spec, &description, keys.key, outline, rank);
    let mut plan = planning.epoch(epoch, mark);
    let mut windows = plan.windows();
    for _ in 0..200 {
        let Some(item) = plan.pop() else {
            let positions = windows.next().expect("an epoch ends when its windows do");
            // Valid, and only slow.
            if positions.end - positions.start > 1 << 12 {
                return;
            }
            plan.feed(planning.window(epoch, positions));
            continue;
        };
        if let Content::Chunk(chunk) = &item.content {
            assert!(
                chunk.count <= chunk.rows && chunk.samples.iter().all(|pick| pick.sample < len)
            );
        }
        if item.ends_epoch {
            planning.count(epoch, mark);
            return;
        }
    }
}
