//! The source in docs/own-sources.md, letter for letter.

#![cfg_attr(any(), rustfmt::skip)]

use ringfeed::source::{DType, Field, Rows, SampleError, Source};

#[derive(serde::Deserialize)]
struct Args { len: u64 }

struct Countdowns { fields: [Field; 2], len: u64 }

impl Source for Countdowns {
    fn fields(&self) -> &[Field] { &self.fields }

    fn len(&self) -> u64 { self.len }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        for (row, &index) in indices.iter().enumerate() {
            let tokens: Vec<i32> = (0..=i32::try_from(index % 100)?).rev().collect();
            rows.set_slice(row, 0, &tokens)?;
            rows.set(row, 1, index as i64 % 10)?;
        }
        Ok(())
    }
}

fn main() {
    ringfeed::source::serve(|args: Args| {
        let tokens = Field::array("tokens", DType::I32, vec![None]);
        Ok(Countdowns { fields: [tokens, Field::fixed("label", DType::I64, &[])], len: args.len })
    })
}
