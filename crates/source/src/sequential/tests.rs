use std::cell::Cell;
use std::rc::Rc;

use super::*;
use crate::Source;

const PARTS: usize = 20;
const RECORDS: usize = 10;

/// From no bytes to several pages, and some that end exactly on a page.
fn record(index: usize) -> Vec<u8> {
    let len = [1 << 16, 0, 7, 150_000, 300][index % 5];
    (0..len).map(|at| (at * 31 + at / 251 + index) as u8).collect()
}

struct Shards {
    fields: [Field; 1],
    reads: Rc<Cell<usize>>,
}

impl Sequential for Shards {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn parts(&self) -> usize {
        PARTS
    }

    fn read(&mut self, part: usize, records: &mut Records<'_>) -> Result<(), SampleError> {
        self.reads.update(|reads| reads + 1);
        (0..RECORDS).try_for_each(|at| records.push(record(part * RECORDS + at)))
    }

    fn decode(&mut self, bytes: &[u8], row: usize, rows: &mut dyn Rows) -> Result<(), SampleError> {
        rows.set_slice(row, 0, bytes)
    }
}

struct OneRow(Vec<u8>);

impl Rows for OneRow {
    fn column(&mut self, _: usize) -> &mut [u8] {
        unreachable!("the field varies")
    }

    fn row(&mut self, _: usize, _: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        self.0.resize(shape[0], 0);
        Ok(&mut self.0)
    }
}

fn open(counts: &[u64]) -> (Indexed<Shards>, Rc<Cell<usize>>) {
    let reads = Rc::default();
    let shards = Shards { fields: [Field::bytes("x")], reads: Rc::clone(&reads) };
    (Indexed::new(shards, counts, Some(2)).unwrap(), reads)
}

fn check(source: &mut impl Source, index: usize) {
    let mut row = OneRow(Vec::new());
    source.get_into(&[index as u64], &mut row).unwrap();
    assert!(row.0 == record(index), "record {index} differs");
}

#[test]
fn a_pass_by_blocks_reads_each_part_once_and_holds_few() {
    let (mut source, reads) = open(&[RECORDS as u64; PARTS]);
    for (epoch, occurrence) in [(0, 0), (0, 1), (1, 1)] {
        source.set_epoch(epoch);
        source.set_occurrences(&[occurrence]);
        for position in 0..PARTS * RECORDS {
            let (run, at) = (position / (2 * RECORDS), position % (2 * RECORDS));
            check(&mut source, (2 * run + at % 2) * RECORDS + RECORDS - 1 - at / 2);
        }
        assert_eq!(reads.take(), PARTS);
    }
    let part: usize = (0..RECORDS).map(|index| record(index).len()).sum();
    assert!(source.spill.bytes() < 4 * part as u64);
}

#[test]
fn the_worst_order_reads_no_more_than_twice_the_parts() {
    let (mut source, reads) = open(&[RECORDS as u64; PARTS]);
    (0..PARTS * RECORDS).for_each(|at| check(&mut source, at % PARTS * RECORDS + at / PARTS));
    assert!(reads.get() <= 2 * PARTS, "{} reads", reads.get());
}

#[test]
fn a_part_that_has_changed_is_an_error_and_the_others_still_load() {
    let mut counts = [RECORDS as u64; PARTS];
    counts[PARTS - 1] += 1;
    let (mut source, _) = open(&counts);
    let error = source.get_into(&[source.len() - 1], &mut OneRow(Vec::new())).unwrap_err();
    assert!(error.to_string().starts_with("part 19 has 10 records, but had 11"), "{error}");
    assert!(error.is_io());
    check(&mut source, 3);
}
