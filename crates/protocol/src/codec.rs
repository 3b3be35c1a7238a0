//! The one place where values become bytes. None of these bytes are ever stored.

use std::io::Write;

use bincode::config::{self, Config};
use bincode::error::{DecodeError, EncodeError};
use serde::{Serialize, de::DeserializeOwned};

/// Integers have a fixed width, which is quicker and lets a header's size be known beforehand.
fn format<const LIMIT: usize>() -> impl Config {
    config::standard().with_fixed_int_encoding().with_limit::<LIMIT>()
}

pub fn encode(value: &impl Serialize, out: &mut impl Write) -> Result<(), EncodeError> {
    bincode::serde::encode_into_std_write(value, out, format::<0>()).map(drop)
}

/// The value at the start of `bytes`. A length that claims more than `LIMIT` bytes is refused.
pub fn decode<T: DeserializeOwned, const LIMIT: usize>(bytes: &[u8]) -> Result<T, DecodeError> {
    bincode::serde::decode_from_slice(bytes, format::<LIMIT>()).map(|(value, _)| value)
}
