//! A slot whose header is damaged. A trainer makes views of raw memory from what is accepted.

#![no_main]

use ringfeed_array::{FieldKind, Shape, index, real_elements};
use ringfeed_fuzz::Input;
use ringfeed_protocol::form::{self, Output};
use ringfeed_protocol::header::{ALIGN, Column, Header};
use ringfeed_protocol::spec::StreamSpec;

const SLOT: usize = 1 << 14;

/// A header that would be sound, if the input's numbers were.
fn header(outputs: &[Output], input: &mut Input<'_>) -> Header {
    let (rows, mut end) = (1 + input.below(4), Header::room(outputs, 4));
    let column = |Output { field, merge, .. }: &Output| {
        let own: Shape =
            field.shape.iter().map(|axis| axis.unwrap_or_else(|| input.size())).collect();
        let extents = if field.is_fixed() { Vec::new() } else { own.repeat(rows) };
        let shape = merge.shape(own.clone(), rows, merge.span(&own).wrapping_mul(rows));
        let (strides, offset) = (index::contiguous_strides(&shape).unwrap_or_default(), end);
        end += index::byte_size(&shape, field.dtype).unwrap_or(0).min(SLOT).next_multiple_of(ALIGN);
        Column { dtype: field.dtype, shape, strides, offset, extents }
    };
    Header {
        generation: 1,
        step: 0,
        last_chunk: true,
        step_elements: Some(1),
        count: rows,
        rows,
        indices: vec![0; rows],
        sources: Vec::new(),
        columns: outputs.iter().map(column).collect(),
    }
}

fn check(header: &Header, outputs: &[Output], slot: &[u8]) {
    assert!(header.count <= header.rows && header.columns.len() == outputs.len());
    for (column, Output { field, merge, .. }) in header.columns.iter().zip(outputs) {
        assert!(column.dtype == field.dtype && column.offset.is_multiple_of(ALIGN));
        let bytes = &slot[column.range().unwrap()];
        if !column.shape.contains(&0) {
            let axes = column.shape.iter().zip(&column.strides);
            let last: usize = axes.map(|(extent, stride)| (extent - 1) * stride).sum();
            assert!((last + 1) * column.dtype.size() <= bytes.len());
        }
        if field.kind != FieldKind::Array {
            assert_eq!(column.extents.iter().sum::<usize>(), bytes.len());
        } else if !field.is_fixed() {
            let shapes: Vec<_> = column.extents.chunks(field.shape.len()).collect();
            real_elements(*merge, &column.shape, &shapes);
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut input = Input::new(bytes);
    let (is_raw, fields) = (input.rarely(), input.fields());
    let Ok(spec) = StreamSpec::parse(&input.spec(), "/".into()) else { return };
    let Ok(keys) = spec.layout_keys(&fields) else { return };
    let (outputs, mut slot) = (form::outputs(&spec, &fields, &keys), vec![0; SLOT]);
    let room = &mut slot[..Header::room(&outputs, 4)];
    if is_raw {
        room.fill_with(|| input.byte());
    } else {
        assert!(header(&outputs, &mut input).write(room), "a header does not fit its room");
        input.damage(room);
    }
    Header::read(&slot, &outputs).inspect(|header| check(header, &outputs, &slot));
});
