//! Holding examples out for validation, and packing examples into rows.

use std::collections::{BTreeSet, HashSet};

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use super::corpus::Span;

/// The examples that share one row of a batch.
pub(crate) type PackedRow = Vec<Span>;

/// The examples for training and for validation. Records are drawn whole and with their copies, at
/// random; of plain text the end is taken.
pub(crate) fn hold_out(spans: &[Span], fraction: f64, seed: u64) -> (Vec<Span>, Vec<Span>) {
    // At least one, but never all.
    let share = |count: usize| {
        if fraction == 0.0 || count < 2 {
            return 0;
        }
        ((count as f64 * fraction).round() as usize).clamp(1, count - 1)
    };
    let mut records: Vec<u32> = spans
        .iter()
        .map(|span| span.record)
        .filter(|&record| record != 0)
        .collect();
    let windows = spans.len() - records.len();
    records.sort_unstable();
    records.dedup();
    records.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    let held: HashSet<u32> = records[..share(records.len())].iter().copied().collect();
    let mut seen = 0;
    spans.iter().partition(|span| {
        seen += usize::from(span.record == 0);
        if span.record == 0 {
            seen <= windows - share(windows)
        } else {
            !held.contains(&span.record)
        }
    })
}

/// The examples packed into rows of `capacity` inputs, or each in a row of its own. An example of
/// more inputs than that has a row to itself.
pub(crate) fn into_rows(
    spans: Vec<Span>,
    packed: bool,
    capacity: usize,
    seed: u64,
) -> Vec<PackedRow> {
    if packed {
        pack(spans, capacity, seed)
    } else {
        spans.into_iter().map(|span| vec![span]).collect()
    }
}

/// Puts each example, in a shuffled order, into the fullest row of `capacity` inputs that has room
/// for it.
fn pack(mut spans: Vec<Span>, capacity: usize, seed: u64) -> Vec<PackedRow> {
    spans.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    let mut rows: Vec<PackedRow> = Vec::new();
    // The room that is left in each row that has some, and that row.
    let mut open: BTreeSet<(usize, usize)> = BTreeSet::new();
    for span in spans {
        // An example's last token is only a target, and takes no place in the row.
        let inputs = span.len as usize - 1;
        let (room, row) = open
            .range((inputs, 0)..)
            .next()
            .copied()
            .unwrap_or((capacity, rows.len()));
        open.remove(&(room, row));
        if row == rows.len() {
            rows.push(vec![span]);
        } else {
            rows[row].push(span);
        }
        if room > inputs {
            open.insert((room - inputs, row));
        }
    }
    rows
}

/// The end of a row, with at most `count` inputs. Every example ends with a target.
pub(crate) fn last_inputs(row: &[Span], mut count: usize) -> PackedRow {
    let mut spans = Vec::new();
    for span in row.iter().rev() {
        let inputs = count.min(span.len as usize - 1);
        if inputs > 0 {
            spans.push(span.last(inputs + 1));
        }
        count -= inputs;
    }
    spans
}

/// The inputs in some examples. The last token of each is only a target.
pub(crate) fn inputs(row: &[Span]) -> usize {
    row.iter().map(|span| span.len as usize - 1).sum()
}
