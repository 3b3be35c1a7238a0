//! Made-up data. A sample is its own index, `id`, and values `x` that no other use of it has.

use std::sync::Arc;

use ringfeed_array::{DType, Field};
use ringfeed_plan::{Order, Purpose, Selection, key};
use ringfeed_protocol::message::Description;
use ringfeed_protocol::outline::{self, Extent, LengthTable, Outline};

use super::chance::Chance;

/// The longest sample, in units.
pub const LONGEST: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Fixed,
    Ragged,
    /// Padded on an inner axis, so never written straight into a slot.
    Inner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    None,
    Filtered,
    Bad,
    Kills,
    Hangs,
}

#[derive(Debug)]
pub struct Source {
    pub form: Form,
    /// Every length is a multiple of this.
    pub unit: usize,
    lengths: Vec<usize>,
    pub flaws: Vec<Flaw>,
    /// In a mix: where its second source starts.
    pub second: Option<u64>,
    pub nanos: u64,
}

impl Source {
    pub fn new(chance: &mut Chance) -> Source {
        let form =
            chance.pick(&[Form::Fixed, Form::Ragged, Form::Ragged, Form::Ragged, Form::Inner]);
        let (len, unit) = (chance.within(8..=48), chance.pick(&[1, 8, 64]));
        let length = |_| unit * if form == Form::Fixed { 5 } else { chance.within(0..=LONGEST) };
        let lengths = (0..len).map(length).collect();
        let mut flaws = vec![Flaw::None; len];
        for (flaw, odds, most) in [
            (Flaw::Filtered, 3, len / 2),
            (Flaw::Bad, 3, 4),
            (Flaw::Kills, 8, 1),
            (Flaw::Hangs, 12, 1),
        ] {
            if chance.one_in(odds) {
                (0..chance.within(1..=most)).for_each(|_| flaws[chance.within(0..=len - 1)] = flaw);
            }
        }
        let second = chance.one_in(5).then(|| chance.within(4..=len - 4) as u64);
        Source {
            form,
            unit,
            lengths,
            flaws,
            second,
            nanos: chance.pick(&[1000, 400_000, 5_000_000]),
        }
    }

    pub fn len(&self) -> u64 {
        self.lengths.len() as u64
    }

    pub fn can_fail(&self) -> bool {
        self.flaws.iter().any(|flaw| !matches!(flaw, Flaw::None | Flaw::Filtered))
    }

    /// As the core names it.
    pub fn name(&self, sample: u64) -> String {
        match self.second {
            None => format!("sample {sample}"),
            Some(second) if sample < second => format!("sample {sample} of source 0"),
            Some(second) => format!("sample {} of source 1", sample - second),
        }
    }

    pub fn shape(&self, sample: u64) -> Vec<usize> {
        let length = self.lengths[sample as usize];
        if self.form == Form::Inner { vec![2, length] } else { vec![length] }
    }

    pub fn bytes(&self, sample: u64, epoch: u64, occurrence: u64) -> Vec<u8> {
        let first = key(Purpose::Op, &[epoch, sample, occurrence]) as u32;
        let count = self.shape(sample).iter().product::<usize>() as u32;
        (0..count).flat_map(|at| first.wrapping_add(at).to_ne_bytes()).collect()
    }

    pub fn description(&self) -> Description {
        let shape = match self.form {
            Form::Fixed => vec![Some(self.lengths[0])],
            Form::Ragged => vec![None],
            Form::Inner => vec![Some(2), None],
        };
        Description {
            len: self.len(),
            fields: vec![Field::fixed("id", DType::I64, &[]), Field::array("x", DType::I32, shape)],
            filters: self.flaws.contains(&Flaw::Filtered),
            classes: Vec::new(),
            warnings: Vec::new(),
            lookahead: (self.len().is_multiple_of(2), self.len() % 5),
        }
    }

    pub fn outline(&self, with_lengths: bool) -> Outline {
        let order = match self.second {
            None => Order::of(self.len()),
            Some(second) => {
                let parts = [(second, 1.0), (self.len() - second, 2.0)];
                Order::mix(parts.map(|(len, weight)| (Selection::all(len), weight)).into()).unwrap()
            }
        };
        let axes = match self.form {
            Form::Fixed => None,
            Form::Ragged => Some(vec![Extent::Column(0)]),
            Form::Inner => Some(vec![Extent::Fixed(2), Extent::Column(0)]),
        };
        let kept = self.flaws.iter().map(|&flaw| flaw != Flaw::Filtered).collect();
        let table = LengthTable {
            columns: vec![self.lengths.iter().map(|&length| length as u32).collect()],
            fields: vec![None, axes],
            kept: self.flaws.contains(&Flaw::Filtered).then_some(kept),
            stand_ins: None,
        };
        let stamps = outline::Stamps { share: 1, cache: self.len().into() };
        let digests = outline::Digests { stamps, ..Default::default() };
        let blob = outline::write(&order, with_lengths.then_some(&table), digests, &[]);
        Outline::read(Arc::new(blob)).unwrap()
    }
}
