use super::Extent::{Column, Fixed};
use super::*;

const DIGESTS: Digests =
    Digests { data: 7, files: 8, ops: 9, stamps: Stamps { share: 10, cache: 11 << 64 } };

fn table() -> LengthTable {
    LengthTable {
        columns: vec![(0..10).collect(), (100..110).collect()],
        fields: vec![None, Some(vec![Column(1), Fixed(3), Column(0)])],
        kept: Some((0..10).map(|sample| sample % 3 != 0).collect()),
        stand_ins: None,
    }
}

fn with_stand_ins() -> LengthTable {
    let values = (0..10).map(|at| if at == 4 { StandIns::NONE } else { at << 40 }).collect();
    let flaws = vec![Flaw::new(4, "name", "why")];
    LengthTable { stand_ins: Some(StandIns { values, flaws }), ..table() }
}

#[test]
fn stand_ins_read_back_and_are_part_of_the_data() {
    let blob = write(&Order::of(10), Some(&with_stand_ins()), DIGESTS, b"");
    let Outline { lengths, digests, .. } = Outline::read(Arc::new(blob)).unwrap();
    let lengths = lengths.unwrap();
    assert_eq!([0, 4, 9, 10].map(|at| lengths.stand_in(at)), [Some(0), None, Some(9 << 40), None]);
    assert_eq!([3, 4].map(|at| lengths.flaw(at).map(|flaw| &*flaw.why)), [None, Some("why")]);
    assert_eq!(Vec::from_iter((0..10).filter(|&sample| !lengths.keeps(sample))), [0, 3, 6, 9]);
    assert_ne!(digests.data, DIGESTS.data);
}

#[test]
fn a_blob_reads_back() {
    let blob: Blob = Arc::new(write(&Order::of(10), Some(&table()), DIGESTS, b"the source's"));
    let Outline { order, lengths, digests } = Outline::read(Arc::clone(&blob)).unwrap();
    let (lengths, mut shapes) = (lengths.unwrap(), vec![7]);
    assert_eq!((order.len(), digests), (10, DIGESTS));
    assert_eq!([0, 1, 2].map(|field| lengths.knows(field)), [false, true, false]);
    lengths.extents(1, &[9, 2, 10], &mut shapes);
    assert_eq!(shapes, [7, 109, 3, 9, 102, 3, 2, 0, 3, 0]);
    assert!(lengths.filters());
    assert_eq!(Vec::from_iter((0..10).filter(|&sample| !lengths.keeps(sample))), [0, 3, 6, 9]);

    let own = source_index(Arc::clone(&blob)).unwrap();
    assert_eq!((*own).as_ref(), b"the source's");
    assert_eq!(((*own).as_ref().as_ptr().addr() - (*blob).as_ref().as_ptr().addr()) % 64, 0);
}

#[test]
fn lengths_and_filters_may_be_left_out() {
    let read = |table| {
        Outline::read(Arc::new(write(&Order::of(10), table, DIGESTS, b""))).unwrap().lengths
    };
    assert!(read(None).is_none());
    let unfiltered = LengthTable { kept: None, ..table() };
    let lengths = read(Some(&unfiltered)).unwrap();
    assert!(!lengths.filters() && lengths.keeps(0));
}

#[test]
fn a_table_of_another_length_is_refused() {
    assert!(Outline::read(Arc::new(write(&Order::of(11), Some(&table()), DIGESTS, b""))).is_none());
}

#[test]
fn no_damage_causes_a_panic() {
    let whole = write(&Order::of(10), Some(&with_stand_ins()), DIGESTS, b"index");
    for place in 0..whole.len() {
        assert!(Outline::read(Arc::new(whole[..place].to_vec())).is_none());
        for byte in [0, 1, 2, 0x7f, 0xff] {
            let mut damaged = whole.clone();
            damaged[place] = byte;
            let Some(Outline { order, lengths: Some(lengths), .. }) =
                Outline::read(Arc::new(damaged))
            else {
                continue;
            };
            for pick in order.at(0, 0..20) {
                lengths.keeps(pick.sample);
                lengths.stand_in(pick.sample);
                (0..3).for_each(|field| lengths.extents(field, &[pick.sample], &mut Vec::new()));
            }
        }
    }
}
