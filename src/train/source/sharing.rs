//! Which prefixes of a batch's examples are computed only once.

use burn::module::Module;

use super::data::Reader;
use crate::data::{Batch, Corpus};
use crate::train::gradients::has_training_mode;

#[derive(Clone, Copy)]
pub(super) enum Sharing {
    Nothing,
    /// The prompt of a chosen and a rejected answer.
    Pairs,
    All,
}

impl Reader<'_> {
    /// All prefixes, wherever that changes no result. A run that draws Burn's dropout for each sequence,
    /// or that has an older format, gets `least`. `more` tokens may be added to each example.
    pub(super) fn sharing(&self, corpora: &[Corpus], more: usize, least: Sharing) -> Sharing {
        let decoder = &self.model.decoder;
        let length = corpora
            .iter()
            .map(|corpus| corpus.seq_len + more)
            .max()
            .unwrap_or(0);
        let mut models = self.setup.teacher.iter().chain([decoder]);
        if !models.all(|model| model.config().is_causal_up_to(length)) {
            Sharing::Nothing
        } else if self.setup.format.shares_prefixes && !has_training_mode(&decoder.clone().train())
        {
            Sharing::All
        } else {
            least
        }
    }
}

impl Sharing {
    pub(super) fn apply(self, batch: Batch) -> Batch {
        match self {
            Self::Nothing => batch,
            Self::Pairs => batch.sharing_prompts(),
            Self::All => batch.sharing_prefixes(),
        }
    }
}
