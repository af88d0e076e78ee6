//! Low-rank adaptation (LoRA): a trainable change to a frozen weight, as the product of two low-rank
//! matrices.

use burn::module::Module;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::checks::{positive, within};
use crate::error::{Result, ensure};
use crate::ops::{Dropout, LowRank, Parameter};

/// The shape of a new LoRA adapter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The inner size of the two low-rank matrices.
    pub rank: usize,
    /// The update is scaled by `alpha / rank`. Twice the rank if not given.
    pub alpha: Option<f64>,
    /// Scales by `alpha / sqrt(rank)` instead (rsLoRA).
    pub rank_stabilized: bool,
    /// Projections by their Hugging Face names, such as `q_proj`. Empty means every projection of
    /// the blocks.
    pub targets: Vec<String>,
    /// Tokens whose own rows in the embedding and the head are trained too. If not given, a
    /// `TrainJob` takes `Pretrained::untrained_tokens`, and `attach_lora` takes none.
    pub tokens: Option<Vec<u32>>,
    /// The chance that training hides an input from the adapter. A loop of your own turns it on
    /// with [`Decoder::with_dropout`](crate::Decoder::with_dropout).
    pub dropout: f64,
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self {
            rank: 8,
            alpha: None,
            rank_stabilized: false,
            targets: Vec::new(),
            tokens: None,
            dropout: 0.0,
        }
    }
}

impl std::fmt::Display for LoraConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let targets = if self.targets.is_empty() {
            "all projections".to_owned()
        } else {
            self.targets.join(", ")
        };
        write!(
            f,
            "rank {}, alpha {}{} on {targets}",
            self.rank,
            self.alpha(),
            if self.rank_stabilized { ", rsLoRA" } else { "" }
        )?;
        match self.tokens.as_deref() {
            None | Some([]) => Ok(()),
            Some(tokens) => write!(f, " and the tokens {tokens:?}"),
        }
    }
}

impl LoraConfig {
    /// Sets the rank.
    pub fn with_rank(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    /// Sets alpha.
    pub fn with_alpha(self, alpha: f64) -> Self {
        Self {
            alpha: Some(alpha),
            ..self
        }
    }

    /// Sets the projections to adapt.
    pub fn with_targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            targets: targets.into_iter().map(Into::into).collect(),
            ..self
        }
    }

    /// Sets the tokens whose rows are trained.
    pub fn with_tokens(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self {
            tokens: Some(tokens.into_iter().collect()),
            ..self
        }
    }

    /// Sets the dropout.
    pub fn with_dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    pub(crate) fn alpha(&self) -> f64 {
        self.alpha.unwrap_or(2.0 * self.rank as f64)
    }

    pub(crate) fn scale(&self) -> f32 {
        let rank = self.rank as f64;
        let divisor = if self.rank_stabilized {
            rank.sqrt()
        } else {
            rank
        };
        (self.alpha() / divisor) as f32
    }

    pub(crate) fn check(&self) -> Result<()> {
        within("the LoRA rank", self.rank, 4096)?;
        ensure!(
            (0.0..1.0).contains(&self.dropout),
            "LoRA's dropout must be at least 0 and below 1, not {}",
            self.dropout
        );
        positive("LoRA's alpha", self.alpha())
    }
}

/// Stands for `scale * up * down`, added to a weight.
#[derive(Module, Debug)]
pub(crate) struct Lora {
    /// `[rank, inputs]`.
    pub(crate) down: Parameter<2>,
    /// `[outputs, rank]`.
    pub(crate) up: Parameter<2>,
    pub(crate) scale: f32,
    /// Set only on a copy of the model, for one pass.
    #[module(skip)]
    pub(crate) dropout: Option<Dropout>,
}

impl Lora {
    pub(super) fn factors(&self) -> LowRank {
        let down = self.down.val();
        // Dropout is for training, and so for autodiff. A run's own masks, which name their tokens,
        // also hold in the pass that gradient checkpointing makes without a graph.
        let is_on = |dropout: &Dropout| down.is_autodiff() || dropout.tokens.is_some();
        LowRank {
            dropout: self.dropout.clone().filter(is_on),
            down,
            up: self.up.val(),
            scale: self.scale,
        }
    }

    /// The change to the weight, outside any graph.
    pub(super) fn weight_change(&self) -> Tensor<2> {
        let down = self.down.val().without_autodiff();
        let up = self.up.val().without_autodiff();
        (up * self.scale).matmul(down)
    }
}
