//! The part of an adapter that trains a few tokens' own rows, as PEFT's `trainable_token_indices`
//! does. LoRA on the blocks cannot teach a model to write a token whose row was never trained.

use std::collections::BTreeSet;

use burn::module::Module;

use crate::error::{Result, ensure};
use crate::ops::{self, Host, Parameter, RowChanges, TokenMatrix, Weight, parameter};

/// Changes to some rows of the embedding or the head.
#[derive(Module, Debug)]
pub(crate) struct TokenRows {
    /// `[ids, width]`, added to the frozen rows.
    deltas: Parameter<2>,
    #[module(skip)]
    pub(crate) ids: Vec<u32>,
}

/// An adapter's rows. Where the head is the embedding and has none of its own, it shares those.
#[derive(Module, Debug, Default)]
pub(crate) struct AdaptedRows {
    pub(crate) embedding: Option<TokenRows>,
    pub(crate) head: Option<TokenRows>,
}

impl TokenRows {
    /// Rows of `weight` that start as `values`, or else as they are.
    pub(crate) fn new(
        weight: &Weight,
        ids: &[u32],
        values: Option<Vec<f32>>,
        trainable: bool,
    ) -> Result<Self> {
        let [vocab, width] = weight.shape();
        ensure!(
            ids.iter().all(|&id| (id as usize) < vocab)
                && BTreeSet::from_iter(ids).len() == ids.len(),
            "the tokens to train must be different ids below {vocab}, not {ids:?}"
        );
        let frozen = Host::take(ops::embed(weight, ids));
        let values = values.unwrap_or_else(|| frozen.to_vec());
        let deltas = values.iter().zip(frozen.iter()).map(|(new, old)| new - old);
        Ok(Self {
            deltas: parameter(
                deltas.collect(),
                [ids.len(), width],
                &weight.device(),
                trainable,
            )
            .into(),
            ids: ids.to_vec(),
        })
    }

    fn changes(&self) -> RowChanges {
        RowChanges {
            ids: self.ids.clone(),
            deltas: self.deltas.val(),
        }
    }
}

impl AdaptedRows {
    pub(crate) fn is_empty(&self) -> bool {
        self.embedding.is_none() && self.head.is_none()
    }

    pub(super) fn on_embedding<'a>(&self, embedding: &'a Weight) -> TokenMatrix<'a> {
        TokenMatrix {
            weight: embedding,
            changes: self.embedding.as_ref().map(TokenRows::changes),
            cap: None,
        }
    }

    /// With no `head`, the model's head is tied to its embedding.
    pub(super) fn on_head<'a>(
        &self,
        head: Option<&'a Weight>,
        embedding: &'a Weight,
        cap: Option<f64>,
    ) -> TokenMatrix<'a> {
        let shared = self.embedding.as_ref().filter(|_| head.is_none());
        TokenMatrix {
            weight: head.unwrap_or(embedding),
            changes: self.head.as_ref().or(shared).map(TokenRows::changes),
            cap: cap.map(|cap| cap as f32),
        }
    }
}

/// All the values of a matrix, with its changes.
pub(super) fn merged(matrix: &TokenMatrix) -> Vec<f32> {
    let mut values = matrix.weight.to_f32();
    if let Some(changes) = &matrix.changes {
        let width = matrix.weight.shape()[1];
        let rows = Host::take(matrix.embed(&changes.ids));
        for (&id, row) in changes.ids.iter().zip(rows.chunks_exact(width)) {
            values[id as usize * width..][..width].copy_from_slice(row);
        }
    }
    values
}
