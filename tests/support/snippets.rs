//! The Rust in docs/loaders.md and docs/resuming.md, letter for letter.

#[rustfmt::skip]
fn main() -> Result<(), ringfeed::Error> {
    let spec = ringfeed::Spec::from_file("job.toml", "train")?; // or from_value(&json), or named("train")
    let mut loader = ringfeed::Loader::builder(spec).rank(0, 2).connect()?;
    for batch in loader.next_epoch() {
        let batch = batch?; // Send + 'static
        let images = batch.array::<u8>("image")?; // an ndarray view of shared memory
        assert_eq!(images.shape()[0], batch.count());
    }
    let batch = loader.next_epoch().next().expect("a batch")?;
    let state = batch.state(); // Serialize and Deserialize; or loader.state_dict()
    loader.load_state_dict(&state, true)?;
    let batch = loader.next_epoch().next().expect("a batch")?;
    println!("epoch {}, step {}", batch.epoch(), batch.step());
    Ok(())
}
