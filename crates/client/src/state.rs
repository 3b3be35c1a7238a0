//! A loader's position, to be saved with a checkpoint.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// Where a loader goes on, and with which spec and data. It is the same on every rank at the same
/// step, and holds at any world size.
///
/// It serialises to the same small table as Python's `state_dict`, in JSON or another format that
/// describes itself and has a null. Every later release reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State(pub(crate) ringfeed_protocol::state::State);

impl State {
    pub fn epoch(&self) -> u64 {
        self.0.epoch
    }

    /// The step that comes next.
    pub fn step(&self) -> u64 {
        self.0.mark.step
    }
}

impl Serialize for State {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.0.to_json().serialize(out)
    }
}

impl<'de> Deserialize<'de> for State {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<State, D::Error> {
        let state = ringfeed_protocol::state::State::from_json(&Deserialize::deserialize(input)?);
        state.map(State).map_err(|why| D::Error::custom(ringfeed_protocol::printable(&why)))
    }
}
