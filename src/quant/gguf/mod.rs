//! GGUF's block types. A file holds them row after row. They are laid out again in strips when they
//! are loaded, with the same integers and scales, so no value changes.

mod read;
mod strips;
mod write;

#[cfg(feature = "cube")]
pub(crate) use strips::NIBBLE_PLANES;
pub(crate) use strips::{Layout, dequantize, repack};
#[cfg(feature = "text")]
pub(crate) use write::quantize_q4_0;
pub(crate) use write::quantize_q8_0;

use super::strip::GROUP_LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum GgufBlock {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
}

impl GgufBlock {
    /// In the order of their discriminants.
    pub(crate) const ALL: [Self; 10] = [
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq4Xs,
    ];

    pub(crate) const fn layout(self) -> Layout {
        match self {
            Self::Q8_0 => Layout::symmetric(8),
            Self::Q4_0 => Layout::symmetric(4),
            Self::Q5_0 => Layout::symmetric(5),
            Self::Q4_1 => Layout::with_offsets(4),
            Self::Q5_1 => Layout::with_offsets(5),
            Self::Q4K => Layout {
                groups: 8,
                ..Layout::with_offsets(4)
            },
            Self::Q5K => Layout {
                groups: 8,
                ..Layout::with_offsets(5)
            },
            Self::Q6K => Layout {
                groups: 8,
                parts: 2,
                ..Layout::symmetric(6)
            },
            Self::Iq4Nl => Layout {
                has_levels: true,
                zero: super::strip::BIAS,
                ..Layout::symmetric(4)
            },
            Self::Iq4Xs => Layout {
                groups: 8,
                ..Self::Iq4Nl.layout()
            },
        }
    }

    /// The values of a block. A row is a whole number of blocks.
    pub(crate) fn block_len(self) -> usize {
        self.layout().groups * GROUP_LEN
    }

    /// The size of a block in a file.
    pub(crate) fn block_bytes(self) -> usize {
        match self {
            Self::Q8_0 => 34,
            Self::Q4_0 | Self::Iq4Nl => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Iq4Xs => 136,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
        }
    }
}
