//! A model as an engine holds it.

use std::sync::Arc;

use crate::generate::request::ModelId;
use crate::model::{CacheSize, Decoder};
use crate::pretrained::Pretrained;

pub(super) struct Model {
    pub(super) id: ModelId,
    /// Its decoder has autodiff off.
    pub(super) pretrained: Arc<Pretrained>,
    /// The tokens with which its chat template ends a prompt.
    pub(super) chat_ending: Option<Vec<u32>>,
    pub(super) parameters: f32,
    pub(super) cache_size: CacheSize,
}

impl Model {
    pub(super) fn new(id: ModelId, model: &Pretrained) -> Self {
        let mut pretrained = model.clone();
        pretrained.decoder = model.decoder.for_inference().into_owned();
        Self {
            id,
            pretrained: Arc::new(pretrained),
            chat_ending: model.tokenizer.prompt_ending(),
            parameters: model.decoder.config().parameters() as f32,
            cache_size: model.decoder.cache_size(),
        }
    }

    pub(super) fn decoder(&self) -> &Decoder {
        &self.pretrained.decoder
    }
}
