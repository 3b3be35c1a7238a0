//! What the ops have in common that draw a few [`Edit`]s for each image.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::{Chosen, Graph, Layout, Work};
use super::image_run::{Form, choose_image};
use super::op::{Effect, Fault, Input, Op};
use super::random::Draws;
use super::store::Output;
use crate::image::{Edit, Editor, Sampling, Size};

pub trait Policy {
    /// Adds the edits for one image.
    fn draw(&self, draws: Draws, size: Size, edits: &mut Vec<Edit>);
}

struct Retouch<P> {
    policy: P,
    form: Form,
    position: usize,
    edits: Vec<Edit>,
    editor: Editor,
}

/// Finds the image that an op with the keys `own` works on.
pub fn choose(keys: &Table<'_>, graph: &Graph, own: &[&str]) -> Result<(Chosen, Form), SpecError> {
    let (image, form) = choose_image(keys, graph, own, true)?;
    if !matches!(form.channels, None | Some(1 | 3)) {
        let (name, is) = (&image.value.field.name, image.value.describe());
        return Err(keys
            .key
            .error(format!("\"{name}\" is {is}, but this op needs 1 or 3 channels")));
    }
    Ok((image, form))
}

pub fn add(
    keys: &Table<'_>,
    graph: &mut Graph,
    (image, form): (Chosen, Form),
    policy: impl Policy + 'static,
    sampling: Sampling,
) -> Result<(), SpecError> {
    let (position, editor) = (graph.position(), Editor::new(sampling));
    let op = Retouch { policy, form, position, edits: Vec::new(), editor };
    let result = form.value(&image.value, form.extents(&image.value.field.shape));
    graph.add(keys, image, result, Work::Other(Box::new(op)))
}

impl<P: Policy> Op for Retouch<P> {
    fn effect(&self) -> Effect {
        Effect::Keeps
    }

    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let (size, is_planar) =
            (self.form.size(input.shape), self.form.layout == Layout::ChannelsFirst);
        let out = output.room(input.shape)?;
        let len = (out.len() / input.samples.len()).max(1);
        for (row, (from, to)) in input.bytes.chunks(len).zip(out.chunks_mut(len)).enumerate() {
            self.edits.clear();
            self.policy.draw(input.occasion(row, self.position).draws(), size, &mut self.edits);
            self.editor.run(&self.edits, size, is_planar, from, to);
        }
        Ok(())
    }

    fn trim(&mut self) {
        self.editor.trim();
    }
}
