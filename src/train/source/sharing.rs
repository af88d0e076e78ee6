//! Which prefixes of a batch's examples are computed only once.

use burn::module::Module;

use super::data::Reader;
use crate::data::{Batch, Corpus, PackedSequence};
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
    /// or that has an older format, gets `least`.
    pub(super) fn sharing(&self, corpora: &[Corpus], least: Sharing) -> Sharing {
        let decoder = &self.model.decoder;
        let is_causal = |corpus: &Corpus| decoder.config().is_causal_up_to(corpus.seq_len);
        if !corpora.iter().all(is_causal) {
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
    pub(super) fn batch<'a>(
        self,
        corpus: &Corpus,
        rows: impl IntoIterator<Item = &'a PackedSequence>,
    ) -> Batch {
        let batch = Batch::of(corpus, rows);
        match self {
            Self::Nothing => batch,
            Self::Pairs => batch.sharing_prompts(corpus),
            Self::All => batch.sharing_prefixes(corpus),
        }
    }
}
