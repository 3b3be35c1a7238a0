//! The ops, and the table that names them.
//!
//! Each op's `add` reads its keys and adds a step to a [`Graph`] of values. The graph fuses what it
//! can and becomes a [`Chain`], which is itself a [`Source`].

mod augment;
mod cast;
mod center_crop;
mod chain;
mod channels_first;
mod color_jitter;
mod convert;
mod copy;
pub mod cut;
#[cfg(feature = "audio")]
mod decode_audio;
mod decode_image;
mod filter;
mod graph;
mod image_keys;
mod image_run;
pub mod inputs;
mod keep;
mod load_file;
#[cfg(feature = "audio")]
mod log_mel;
pub mod named;
#[cfg(not(feature = "audio"))]
mod no_audio;
mod normalize;
mod op;
mod program;
pub mod python;
mod random;
mod random_crop;
mod random_erasing;
mod random_hflip;
mod random_resized_crop;
mod resize;
mod retouch;
mod store;
#[cfg_attr(not(feature = "tokenize"), path = "tokenize/absent.rs")]
pub mod tokenize;
mod trace;
mod truncate;

use std::ops::Range;
use std::time::Duration;

use chain::Chain;
use graph::Graph;
use program::Program;
use ringfeed_protocol::spec::{Recipe, SpecError, Table};
use ringfeed_source::{Field, Source};
pub use trace::{Origin, Trace};

#[cfg(not(feature = "audio"))]
use self::{no_audio as decode_audio, no_audio as log_mel};
use crate::sources::gate::Gate;

type Add = fn(&Table<'_>, &mut Graph) -> Result<(), SpecError>;

const OPS: &[(&str, Add)] = &[
    ("cast", cast::add),
    ("center_crop", center_crop::add),
    ("channels_first", channels_first::add),
    ("color_jitter", color_jitter::add),
    ("copy", copy::add),
    ("decode_audio", decode_audio::add),
    ("decode_image", decode_image::add),
    ("filter", filter::add),
    ("keep", keep::add),
    ("load_file", load_file::add),
    ("log_mel", log_mel::add),
    ("normalize", normalize::add),
    ("python", python::add),
    ("rand_augment", augment::add_rand),
    ("random_crop", random_crop::add),
    ("random_erasing", random_erasing::add),
    ("random_hflip", random_hflip::add),
    ("random_resized_crop", random_resized_crop::add),
    ("resize", resize::add),
    ("tokenize", tokenize::add),
    ("trivial_augment", augment::add_trivial),
    ("truncate", truncate::add),
];

/// The ops whose results differ between epochs. All of them work on images.
const RANDOM_OPS: &[&str] = &[
    "color_jitter",
    "rand_augment",
    "random_crop",
    "random_erasing",
    "random_hflip",
    "random_resized_crop",
    "trivial_augment",
];

/// Whether an op must know an image's channels before it sees it.
fn is_image_op(name: &str) -> bool {
    RANDOM_OPS.contains(&name) || ["center_crop", "channels_first", "resize"].contains(&name)
}

/// `source`, with `recipe`'s ops applied to every sample.
pub fn apply(recipe: &Recipe, source: Box<dyn Source>) -> Result<Box<dyn Source>, SpecError> {
    apply_some(recipe, source, all(recipe)?)
}

/// The same with only the ops at `positions`.
fn apply_some(
    recipe: &Recipe,
    source: Box<dyn Source>,
    positions: Range<usize>,
) -> Result<Box<dyn Source>, SpecError> {
    if positions.is_empty() && cut::position(recipe) != Some(positions.start) {
        return Ok(source);
    }
    Ok(Box::new(chain(recipe, source, positions)?))
}

fn all(recipe: &Recipe) -> Result<Range<usize>, SpecError> {
    Ok(0..recipe.ops().list()?.len())
}

/// Loads `samples`, and returns the time spent in the source and in each fused step.
pub fn profile(
    recipe: &Recipe,
    source: Box<dyn Source>,
    samples: &[u64],
) -> Result<Vec<(String, Duration)>, String> {
    if let Some(beyond) = samples.iter().find(|&&sample| sample >= source.len()) {
        return Err(format!("there is no sample {beyond} among {}", source.len()));
    }
    let chain = all(recipe).and_then(|all| chain(recipe, source, all));
    let mut chain = chain.map_err(|error| error.to_string())?;
    chain.profile(samples).map_err(|error| error.to_string())
}

/// What `recipe`'s ops do to the shapes of a source with `fields`.
pub fn trace(recipe: &Recipe, fields: &[Field]) -> Result<Trace, SpecError> {
    Ok(Trace::of(&graph(recipe, fields, all(recipe)?)?))
}

fn chain(
    recipe: &Recipe,
    source: Box<dyn Source>,
    positions: Range<usize>,
) -> Result<Chain, SpecError> {
    let cut = cut::position(recipe).filter(|cut| (positions.start..=positions.end).contains(cut));
    let program = |graph: Graph| Program::new(graph.finish(), &*source);
    let parted = graph_with(recipe, source.fields(), positions.clone(), cut)?;
    let fused = parted.is_cut_within_a_run().then(|| graph(recipe, source.fields(), positions));
    let (parted, fused) = (program(parted), fused.transpose()?.map(program));
    Ok(Chain::new(source, parted, fused, recipe.seed()))
}

fn graph(recipe: &Recipe, fields: &[Field], positions: Range<usize>) -> Result<Graph, SpecError> {
    graph_with(recipe, fields, positions, None)
}

fn graph_with(
    recipe: &Recipe,
    fields: &[Field],
    positions: Range<usize>,
    cut: Option<usize>,
) -> Result<Graph, SpecError> {
    let mut graph = Graph::new(fields, Gate::of(recipe));
    let ops = recipe.ops().list()?;
    for (position, entry) in positions.clone().zip(&ops[positions.clone()]) {
        decode_image::check_draft(entry, ops.get(position + 1))?;
        if cut == Some(position) {
            graph.cut_here(position);
        }
        let keys = entry.table()?;
        let name = keys.require("op")?;
        let add = name.choice(OPS)?;
        graph.begin(name.str()?, position);
        add(&keys, &mut graph)?;
    }
    if cut == Some(positions.end) {
        graph.cut_here(positions.end);
    }
    Ok(graph)
}
