//! A user's worker that goes wrong in the ways that its spec asks for.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::PathBuf;

use ringfeed::source::{DType, Field, Records, Rows, SampleError, Sequential, Source};

#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Args {
    len: u64,
    /// Whether `x` has `1 + index % 7` elements instead of 3, and whether the source tells so.
    ragged: bool,
    tells: bool,
    blocks: Vec<u64>,
    /// What goes wrong, and at which sample.
    fault: (String, u64),
    /// Gets a line for each part that is read, and one before the source hangs.
    log: PathBuf,
}

struct Numbers {
    fields: [Field; 2],
    args: Args,
    is_spoilt: bool,
}

fn open(args: Args) -> Result<Numbers, SampleError> {
    match args.fault.0.as_str() {
        "open" => drop(fs::read("no-such-file")?),
        "panic at open" => panic!("no opening today"),
        "abort at open" => std::process::abort(),
        _ => {}
    }
    let x = Field::array("x", DType::I32, vec![(!args.ragged).then_some(3)]);
    Ok(Numbers { fields: [x, Field::fixed("odd", DType::Bool, &[])], args, is_spoilt: false })
}

impl Numbers {
    fn log(&self, number: usize) -> Result<(), SampleError> {
        let mut log = OpenOptions::new().create(true).append(true).open(&self.args.log)?;
        Ok(log.write_all(format!("{number}\n").as_bytes())?)
    }

    fn width(&self, index: u64) -> usize {
        if self.args.ragged { 1 + index as usize % 7 } else { 3 }
    }

    fn write(&mut self, index: u64, row: usize, rows: &mut dyn Rows) -> Result<(), SampleError> {
        assert!(!self.is_spoilt, "the source was used after a panic");
        let mut width = self.width(index);
        match if self.args.fault.1 == index { self.args.fault.0.as_str() } else { "" } {
            "error" => width = "many".parse()?,
            "panic" => {
                self.is_spoilt = true;
                panic!("sample of doom")
            }
            "abort" => std::process::abort(),
            "exit" => std::process::exit(3),
            "hang" => {
                self.log(0)?;
                loop {
                    std::thread::park();
                }
            }
            "dtype" => rows.set(row, 1, 1u8)?,
            "shape" => width += 1,
            "forget" => return rows.set(row, 1, true),
            "skip" | "filter" => return rows.skip(row),
            _ => {}
        }
        let x = rows.array::<i32>(row, 0, &[width])?;
        x.iter_mut().zip(index as i32 * 10..).for_each(|(element, value)| *element = value);
        rows.set(row, 1, index % 2 == 1)
    }
}

impl Source for Numbers {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.args.len
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        indices.iter().enumerate().try_for_each(|(row, &index)| self.write(index, row, rows))
    }

    fn extents(&mut self, _: usize, _: usize) -> Result<Option<Vec<u32>>, SampleError> {
        let count = self.args.len - u64::from(self.args.fault.0 == "extents");
        Ok(self.args.tells.then(|| (0..count).map(|index| self.width(index) as u32).collect()))
    }

    fn blocks(&self) -> Vec<u64> {
        self.args.blocks.clone()
    }

    fn filters(&self) -> bool {
        self.args.fault.0 == "filter"
    }
}

impl Sequential for Numbers {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn parts(&self) -> usize {
        self.args.blocks.len()
    }

    fn read(&mut self, part: usize, records: &mut Records<'_>) -> Result<(), SampleError> {
        self.log(part)?;
        if self.args.fault == ("part".into(), part as u64) {
            return Err("it ends too early".into());
        }
        let first: u64 = self.args.blocks[..part].iter().sum();
        (first..first + self.args.blocks[part]).try_for_each(|at| records.push(at.to_string()))
    }

    fn decode(&mut self, text: &[u8], row: usize, rows: &mut dyn Rows) -> Result<(), SampleError> {
        self.write(str::from_utf8(text)?.parse()?, row, rows)
    }
}

fn main() {
    // The tests' output would be full of the panics that they ask for.
    std::panic::set_hook(Box::new(|_| {}));
    if std::env::args().any(|word| word == "--sequential") {
        ringfeed::source::serve_sequential(open)
    }
    ringfeed::source::serve(open)
}
