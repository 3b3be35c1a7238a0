//! Crops, flips and resizes: their randomness, and that fusing them changes nothing.

use proptest::prelude::*;
use proptest::sample::select;
use ringfeed_source::{DType, Field};
use serde_json::{Value, json};

use crate::memory::{Array, Memory};
use crate::{first, fused_and_unfused, images, load, seeded};

/// Any op that moves pixels, with arguments that suit every image.
pub fn any_move() -> impl Strategy<Value = Value> {
    let size = || [1..40usize, 1..40usize];
    let filter = || select(&["nearest", "nearest-exact", "bilinear", "bicubic", "lanczos"][..]);
    let border = select(&["constant", "edge", "reflect", "symmetric"][..]);
    prop_oneof![
        Just(json!({ "op": "random_hflip", "p": 0.8 })),
        size().prop_map(|size| json!({ "op": "center_crop", "size": size })),
        (1..40usize).prop_map(|size| json!({ "op": "resize", "size": size, "max_size": 60 })),
        (size(), filter(), any::<bool>()).prop_map(|(size, filter, antialias)| json!({
            "op": "random_resized_crop", "size": size, "interpolation": filter,
            "antialias": antialias
        })),
        (size(), [0..9usize, 0..9, 0..9, 0..9], border).prop_map(|(size, padding, border)| json!({
            "op": "random_crop", "size": size, "padding": padding, "pad_if_needed": true,
            "padding_mode": border, "fill": 9
        })),
    ]
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn fusing_grouping_and_order_change_no_byte(
        shape in (5..50usize, 5..50usize, 1..6usize),
        mut ops in prop::collection::vec(any_move(), 1..5),
        split_at in 0..8usize,
    ) {
        if split_at <= ops.len() {
            ops.insert(split_at, json!({ "op": "channels_first" }));
        }
        let memory = images(&[shape.0, shape.1, shape.2], 3);
        let [mut fused, mut unfused] = fused_and_unfused(&ops).map(|ops| memory.ops(ops).unwrap());
        let together = load(&mut *fused, &[0, 1, 2]).unwrap();
        for index in [2, 0, 1] {
            let alone = load(&mut *unfused, &[index]).unwrap();
            prop_assert_eq!(&alone[0][0], &together[index as usize][0]);
        }
    }
}

#[test]
fn borders_follow_numpy() {
    let row = Memory::default()
        .with(Field::fixed("image", DType::I16, &[1, 3]), [Array::new(&[1, 3], &[1i16, 2, 3])]);
    for (mode, expected) in [
        ("constant", [-7i16, -7, -7, -7, 1, 2, 3, -7, -7]),
        ("edge", [1, 1, 1, 1, 1, 2, 3, 3, 3]),
        ("reflect", [1, 2, 3, 2, 1, 2, 3, 2, 1]),
        ("symmetric", [3, 3, 2, 1, 1, 2, 3, 3, 2]),
    ] {
        let ops = json!([{
            "op": "random_crop", "size": [1, 9], "padding": [4, 0, 2, 0],
            "padding_mode": mode, "fill": -7
        }]);
        assert_eq!(first(&row, ops).unwrap(), Array::new(&[1, 9], &expected), "{mode}");
    }
}

/// Images whose pixels hold their own row and column.
fn coordinates() -> Memory {
    let pixels: Vec<_> = (0..200u8).flat_map(|y| (0..250).map(move |x| [y, x])).collect();
    let image = Array::new(&[200, 250, 2], &pixels);
    Memory::default().with(Field::fixed("image", DType::U8, &image.shape), vec![image; 4])
}

/// These values are the same in every release, or a resumed run would see other samples.
#[test]
fn random_choices_match_their_golden_vectors() {
    let corners = |ops: &Value, seed, epoch| {
        let mut source = coordinates().seeded(ops.clone(), seed).unwrap();
        source.set_epoch(epoch);
        let samples = load(&mut *source, &[0, 1, 2, 3]).unwrap();
        samples.iter().map(|fields| [fields[0].bytes[0], fields[0].bytes[1]]).collect::<Vec<_>>()
    };
    let crop = json!([{ "op": "random_crop", "size": 1 }]);
    let second = json!([{ "op": "random_hflip", "p": 0 }, crop[0]]);
    let resized = json!([{ "op": "random_resized_crop", "size": 2, "interpolation": "nearest" }]);
    let flip = json!([{ "op": "random_hflip" }]);
    let got = [
        corners(&crop, 0, 0),
        corners(&crop, 1, 0),
        corners(&crop, 0, 1),
        corners(&second, 0, 0),
        corners(&resized, 0, 0),
        corners(&flip, 0, 0),
    ];
    let golden = [
        [[78, 44], [15, 90], [161, 159], [101, 205]],
        [[141, 150], [83, 141], [177, 161], [51, 39]],
        [[186, 146], [37, 201], [24, 184], [143, 249]],
        [[178, 156], [52, 189], [140, 32], [48, 181]],
        [[30, 12], [35, 20], [4, 11], [12, 20]],
        [[0, 249], [0, 249], [0, 0], [0, 0]],
    ];
    assert_eq!(got, golden);
}

#[test]
fn an_image_that_an_op_cannot_take_is_named() {
    let shapes = [[9, 9], [3, 9], [0, 9], [1, 60_000]];
    let images = shapes.map(|shape| Array::new(&shape, &vec![0u8; shape[0] * shape[1]]));
    let memory = Memory::default().with(Field::array("image", DType::U8, vec![None; 2]), images);
    let error = |op, index| load(&mut *memory.ops(json!([op])).unwrap(), &[0, index]).unwrap_err();
    let crop = json!({ "op": "random_crop", "size": 4 });
    for (error, start) in [
        (
            error(crop.clone(), 1),
            "cannot transform sample 1: ops[0]: an image of 3 x 9 is too small",
        ),
        (error(crop, 2), "cannot transform sample 2: the image is 0 x 9 pixels"),
        (
            error(json!({ "op": "resize", "size": 224 }), 3),
            "cannot transform sample 3: ops[0]: an image of 1 x 60000 cannot be resized",
        ),
    ] {
        assert!(error.to_string().starts_with(start), "{error}");
    }
}
