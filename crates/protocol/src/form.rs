//! The form of a stream's batches: which arrays they have, and what goes into each.

use ringfeed_array::{DType, Field, FieldKind, Merge};
use ringfeed_plan::Batching;

use crate::spec::{LayoutKeys, StreamSpec};

/// One array of every batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// Its name and dtype, and the shape of one row.
    pub field: Field,
    pub merge: Merge,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The field at this position, with one row for each sample.
    Field(usize),
    /// The same, with several samples in a row.
    Packed(usize),
    /// Each element's position in its sample.
    Positions,
    /// Which sample of its row each element is in, from 1; 0 for padding.
    Segments,
    /// Where the samples start in the flattened batch, and where the last ends.
    Boundaries,
    /// 1 for each real element of the key field.
    Attention,
    /// A number: the largest distance between boundaries.
    Longest,
    /// A number: false.
    False,
}

impl Output {
    /// The field whose samples it holds, if any.
    pub fn source(&self) -> Option<usize> {
        match self.role {
            Role::Field(field) | Role::Packed(field) => Some(field),
            _ => None,
        }
    }
}

/// What transformers' causal language models call their labels.
pub const HF_LABELS: &str = "labels";

/// The outputs of `spec`'s batches, given the fields of its samples.
pub fn outputs(spec: &StreamSpec, fields: &[Field], keys: &LayoutKeys) -> Vec<Output> {
    let is_packed = matches!(spec.rules.batching, Batching::Packed(_));
    let plain = |at: usize| {
        let mut field = fields[at].clone();
        let merge = match keys.concat[at] {
            _ if field.kind != FieldKind::Array => Merge::Concat(0),
            Some(axis) => Merge::Concat(axis),
            None if spec.batch_last => Merge::Last,
            None => Merge::First,
        };
        let packed = is_packed && keys.packed[at];
        if let Some(length) = field.shape.first_mut()
            && (packed || (keys.key == Some(at) && !spec.rules.pad_to.is_empty()))
        {
            *length = None;
        }
        Output { field, merge, role: if packed { Role::Packed(at) } else { Role::Field(at) } }
    };
    let made = |&(name, dtype, role): &(&str, DType, Role)| Output {
        field: Field::fixed(name, dtype, &[]),
        merge: Merge::First,
        role,
    };
    let (mut outputs, extra): (Vec<Output>, &[_]) = match (keys.key.filter(|_| spec.hf), is_packed)
    {
        (None, false) => ((0..fields.len()).map(plain).collect(), &[]),
        (None, true) => ((0..fields.len()).map(plain).collect(), &PACKED),
        (Some(key), _) => {
            let labels = fields.iter().position(|field| field.name == HF_LABELS).unwrap_or(key);
            let widened = |(name, at): (&str, usize)| {
                let field = Field::array(name, DType::I64, vec![None]);
                Output { field, ..plain(at) }
            };
            let both = [("input_ids", key), (HF_LABELS, labels)].map(widened).into();
            (both, if is_packed { &HF_PACKED } else { &HF })
        }
    };
    outputs.extend(extra.iter().map(made));
    outputs
}

/// What packing adds to a batch.
pub(crate) const PACKED: [(&str, DType, Role); 3] = [
    ("position_ids", DType::I32, Role::Positions),
    ("segment_ids", DType::I32, Role::Segments),
    ("cu_seqlens", DType::I32, Role::Boundaries),
];

const HF: [(&str, DType, Role); 1] = [("attention_mask", DType::I64, Role::Attention)];

/// An attention mask would let the samples of a row attend to each other, and so would a cache.
const HF_PACKED: [(&str, DType, Role); 6] = [
    ("position_ids", DType::I64, Role::Positions),
    ("cu_seq_lens_q", DType::I32, Role::Boundaries),
    ("cu_seq_lens_k", DType::I32, Role::Boundaries),
    ("max_length_q", DType::I64, Role::Longest),
    ("max_length_k", DType::I64, Role::Longest),
    ("use_cache", DType::Bool, Role::False),
];
