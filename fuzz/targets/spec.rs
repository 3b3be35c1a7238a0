//! A spec as JSON, or a job file; then a plan from whatever was accepted.

#![no_main]

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use ringfeed_plan::{Mark, Rank};
use ringfeed_protocol::spec::{JobFile, SpecError, StreamSpec, check_depth};
use ringfeed_shm::Segment;
use serde_json::Value;

fn accept(value: &Value) -> Result<(), SpecError> {
    check_depth(value)?;
    let spec = StreamSpec::parse(value, "/".into())?;
    spec.recipe.crew();
    ringfeed_fuzz::plan(&spec, Rank::new(1, 2).unwrap(), 0, Mark::default());
    Ok(())
}

fn job_file(bytes: &[u8]) -> Result<(), String> {
    let mut file = File::from(Segment::allocate(c"job", bytes.len()).unwrap());
    file.write_all(bytes).unwrap();
    let file = JobFile::read(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())?;
    let (_, value, origin) = file.stream(None).or_else(|_| file.stream(Some("train")))?;
    accept(value).map_err(|error| origin.locate(&error))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match serde_json::from_slice(bytes) {
        Ok(value) => drop(accept(&value).map_err(|error| error.to_string())),
        Err(_) if bytes.is_empty() => {}
        Err(_) => {
            let why = job_file(bytes).err().unwrap_or_default();
            assert!(!why.contains('\x1b'), "an error would write an escape to the terminal");
        }
    }
});
