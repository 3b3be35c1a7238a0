//! Reading runs of consecutive rows, which may differ in length.

use ringfeed_source::SampleError;

use super::{Column, GROUP_ROWS, Place};
use crate::sources::npy::header::Header;
use crate::sources::npy::{convert, copy, mapping};

/// How many spans are on their way from memory while one is copied.
const SPANS_AHEAD: usize = 32;

/// Consecutive rows of one file. They lie within it.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub part: usize,
    pub row: usize,
    pub len: usize,
}

/// A span's rows as its file has them.
pub struct Stored<'a> {
    data: &'a [u8],
    header: &'a Header,
    span: Span,
}

impl Stored<'_> {
    /// `out` has the size of the rows.
    #[inline]
    pub fn copy_to(&self, out: &mut [u8]) {
        let Stored { data, header, span: Span { row, len, .. } } = *self;
        if header.fortran {
            convert::from_fortran(data, header, row..row + len, out);
        } else {
            out.copy_from_slice(self.in_c_order());
        }
        convert::finish(header, out);
    }

    #[inline]
    fn in_c_order(&self) -> &[u8] {
        let size = self.header.row_bytes;
        &self.data[self.span.row * size..][..self.span.len * size]
    }
}

impl Column {
    /// Hands each of `spans` to `take`, with its position among them. What `take` copied is to be
    /// trusted only if this succeeds.
    pub fn read_spans(
        &mut self,
        spans: &[Span],
        mut take: impl FnMut(usize, Stored<'_>) -> Result<(), SampleError>,
    ) -> Result<(), SampleError> {
        for (first, spans) in (0..).step_by(GROUP_ROWS).zip(spans.chunks(GROUP_ROWS)) {
            self.places.clear();
            self.places.extend(spans.iter().map(|&Span { part, row, .. }| Place { part, row }));
            self.touch();
            self.map()?;
            let disk_reads = self.readahead.disk_reads();
            if self.readahead.is_due() {
                self.request_spans(spans);
            }
            let mut outcome = Ok(());
            mapping::guarded(&self.mappings, || {
                let fetch = |span: &Span| copy::prefetch_head(self.stored(*span).in_c_order());
                spans.iter().take(SPANS_AHEAD).for_each(fetch);
                outcome = spans.iter().enumerate().try_for_each(|(position, &span)| {
                    spans.get(position + SPANS_AHEAD).into_iter().for_each(fetch);
                    take(first + position, self.stored(span))
                });
            });
            self.readahead.learn(disk_reads);
            self.verify()?;
            outcome?;
        }
        Ok(())
    }

    #[inline]
    fn stored(&self, span: Span) -> Stored<'_> {
        Stored { data: self.data(span.part), header: &self.parts[span.part].header, span }
    }

    fn request_spans(&self, spans: &[Span]) {
        let follows =
            |a: &Span, b: &Span| a.part == b.part && (a.row..=a.row + a.len).contains(&b.row);
        // The kernel's own readahead is the better one for spans in order.
        if spans.len() > 1 && spans.is_sorted_by(follows) {
            return;
        }
        for &Span { part, row, len } in spans {
            let Header { start, row_bytes, fortran, .. } = self.parts[part].header;
            if !fortran {
                self.mapping(part).request(start + row * row_bytes, len * row_bytes);
            }
        }
    }
}
