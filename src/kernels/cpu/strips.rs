//! Reading a quantized matrix by vectors, whose lanes are the 16 rows of a strip.

use std::marker::PhantomData;

use super::simd::{LANES, Simd, prefetch};
use crate::quant::gguf::Layout;
use crate::quant::strip::{BIAS, Column, GROUP_LEN, STRIP_ROWS};
use crate::quant::{BlockFormat, GgufBlock, q4, q8};

const _: () = assert!(STRIP_ROWS == LANES);

/// The quads of a group.
pub(super) const QUADS: usize = GROUP_LEN / 4;
/// How far ahead a stream of weights is requested. The processor's own prefetcher stops at every
/// 4 KiB page.
pub(super) const AHEAD_BYTES: usize = 4096;

/// A group of a token's values, times the column scales of the weight that they will meet. That
/// stands in for scaling each row of the weight. Zeros fill up a short group.
#[inline(always)]
pub(super) fn scaled_group(
    token: &[f32],
    group: usize,
    column_scales: Option<&[f32]>,
) -> [f32; GROUP_LEN] {
    let first = group * GROUP_LEN;
    let rest = &token[first..];
    let mut values = [0.0; GROUP_LEN];
    match rest.first_chunk() {
        Some(whole) => values = *whole,
        None => values[..rest.len()].copy_from_slice(rest),
    }
    if let Some(scales) = column_scales {
        for (value, scale) in values.iter_mut().zip(&scales[first..first + GROUP_LEN]) {
            *value *= scale;
        }
    }
    values
}

/// Runs `body` for each quad of a group. The compiler would not always unroll a loop, and only then
/// is it known which half of a byte a quad lies in.
macro_rules! each_quad {
    ($quad:ident => $body:block) => {
        each_quad!($quad in 0, 1, 2, 3, 4, 5, 6, 7 => $body)
    };
    ($quad:ident in $($index:literal),* => $body:block) => {$({
        let $quad: usize = $index;
        $body
    })*};
}
pub(super) use each_quad;

/// All that the kernels need to know of a block format. `strip` is where a strip starts.
///
/// # Safety
/// The callers of its methods promise that the strip has this group.
pub(super) trait Unpack: Copy {
    /// The bytes of a group, on average.
    const GROUP_BYTES: usize;
    /// The width of the integers that `quad` gives.
    const BITS: usize = 8;
    /// The integer that stands for 0. With 8 bits it is [`BIAS`].
    const ZERO: i32 = BIAS;
    /// How many scales a row of a group has. With 8 bits it is 1.
    const PARTS: usize = 1;
    /// With 8 bits there are none.
    const HAS_OFFSETS: bool = false;

    /// The scale of each row's integers, in one part of a group.
    unsafe fn scales<S: Simd>(s: S, strip: *const u8, group: usize, part: usize) -> S::V;

    /// What is added to each row's values.
    #[inline(always)]
    unsafe fn offsets<S: Simd>(s: S, _strip: *const u8, _group: usize) -> S::V {
        s.splat(0.0)
    }

    /// The unsigned integers of four columns.
    unsafe fn quad<S: Simd>(s: S, strip: *const u8, group: usize, quad: usize) -> S::V;

    /// One column of a quad as floats, with the zero taken off.
    #[inline(always)]
    fn column<S: Simd>(s: S, quad: S::V, byte: usize) -> S::V {
        let column = s.signed_byte(s.flip_bias(quad), byte);
        if const { Self::ZERO == BIAS } {
            return column;
        }
        s.add(column, s.splat((BIAS - Self::ZERO) as f32))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Q8;

const Q8_GROUPS: usize = q8::BLOCK_LEN / GROUP_LEN;

impl Unpack for Q8 {
    const GROUP_BYTES: usize = size_of::<q8::Block>() / Q8_GROUPS;

    #[inline(always)]
    unsafe fn scales<S: Simd>(s: S, strip: *const u8, group: usize, _part: usize) -> S::V {
        // SAFETY: promised by the caller.
        let block = unsafe { &*strip.cast::<q8::Block>().add(group / Q8_GROUPS) };
        s.load(&block.scales)
    }

    #[inline(always)]
    unsafe fn quad<S: Simd>(s: S, strip: *const u8, group: usize, quad: usize) -> S::V {
        // SAFETY: promised by the caller.
        let block = unsafe { &*strip.cast::<q8::Block>().add(group / Q8_GROUPS) };
        s.load(bytemuck::cast_ref(
            &block.quads[group % Q8_GROUPS * QUADS + quad],
        ))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Q4;

impl Q4 {
    #[inline(always)]
    fn group(strip: *const u8, group: usize) -> *const q4::Group {
        let first = strip.wrapping_add(size_of::<Column>());
        first.cast::<q4::Group>().wrapping_add(group)
    }
}

impl Unpack for Q4 {
    const GROUP_BYTES: usize = size_of::<q4::Group>();

    #[inline(always)]
    unsafe fn scales<S: Simd>(s: S, strip: *const u8, group: usize, _part: usize) -> S::V {
        // SAFETY: promised by the caller.
        let (factors, group) = unsafe { (&*strip.cast::<Column>(), &*Self::group(strip, group)) };
        let codes = s.load_i8(&group.codes);
        s.mul(s.mul(s.mul(codes, codes), codes), s.load(factors))
    }

    #[inline(always)]
    unsafe fn quad<S: Simd>(s: S, strip: *const u8, group: usize, quad: usize) -> S::V {
        // SAFETY: promised by the caller.
        let group = unsafe { &*Self::group(strip, group) };
        let nibbles = s.load(bytemuck::cast_ref(&group.nibbles[quad / 2]));
        s.look_up(nibbles, quad % 2 == 1, &q4::BIASED_LEVELS)
    }
}

/// The one of [`GgufBlock::ALL`] at `KIND`.
#[derive(Clone, Copy)]
pub(super) struct Gguf<const KIND: usize>;

impl<const KIND: usize> Gguf<KIND> {
    const LAYOUT: Layout = GgufBlock::ALL[KIND].layout();

    /// An f16 for each row, times one of the group's two multipliers if the type has them.
    #[inline(always)]
    unsafe fn floats<S: Simd>(
        s: S,
        strip: *const u8,
        at: usize,
        group: usize,
        which: usize,
    ) -> S::V {
        // SAFETY: promised by the caller.
        let floats = s.load_f16(unsafe { &*strip.add(at).cast() });
        if const { !Self::LAYOUT.has_multipliers() } {
            return floats;
        }
        // SAFETY: promised by the caller.
        let multipliers = unsafe { &*strip.add(Self::LAYOUT.multipliers_at(group, which)).cast() };
        s.mul(floats, s.load_i8(multipliers))
    }

    #[inline(always)]
    unsafe fn plane<S: Simd>(s: S, strip: *const u8, group: usize, plane: usize) -> S::V {
        // SAFETY: promised by the caller.
        s.load(unsafe { &*strip.add(Self::LAYOUT.plane_at(group, plane)).cast() })
    }
}

impl<const KIND: usize> Unpack for Gguf<KIND> {
    const GROUP_BYTES: usize = Self::LAYOUT.block_bytes() / Self::LAYOUT.groups;
    const BITS: usize = if Self::LAYOUT.has_levels {
        8
    } else {
        Self::LAYOUT.bits
    };
    const ZERO: i32 = Self::LAYOUT.zero;
    const PARTS: usize = Self::LAYOUT.parts;
    const HAS_OFFSETS: bool = Self::LAYOUT.has_offsets;

    #[inline(always)]
    unsafe fn scales<S: Simd>(s: S, strip: *const u8, group: usize, part: usize) -> S::V {
        // SAFETY: promised by the caller.
        unsafe { Self::floats(s, strip, Self::LAYOUT.scales_at(group), group, part) }
    }

    #[inline(always)]
    unsafe fn offsets<S: Simd>(s: S, strip: *const u8, group: usize) -> S::V {
        if const { !Self::HAS_OFFSETS } {
            return s.splat(0.0);
        }
        // SAFETY: promised by the caller.
        unsafe { Self::floats(s, strip, Self::LAYOUT.offsets_at(group), group, 1) }
    }

    #[inline(always)]
    unsafe fn quad<S: Simd>(s: S, strip: *const u8, group: usize, quad: usize) -> S::V {
        // SAFETY: promised by the caller.
        unsafe {
            if const { Self::LAYOUT.bits == 8 } {
                return Self::plane(s, strip, group, quad);
            }
            let nibbles = Self::plane(s, strip, group, quad / 2);
            if const { Self::LAYOUT.has_levels } {
                return s.look_up(nibbles, quad % 2 == 1, &q4::BIASED_LEVELS);
            }
            let low = s.shift_and_mask(nibbles, -4 * (quad % 2) as i32, 15);
            if const { Self::LAYOUT.bits == 4 } {
                return low;
            }
            let (plane, bit) = Self::LAYOUT.high_bits(quad);
            let high = Self::plane(s, strip, group, plane);
            let high = s.shift_and_mask(high, 4 - bit as i32, Self::LAYOUT.high_mask() << 4);
            s.add_integers(low, high)
        }
    }
}

/// A quantized matrix, with its format as a type. [`Strips::columns`] applies the column scales.
/// A kernel that reads quads must apply them to its tokens, with [`scaled_group`].
#[derive(Clone, Copy)]
pub(super) struct Strips<'a, U> {
    pub(super) column_scales: Option<&'a [f32]>,
    bytes: &'a [u8],
    strip_bytes: usize,
    format: PhantomData<U>,
}

/// Runs `body` with `strips` bound to a quantized matrix's [`Strips`].
macro_rules! with_strips {
    ($matrix:expr, $strips:ident => $body:expr) => {
        with_strips!($matrix, $strips => $body; Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs)
    };
    ($matrix:expr, $strips:ident => $body:expr; $($kind:ident),*) => {{
        use $crate::kernels::cpu::strips::{Gguf, Q4, Q8, Strips};
        use $crate::quant::{BlockFormat, GgufBlock};
        let $crate::kernels::cpu::matrix::Values::Blocks(format, bytes) = $matrix.values else {
            unreachable!("the caller has seen that this is quantized")
        };
        match format {
            BlockFormat::Q8 => {
                let $strips = Strips::<Q8>::new(format, bytes, $matrix.cols);
                $body
            }
            BlockFormat::Q4 => {
                let $strips = Strips::<Q4>::new(format, bytes, $matrix.cols);
                $body
            }
            $(BlockFormat::Gguf(GgufBlock::$kind) => {
                let $strips = Strips::<Gguf<{ GgufBlock::$kind as usize }>>::new(format, bytes, $matrix.cols);
                $body
            })*
        }
    }};
}
pub(super) use with_strips;

/// # Safety
/// The callers of the unsafe methods promise that the matrix has this strip and this group.
impl<'a, U: Unpack> Strips<'a, U> {
    pub(super) fn new(format: BlockFormat, bytes: &'a [u8], cols: usize) -> Self {
        let (column_scales, bytes) = format.split(bytes, cols);
        Self {
            column_scales,
            bytes,
            strip_bytes: format.strip_bytes(cols),
            format: PhantomData,
        }
    }

    #[inline(always)]
    fn start(self, strip: usize) -> *const u8 {
        self.bytes.as_ptr().wrapping_add(strip * self.strip_bytes)
    }

    #[inline(always)]
    pub(super) unsafe fn scales<S: Simd>(
        self,
        s: S,
        strip: usize,
        group: usize,
        part: usize,
    ) -> S::V {
        // SAFETY: promised by the caller.
        unsafe { U::scales(s, self.start(strip), group, part) }
    }

    #[inline(always)]
    pub(super) unsafe fn offsets<S: Simd>(self, s: S, strip: usize, group: usize) -> S::V {
        // SAFETY: promised by the caller.
        unsafe { U::offsets(s, self.start(strip), group) }
    }

    #[inline(always)]
    pub(super) unsafe fn quad<S: Simd>(
        self,
        s: S,
        strip: usize,
        group: usize,
        quad: usize,
    ) -> S::V {
        // SAFETY: promised by the caller.
        unsafe { U::quad(s, self.start(strip), group, quad) }
    }

    /// The values of the 16 columns from `col`, which is a multiple of 16.
    #[inline(always)]
    pub(super) unsafe fn columns<S: Simd>(self, s: S, strip: usize, col: usize) -> [S::V; LANES] {
        let group = col / GROUP_LEN;
        let first_quad = col / LANES % 2 * 4;
        // SAFETY: promised by the caller.
        let scales = unsafe { self.scales(s, strip, group, first_quad * U::PARTS / QUADS) };
        let mut columns = [scales; LANES];
        for quad in 0..4 {
            // SAFETY: promised by the caller.
            let integers = unsafe { self.quad(s, strip, group, first_quad + quad) };
            for byte in 0..4 {
                columns[4 * quad + byte] = s.mul(U::column(s, integers, byte), scales);
            }
        }
        if U::HAS_OFFSETS {
            // SAFETY: promised by the caller.
            let offsets = unsafe { self.offsets(s, strip, group) };
            for column in &mut columns {
                *column = s.add(*column, offsets);
            }
        }
        if let Some(column_scales) = self.column_scales {
            for (column, &scale) in columns.iter_mut().zip(&column_scales[col..col + LANES]) {
                *column = s.mul(*column, s.splat(scale));
            }
        }
        columns
    }

    /// Asks for as many bytes as a group has, `ahead` bytes after this one.
    #[inline(always)]
    pub(super) fn prefetch(self, strip: usize, group: usize, ahead: usize) {
        let first = self
            .start(strip)
            .wrapping_add(group * U::GROUP_BYTES + ahead);
        for line in 0..U::GROUP_BYTES.div_ceil(64) {
            prefetch(first.wrapping_add(64 * line));
        }
    }
}
