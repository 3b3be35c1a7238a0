//! Enough of Thrift's compact protocol to see what a footer or a page claims, before the library
//! allocates or recurses by it. Every method gives `None` for bytes that are damaged or too few.

pub const I32: u8 = 5;
pub const LIST: u8 = 9;
pub const STRUCT: u8 = 12;

/// Parquet's own structures are far less deep.
const MAX_DEPTH: u32 = 32;

pub struct Thrift<'a>(pub &'a [u8]);

impl<'a> Thrift<'a> {
    pub fn take(&mut self, count: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(count).ok()?)
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn unsigned(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    pub fn signed(&mut self) -> Option<i64> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Reads a struct. `field` is given each field's id and type, and must read or skip its value.
    pub fn fields(
        &mut self,
        field: &mut dyn FnMut(&mut Self, i64, u8) -> Option<()>,
    ) -> Option<()> {
        let mut id = 0i64;
        loop {
            let head = self.byte()?;
            if head & 15 == 0 {
                return Some(());
            }
            id = if head < 16 { self.signed()? } else { id.checked_add((head >> 4).into())? };
            field(self, id, head & 15)?;
        }
    }

    /// The number and the type of a list's items.
    pub fn list(&mut self) -> Option<(u64, u8)> {
        let head = self.byte()?;
        Some((if head >> 4 == 15 { self.unsigned()? } else { (head >> 4).into() }, head & 15))
    }

    pub fn skip(&mut self, kind: u8) -> Option<()> {
        self.skip_within(kind, MAX_DEPTH)
    }

    fn skip_within(&mut self, kind: u8, depth: u32) -> Option<()> {
        let depth = depth.checked_sub(1)?;
        // A bool is in its field's type, but takes a byte as an item.
        let item = |this: &mut Self, kind: u8| this.skip_within(kind.max(3), depth);
        match kind {
            1 | 2 => Some(()),
            3 => self.byte().map(drop),
            4..=6 => self.unsigned().map(drop),
            7 => self.take(8).map(drop),
            8 => self.unsigned().and_then(|len| self.take(len)).map(drop),
            LIST | 10 => {
                let (count, kind) = self.list()?;
                (0..count).try_for_each(|_| item(self, kind))
            }
            11 => {
                let count = self.unsigned()?;
                let kinds = if count > 0 { self.byte()? } else { 0 };
                (0..count)
                    .try_for_each(|_| item(self, kinds >> 4).and_then(|()| item(self, kinds & 15)))
            }
            STRUCT => self.fields(&mut |this, _, kind| this.skip_within(kind, depth)),
            13 => self.take(16).map(drop),
            _ => None,
        }
    }
}
