//! Which tokens a step feeds (chunked prefill), and which of them share a forward pass.
//!
//! The CPU kernels sum in one order for [`FEW_TOKENS`] and in another for more. So that a request
//! gets the same bits alone and among others, a token takes the same kernel in both cases: answers
//! and very short prompts go in passes of few tokens, and other prompts in chunks of more.

use super::config::SHORTEST_CHUNK;
use crate::generate::request::ModelId;
use crate::ops::FEW_TOKENS;

/// The tokens that one sequence puts into a pass.
pub(super) struct Feed {
    /// The sequence's index among the running ones.
    pub(super) index: usize,
    pub(super) model: ModelId,
    pub(super) tokens: Vec<u32>,
    /// For how many of the last tokens the logits are wanted.
    pub(super) wanted: usize,
    /// Other sequences with the same prompt, which this feed ends. They get a copy of its cache and its logits.
    pub(super) forks: Vec<usize>,
}

/// How many tokens of each prompt are prefilled in this step, from how many it has left. The oldest is first.
///
/// The shortest go first, so that a long one holds up nobody. The oldest always gets a chunk, so
/// that it cannot starve.
pub(super) fn chunks(uncached: &[usize], mut budget: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..uncached.len());
    order.sort_by_key(|&index| uncached[index]);
    let mut chunks = vec![0; uncached.len()];
    for index in order {
        if budget >= SHORTEST_CHUNK || index == 0 {
            chunks[index] = chunk(uncached[index], budget.max(SHORTEST_CHUNK));
            budget = budget.saturating_sub(chunks[index]);
        }
    }
    chunks
}

/// About `most` of `uncached` tokens, and never so many that only a few are left.
pub(super) fn chunk(uncached: usize, most: usize) -> usize {
    if uncached <= most.saturating_add(FEW_TOKENS) {
        uncached
    } else {
        most
    }
}

/// Shortens a prompt's last chunk, so that a recurrent state gets a snapshot at the last place from which
/// the same prompt can be reused.
pub(super) fn leave_tail(chunk: usize, uncached: usize) -> usize {
    const TAIL: usize = FEW_TOKENS + 1;
    if chunk == uncached && chunk >= 2 * TAIL {
        chunk - TAIL
    } else {
        chunk
    }
}

/// Groups feeds into passes. Off the CPU kernels, all those of one model go together.
pub(super) fn passes(feeds: Vec<Feed>, on_cpu_kernels: impl Fn(&Feed) -> bool) -> Vec<Vec<Feed>> {
    let mut passes: Vec<Vec<Feed>> = Vec::new();
    for feed in feeds {
        let fits = |pass: &&mut Vec<Feed>| {
            pass[0].model == feed.model && (!on_cpu_kernels(&feed) || keeps_kernels(pass, &feed))
        };
        match passes.iter_mut().find(fits) {
            Some(pass) => pass.push(feed),
            None => passes.push(vec![feed]),
        }
    }
    passes
}

/// Whether every token would take the kernels that it takes alone, if `feed` joined `pass`.
fn keeps_kernels(pass: &[Feed], feed: &Feed) -> bool {
    let all = || pass.iter().chain([feed]);
    let tokens: usize = all().map(|feed| feed.tokens.len()).sum();
    let wanted: usize = all().map(|feed| feed.wanted).sum();
    let are_long = all().all(|feed| feed.tokens.len() > FEW_TOKENS);
    tokens <= FEW_TOKENS || (are_long && wanted <= FEW_TOKENS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_prompts_go_first_and_the_oldest_never_starves() {
        assert_eq!(chunks(&[5000, 40, 300], 128), [32, 40, 88]);
        assert_eq!(chunks(&[5000, 20], 128), [108, 20]);
        assert_eq!(chunks(&[140, 900], 128), [140, 0]);
        assert_eq!(chunks(&[141], 128), [128]);
    }
}
