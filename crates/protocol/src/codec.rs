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
    bincode::serde::borrow_decode_from_slice(bytes, format::<LIMIT>()).map(|(value, _)| value)
}

/// For `#[serde(with)]` on long lists of integers: one copy, where serde makes a call for each.
/// Both ends are on one machine, so its byte order will do.
pub mod bulk {
    use bytemuck::Pod;
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<T: Pod, S: Serializer>(values: &[T], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(bytemuck::cast_slice(values))
    }

    pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(input: D) -> Result<Vec<T>, D::Error> {
        let bytes = <&[u8]>::deserialize(input)?;
        if !bytes.len().is_multiple_of(size_of::<T>()) {
            return Err(D::Error::custom("a list of integers is cut short"));
        }
        Ok(bytemuck::pod_collect_to_vec(bytes))
    }
}
