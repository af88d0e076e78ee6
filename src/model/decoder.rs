//! The decoder, and the one forward pass that training, scoring, prefill and decoding all share.

use burn::module::Module;
use burn::tensor::{Device, Tensor};

use super::cache::{CacheOwner, DecoderCache, layer_states};
use super::config::DecoderConfig;
use super::input::Input;
use super::origin::{Attached, Origin};
use super::revision::Revision;
use super::token_rows::AdaptedRows;
use crate::device::check_tensor_size;
use crate::error::{Result, ensure};
use crate::nn::{Activations, BatchPlan, Block, LayerEmbeddings, RmsNorm, TokenLayout};
use crate::ops::{self, TokenMatrix, Weight};

/// A LLaMA-style language model: an embedding, [`Block`]s, a norm and a head.
///
/// It is a whole Burn module, whether it was made or loaded, and threads can share it. A method that
/// takes a cache continues from the tokens in it and adds its own. An error leaves the cache as it was.
///
/// ```
/// use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, TokenLayout};
///
/// let device = Backend::Auto.open()?.device;
/// let model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
/// let logits = model.logits(&[[5, 17, 42]], &TokenLayout::default(), None)?;
/// assert_eq!(logits.dims(), [1, 3, 100]);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
// The fields' names are the keys of users' records and of a run's saves, and their order is that of
// a version 1 save.
#[derive(Module, Debug)]
pub struct Decoder {
    pub(super) embedding: Weight,
    pub(super) blocks: Vec<Block>,
    pub(crate) norm: RmsNorm,
    /// Absent when the head is tied to the embedding.
    pub(super) head: Option<Weight>,
    /// An adapter's changes to single rows of the embedding and the head.
    pub(super) rows: AdaptedRows,
    pub(super) layer_embeddings: Option<LayerEmbeddings>,
    /// These two change with the parameters, so that a stale cache is noticed.
    pub(super) revision: Revision,
    pub(super) adapter_revision: Option<Revision>,
    #[module(skip)]
    pub(super) config: DecoderConfig,
    #[module(skip)]
    pub(crate) origin: Origin,
    #[module(skip)]
    pub(super) adapter: Option<Attached>,
}

impl Decoder {
    /// The logits for the token after each position.
    ///
    /// # Shapes
    /// `input` is `[batch, seq]` and the result `[batch, seq, vocab]`.
    pub fn logits(
        &self,
        input: impl Into<Input>,
        layout: &TokenLayout,
        mut cache: Option<&mut DecoderCache>,
    ) -> Result<Tensor<3>> {
        let input = input.into();
        let [batch, seq] = input.shape()?;
        let shape = [batch, seq, self.config.vocab_size];
        let way_out = "pass fewer tokens, or use `last_logits`, `token_log_probs` or `loss`";
        check_tensor_size(&shape, &self.device(), "the logits", way_out)?;

        let cached = cache.as_deref().map_or(0, DecoderCache::len);
        let mut plan = BatchPlan::new(layout, [batch, seq], cached)?;
        let x = self.embed_rows(input, &plan)?;
        let x = self.run_blocks(x, &mut plan, cache.as_mut_slice(), |_| {})?;
        Ok(self.head().project(self.head_input(x)).reshape(shape))
    }

    /// The input of the first block.
    pub(crate) fn embed_rows(&self, input: Input, plan: &BatchPlan) -> Result<Activations> {
        self.check_files()?;
        let (x, ids) = input.embedded(&self.embedding(), self.config.embedding_scale)?;
        let x = plan.share_prefixes(x);
        let mut layer_embeddings = Vec::new();
        if let Some(layer) = &self.layer_embeddings {
            ensure!(
                !ids.is_empty(),
                "this model also looks up an embedding for each layer, so it needs token ids and not embeddings"
            );
            layer_embeddings = layer.forward(&plan.share_ids(ids), x.clone());
        }
        Ok(Activations::new(x, layer_embeddings))
    }

    /// The forward pass from the first block's input to the last one's output, `[tokens, width]`.
    /// `caches` has one cache for each group of sequences in `plan`, or none. `observe` is shown each
    /// block's input, which is how gradient checkpointing keeps them.
    pub(crate) fn run_blocks(
        &self,
        mut activations: Activations,
        plan: &mut BatchPlan,
        caches: &mut [&mut DecoderCache],
        mut observe: impl FnMut(&Activations),
    ) -> Result<Tensor<2>> {
        // Everything is checked before the first block writes to a cache.
        for cache in caches.iter_mut() {
            cache.open_for(self.cache_owner())?;
        }
        for (index, block) in self.blocks.iter().enumerate() {
            block.mixer.prepare(plan, &layer_states(caches, index))?;
        }
        for (index, block) in self.blocks.iter().enumerate() {
            observe(&activations);
            // No token sees another after the last mixer, so the rows that nobody wants stop there.
            let is_last = index + 1 == self.blocks.len();
            let output_rows = plan.output_rows().filter(|_| is_last);
            let states = &mut layer_states(caches, index);
            activations = block.forward_rows(activations, plan, states, output_rows);
        }
        Ok(activations.x)
    }

    /// The final norm. The head is linear, so the scale of the logits is applied here too.
    pub(crate) fn head_input(&self, x: Tensor<2>) -> Tensor<2> {
        let scale = self.config.logit_scale.unwrap_or(1.0);
        ops::scale(self.norm.forward_rows(x), scale as f32)
    }

    pub(crate) fn embedding(&self) -> TokenMatrix<'_> {
        self.rows.on_embedding(&self.embedding)
    }

    pub(crate) fn head(&self) -> TokenMatrix<'_> {
        self.rows
            .on_head(self.head.as_ref(), &self.embedding, self.config.logit_cap)
    }

    /// The blocks, in order.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// The settings that this was made from.
    pub fn config(&self) -> &DecoderConfig {
        &self.config
    }

    /// Where the weights are. It has autodiff on if the model does.
    pub fn device(&self) -> Device {
        self.embedding.device()
    }

    /// Fails if a file whose weights are read in place has been written to. Every pass starts with
    /// this check, and whatever keeps or shows a result ends with it.
    pub(crate) fn check_files(&self) -> Result<()> {
        self.origin.files.check()
    }

    fn cache_owner(&self) -> CacheOwner {
        CacheOwner {
            layers: self.blocks.len(),
            weights: self.revision,
            adapter: self.adapter_revision,
            rope: self.config.attention.rope_config(),
        }
    }
}
