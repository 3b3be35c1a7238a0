//! The `lines` source: each line that is not blank is a sample.

use ringfeed_protocol::spec::{SpecError, Table};
use ringfeed_source::{Field, Rows};

use super::places::{self, Places, Reader};
use super::window::Window;
use super::{MAX_LINE_SIZE, is_blank, max_line_size, require_rows, utf8};
use crate::sources::shards::{At, Content, Fault, Format, Input, Scan, Shard, Shell, has_ending};

pub struct Lines {
    limit: usize,
}

impl Format for Lines {
    const NAME: &str = "lines 1";
    const KEYS: &[&str] = &[MAX_LINE_SIZE];
    const SHELL: Shell = Shell::Text;

    type Summary = ();
    type Schema = ();
    type Scratch = Reader;

    fn new(table: &Table) -> Result<Lines, SpecError> {
        Ok(Lines { limit: max_line_size(table)? })
    }

    fn is_data(name: &str) -> bool {
        has_ending(name, &[".txt", ".text"])
    }

    fn scan(&self, input: &mut Input<'_>) -> Result<Scan<()>, Fault> {
        let (mut window, mut places) = (Window::new(input, self.limit)?, Places::default());
        window.require_text()?;
        while let Some(record) = window.next_line()? {
            if !is_blank(record.bytes) {
                let is_utf8 = str::from_utf8(record.bytes).is_ok();
                places.add(record, is_utf8);
                if !is_utf8 {
                    places.blame(record.line, || utf8(record.bytes).err().unwrap_or_default());
                }
            }
        }
        Ok(places.finish((), Vec::new()))
    }

    fn schema(
        &self,
        table: &Table,
        shards: &[Shard<()>],
        _: &mut Vec<String>,
    ) -> Result<(Vec<Field>, ()), SpecError> {
        require_rows(table, shards).map(|()| (vec![Field::text("text")], ()))
    }

    fn read(
        &self,
        at: At<'_, Lines>,
        content: Content<'_>,
        reader: &mut Reader,
        row: usize,
        rows: &mut dyn Rows,
    ) -> Result<(), Fault> {
        let line = reader.line(at, content, self.limit)?;
        rows.row(row, 0, &[line.len()])?.copy_from_slice(line);
        Ok(())
    }

    fn name(&self, at: At<'_, Lines>) -> String {
        places::name(at.table, at.row)
    }
}
