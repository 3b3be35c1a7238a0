//! Loops over pixels that the compiler vectorises.

use crate::simd::Simd;

/// Copies a row of `pixel`-byte pixels, right to left if `mirror`.
pub fn copy_row(simd: Simd, from: &[u8], pixel: usize, mirror: bool, to: &mut [u8]) {
    #[inline(always)]
    fn reverse<const N: usize>(from: &[u8], to: &mut [u8]) {
        let (from, to) = (from.as_chunks::<N>().0, to.as_chunks_mut::<N>().0);
        for (to, from) in to.iter_mut().zip(from.iter().rev()) {
            // Byte by byte, the loop becomes shuffles; as whole arrays, it stays scalar.
            to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
        }
    }
    if !mirror {
        return to.copy_from_slice(from);
    }
    simd.run(
        #[inline(always)]
        || match pixel {
            1 => reverse::<1>(from, to),
            2 => reverse::<2>(from, to),
            3 => reverse::<3>(from, to),
            4 => reverse::<4>(from, to),
            12 => reverse::<12>(from, to),
            _ => {
                for (to, from) in to.chunks_exact_mut(pixel).zip(from.rchunks_exact(pixel)) {
                    to.copy_from_slice(from);
                }
            }
        },
    );
}

/// Turns pixels of `channels` elements, each of `element` bytes, into one plane per channel.
pub fn split_channels(simd: Simd, from: &[u8], channels: usize, element: usize, to: &mut [u8]) {
    #[inline(always)]
    fn split<T: bytemuck::Pod>(from: &[u8], channels: usize, to: &mut [u8]) {
        let from: &[T] = bytemuck::cast_slice(from);
        let to: &mut [T] = bytemuck::cast_slice_mut(to);
        let pixels = from.len() / channels;
        if channels == 3 {
            let (red, rest) = to.split_at_mut(pixels);
            let (green, blue) = rest.split_at_mut(pixels);
            for (((r, g), b), pixel) in red.iter_mut().zip(green).zip(blue).zip(from.as_chunks().0)
            {
                [*r, *g, *b] = *pixel;
            }
            return;
        }
        for (channel, plane) in to.chunks_exact_mut(pixels).enumerate() {
            for (to, pixel) in plane.iter_mut().zip(from.chunks_exact(channels)) {
                *to = pixel[channel];
            }
        }
    }
    if channels == 1 {
        return to.copy_from_slice(from);
    }
    simd.run(
        #[inline(always)]
        || match element {
            1 => split::<u8>(from, channels, to),
            2 => split::<u16>(from, channels, to),
            4 => split::<u32>(from, channels, to),
            _ => split::<u64>(from, channels, to),
        },
    );
}

/// Turns three planes of bytes into pixels.
pub fn join_channels(simd: Simd, planes: &[u8], to: &mut [u8]) {
    let (red, rest) = planes.split_at(planes.len() / 3);
    let (green, blue) = rest.split_at(red.len());
    simd.run(
        #[inline(always)]
        || {
            let colours = red.iter().zip(green).zip(blue);
            for ([r, g, b], ((&red, &green), &blue)) in to.as_chunks_mut().0.iter_mut().zip(colours)
            {
                (*r, *g, *b) = (red, green, blue);
            }
        },
    );
}

/// Turns 8-bit grey or RGB pixels, with or without alpha, into `channels` of 1 (grey) or 3 (RGB).
/// Alpha is dropped, and grey is ITU-R 601 luma, both as in Pillow.
pub fn convert_row(simd: Simd, from: &[u8], pixel: usize, channels: usize, to: &mut [u8]) {
    #[inline(always)]
    fn convert<const N: usize>(from: &[u8], channels: usize, to: &mut [u8]) {
        let colours = from.as_chunks::<N>().0.iter().map(|pixel| match pixel[..] {
            [r, g, b, ..] => [r, g, b],
            _ => [pixel[0]; 3],
        });
        if channels == 3 {
            for ([r, g, b], colour) in to.as_chunks_mut().0.iter_mut().zip(colours) {
                [*r, *g, *b] = colour;
            }
            return;
        }
        for (to, colour) in to.iter_mut().zip(colours) {
            let [r, g, b] = colour.map(u32::from);
            *to = ((19595 * r + 38470 * g + 7471 * b + 0x8000) >> 16) as u8;
        }
    }
    simd.run(
        #[inline(always)]
        || match pixel {
            1 => convert::<1>(from, channels, to),
            2 => convert::<2>(from, channels, to),
            3 => convert::<3>(from, channels, to),
            _ => convert::<4>(from, channels, to),
        },
    );
}
