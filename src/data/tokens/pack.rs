//! Packing examples into sequences.

use std::collections::BTreeSet;

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use super::corpus::Span;

/// Examples that lie end to end in one row of a batch.
pub(crate) type PackedSequence = Vec<Span>;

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
