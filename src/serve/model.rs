//! A model as the server offers it.

use std::sync::{Arc, OnceLock};

use derive_new::new;

use super::error::{ApiError, ApiResult};
use crate::generate::{Choices, ModelId, SchemaCompiler, Vocabulary};
use crate::pretrained::Pretrained;

#[derive(new)]
pub(super) struct ServedModel {
    pub(super) name: String,
    pub(super) id: ModelId,
    pub(super) pretrained: Pretrained,
    /// The most tokens in a prompt and its answer together.
    pub(super) max_length: usize,
    /// The most bytes that one token stands for.
    longest_token: usize,
    /// These are made for the first request that needs them.
    #[new(default)]
    compiler: OnceLock<ApiResult<Arc<SchemaCompiler>>>,
    #[new(default)]
    vocabulary: OnceLock<ApiResult<Arc<Vocabulary>>>,
    #[new(default)]
    labels: OnceLock<ApiResult<Option<Choices>>>,
}

impl ServedModel {
    pub(super) fn vocabulary(&self) -> ApiResult<Arc<Vocabulary>> {
        let make = || Ok(Arc::new(Vocabulary::new(&self.pretrained)?));
        self.vocabulary.get_or_init(make).clone()
    }

    pub(super) fn compiler(&self) -> ApiResult<Arc<SchemaCompiler>> {
        let make = || Ok(Arc::new(SchemaCompiler::new(&self.pretrained)?));
        self.compiler.get_or_init(make).clone()
    }

    /// The only answers of a model that was trained on labels.
    pub(super) fn labels(&self) -> ApiResult<Option<Choices>> {
        self.labels
            .get_or_init(|| Ok(Choices::of(&self.pretrained)?))
            .clone()
    }

    /// Refuses a text that cannot fit however it is tokenized, before time is spent on that.
    pub(super) fn check_bytes(&self, bytes: usize) -> ApiResult<()> {
        if bytes > self.max_length.saturating_mul(self.longest_token) {
            return Err(ApiError::too_long(format!(
                "this model's maximum context length is {} tokens, but the prompt has {bytes} bytes",
                self.max_length
            )));
        }
        Ok(())
    }

    /// How many tokens may follow a prompt of `len`: those `asked` for, or else as many of `usual` as
    /// fit.
    pub(super) fn answer_length(
        &self,
        len: usize,
        asked: Option<usize>,
        usual: usize,
    ) -> ApiResult<usize> {
        let left = self.max_length.saturating_sub(len);
        let wanted = asked.unwrap_or(usual.min(left).max(1));
        if len > self.max_length || wanted > left {
            return Err(ApiError::too_long(format!(
                "this model's maximum context length is {} tokens, but the prompt has {len} and the answer may \
                 have {wanted}",
                self.max_length
            )));
        }
        Ok(wanted)
    }
}
