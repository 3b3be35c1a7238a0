//! Handing one packet to a decoder of symphonia's.

use symphonia::core::audio::{Audio, AudioBuffer, GenericAudioBufferRef};
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::packet::PacketRef;
use symphonia::core::units::{Duration, Timestamp};

pub fn decode<'a>(
    decoder: &'a mut impl AudioDecoder,
    packet: &[u8],
) -> Result<&'a AudioBuffer<f32>, String> {
    match decoder.decode_ref(&PacketRef::new(0, Timestamp::ZERO, Duration::ZERO, packet)) {
        Ok(GenericAudioBufferRef::F32(block)) => Ok(block),
        Ok(_) => Err("the decoder gave no floats".into()),
        Err(error) => Err(error.to_string()),
    }
}

/// Each channel's samples.
pub fn planes(block: &AudioBuffer<f32>) -> impl Iterator<Item = &[f32]> {
    block.iter_planes()
}
