//! Tests on files made byte by byte. The Python tests compare with NumPy itself.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::Arc;
use std::time::SystemTime;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::json;
use tempfile::tempdir;

use super::*;
use crate::sources::testing::{load, table};

/// The bytes that are likeliest to mislead the parser.
const SYNTAX: &[u8] = b"09(,)[{}'\\: L\0\xff";

fn with_header(text: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x02\0", &(text.len() as u32).to_le_bytes()[..], text.as_bytes(), data].concat()
}

fn npy(descr: &str, fortran: bool, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let order = if fortran { "True" } else { "False" };
    let shape: String = shape.iter().map(|extent| format!("{extent},")).collect();
    let text = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape}), }}\n");
    with_header(&text, data)
}

fn read_header(bytes: &[u8]) -> Result<Header, String> {
    Header::read(bytes, bytes.len() as u64)
}

/// Indexes every file in `folder` as one field, and gives what opens that index.
fn indexed(folder: &Path) -> impl Fn() -> Opened + use<> {
    let source = json!({"kind": "npy", "fields": {"x": "*"}});
    let gate = Gate::unconfined(folder);
    let bytes: Index = Arc::new(index(&table(&source), &gate).unwrap());
    move || open(&table(&source), bytes.clone(), &gate)
}

/// The elements of `values`, a C-order array, with the first axis varying fastest.
fn in_fortran_order<'a>(values: &[&'a [u8]], shape: &[usize]) -> Vec<&'a [u8]> {
    let strides = ringfeed_array::index::contiguous_strides(shape).unwrap();
    let place = |mut rest: usize| {
        let axes = shape.iter().zip(&strides);
        axes.map(|(extent, stride)| {
            let position = rest % extent;
            rest /= extent;
            position * stride
        })
        .sum::<usize>()
    };
    (0..values.len()).map(|position| values[place(position)]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

    #[test]
    fn files_of_any_layout_join_into_one_array(
        size in prop::sample::select(&[1usize, 2, 4, 8][..]),
        row_shape in vec(0usize..7, 0..4),
        files in vec((0usize..5, any::<bool>(), any::<bool>()), 1..5),
        picks in vec(any::<prop::sample::Index>(), 0..40),
    ) {
        let folder = tempdir().unwrap();
        let row_bytes = row_shape.iter().product::<usize>() * size;
        let mut whole = Vec::new();
        for (number, &(rows, fortran, big)) in files.iter().enumerate() {
            let start = whole.len();
            whole.extend((start..start + rows * row_bytes).map(|n| (n % 251) as u8));
            let shape = [&[rows], &row_shape[..]].concat();
            let mut values: Vec<_> = whole[start..].chunks(size).collect();
            if fortran {
                values = in_fortran_order(&values, &shape);
            }
            let mut data = values.concat();
            if big != cfg!(target_endian = "big") {
                data.chunks_mut(size).for_each(<[u8]>::reverse);
            }
            let descr = format!("{}u{size}", if big { '>' } else { '<' });
            fs::write(folder.path().join(number.to_string()), npy(&descr, fortran, &shape, &data))?;
        }
        let mut source = indexed(folder.path())()?;
        let len = files.iter().map(|file| file.0).sum();
        prop_assert_eq!(source.len(), len as u64);
        let rows: Vec<_> = picks.iter().filter(|_| len > 0).map(|pick| pick.index(len)).collect();
        let expected: Vec<_> =
            rows.iter().map(|row| &whole[row * row_bytes..][..row_bytes]).collect();
        let indices: Vec<_> = rows.iter().map(|&row| row as u64).collect();
        prop_assert_eq!(load(&mut *source, &indices).unwrap(), [expected.concat()]);
    }

    #[test]
    fn a_damaged_header_is_refused_or_stays_within_the_file(
        damage in vec((any::<prop::sample::Index>(), prop::sample::select(SYNTAX)), 1..3),
    ) {
        let mut bytes = npy("<f4", true, &[2, 3], &[0; 24]);
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        if let Ok(header) = read_header(&bytes) {
            prop_assert_eq!(header.start + header.rows as usize * header.row_bytes, header.end);
            prop_assert!(header.end <= bytes.len());
        }
    }
}

#[test]
fn headers_from_other_writers_are_read() {
    for text in [
        "{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 3L), }",
        "{u'descr': u'<i2', u'fortran_order': False, u'shape': (2, 3)}",
        "{\"shape\":[2,3],\n\t\"fortran_order\":False,\"descr\":\"=i2\"}   \n",
    ] {
        let header = read_header(&with_header(text, &[0; 12])).unwrap();
        assert_eq!((header.dtype.name(), header.rows, header.row_shape), ("int16", 2, vec![3]));
    }
}

#[test]
fn absurd_headers_are_refused() {
    let shaped = |shape| {
        with_header(&format!("{{'descr': '<f8', 'fortran_order': False, 'shape': {shape}}}"), &[])
    };
    for (bytes, message) in [
        (b"\x93NUMPY\x02\0\xff\xff\xff\xff".to_vec(), "claims 4294967295 bytes and the limit"),
        (b"\x93NUMPY\x09\0".to_vec(), "format version 9.0"),
        (b"\x93NUMPY\x01\0\x40\0{'de".to_vec(), "cut short inside its header"),
        (with_header(&"(".repeat(500_000), &[]), "nested deeper than the limit of 32"),
        (with_header("{'descr': '<f8", &[]), "damaged at character 10"),
        (with_header("[]", &[]), "no valid 'descr'"),
        (shaped("(-1,)"), "no valid 'shape'"),
        (shaped("(1.5,)"), "no valid 'shape'"),
        (shaped("(99999999999999999999,)"), "no valid 'shape'"),
        (shaped("(4294967296, 4294967296)"), "no file can hold"),
        (shaped("(0, 4294967296, 4294967296)"), "no file can hold"),
        (npy("|u1", false, &[1; 33], &[0]), "33 axes and the limit is 32"),
    ] {
        let error = read_header(&bytes).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_file_of_terabytes_is_read_in_bounded_memory() {
    const ROWS: u64 = 1 << 39;
    let folder = tempdir().unwrap();
    let header = npy("=u8", false, &[ROWS as usize], &[]);
    let file = File::create(folder.path().join("x.npy")).unwrap();
    file.write_all_at(&header, 0).unwrap();
    file.write_all_at(&[7; 8], header.len() as u64 + (ROWS - 1) * 8).unwrap();
    let mut source = indexed(folder.path())().unwrap();
    assert_eq!(load(&mut *source, &[ROWS - 1, 5]).unwrap(), [[[7; 8], [0; 8]].concat()]);

    // These rows are 8 MiB apart, so together they need 64 MiB of page tables.
    load(&mut *source, &(0..16_384).map(|n| n << 20).collect::<Vec<_>>()).unwrap();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split_whitespace().skip_while(|&word| word != "VmPTE:").nth(1).unwrap();
    assert!(kib.parse::<u32>().unwrap() < 32 << 10, "{kib} KiB");
}

#[test]
fn more_files_than_stay_mapped_are_all_read() {
    let folder = tempdir().unwrap();
    let count = column::MAX_MAPPED as u16 + 1000;
    for n in 0..count {
        fs::write(folder.path().join(n.to_string()), npy("=u2", false, &[1], &n.to_ne_bytes()))
            .unwrap();
    }
    let mut source = indexed(folder.path())().unwrap();
    let order: Vec<_> = (0..count).chain(0..count).collect();
    let indices: Vec<_> = order.iter().map(|&n| n.into()).collect();
    assert_eq!(load(&mut *source, &indices).unwrap(), [bytemuck::cast_slice::<_, u8>(&order)]);
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.matches(folder.path().to_str().unwrap()).count() <= column::MAX_MAPPED);
}

#[test]
fn a_file_that_changes_gives_errors_and_never_rows() {
    let bytes = npy("|u1", false, &[4, 100_000], &[1; 400_000]);
    let writer = |path: &Path| File::options().write(true).open(path).unwrap();
    let replace = |path: &Path| {
        fs::copy(path, path.with_extension("new")).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    };
    type Change<'a> = &'a dyn Fn(&Path);
    let changes: [(&str, Change); 4] = [
        ("was cut short", &|path| writer(path).set_len(10).unwrap()),
        ("was changed", &|path| writer(path).write_all_at(&[2], 500).unwrap()),
        ("was replaced", &replace),
        ("was removed", &|path| fs::remove_file(path).unwrap()),
    ];
    for (message, change) in changes {
        let folder = tempdir().unwrap();
        let path = folder.path().join("x.npy");
        fs::write(&path, &bytes).unwrap();
        fs::write(folder.path().join("y.npy"), &bytes).unwrap();
        // Otherwise the change could come within the same tick of the file system's clock.
        writer(&path).set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let open = indexed(folder.path());
        let (mut mapped, mut unmapped) = (open().unwrap(), open().unwrap());
        load(&mut *mapped, &[3]).unwrap();
        change(&path);
        assert!(load(&mut *mapped, &[3]).unwrap_err().is_io());
        for error in [
            load(&mut *mapped, &[4, 3, 0]).unwrap_err().to_string(),
            load(&mut *mapped, &[1]).unwrap_err().to_string(),
            load(&mut *unmapped, &[1]).unwrap_err().to_string(),
            open().err().unwrap().to_string(),
        ] {
            assert!(error.contains("x.npy") && error.contains(message), "{error}");
        }
    }
}

#[test]
fn a_new_link_or_mode_is_no_change() {
    let folder = tempdir().unwrap();
    let [a, b, backup] = ["a", "b", ".backup"].map(|name| folder.path().join(name));
    fs::write(a, npy("|b1", false, &[1], &[0])).unwrap();
    fs::write(&b, npy("|b1", false, &[1], &[200])).unwrap();
    let mut source = indexed(folder.path())().unwrap();
    load(&mut *source, &[0, 1]).unwrap();
    fs::hard_link(&b, backup).unwrap();
    fs::set_permissions(&b, fs::Permissions::from_mode(0o400)).unwrap();
    assert_eq!(load(&mut *source, &[0, 1]).unwrap(), [[0, 1]]);
}

#[test]
fn the_zeros_that_stand_in_after_a_fault_are_never_delivered() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let bytes = npy("|u1", false, &[2, 100_000], &[1; 200_000]);
    let file = File::create(&path).unwrap();
    let restore = || {
        file.write_all_at(&bytes, 0).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    };
    restore();
    let mut source = indexed(folder.path())().unwrap();
    load(&mut *source, &[0]).unwrap();
    file.set_len(0).unwrap();
    load(&mut *source, &[1]).unwrap_err();
    restore();
    assert_eq!(load(&mut *source, &[1]).unwrap(), [[1; 100_000]]);
}
