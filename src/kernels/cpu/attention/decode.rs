//! The forward pass for too few queries to fill the lanes. The lanes run along each key, and the
//! keys are shared out in chunks. Memory sets the speed, so the arithmetic is in f32.

use std::ops::Range;

use super::inputs::Attention;
use crate::kernels::cpu::pool::{self, Shared};

/// Keys per task.
const KEY_CHUNK: usize = 512;

impl Attention<'_> {
    /// `dim` must be a multiple of 16, and `out` zeros. The result is the same for any number of threads.
    pub(super) fn decode(&self, threads: usize, out: &mut [f32], log_sums: &mut [f32]) {
        let [_, seq, _, dim] = self.shape;
        let group = self.group();
        let most_keys = self.visible.iter().map(Range::len).max().unwrap_or(0);
        let chunks = most_keys.div_ceil(KEY_CHUNK);
        // Each task leaves, for each head of its group, a mixed value, the top score and the total
        // weight.
        let part = dim + 2;
        let tasks = self.visible.len() * self.key_heads * chunks;
        let mut parts = vec![0.0; tasks * group * part];
        let shared = Shared::new(&mut parts);
        // A group's heads share their loads of the keys, so they part only if threads would be idle.
        let together = if threads >= 2 * tasks { 1 } else { group };
        pool::run(tasks * group / together, |index| {
            let (task, first_head) = (index * together / group, index * together % group);
            let unit = task / chunks;
            let position = unit / self.key_heads;
            let head = position / seq * self.key_heads + unit % self.key_heads;
            let seen = &self.visible[position];
            let first = seen.start + task % chunks * KEY_CHUNK;
            let queries = &self.queries[(unit * group + first_head) * dim..][..together * dim];
            // SAFETY: each task has its own part.
            let results = unsafe { shared.slice(index * together * part, together * part) };
            if first < seen.end {
                self.decode_chunk(
                    queries,
                    head,
                    first..seen.end.min(first + KEY_CHUNK),
                    results,
                );
            } else {
                results
                    .chunks_mut(part)
                    .for_each(|result| result[dim] = f32::MIN);
            }
        });
        for (row, (out, log_sum)) in out.chunks_exact_mut(dim).zip(log_sums).enumerate() {
            let piece = |chunk| {
                &parts[((row / group * chunks + chunk) * group + row % group) * part..][..part]
            };
            let top = (0..chunks)
                .map(|chunk| piece(chunk)[dim])
                .fold(f32::MIN, f32::max);
            let total: f32 = (0..chunks)
                .map(piece)
                .map(|piece| piece[dim + 1] * (piece[dim] - top).exp())
                .sum();
            for piece in (0..chunks).map(piece) {
                let weight = (piece[dim] - top).exp() / total;
                out.iter_mut()
                    .zip(piece)
                    .for_each(|(out, value)| *out += value * weight);
            }
            *log_sum = top + total.ln();
        }
    }
}
