//! What a decoder gives beside all its logits: hidden states, log-probabilities, the loss, and the logits
//! that an engine samples from. Each is the one forward pass with another ending.

use std::borrow::Cow;

use burn::module::Module;
use burn::tensor::Tensor;

use super::cache::DecoderCache;
use super::decoder::Decoder;
use super::input::{Input, Targets, checked_id};
use crate::device::check_tensor_size;
use crate::error::{Error, Result, diagnostic, ensure};
#[cfg(feature = "text")]
use crate::nn::SequenceGroup;
use crate::nn::{Activations, BatchPlan, TokenLayout};
use crate::ops::{self, Host};
use crate::rope::Positions;

/// How many tokens of a long sequence go through the model at once, which bounds the activations'
/// memory.
pub(crate) const PREFILL_CHUNK: usize = 1024;

/// The next tokens of one sequence in a variable-length batch.
#[cfg(feature = "text")]
pub(crate) struct SequenceInput<'a> {
    pub(crate) tokens: &'a [u32],
    /// For how many of the last tokens the logits are wanted: at least one.
    pub(crate) wanted: usize,
    /// The length that chooses RoPE's frequencies.
    pub(crate) rope_length: usize,
    pub(crate) cache: &'a mut DecoderCache,
}

/// The rows of a pass that have a target, and those targets.
#[derive(Default)]
struct Scored {
    rows: Vec<usize>,
    ids: Vec<u32>,
}

impl Decoder {
    /// The logits for the token after each row's last position, so rows of different lengths are
    /// padded on the left.
    ///
    /// # Shapes
    /// `input` is `[batch, seq]` and the result `[batch, vocab]`.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderCache, DecoderConfig, MultiHeadAttentionConfig, TokenLayout};
    /// # let device = Backend::Auto.open()?.device;
    /// # let model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// use burn::tensor::{Int, Tensor};
    ///
    /// let layout = TokenLayout::default();
    /// let mut cache = DecoderCache::default();
    /// let mut ids = Tensor::<2, Int>::from_ints([[5, 17, 42]], &device);
    /// for _ in 0..4 {
    ///     ids = model.last_logits(ids, &layout, Some(&mut cache))?.argmax(1);
    /// }
    /// assert_eq!(cache.len(), 6);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn last_logits(
        &self,
        input: impl Into<Input>,
        layout: &TokenLayout,
        mut cache: Option<&mut DecoderCache>,
    ) -> Result<Tensor<2>> {
        let input = input.into();
        let [batch, seq] = input.shape()?;
        let shape = [batch, self.config.vocab_size];
        check_tensor_size(&shape, &self.device(), "the logits", "pass fewer rows")?;
        let cached = cache.as_deref().map_or(0, DecoderCache::len);
        let last = Vec::from_iter((1..=batch).map(|row| row * seq - 1));
        let mut plan = BatchPlan::new(layout, [batch, seq], cached)?.with_output_rows(last);
        let x = self.embed_rows(input, &plan)?;
        let x = self.run_blocks(x, &mut plan, cache.as_mut_slice(), |_| {})?;
        Ok(self.head().project(self.head_input(x)))
    }

    /// The output of the final norm, which transformers calls `last_hidden_state`.
    ///
    /// # Shapes
    /// `input` is `[batch, seq]` and the result `[batch, seq, width]`.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, TokenLayout};
    /// # let device = Backend::Auto.open()?.device;
    /// # let model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// use burn::tensor::Tensor;
    ///
    /// // Two vectors of your own, such as a soft prompt, and then three tokens.
    /// let prompt = Tensor::<3>::ones([1, 2, 16], &device);
    /// let embeddings = Tensor::cat(vec![prompt, model.embed(&[[5, 17, 42]])?], 1);
    /// let hidden = model.hidden_states(embeddings, &TokenLayout::default(), None)?;
    /// assert_eq!(hidden.dims(), [1, 5, 16]);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn hidden_states(
        &self,
        input: impl Into<Input>,
        layout: &TokenLayout,
        cache: Option<&mut DecoderCache>,
    ) -> Result<Tensor<3>> {
        let input = input.into();
        let shape = self.hidden_shape(&input)?;
        let x = self.run_batch(input, layout, cache, |_| {})?;
        Ok(self.norm.forward_rows(x).reshape(shape))
    }

    /// The input of each block and then [`Decoder::hidden_states`], as transformers'
    /// `output_hidden_states` gives.
    ///
    /// # Shapes
    /// There are `layers + 1` tensors of `[batch, seq, width]`.
    pub fn all_hidden_states(
        &self,
        input: impl Into<Input>,
        layout: &TokenLayout,
        cache: Option<&mut DecoderCache>,
    ) -> Result<Vec<Tensor<3>>> {
        let input = input.into();
        let shape = self.hidden_shape(&input)?;
        let mut all = Vec::new();
        let keep = |input: &Activations| all.push(input.x.clone().reshape(shape));
        let x = self.run_batch(input, layout, cache, keep)?;
        all.push(self.norm.forward_rows(x).reshape(shape));
        Ok(all)
    }

    /// What the first block is given: the tokens' embeddings, times the config's `embedding_scale`.
    ///
    /// # Shapes
    /// `input` is `[batch, seq]` and the result `[batch, seq, width]`.
    pub fn embed(&self, input: impl Into<Input>) -> Result<Tensor<3>> {
        let input = input.into();
        let shape = self.hidden_shape(&input)?;
        self.check_files()?;
        let (x, _) = input.embedded(&self.embedding(), self.config.embedding_scale)?;
        Ok(x.reshape(shape))
    }

    /// The log-probability of each position's target, and 0 where it has none. It is
    /// differentiable, so any loss can be built on it, and neither pass builds the
    /// `[tokens, vocab]` matrix of logits. A batch with no target at all is an error.
    ///
    /// # Shapes
    /// `input`, `targets` and the result are `[batch, seq]`, where a target is the token that
    /// should follow.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, TokenLayout};
    /// # let device = Backend::Auto.open()?.device.autodiff();
    /// # let model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// use burn::optim::GradientsParams;
    /// use burn::tensor::activation::log_sigmoid;
    ///
    /// // After the prompt 5 17, prefer the answer 42 8 to the answer 9 3.
    /// let inputs = [[5, 17, 42], [5, 17, 9]];
    /// let targets = [[None, Some(42), Some(8)], [None, Some(9), Some(3)]];
    /// let answers = model.token_log_probs(&inputs, &targets, &TokenLayout::default())?.sum_dim(1);
    /// let margin = answers.clone().narrow(0, 0, 1) - answers.narrow(0, 1, 1);
    /// let loss = -log_sigmoid(margin).sum();
    /// assert!(!GradientsParams::from_grads(loss.backward(), &model).is_empty());
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn token_log_probs(
        &self,
        input: impl Into<Input>,
        targets: impl Into<Targets>,
        layout: &TokenLayout,
    ) -> Result<Tensor<2>> {
        let input = input.into();
        let [batch, seq] = input.shape()?;
        let scored = self.scored(targets.into(), [batch, seq])?;
        let x = self.run_batch(input, layout, None, |_| {})?;
        let x = self.head_input(ops::select_rows(x, &scored.rows));
        let log_probs = ops::log_probs(x, &self.head(), &scored.ids);

        // Each position takes its own value, or a zero that is put after them all.
        let mut sources = vec![scored.rows.len(); batch * seq];
        for (source, &row) in scored.rows.iter().enumerate() {
            sources[row] = source;
        }
        let device = log_probs.device();
        let padded = Tensor::cat(vec![log_probs, ops::upload(vec![0.0], [1], &device)], 0);
        let spread = padded.select(0, ops::indices(sources, &device));
        Ok(spread.reshape([batch, seq]))
    }

    /// The cross-entropy in nats, summed over the positions that have a target: the negated sum of
    /// [`Decoder::token_log_probs`], and faster than that where the head is trained.
    ///
    /// # Shapes
    /// `tokens` and `targets` are `[batch, seq]`, where a target is the token that should follow.
    /// The result is `[1]`.
    pub fn loss(
        &self,
        tokens: &[impl AsRef<[u32]>],
        targets: &[impl AsRef<[Option<u32>]>],
        layout: &TokenLayout,
    ) -> Result<Tensor<1>> {
        let input = Input::from(tokens);
        let shape = input.shape()?;
        let x = self.run_batch(input, layout, None, |_| {})?;
        let (x, ids) = self.at_targets(x, targets.into(), shape)?;
        Ok(ops::cross_entropy(x, &self.head(), &ids))
    }

    /// The log-probability of every token but the first, given those before it. Memory is linear in
    /// length.
    pub fn log_probs(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.log_probs_with(tokens, tokens.len(), &mut |_| Ok(()))
    }

    /// Runs sequences of any lengths in one pass, with no padding. Returns the wanted logits of each in
    /// turn, on the host, where no limit for one tensor applies. An error leaves every cache as it was.
    #[cfg(feature = "text")]
    pub(crate) fn sequence_logits(&self, sequences: Vec<SequenceInput>) -> Result<Vec<f32>> {
        Ok(ops::logits(self.run_sequences(sequences)?, &self.head()))
    }

    /// [`Decoder::sequence_logits`] that returns only the log-probability of a target for each wanted token.
    #[cfg(feature = "text")]
    pub(crate) fn sequence_log_probs(
        &self,
        sequences: Vec<SequenceInput>,
        targets: &[u32],
    ) -> Result<Vec<f32>> {
        let x = self.run_sequences(sequences)?;
        Ok(Host::take(ops::log_probs(x, &self.head(), targets)).to_vec())
    }

    /// The head's input for the wanted tokens.
    #[cfg(feature = "text")]
    fn run_sequences(&self, sequences: Vec<SequenceInput>) -> Result<Tensor<2>> {
        let mut tokens = Vec::new();
        let mut wanted = Vec::new();
        let mut groups = Vec::new();
        let mut caches = Vec::new();
        for sequence in sequences {
            tokens.extend_from_slice(sequence.tokens);
            wanted.extend(tokens.len() - sequence.wanted..tokens.len());
            let cached = sequence.cache.len();
            let positions = Positions::offset(cached).with_lengths(vec![sequence.rope_length]);
            let layout = TokenLayout::default().with_positions(positions);
            groups.push(SequenceGroup::new(
                &layout,
                [1, sequence.tokens.len()],
                cached,
            )?);
            caches.push(sequence.cache);
        }
        let mut plan = BatchPlan::of_groups(groups).with_output_rows(wanted);
        let x = self.embed_rows(Input::from(&[tokens]), &plan)?;
        let x = self.run_blocks(x, &mut plan, &mut caches, |_| {})?;
        Ok(self.head_input(x))
    }

    /// [`Decoder::run_blocks`] from the tokens of one batch.
    pub(crate) fn run_batch(
        &self,
        input: Input,
        layout: &TokenLayout,
        mut cache: Option<&mut DecoderCache>,
        observe: impl FnMut(&Activations),
    ) -> Result<Tensor<2>> {
        let cached = cache.as_deref().map_or(0, DecoderCache::len);
        let mut plan = BatchPlan::new(layout, input.shape()?, cached)?;
        let x = self.embed_rows(input, &plan)?;
        self.run_blocks(x, &mut plan, cache.as_mut_slice(), observe)
    }

    /// The model with autodiff off.
    pub(crate) fn for_inference(&self) -> Cow<'_, Self> {
        if self.device().is_autodiff() {
            Cow::Owned(self.valid())
        } else {
            Cow::Borrowed(self)
        }
    }

    fn hidden_shape(&self, input: &Input) -> Result<[usize; 3]> {
        let [batch, seq] = input.shape()?;
        Ok([batch, seq, self.config.attention.width])
    }

    fn scored(&self, Targets(targets): Targets, shape: [usize; 2]) -> Result<Scored> {
        let matching = targets.shape().is_ok_and(|own| own == shape);
        ensure!(
            matching,
            "the targets must have the shape of the tokens, {shape:?}"
        );
        let mut scored = Scored::default();
        for (row, id) in targets.into_flat()?.into_iter().enumerate() {
            if id >= 0 {
                scored.rows.push(row);
                scored.ids.push(checked_id(id, self.config.vocab_size)?);
            }
        }
        ensure!(!scored.ids.is_empty(), "a loss needs at least one target");
        Ok(scored)
    }

    /// From the last block's output for a batch of `shape`: the head's input at each position that
    /// has a target, and those targets.
    pub(crate) fn at_targets(
        &self,
        x: Tensor<2>,
        targets: Targets,
        shape: [usize; 2],
    ) -> Result<(Tensor<2>, Vec<u32>)> {
        let scored = self.scored(targets, shape)?;
        Ok((
            self.head_input(ops::select_rows(x, &scored.rows)),
            scored.ids,
        ))
    }

    /// [`Decoder::log_probs`] with the frequencies for `length`, telling `progress` how many tokens
    /// are done.
    pub(crate) fn log_probs_with(
        &self,
        tokens: &[u32],
        length: usize,
        progress: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Vec<f32>> {
        for &id in tokens {
            checked_id(id.into(), self.config.vocab_size)?;
        }
        let model = self.for_inference();
        let inputs = &tokens[..tokens.len().saturating_sub(1)];
        let mut cache = (inputs.len() > PREFILL_CHUNK).then(DecoderCache::default);
        if let Some(cache) = &mut cache {
            cache.reserve(inputs.len());
        }
        let mut all = Vec::with_capacity(inputs.len());
        for chunk in inputs.chunks(PREFILL_CHUNK) {
            let positions = Positions::offset(all.len()).with_lengths(vec![length]);
            let layout = TokenLayout::default().with_positions(positions);
            let x = model.run_batch(Input::from(&[chunk]), &layout, cache.as_mut(), |_| {})?;
            let targets = &tokens[all.len() + 1..][..chunk.len()];
            let log_probs = Host::take(ops::log_probs(model.head_input(x), &model.head(), targets));
            self.check_files()?;
            if log_probs.iter().any(|value| !value.is_finite()) {
                let cause = if self.computes_in_f16() {
                    "its values may be too large for f16"
                } else {
                    "its weights may be damaged"
                };
                return Err(Error::NonFinite(diagnostic!(
                    "the model's logits are not finite: {cause}"
                )));
            }
            all.extend_from_slice(&log_probs);
            progress(all.len())?;
        }
        Ok(all)
    }
}
