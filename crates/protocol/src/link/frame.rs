//! How bytes on the socket are cut into frames.
//!
//! A frame is `RNGF`, the protocol version (2 bytes), whether a descriptor came with it (2), the
//! length of the body (4), and the body. Integers are little-endian. Every version starts with the
//! same six bytes, so a mismatch can always be named.

use super::{LinkError, MAX_MESSAGE};
use crate::VERSION;

const MAGIC: [u8; 4] = *b"RNGF";
const PREAMBLE: usize = 12;

pub struct Frame<'a> {
    pub has_descriptor: bool,
    /// Empty in a wake-up.
    pub body: &'a [u8],
}

impl<'a> Frame<'a> {
    pub fn to_bytes(&self) -> Vec<u8> {
        let flag = u16::from(self.has_descriptor).to_le_bytes();
        let len = (self.body.len() as u32).to_le_bytes();
        [&MAGIC, &VERSION.to_le_bytes()[..], &flag, &len, self.body].concat()
    }

    /// The frame at the start of `bytes` and its size, or `None` if it has not all arrived.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<(Frame<'a>, usize)>, LinkError> {
        if !bytes.iter().zip(MAGIC).all(|(&byte, expected)| byte == expected) {
            return Err(LinkError::Foreign);
        }
        let [_, _, _, _, v0, v1, ref rest @ ..] = *bytes else { return Ok(None) };
        let version = u16::from_le_bytes([v0, v1]);
        if version != VERSION {
            return Err(LinkError::Version(version));
        }
        let [flag, _, l0, l1, l2, l3, ref rest @ ..] = *rest else { return Ok(None) };
        let len = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        if len > MAX_MESSAGE {
            return Err(LinkError::TooLarge(len));
        }
        Ok(rest.get(..len).map(|body| (Frame { has_descriptor: flag != 0, body }, PREAMBLE + len)))
    }
}
