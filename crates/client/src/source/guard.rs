//! Stands between a user's source and the worker, and turns its errors, its panics and its slips
//! into errors that name the sample.

use std::panic::{self, AssertUnwindSafe};

use ringfeed_protocol::spec::SpecError;

use super::checked::Checked;
use super::{Field, Rows, SampleError, Source};

pub type Opened = Result<Box<dyn Source>, SpecError>;

/// Runs the user's code. An error says that it panicked, and with which words.
pub fn catch<T>(code: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(code)).map_err(|cause| {
        let text = cause.downcast_ref::<String>().map(String::as_str);
        let text = text.or(cause.downcast_ref::<&str>().copied()).unwrap_or("no message");
        format!("the worker panicked: {text}")
    })
}

pub struct Guard {
    source: Box<dyn Source>,
    open: Box<dyn Fn() -> Opened>,
    /// A panic may have left the source half changed, so it is opened anew before it loads again.
    has_panicked: bool,
    fields: Vec<Field>,
    len: u64,
    filters: bool,
    epoch: u64,
    occurrences: Vec<u64>,
}

/// Why a group failed, and in which row if that is known.
struct Fault(Option<usize>, SampleError);

impl Guard {
    pub fn open(open: impl Fn() -> Opened + 'static) -> Result<Guard, SpecError> {
        let source = open()?;
        Ok(Guard {
            fields: source.fields().into(),
            len: source.len(),
            filters: source.filters(),
            source,
            open: Box::new(open),
            has_panicked: false,
            epoch: 0,
            occurrences: Vec::new(),
        })
    }

    /// Loads `indices`, which start at row `first` of the caller's group.
    fn load(
        &mut self,
        indices: &[u64],
        first: usize,
        rows: Option<&mut dyn Rows>,
    ) -> Result<(), Fault> {
        if self.has_panicked {
            self.source =
                (self.open)().map_err(|error| Fault(Some(0), SampleError::io(error.message)))?;
            self.has_panicked = false;
        }
        let rows = rows.map(|rows| rows as &mut dyn Rows);
        let mut rows = Checked::new(rows, &self.fields, self.filters, indices.len());
        let occurrences = self.occurrences.get(first..first + indices.len()).unwrap_or_default();
        let outcome = catch(|| {
            self.source.set_epoch(self.epoch);
            self.source.set_occurrences(occurrences);
            self.source.get_into(indices, &mut rows)
        });
        self.has_panicked = outcome.is_err();
        // Nothing tells whether a panic came of the data or of a failed read.
        let outcome = outcome.unwrap_or_else(|words| Err(SampleError::io(words)));
        outcome.map_err(|why| match rows.refused.take() {
            // The source may have passed on no more than the words.
            Some((row, own)) if own.is_io() => Fault(Some(row), own.reworded(|_| why.to_string())),
            refused => Fault(refused.map(|(row, _)| row), why),
        })?;
        rows.missing().map_or(Ok(()), |(row, field)| {
            let why = format!("the source did not write \"{}\"", field.name);
            Err(Fault(Some(row), SampleError::io(why)))
        })
    }

    /// An error from `?` or a panic does not say which sample it is about, so each is tried alone.
    fn blame(&mut self, indices: &[u64], fault: Fault) -> SampleError {
        let mut alone =
            |row: usize| Some((row, self.load(&indices[row..=row], row, None).err()?.1));
        let (row, why) = match fault {
            Fault(Some(row), why) => (row, why),
            Fault(None, why) if indices.len() == 1 => (0, why),
            Fault(None, why) => (0..indices.len()).find_map(&mut alone).unwrap_or_else(|| {
                let count = indices.len();
                (
                    0,
                    SampleError::io(format!(
                        "{why} (in a group of {count}, each of which loads alone)"
                    )),
                )
            }),
        };
        why.reworded(|why| format!("cannot load {}: {why}", self.name(indices[row])))
    }
}

impl Source for Guard {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        if indices.is_empty() {
            return Ok(());
        }
        self.load(indices, 0, Some(rows)).map_err(|fault| self.blame(indices, fault))
    }

    fn extents(&mut self, field: usize, axis: usize) -> Result<Option<Vec<u32>>, SampleError> {
        match self.source.extents(field, axis)? {
            Some(extents) if extents.len() as u64 != self.len => Err(SampleError::io(format!(
                "the source has {} samples, but tells {} extents of \"{}\"",
                self.len,
                extents.len(),
                self.fields[field].name
            ))),
            extents => Ok(extents),
        }
    }

    fn blocks(&self) -> Vec<u64> {
        self.source.blocks()
    }

    fn shuffle_blocks(&self) -> u64 {
        self.source.shuffle_blocks()
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.epoch = epoch;
    }

    fn set_occurrences(&mut self, occurrences: &[u64]) {
        occurrences.clone_into(&mut self.occurrences);
    }

    fn filters(&self) -> bool {
        self.filters
    }

    fn name(&self, index: u64) -> String {
        catch(|| self.source.name(index)).unwrap_or_else(|_| format!("sample {index}"))
    }

    fn classes(&self) -> &[String] {
        self.source.classes()
    }

    fn warnings(&self) -> Vec<String> {
        self.source.warnings()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Error, ErrorKind};

    use super::*;

    type Load = fn(usize, &mut dyn Rows) -> Result<(), SampleError>;

    /// A source whose `get_into` is a function of the group's size.
    struct Scripted([Field; 1], Load);

    impl Source for Scripted {
        fn fields(&self) -> &[Field] {
            &self.0
        }

        fn len(&self) -> u64 {
            2
        }

        fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
            self.1(indices.len(), rows)
        }
    }

    /// Rows that were planned for other shapes.
    struct Stale;

    impl Rows for Stale {
        fn column(&mut self, _: usize) -> &mut [u8] {
            unreachable!("the field varies")
        }

        fn row(&mut self, _: usize, _: usize, _: &[usize]) -> Result<&mut [u8], SampleError> {
            Err(SampleError::io("stale"))
        }
    }

    #[test]
    fn only_a_repeatable_fault_in_the_data_may_be_skipped() {
        let cases: [(Load, &str, bool); 9] = [
            (|_, _| Err("junk".into()), "junk", false),
            (|_, _| Err(Error::from(ErrorKind::UnexpectedEof).into()), "end of file", false),
            (|_, rows| rows.array::<u8>(0, 0, &[1, 1]).map(drop), "has shape [1, 1]", false),
            (|_, _| Err(Error::from(ErrorKind::TimedOut).into()), "timed out", true),
            (|_, _| panic!("unwrapped"), "panicked", true),
            (|_, _| Ok(()), "did not write", true),
            (|_, rows| rows.set_slice(0, 0, &[1i32]), "not int32", true),
            (|_, rows| rows.set_slice(0, 0, b"x").map_err(|e| e.to_string().into()), "stale", true),
            (
                |n, rows| if n > 1 { Err("luck".into()) } else { rows.set_slice(0, 0, b"x") },
                "luck",
                true,
            ),
        ];
        for (load, words, is_io) in cases {
            let open = move || Ok(Box::new(Scripted([Field::bytes("x")], load)) as Box<dyn Source>);
            let error = Guard::open(open).unwrap().get_into(&[0, 1], &mut Stale).unwrap_err();
            assert!(error.to_string().contains(words) && error.is_io() == is_io, "{error:?}");
        }
    }
}
