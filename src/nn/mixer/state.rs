//! What one block remembers of the tokens that it has seen.

use burn::tensor::Tensor;

use crate::error::{Result, ensure};
use crate::nn::attention::KvCache;

/// What a recurrent mixer carries from one token of a sequence to the next: any number of matrices,
/// whose sizes do not grow with the sequence. It is empty before the first token.
pub type RecurrentState = Vec<Tensor<2>>;

/// The states of one row: one for each scan that its mixer makes.
type RowState = Vec<RecurrentState>;

/// The most snapshots that a state keeps.
pub(crate) const MAX_SNAPSHOTS: usize = 4;

/// What one block remembers of a batch: a KV cache for attention, and a [`RecurrentState`] for each row
/// for a recurrent mixer. A [`DecoderCache`](crate::DecoderCache) has one for each block.
///
/// A KV cache can go back to any earlier token. A recurrent state cannot, so it goes back only to where
/// a [`snapshot`](LayerState::snapshot) was taken.
#[derive(Clone, Debug, Default)]
pub struct LayerState {
    pub(crate) kv: KvCache,
    /// One entry for each row of the batch, or none if the mixer is not recurrent.
    recurrent: Vec<RowState>,
    /// How many scans the mixer has made in the current pass.
    scans: usize,
    /// Earlier values of `recurrent` with the lengths that they were taken at, the shortest first.
    snapshots: Vec<(usize, Vec<RowState>)>,
    len: usize,
    /// Whether it was truncated to a length without a snapshot, so that `recurrent` has seen too much.
    is_stale: bool,
}

impl LayerState {
    /// The number of tokens seen in each row.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token has been seen.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Remembers the recurrent state as it is now, if there is one. The first three snapshots and the
    /// latest are kept.
    pub fn snapshot(&mut self) {
        let is_known = self.snapshots.last().is_some_and(|last| last.0 == self.len);
        if !self.recurrent.is_empty() && !self.is_stale && !is_known {
            self.snapshots.truncate(MAX_SNAPSHOTS - 1);
            self.snapshots.push((self.len, self.recurrent.clone()));
        }
    }

    /// The greatest length up to `len` that the state can go back to.
    pub fn restorable_len(&self, len: usize) -> usize {
        if self.recurrent.is_empty() || (len >= self.len && !self.is_stale) {
            return len.min(self.len);
        }
        let lengths = self.snapshots.iter().map(|&(at, _)| at);
        lengths.filter(|&at| at <= len).max().unwrap_or(0)
    }

    /// Forgets all but the first `len` tokens. If that length is not
    /// [restorable](LayerState::restorable_len), the next forward pass refuses the state.
    pub fn truncate(&mut self, len: usize) {
        self.kv.truncate(len);
        if len >= self.len {
            return;
        }
        self.len = len;
        self.snapshots.retain(|&(at, _)| at <= len);
        match self.snapshots.last() {
            Some((at, snapshot)) if *at == len => self.recurrent = snapshot.clone(),
            _ if len == 0 => self.recurrent.clear(),
            _ => {
                self.is_stale = !self.recurrent.is_empty();
                return;
            }
        }
        self.is_stale = false;
    }

    /// Makes row `i` a copy of row `rows[i]`, as [`KvCache::select_rows`] does.
    pub fn select_rows(&mut self, rows: &[usize]) -> Result<()> {
        if !self.recurrent.is_empty() {
            crate::nn::checks::check_rows(rows, self.recurrent.len())?;
        }
        self.kv.select_rows(rows)?;
        let snapshots = self.snapshots.iter_mut().map(|(_, snapshot)| snapshot);
        for all in snapshots.chain([&mut self.recurrent]) {
            if !all.is_empty() {
                *all = Vec::from_iter(rows.iter().map(|&row| all[row].clone()));
            }
        }
        Ok(())
    }

    /// The state of each of `batch` rows for the mixer's next scan in this pass.
    pub(in crate::nn) fn next_scan(&mut self, batch: usize) -> Vec<&mut RecurrentState> {
        let scan = self.scans;
        self.scans += 1;
        self.recurrent.resize(batch, RowState::new());
        let mut states = Vec::new();
        for row in &mut self.recurrent {
            row.resize(row.len().max(scan + 1), RecurrentState::new());
            states.push(&mut row[scan]);
        }
        states
    }

    /// Ends a pass that added `tokens` to each row.
    pub(super) fn advance(&mut self, tokens: usize) {
        self.len += tokens;
        self.scans = 0;
    }

    /// The memory of the recurrent state, without its snapshots.
    pub(crate) fn recurrent_bytes(&self) -> usize {
        let bytes = |tensor: &Tensor<2>| tensor.shape().num_elements() * tensor.dtype().size();
        self.recurrent.iter().flatten().flatten().map(bytes).sum()
    }

    /// Refuses a recurrent state that a batch of `batch` rows cannot go on from.
    pub(super) fn check(&self, batch: usize) -> Result<()> {
        ensure!(
            !self.is_stale,
            "the cache was truncated to {} tokens, but a recurrent state can go back only to a snapshot; truncate it \
             to its `restorable_len`, and pass the later tokens again",
            self.len
        );
        let rows = self.recurrent.len();
        ensure!(
            rows == 0 || rows == batch,
            "the cache holds {rows} rows but the batch has {batch}"
        );
        Ok(())
    }
}
