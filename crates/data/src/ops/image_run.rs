//! A run of image ops, fused: it plans all their geometry first, then touches each pixel once.

use ringfeed_array::{DType, Field, FieldKind, Shape};
use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::{Chosen, Fit, Graph, Layout, Value, Work};
use super::op::{Fault, Input, Op};
use super::random::Occasion;
use super::store::Output;
use crate::buffer::Buffer;
use crate::files::entry_points::{Index, Visit};
use crate::image::{
    DecodeOptions, Decoder, Geometry, Renderer, Size, Strips, View, lacks_feature, split_channels,
};
use crate::simd::Simd;

/// An op that moves pixels about.
pub trait Move {
    /// Adds the op's work on one image. The size that results must not depend on `occasion`.
    fn plan(&self, geometry: &mut Geometry, occasion: Occasion) -> Result<(), String>;

    /// The height and width of the result, as far as these of the input tell.
    fn extents(&self, input: [Option<usize>; 2]) -> [Option<usize>; 2];
}

/// How an array's axes make an image.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    pub layout: Layout,
    /// `None` for height x width.
    pub channels: Option<usize>,
    pub dtype: DType,
}

impl Form {
    /// An array from a source has its channels last, unless only its first axis is short enough.
    pub fn of(value: &Value) -> Option<Form> {
        let is_short = |extent: Option<usize>| extent.is_some_and(|n| n <= 4);
        let (layout, channels) = match (value.layout, &value.field.shape[..]) {
            (_, [_, _]) => (Layout::ChannelsLast, None),
            (Some(Layout::ChannelsFirst), &[first, _, _]) => (Layout::ChannelsFirst, Some(first?)),
            (None, &[first, _, last]) if is_short(first) && !is_short(last) => {
                (Layout::ChannelsFirst, first)
            }
            (_, &[_, _, last]) => (Layout::ChannelsLast, Some(last?)),
            _ => return None,
        };
        let is_image =
            value.field.kind == FieldKind::Array && !value.field.shape.contains(&Some(0));
        is_image.then_some(Form { layout, channels, dtype: value.field.dtype })
    }

    /// The height and width in `shape`.
    pub fn extents<T: Copy>(self, shape: &[T]) -> [T; 2] {
        let skip = usize::from(self.layout == Layout::ChannelsFirst);
        [shape[skip], shape[skip + 1]]
    }

    pub fn size(self, shape: &[usize]) -> Size {
        let [height, width] = self.extents(shape);
        Size { height, width }
    }

    /// The bytes of all channels of one pixel.
    pub fn pixel(self) -> usize {
        self.channels.unwrap_or(1) * self.dtype.size()
    }

    fn shape<T: From<usize>, S: FromIterator<T>>(self, extents: [T; 2]) -> S {
        let channels = |layout| self.channels.filter(|_| self.layout == layout).map(T::from);
        let before = channels(Layout::ChannelsFirst).into_iter();
        before.chain(extents).chain(channels(Layout::ChannelsLast)).collect()
    }

    /// An image of this form, named as `like` is.
    pub fn value(self, like: &Value, extents: [Option<usize>; 2]) -> Value {
        let field = Field::array(&like.field.name, self.dtype, self.shape(extents));
        Value { field, layout: Some(self.layout) }
    }
}

/// Finds the image that an op with the keys `own` works on. To `blend` pixels, it needs uint8.
pub fn choose_image(
    keys: &Table<'_>,
    graph: &Graph,
    own: &[&str],
    blend: bool,
) -> Result<(Chosen, Form), SpecError> {
    let needs = match blend {
        true => "a uint8 image of 2 or 3 axes; put it after decode_image, before normalize or cast",
        false => "an image of 2 or 3 axes; put it after decode_image",
    };
    let chosen = graph.choose(keys, own, needs, |value| match Form::of(value) {
        Some(Form { dtype: DType::U8, .. }) => Fit::Usual,
        Some(_) if !blend && value.layout.is_some() => Fit::Usual,
        Some(_) if !blend => Fit::Possible,
        _ => Fit::No,
    })?;
    let form = Form::of(&chosen.value).expect("only images fit");
    Ok((chosen, form))
}

/// Adds `op` on `image` to `graph`. If the image's size is fixed, what cannot work is refused now.
pub fn add_move(
    keys: &Table<'_>,
    graph: &mut Graph,
    (image, form): (Chosen, Form),
    op: impl Move + 'static,
) -> Result<(), SpecError> {
    let extents = match form.extents(&image.value.field.shape) {
        [Some(height), Some(width)] => {
            let mut geometry = Geometry::new(Size { height, width });
            op.plan(&mut geometry, Occasion::default()).map_err(|why| keys.key.error(why))?;
            [Some(geometry.size().height), Some(geometry.size().width)]
        }
        open => op.extents(open),
    };
    let mut run = ImageRun::new(None, form, form);
    run.shaper.moves.push((graph.position(), Box::new(op)));
    let result = form.value(&image.value, extents);
    graph.add(keys, image, result, Work::Image(run))
}

pub struct ImageRun {
    decode: Option<Decoding>,
    shaper: Shaper,
}

pub struct Decoding {
    pub options: DecodeOptions,
    /// The position of the op for which it may make a draft.
    pub drafts_for: Option<usize>,
    pub decoder: Decoder,
    pub index: Index,
}

/// The part of a run that follows decoding.
struct Shaper {
    from: Form,
    /// Each with its place in the list of ops.
    moves: Vec<(usize, Box<dyn Move>)>,
    to: Form,
    simd: Simd,
    renderer: Renderer,
    /// The result, before its channels are split.
    interleaved: Buffer,
}

impl ImageRun {
    /// A run that takes an image of form `from`, or decodes one, and gives it the form `to`.
    pub fn new(decode: Option<Decoding>, from: Form, to: Form) -> Box<ImageRun> {
        let (simd, renderer, interleaved) = Default::default();
        let shaper = Shaper { from, moves: Vec::new(), to, simd, renderer, interleaved };
        Box::new(ImageRun { decode, shaper })
    }

    /// Takes on the work of `next`. Splitting channels commutes with every move, so it comes last.
    pub fn extend(&mut self, next: ImageRun) {
        self.shaper.moves.extend(next.shaper.moves);
        self.shaper.to = next.shaper.to;
    }
}

impl Op for ImageRun {
    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let shaper = &mut self.shaper;
        let mut rooms = Rooms { output: Some(output), left: &mut [], count: input.samples.len() };
        let bytes = input.bytes.len() / input.samples.len();
        for (row, &sample) in input.samples.iter().enumerate() {
            let occasion = input.occasion(row, 0);
            let bytes = &input.bytes[row * bytes..][..bytes];
            if let Some(Decoding { options, drafts_for, decoder, index }) = &mut self.decode {
                let (mut is_sound, mut visit) =
                    (false, Visit { index, source: input.source, sample });
                let shaped = decoder.open(bytes, *options, &mut visit, |image| {
                    is_sound = true;
                    let geometry = shaper.plan(image.size(), occasion, |position, geometry| {
                        drafts_for.filter(|&it| it == position).and_then(|_| geometry.draft(image));
                    })?;
                    shaper.render(&geometry, image, 0, rooms.next(shaper.to, geometry.size())?);
                    Ok::<_, Fault>(())
                });
                // A panic after the file has passed its checks may depend on the crop.
                shaped.map_err(|why| match is_sound || lacks_feature(bytes) {
                    true => Fault::Other { verb: "decode", why },
                    false => Fault::Data { verb: "decode", why },
                })??;
            } else {
                let size = shaper.from.size(input.shape);
                let geometry = shaper.plan(size, occasion, |_, _| ())?;
                shaper.render_array(
                    &geometry,
                    bytes,
                    size,
                    rooms.next(shaper.to, geometry.size())?,
                );
            }
        }
        Ok(())
    }

    fn trim(&mut self) {
        if let Some(Decoding { decoder, .. }) = &mut self.decode {
            decoder.trim();
        }
        self.shaper.renderer.trim();
        self.shaper.interleaved.trim();
    }
}

/// Deals out the output sample by sample. Its shape is known only once the first is planned.
struct Rooms<'a> {
    output: Option<Output<'a>>,
    left: &'a mut [u8],
    count: usize,
}

impl<'a> Rooms<'a> {
    fn next(&mut self, form: Form, size: Size) -> Result<&'a mut [u8], Fault> {
        if let Some(output) = self.output.take() {
            self.left = output.room(&form.shape::<_, Shape>([size.height, size.width]))?;
        }
        let left = std::mem::take(&mut self.left);
        let (room, rest) = left.split_at_mut(left.len() / self.count);
        (self.left, self.count) = (rest, self.count - 1);
        Ok(room)
    }
}

impl Shaper {
    /// `then` sees the geometry after each op.
    fn plan(
        &self,
        size: Size,
        occasion: Occasion,
        mut then: impl FnMut(usize, &mut Geometry),
    ) -> Result<Geometry, Fault> {
        let fault = |why| Fault::Data { verb: "transform", why };
        if size.pixels() == 0 {
            return Err(fault(format!("the image is {size} pixels")));
        }
        let mut geometry = Geometry::new(size);
        for (position, op) in &self.moves {
            op.plan(&mut geometry, Occasion { position: *position, ..occasion })
                .map_err(|why| fault(format!("ops[{position}]: {why}")))?;
            then(*position, &mut geometry);
        }
        Ok(geometry)
    }

    fn render_array(&mut self, geometry: &Geometry, bytes: &[u8], size: Size, out: &mut [u8]) {
        let (channels, element) = (self.from.channels.unwrap_or(1), self.from.dtype.size());
        if self.from.layout == Layout::ChannelsFirst {
            for (plane, out) in out.chunks_exact_mut(out.len() / channels).enumerate() {
                let bytes = &bytes[plane * size.pixels() * element..];
                self.render(geometry, &mut View::packed(bytes, size, element), plane, out);
            }
        } else if self.to.layout == Layout::ChannelsFirst && geometry.changes_nothing() {
            split_channels(self.simd, bytes, channels, element, out);
        } else {
            self.render(geometry, &mut View::packed(bytes, size, channels * element), 0, out);
        }
    }

    fn render(
        &mut self,
        geometry: &Geometry,
        image: &mut dyn Strips,
        plane: usize,
        out: &mut [u8],
    ) {
        let channels = self.from.channels.unwrap_or(1);
        if self.from.layout == self.to.layout || channels == 1 {
            return self.renderer.render(geometry, image, plane, out);
        }
        let interleaved = self.interleaved.room(out.len());
        self.renderer.render(geometry, image, plane, interleaved);
        split_channels(self.simd, interleaved, channels, self.from.dtype.size(), out);
    }
}
