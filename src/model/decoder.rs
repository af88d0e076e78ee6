//! The decoder: the one forward pass that training, scoring, prefill and decoding all share.

use burn::module::Module;
use burn::tensor::{Device, Tensor};

use super::DecoderConfig;
use super::block::Block;
use super::cache::DecoderCache;
use super::layers::RmsNorm;
use super::layout::{Pass, TokenLayout};
use super::parts::{Role, Slot, Spec};
use crate::device::tensor_limit;
use crate::error::{Error, Result, ensure, size};
use crate::ops::{self, Host, Weight};
use crate::rope::{Positions, RotaryEncoding, RotaryEncodingConfig};

/// How many tokens of a long sequence go through the model at once, which bounds the activations' memory.
pub(crate) const PREFILL_CHUNK: usize = 1024;

/// A LLaMA-style language model: an embedding, blocks of attention and SwiGLU behind RMS norms, and a head.
///
/// ```
/// use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, TokenLayout};
///
/// let device = Backend::Auto.open()?.device;
/// let model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
/// let logits = model.forward(&[[5, 17, 42]], &TokenLayout::default(), None)?;
/// assert_eq!(logits.dims(), [1, 3, 100]);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Decoder {
    pub(super) embedding: Weight,
    pub(crate) blocks: Vec<Block>,
    pub(super) norm: RmsNorm,
    /// Absent when the embedding serves as the head.
    pub(super) head: Option<Weight>,
    pub(super) rope: Option<RotaryEncoding>,
    #[module(skip)]
    pub(super) config: DecoderConfig,
}

impl Decoder {
    /// The logits for the token after each of `tokens`, which go on from those in `cache`.
    ///
    /// # Shapes
    /// `tokens` is `[batch, seq]` and the result `[batch, seq, vocab]`.
    pub fn forward(
        &self,
        tokens: &[impl AsRef<[u32]>],
        layout: &TokenLayout,
        cache: Option<&mut DecoderCache>,
    ) -> Result<Tensor<3>> {
        let shape = [
            tokens.len(),
            tokens.first().map_or(0, |row| row.as_ref().len()),
            self.config.vocab_size,
        ];
        let needed = 4 * shape.iter().product::<usize>();
        let limit = tensor_limit(&self.device());
        if needed > limit {
            let needed = size(needed as u64);
            let limit = size(limit as u64);
            let hint = "pass fewer tokens, or use `log_probs` or `loss`, which split them";
            return Err(Error::Device(format!(
                "{needed} of logits exceed this device's {limit} per tensor; {hint}"
            )));
        }
        let hidden = self.hidden(tokens, layout, cache)?;
        Ok(ops::project(self.norm.forward(hidden), self.head(), None).reshape(shape))
    }

    /// The cross-entropy in nats, summed over the positions that have a target. The logits never exist all at once.
    ///
    /// # Shapes
    /// `tokens` and `targets` are `[batch, seq]`, where a target is the token that should follow. The result is `[1]`.
    pub fn loss(
        &self,
        tokens: &[impl AsRef<[u32]>],
        targets: &[impl AsRef<[Option<u32>]>],
        layout: &TokenLayout,
    ) -> Result<Tensor<1>> {
        let matching = tokens
            .iter()
            .map(|row| row.as_ref().len())
            .eq(targets.iter().map(|row| row.as_ref().len()));
        ensure!(matching, "the targets must have the shape of the tokens");
        self.loss_of(self.hidden(tokens, layout, None)?, targets)
    }

    /// The log-probability of every token but the first, given those before it. Memory is linear in length.
    pub fn log_probs(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.log_probs_with(tokens, tokens.len(), &mut |_| Ok(()))
    }

    /// The settings that this was made from.
    pub fn config(&self) -> &DecoderConfig {
        &self.config
    }

    /// The same weights under another rotation, meant for sequences of up to `max_length`.
    pub fn with_rope(mut self, rope: RotaryEncodingConfig, max_length: usize) -> Result<Self> {
        self.config.attention.rope = Some(rope.clone());
        self.config.max_length = max_length;
        self.config.check()?;
        self.rope = self.rope.map(|_| rope.init()).transpose()?;
        Ok(self)
    }

    pub(crate) fn device(&self) -> Device {
        self.embedding.device()
    }

    /// The memory of the matrices, which are all held as the embedding is.
    pub(crate) fn weight_bytes(&self) -> usize {
        (self.config.parameters() as f64 * self.embedding.bytes() as f64
            / Module::num_params(&self.embedding) as f64) as usize
    }

    fn head(&self) -> &Weight {
        self.head.as_ref().unwrap_or(&self.embedding)
    }

    fn check_ids(&self, ids: &[u32]) -> Result<()> {
        let largest = ids.iter().max().copied().unwrap_or(0);
        let size = self.config.vocab_size;
        ensure!(
            (largest as usize) < size,
            "token id {largest} is outside the model's vocabulary of {size}"
        );
        Ok(())
    }

    /// The embedded tokens, `[tokens, width]`, and what the blocks need to know of them.
    pub(crate) fn embed(
        &self,
        tokens: &[impl AsRef<[u32]>],
        layout: &TokenLayout,
        cached: usize,
    ) -> Result<(Tensor<2>, Pass)> {
        let seq = tokens.first().map_or(0, |row| row.as_ref().len());
        ensure!(seq > 0, "the model needs at least one token");
        ensure!(
            tokens.iter().all(|row| row.as_ref().len() == seq),
            "the rows of a batch must be padded to one length"
        );
        let ids: Vec<u32> = tokens.iter().flat_map(AsRef::as_ref).copied().collect();
        self.check_ids(&ids)?;
        Ok((
            ops::embed(&self.embedding, &ids),
            layout.pass(self.rope.as_ref(), [tokens.len(), seq], cached),
        ))
    }

    /// The output of the last block, `[tokens, width]`.
    pub(crate) fn hidden(
        &self,
        tokens: &[impl AsRef<[u32]>],
        layout: &TokenLayout,
        mut cache: Option<&mut DecoderCache>,
    ) -> Result<Tensor<2>> {
        let (mut x, pass) = self.embed(
            tokens,
            layout,
            cache.as_ref().map_or(0, |cache| cache.len()),
        )?;
        for (index, block) in self.blocks.iter().enumerate() {
            x = block.forward(x, &pass, cache.as_mut().map(|cache| cache.layer(index)));
        }
        Ok(x)
    }

    /// The logits after the last token of each of `batch` rows, on the host.
    pub(crate) fn last_logits(&self, hidden: Tensor<2>, batch: usize) -> Vec<f32> {
        let seq = hidden.dims()[0] / batch;
        ops::logits(
            self.norm
                .forward(rows(hidden, (1..=batch).map(|row| row * seq - 1).collect())),
            self.head(),
        )
    }

    /// The normed rows of `hidden` that have a target, and those targets.
    fn targeted(
        &self,
        hidden: Tensor<2>,
        targets: &[impl AsRef<[Option<u32>]>],
    ) -> Result<(Tensor<2>, Vec<u32>)> {
        let all = targets.iter().flat_map(AsRef::as_ref).enumerate();
        let (places, ids): (Vec<usize>, Vec<u32>) =
            all.filter_map(|(place, id)| Some((place, (*id)?))).unzip();
        ensure!(!ids.is_empty(), "a loss needs at least one target");
        self.check_ids(&ids)?;
        Ok((self.norm.forward(rows(hidden, places)), ids))
    }

    pub(crate) fn loss_of(
        &self,
        hidden: Tensor<2>,
        targets: &[impl AsRef<[Option<u32>]>],
    ) -> Result<Tensor<1>> {
        let (x, ids) = self.targeted(hidden, targets)?;
        Ok(ops::cross_entropy(x, self.head(), &ids))
    }

    fn log_probs_of(
        &self,
        hidden: Tensor<2>,
        targets: &[impl AsRef<[Option<u32>]>],
    ) -> Result<Vec<f32>> {
        let (x, ids) = self.targeted(hidden, targets)?;
        let log_probs = ops::log_probs(x, self.head(), &ids);
        if log_probs.iter().any(|value| !value.is_finite()) {
            return Err(Error::NonFinite(
                "the model's logits are not finite: its weights may be damaged".into(),
            ));
        }
        Ok(log_probs)
    }

    /// [`Decoder::log_probs`] with the frequencies for `length`, telling `progress` how many tokens are done.
    pub(crate) fn log_probs_with(
        &self,
        tokens: &[u32],
        length: usize,
        progress: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let inputs = &tokens[..tokens.len().saturating_sub(1)];
        let mut cache = DecoderCache::default();
        cache.reserve(inputs.len());
        let mut all = Vec::with_capacity(inputs.len());
        for chunk in inputs.chunks(PREFILL_CHUNK) {
            let layout = TokenLayout::default()
                .with_positions(Positions::offset(all.len()).with_lengths(vec![length]));
            let hidden = self.hidden(
                &[chunk],
                &layout,
                (inputs.len() > PREFILL_CHUNK).then_some(&mut cache),
            )?;
            let targets: Vec<Option<u32>> = tokens[all.len() + 1..][..chunk.len()]
                .iter()
                .copied()
                .map(Some)
                .collect();
            all.extend(self.log_probs_of(hidden, &[targets])?);
            progress(all.len())?;
        }
        Ok(all)
    }

    /// The values of one of [`DecoderConfig::specs`], with any LoRA added in.
    pub(crate) fn values(&self, spec: &Spec) -> Vec<f32> {
        let vector = match (spec.slot, spec.role) {
            (Slot::Embedding, _) => return self.embedding.to_f32(),
            (Slot::Head, _) => return self.head().to_f32(),
            (Slot::Block(index, part), Role::Matrix) => {
                return self.blocks[index].projection(part).merged();
            }
            (Slot::Block(index, part), Role::Bias) => {
                self.blocks[index].projection(part).bias.as_ref()
            }
            (Slot::Block(index, part), Role::Gain) => Some(&self.blocks[index].norm(part).gain),
            (Slot::FinalNorm, _) => Some(&self.norm.gain),
        };
        Host::take(vector.expect("the config lists it").val()).to_vec()
    }
}

/// Some rows of `x`, given in rising order.
fn rows(x: Tensor<2>, places: Vec<usize>) -> Tensor<2> {
    let device = x.device();
    if places.len() == x.dims()[0] {
        x
    } else {
        x.select(0, ops::indices(places, &device))
    }
}
