//! One layout in strips for all of GGUF's block types.
//!
//! A value is `(integer - zero) * scale + offset`. A strip is a run of blocks, each of which is:
//! - an f16 scale for each of the 16 rows, and then an f16 offset for each, if the type has them;
//! - one group of 32 columns, or eight. Each of eight starts with two i8 multipliers for each row.
//!
//! A group's integers lie in planes, which are one [`Quad`] each. With 8 bits, a plane is four
//! columns. With fewer, the first four planes hold the low four bits of eight columns each, and
//! the others hold the bits that remain.

use half::f16;

use super::{GgufBlock, read};
use crate::quant::q4::BIASED_LEVELS;
use crate::quant::strip::{GROUP_LEN, Quad, STRIP_ROWS};

pub(crate) const NIBBLE_PLANES: usize = 4;

/// An f16 for each row.
const FLOATS_BYTES: usize = STRIP_ROWS * size_of::<f16>();
const LOW_NIBBLES: u32 = 0x0f0f_0f0f;

/// What sets one type apart, and where its parts lie. Places are in bytes from a strip's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    /// Of a stored integer. It is also the number of planes.
    pub(crate) bits: usize,
    /// The integer that stands for 0.
    pub(crate) zero: i32,
    /// Whether what is stored is an index into [`BIASED_LEVELS`].
    pub(crate) has_levels: bool,
    pub(crate) has_offsets: bool,
    /// Of a block.
    pub(crate) groups: usize,
    /// How many scales a row of a group has.
    pub(crate) parts: usize,
}

impl Layout {
    pub(super) const fn symmetric(bits: usize) -> Self {
        Self {
            bits,
            zero: 1 << (bits - 1),
            has_levels: false,
            has_offsets: false,
            groups: 1,
            parts: 1,
        }
    }

    pub(super) const fn with_offsets(bits: usize) -> Self {
        Self {
            zero: 0,
            has_offsets: true,
            ..Self::symmetric(bits)
        }
    }

    pub(crate) const fn has_multipliers(self) -> bool {
        self.groups > 1
    }

    pub(crate) const fn header_bytes(self) -> usize {
        FLOATS_BYTES * if self.has_offsets { 2 } else { 1 }
    }

    pub(crate) const fn multiplier_bytes(self) -> usize {
        STRIP_ROWS * if self.has_multipliers() { 2 } else { 0 }
    }

    pub(crate) const fn group_bytes(self) -> usize {
        self.multiplier_bytes() + self.bits * size_of::<Quad>()
    }

    pub(crate) const fn block_bytes(self) -> usize {
        self.header_bytes() + self.groups * self.group_bytes()
    }

    pub(crate) fn strip_bytes(self, cols: usize) -> usize {
        cols.div_ceil(self.groups * GROUP_LEN) * self.block_bytes()
    }

    #[inline(always)]
    pub(crate) const fn scales_at(self, group: usize) -> usize {
        group / self.groups * self.block_bytes()
    }

    #[inline(always)]
    pub(crate) const fn offsets_at(self, group: usize) -> usize {
        self.scales_at(group) + FLOATS_BYTES
    }

    /// `which` is 0 or 1.
    #[inline(always)]
    pub(crate) const fn multipliers_at(self, group: usize, which: usize) -> usize {
        let first_group = self.scales_at(group) + self.header_bytes();
        first_group + group % self.groups * self.group_bytes() + which * STRIP_ROWS
    }

    #[inline(always)]
    pub(crate) const fn plane_at(self, group: usize, plane: usize) -> usize {
        self.multipliers_at(group, 0) + self.multiplier_bytes() + plane * size_of::<Quad>()
    }

    /// The bits of an integer above its low four.
    pub(crate) const fn high_mask(self) -> u8 {
        (1 << (self.bits - 4)) - 1
    }

    /// The plane that holds those bits for a quad of columns, and where in each byte they start.
    #[inline(always)]
    pub(crate) const fn high_bits(self, quad: usize) -> (usize, usize) {
        let bit = quad * (self.bits - 4);
        (NIBBLE_PLANES + bit / 8, bit % 8)
    }

    /// One row's word of each plane.
    #[inline(always)]
    fn planes(self, integers: &[u8; GROUP_LEN]) -> [u32; 8] {
        let quads: [u32; 8] = bytemuck::cast(*integers);
        if self.bits == 8 {
            return quads;
        }
        let high_mask = u32::from_le_bytes([self.high_mask(); 4]);
        let mut planes = [0; 8];
        for (quad, word) in quads.into_iter().enumerate() {
            planes[quad / 2] |= (word & LOW_NIBBLES) << (4 * (quad % 2));
            let (plane, bit) = self.high_bits(quad);
            planes[plane] |= ((word >> 4) & high_mask) << bit;
        }
        planes
    }

    fn integer(self, strip: &[u8], row: usize, col: usize) -> u8 {
        let quad = col % GROUP_LEN / 4;
        let byte_of = |plane| strip[self.plane_at(col / GROUP_LEN, plane) + 4 * row + col % 4];
        if self.bits == 8 {
            return byte_of(quad);
        }
        let low = (byte_of(quad / 2) >> (4 * (quad % 2))) & 15;
        if self.has_levels {
            return BIASED_LEVELS[usize::from(low)];
        }
        if self.bits == 4 {
            return low;
        }
        let (plane, bit) = self.high_bits(quad);
        low | ((byte_of(plane) >> bit) & self.high_mask()) << 4
    }
}

/// Puts a row as a file holds it into a strip.
#[inline(always)]
pub(crate) fn repack(kind: GgufBlock, blocks: &[u8], row: usize, strip: &mut [u8]) {
    // With the type as a constant, its loops unroll and its places are known.
    macro_rules! as_constant {
        ($($kind:ident),*) => {
            match kind {
                $(GgufBlock::$kind => repack_as(GgufBlock::$kind, blocks, row, strip),)*
            }
        };
    }
    as_constant!(Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs)
}

#[inline(always)]
fn repack_as(kind: GgufBlock, blocks: &[u8], row: usize, strip: &mut [u8]) {
    let layout = kind.layout();
    for (index, block) in blocks.chunks_exact(kind.block_bytes()).enumerate() {
        let first = index * layout.groups;
        let header = read::header(kind, block);
        strip[layout.scales_at(first) + 2 * row..][..2]
            .copy_from_slice(&header.scale.to_le_bytes());
        if layout.has_offsets {
            let at = layout.offsets_at(first) + 2 * row;
            strip[at..][..2].copy_from_slice(&header.offset.to_le_bytes());
        }
        for group in first..first + layout.groups {
            let values = read::group(kind, block, group - first);
            if layout.has_multipliers() {
                for (which, multiplier) in values.multipliers.into_iter().enumerate() {
                    strip[layout.multipliers_at(group, which) + row] = multiplier.cast_unsigned();
                }
            }
            let planes = layout.planes(&values.integers);
            for (plane, word) in planes[..layout.bits].iter().enumerate() {
                let at = layout.plane_at(group, plane) + 4 * row;
                strip[at..][..4].copy_from_slice(&word.to_le_bytes());
            }
        }
    }
}

/// Writes the first `values.len()` values of one row of a strip.
pub(crate) fn dequantize(layout: Layout, strip: &[u8], row: usize, values: &mut [f32]) {
    let float = |at: usize| f16::from_le_bytes([strip[at + 2 * row], strip[at + 2 * row + 1]]);
    let part_len = GROUP_LEN / layout.parts;
    for (index, values) in values.chunks_mut(part_len).enumerate() {
        let group = index / layout.parts;
        let mut scale = float(layout.scales_at(group)).to_f32();
        let mut offset = 0.0;
        if layout.has_offsets {
            offset = float(layout.offsets_at(group)).to_f32();
        }
        if layout.has_multipliers() {
            let multiplier = |which| strip[layout.multipliers_at(group, which) + row].cast_signed();
            scale *= f32::from(multiplier(index % layout.parts));
            offset *= f32::from(multiplier(1));
        }
        for (col, value) in (index * part_len..).zip(values) {
            let integer = i32::from(layout.integer(strip, row, col)) - layout.zero;
            *value = integer as f32 * scale + offset;
        }
    }
}
