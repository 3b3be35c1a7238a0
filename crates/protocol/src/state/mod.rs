//! A loader's saved state. Users store it, so every later release must read what this one writes.

mod identity;

use std::sync::Arc;

use ringfeed_plan::Mark;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::identity::Identity;

const VERSION: u64 = 1;
const LOADER: &str = "Loader";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    pub epoch: u64,
    pub mark: Mark,
    pub identity: Arc<Identity>,
}

/// The keys after `version` and `loader`. Others are passed over, since frameworks add their own.
#[derive(Serialize, Deserialize)]
struct Stored {
    epoch: u64,
    #[serde(flatten)]
    mark: Mark,
    #[serde(flatten)]
    identity: Identity,
}

impl State {
    pub fn to_json(&self) -> Value {
        let State { epoch, mark, ref identity } = *self;
        let mut stored = json!(Stored { epoch, mark, identity: Identity::clone(identity) });
        (stored["version"], stored["loader"]) = (VERSION.into(), LOADER.into());
        stored
    }

    pub fn from_json(value: &Value) -> Result<State, String> {
        let damaged = |why: &dyn std::fmt::Display| format!("the state is damaged: {why}");
        match (value["loader"].as_str(), value["version"].as_u64()) {
            (Some(LOADER), Some(VERSION)) => {}
            (_, Some(newer)) if newer > VERSION => {
                return Err(format!(
                    "the state has version {newer}, and this release reads up to version \
                     {VERSION}; upgrade ringfeed"
                ));
            }
            (Some(other), Some(_)) if other != LOADER => {
                return Err(format!("the state is from a {other}, not from a {LOADER}"));
            }
            _ => {
                return Err(
                    "this is not a loader's state: it lacks \"version\" or \"loader\"".into()
                );
            }
        }
        let Stored { epoch, mark, identity } =
            Stored::deserialize(value).map_err(|e| damaged(&e))?;
        if !mark.is_in_range() {
            return Err(damaged(&"its position is out of range"));
        }
        Ok(State { epoch, mark, identity: Arc::new(identity) })
    }
}
