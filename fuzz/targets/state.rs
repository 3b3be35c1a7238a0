//! A saved state, and the plan from its mark. The bytes after the JSON choose the spec and the rank.

#![no_main]

use ringfeed_fuzz::Input;
use ringfeed_plan::{Mark, Order, Rank};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::spec::StreamSpec;
use ringfeed_protocol::state::{Identity, State};
use serde_json::{Deserializer, Value};

/// For bytes that are not JSON, so that the plan is reached whatever becomes of the seeds.
fn sound_state() -> Value {
    let outline = Outline { order: Order::of(61), lengths: None, digests: Default::default() };
    let identity = Identity::new(&Value::Null, &outline, None).into();
    State { epoch: 0, mark: Mark::default(), identity }.to_json()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut values = Deserializer::from_slice(bytes).into_iter::<Value>();
    let mut value = values.next().and_then(Result::ok).unwrap_or_else(sound_state);
    let mut input = Input::new(&bytes[values.byte_offset()..]);
    let (spec, world_size) = (input.spec(), input.pick(&[1, 2, 3, 100, u32::MAX]));
    let rank = Rank::new(u32::from(input.byte()) % world_size, world_size).unwrap();
    // Changes to the text seldom make a number that is near a limit.
    let keys = ["epoch", "step", "offset", "units", "elements", "dealt", "left_out"];
    for (key, number) in input.list(7, |input| (input.pick(&keys), input.number())) {
        value.get_mut(key).into_iter().for_each(|old| *old = number.into());
    }
    let Ok(state) = State::from_json(&value) else { return };
    assert_eq!(State::from_json(&state.to_json()).as_ref(), Ok(&state));
    assert_eq!(state.identity.difference(&state.identity), None);
    if let Ok(spec) = StreamSpec::parse(&spec, "/".into()) {
        ringfeed_fuzz::plan(&spec, rank, state.epoch, state.mark);
    }
});
