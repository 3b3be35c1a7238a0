//! The choice of vector instructions, made at run time. It never changes a result.

/// Which instructions kernels may use. Only [`Simd::detect`] makes one that allows AVX2.
#[derive(Clone, Copy, Debug)]
pub struct Simd {
    avx2: bool,
}

impl Simd {
    /// The instructions that every processor of the target has.
    #[cfg(test)]
    pub const BASELINE: Simd = Simd { avx2: false };

    pub fn detect() -> Simd {
        #[cfg(target_arch = "x86_64")]
        let avx2 = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("lzcnt")
            && is_x86_feature_detected!("movbe")
            && is_x86_feature_detected!("popcnt");
        #[cfg(not(target_arch = "x86_64"))]
        let avx2 = false;
        Simd { avx2 }
    }

    /// Whether the processor has AVX2, and the bit instructions that came with it.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub fn has_avx2(self) -> bool {
        self.avx2
    }

    /// Calls `kernel`, compiled for these instructions. That reaches only as far as inlining does,
    /// so mark the closure and what it calls `#[inline(always)]`.
    #[inline(always)]
    pub fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,movbe,popcnt")]
            fn with_avx2<T>(kernel: impl FnOnce() -> T) -> T {
                kernel()
            }
            // SAFETY: `detect` found these features.
            return unsafe { with_avx2(kernel) };
        }
        kernel()
    }
}

impl Default for Simd {
    fn default() -> Simd {
        Simd::detect()
    }
}

/// Unaligned loads and stores, bounded by their types.
#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::{__m128i, __m256i};

    /// The first 16 bytes of `from`.
    #[inline(always)]
    pub fn load128(from: &[u8]) -> __m128i {
        bytemuck::pod_read_unaligned(&from[..16])
    }

    /// The first 32 bytes of `from`.
    #[inline(always)]
    pub fn load256(from: &[u8]) -> __m256i {
        bytemuck::pod_read_unaligned(&from[..32])
    }

    /// Writes `vector` at the start of `to`.
    #[inline(always)]
    pub fn store<V: bytemuck::Pod>(to: &mut [u8], vector: V) {
        to[..size_of::<V>()].copy_from_slice(bytemuck::bytes_of(&vector));
    }
}
