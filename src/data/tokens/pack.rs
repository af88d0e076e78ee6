//! Holding examples out for validation, and packing examples into sequences.

use std::collections::{BTreeSet, HashSet};

use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use super::corpus::Span;

/// Examples that lie end to end in one row of a batch.
pub(crate) type PackedSequence = Vec<Span>;

/// The examples for training and for validation. Records are drawn whole and with their copies, at
/// random; of plain text the end is taken. Records that the model has `learnt` in an earlier run are
/// skipped, since their loss says nothing about new ones.
pub(crate) fn hold_out(
    spans: &[Span],
    learnt: &HashSet<u32>,
    fraction: f64,
    seed: u64,
) -> (Vec<Span>, Vec<Span>) {
    // At least one, but never all.
    let share = |count: usize| {
        if fraction == 0.0 || count < 2 {
            return 0;
        }
        ((count as f64 * fraction).round() as usize).clamp(1, count - 1)
    };
    let windows = spans.iter().filter(|span| span.record == 0).count();
    let numbers = spans.iter().map(|span| span.record).filter(|&n| n != 0);
    let mut records = Vec::from_iter(numbers.sorted_unstable().dedup());
    records.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    let wanted = share(records.len());
    let is_new = |record: &&u32| !learnt.contains(record);
    let drawn = records[..wanted].iter().filter(is_new).count();
    // Others take the places of those that are skipped, but never more than half of the new ones.
    let new = Vec::from_iter(records.iter().filter(is_new));
    let count = drawn.max(wanted.min(new.len() / 2));
    let held: HashSet<u32> = new[..count].iter().map(|&&record| record).collect();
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

/// If `packed`, puts each example, in a shuffled order, into the fullest sequence of `capacity` inputs
/// that has room for it. Otherwise, or if it has more inputs than that, an example is a sequence by
/// itself.
pub(crate) fn into_sequences(
    mut spans: Vec<Span>,
    packed: bool,
    capacity: usize,
    seed: u64,
) -> Vec<PackedSequence> {
    if !packed {
        return spans.into_iter().map(|span| vec![span]).collect();
    }
    spans.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    let mut sequences: Vec<PackedSequence> = Vec::new();
    // The room that is left in each sequence that has some, and that sequence.
    let mut open: BTreeSet<(usize, usize)> = BTreeSet::new();
    for span in spans {
        let inputs = inputs(&[span]);
        let fullest = open.range((inputs, 0)..).next().copied();
        let (room, sequence) = fullest.unwrap_or((capacity, sequences.len()));
        open.remove(&(room, sequence));
        match sequences.get_mut(sequence) {
            Some(examples) => examples.push(span),
            None => sequences.push(vec![span]),
        }
        if room > inputs {
            open.insert((room - inputs, sequence));
        }
    }
    sequences
}

/// The end of a sequence, with at most `count` inputs. Every example ends with a target.
pub(crate) fn last_inputs(sequence: &[Span], mut count: usize) -> PackedSequence {
    let mut spans = Vec::new();
    for &span in sequence.iter().rev() {
        let inputs = count.min(span.len as usize - 1);
        if inputs > 0 {
            let len = inputs as u32 + 1;
            let start = span.start + (span.len - len) as usize;
            spans.push(Span { start, len, ..span });
        }
        count -= inputs;
    }
    spans
}

/// The inputs in some examples. The last token of each is only a target.
pub(crate) fn inputs(sequence: &[Span]) -> usize {
    sequence.iter().map(|span| span.len as usize - 1).sum()
}
