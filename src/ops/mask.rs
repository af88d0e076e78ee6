//! Masks, described and not built: every query sees one run of keys.

use crate::error::{Result, ensure};
use crate::kernels::visible::Visible;

/// Keeps parts of a row from seeing each other: padding, or examples packed end to end.
///
/// A row is cut into segments, and a token attends only within its own. Padding is a segment too,
/// so its outputs are finite and no real token depends on it. Indices count from the row's first
/// token, cached tokens included. They may lie past the tokens so far, so one mask serves a row
/// that is fed in pieces.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AttentionMask {
    starts: Vec<Vec<usize>>,
}

impl AttentionMask {
    /// For each row, the indices where a new segment starts.
    pub fn segments(mut starts: Vec<Vec<usize>>) -> Self {
        starts.iter_mut().for_each(|row| row.sort_unstable());
        Self { starts }
    }

    /// For each row, how many padding tokens come before its real ones.
    pub fn left_padded(padding: &[usize]) -> Self {
        Self {
            starts: padding.iter().map(|&count| vec![count]).collect(),
        }
    }

    /// For each row, how many real tokens come before its padding.
    pub fn right_padded(lengths: &[usize]) -> Self {
        Self::left_padded(lengths)
    }

    pub(crate) fn check(&self, batch: usize) -> Result<()> {
        let rows = self.starts.len();
        ensure!(
            rows == 0 || rows == batch,
            "the mask has {rows} rows but the batch has {batch}"
        );
        Ok(())
    }

    /// The keys that each of the last `queries` of `keys` tokens sees, row by row.
    pub(crate) fn visible(
        &self,
        reach: Reach,
        batch: usize,
        queries: usize,
        keys: usize,
    ) -> Visible {
        let window = reach.window.unwrap_or(keys);
        let seen = |row: usize, at: usize| {
            let starts = self.starts.get(row).map_or(&[][..], Vec::as_slice);
            let (before, after) = starts.split_at(starts.partition_point(|&start| start <= at));
            let start = before
                .last()
                .copied()
                .unwrap_or(0)
                .max((at + 1).saturating_sub(window));
            let end = after
                .first()
                .copied()
                .unwrap_or(keys)
                .min(keys)
                .min(at.saturating_add(window));
            start..if reach.causal { at + 1 } else { end }
        };
        let of_row = |row| (keys - queries..keys).map(move |at| seen(row, at));
        Visible::new((0..batch).flat_map(of_row).collect(), queries)
    }
}

/// How far a layer looks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reach {
    pub(crate) causal: bool,
    /// Keys this far away or farther are hidden.
    pub(crate) window: Option<usize>,
}
