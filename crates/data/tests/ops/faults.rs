//! Which errors are faults in the data, and so may be skipped.

use ringfeed_protocol::spec::StreamSpec;
use ringfeed_source::{DType, Field, Rows, SampleError, Source};
use serde_json::json;

use crate::memory::{Array, Memory};
use crate::{first, load};

#[test]
fn bad_images_and_values_that_do_not_fit_are_faults_in_the_data() {
    let ops = json!([{ "op": "decode_image" }, { "op": "random_crop", "size": 2 }]);
    for file in [&b""[..], b"<html>", b"\xff\xd8\xff", b"P6 60000 60000 255 a", b"P5 1 1 255 a"] {
        let error = first(&Memory::files([file.into()]), ops.clone()).unwrap_err();
        assert!(!error.is_io(), "{error}");
    }
    let field = Field::fixed("x", DType::I32, &[]);
    let memory = Memory::default().with(field, [1, 300].map(|n: i32| Array::new(&[], &[n])));
    let mut cast = memory.ops(json!([{ "op": "cast", "dtype": "uint8" }])).unwrap();
    assert!(!load(&mut *cast, &[0, 1]).unwrap_err().is_io());
}

/// Fails until its count has run down, and then gives zeros.
struct Flaky([Field; 1], SampleError, usize);

impl Source for Flaky {
    fn fields(&self) -> &[Field] {
        &self.0
    }

    fn len(&self) -> u64 {
        2
    }

    fn get_into(&mut self, _: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        rows.column(0).fill(0);
        self.2 = self.2.saturating_sub(1);
        if self.2 > 0 { Err(self.1.clone()) } else { Ok(()) }
    }
}

#[test]
fn ops_keep_the_kind_of_a_sources_error_unless_it_does_not_repeat() {
    let ops = json!([{ "op": "cast", "dtype": "uint8" }]);
    let spec = json!({ "source": {}, "ops": ops, "batch": { "size": 1 } });
    let recipe = StreamSpec::parse(&spec, "/".into()).unwrap().recipe;
    let is_io = |error, failures: usize| {
        let source = Flaky([Field::fixed("x", DType::I32, &[])], error, failures + 1);
        let mut chain = ringfeed_data::apply_ops(&recipe, Box::new(source)).unwrap();
        load(&mut *chain, &[0, 1]).unwrap_err().is_io()
    };
    assert!(is_io(SampleError::io("lost"), 9));
    assert!(!is_io(SampleError::new("junk"), 9));
    assert!(is_io(SampleError::new("junk"), 1));
}
