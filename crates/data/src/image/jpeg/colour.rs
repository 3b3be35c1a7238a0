//! Turns rows of components into RGB, rounding as libjpeg and Pillow do.

use crate::simd::Simd;

/// Pixels per step. Rows are padded to a multiple of it.
pub const STEP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Colours {
    Grey,
    YCbCr,
    Rgb,
    /// Stored inverted, as Adobe does and Pillow assumes.
    Cmyk,
    /// The inks as YCbCr, and inverted black.
    Ycck,
}

/// Fills `out`, a multiple of [`STEP`] pixels, from one row of each component.
pub fn convert(simd: Simd, colours: Colours, rows: [&[u8]; 4], out: &mut [u8]) {
    let [a, b, c, black] = rows;
    match colours {
        Colours::Grey => return out.copy_from_slice(&a[..out.len()]),
        Colours::YCbCr | Colours::Ycck => from_ycbcr(simd, [a, b, c], out),
        Colours::Rgb | Colours::Cmyk => {
            for (pixel, ((&a, &b), &c)) in
                out.as_chunks_mut().0.iter_mut().zip(a.iter().zip(b).zip(c))
            {
                *pixel = [a, b, c];
            }
        }
    }
    let invert = match colours {
        Colours::Cmyk => 0xff,
        Colours::Ycck => 0,
        _ => return,
    };
    for (pixel, &white) in out.as_chunks_mut::<3>().0.iter_mut().zip(black) {
        for value in pixel {
            let absorbed = u32::from(*value ^ invert) * u32::from(white) + 128;
            *value = white - (((absorbed >> 8) + absorbed) >> 8) as u8;
        }
    }
}

fn from_ycbcr(simd: Simd, [y, cb, cr]: [&[u8]; 3], out: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if simd.has_avx2() {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::from_ycbcr([y, cb, cr], out) };
    }
    let _ = simd;
    for ([r, g, b], ((&y, &cb), &cr)) in
        out.as_chunks_mut().0.iter_mut().zip(y.iter().zip(cb).zip(cr))
    {
        let (cb, cr) = (i32::from(cb) - 128, i32::from(cr) - 128);
        let add = |chroma: i32| (i32::from(y) + ((chroma + 32768) >> 16)).clamp(0, 255) as u8;
        (*r, *g, *b) = (add(91881 * cr), add(-22554 * cb - 46802 * cr), add(116130 * cb));
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::STEP;
    use crate::simd::x86::{load256, store};

    /// For each third of 16 RGB pixels, and each channel: which of its 16 bytes goes where.
    static SPREAD: [[[u8; 16]; 3]; 3] = {
        let mut shuffles = [[[0x80; 16]; 3]; 3];
        let mut at = 0;
        while at < 48 {
            shuffles[at / 16][at % 3][at % 16] = (at / 3) as u8;
            at += 1;
        }
        shuffles
    };

    #[target_feature(enable = "avx2")]
    pub fn from_ycbcr(rows: [&[u8]; 3], out: &mut [u8]) {
        let (zero, middle) = (_mm256_setzero_si256(), _mm256_set1_epi16(128));
        let [y, cb, cr] = rows.map(|row| row.as_chunks::<STEP>().0);
        let steps = out.as_chunks_mut::<{ 3 * STEP }>().0.iter_mut();
        for (out, ((y, cb), cr)) in steps.zip(y.iter().zip(cb).zip(cr)) {
            let (y, cb, cr) = (load256(y), load256(cb), load256(cr));
            let low = |bytes| _mm256_unpacklo_epi8(bytes, zero);
            let high = |bytes| _mm256_unpackhi_epi8(bytes, zero);
            let centre = |chroma| _mm256_sub_epi16(chroma, middle);
            let low = channels(low(y), centre(low(cb)), centre(low(cr)));
            let high = channels(high(y), centre(high(cb)), centre(high(cr)));
            for (third, shuffles) in SPREAD.iter().enumerate() {
                let mut bytes = zero;
                for channel in 0..3 {
                    let values = _mm256_packus_epi16(low[channel], high[channel]);
                    let spread = _mm256_broadcastsi128_si256(cast(shuffles[channel]));
                    bytes = _mm256_or_si256(bytes, _mm256_shuffle_epi8(values, spread));
                }
                store(&mut out[16 * third..], _mm256_castsi256_si128(bytes));
                store(&mut out[48 + 16 * third..], _mm256_extracti128_si256::<1>(bytes));
            }
        }
    }

    /// Factors over 1 are split into a whole part and a fraction that fits 16 bits.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn channels(y: __m256i, cb: __m256i, cr: __m256i) -> [__m256i; 3] {
        let more = |chroma, fraction| {
            let part = _mm256_mulhrs_epi16(chroma, _mm256_set1_epi16(fraction));
            _mm256_add_epi16(_mm256_add_epi16(y, chroma), part)
        };
        let mix = |pairs| {
            let sum = _mm256_madd_epi16(pairs, _mm256_set1_epi32(cast([-22554i16, 18734])));
            _mm256_srai_epi32::<16>(_mm256_add_epi32(sum, _mm256_set1_epi32(32768)))
        };
        let (low, high) = (mix(_mm256_unpacklo_epi16(cb, cr)), mix(_mm256_unpackhi_epi16(cb, cr)));
        let green = _mm256_add_epi16(_mm256_sub_epi16(y, cr), _mm256_packs_epi32(low, high));
        [more(cr, 13173), green, more(cb, 25297)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_instruction_set_changes_no_colour() {
        let cr: Vec<u8> = (0..=255).collect();
        for (y, cb) in [0, 128, 255].into_iter().flat_map(|y| (0..=255).map(move |cb| (y, cb))) {
            let [plain, best] = [Simd::BASELINE, Simd::detect()].map(|simd| {
                let mut out = [0; 3 * 256];
                from_ycbcr(simd, [&[y; 256], &[cb; 256], &cr], &mut out);
                out
            });
            assert_eq!(plain, best, "Y {y}, Cb {cb}");
        }
    }
}
