//! Changing a decoder that exists: its mixers, its RoPE, its vocabulary and its compute dtype, or taking
//! it apart.

use std::ops::Range;

use burn::module::Module;
use burn::tensor::Tensor;

use super::cache::CacheSize;
use super::config::RopeSettings;
use super::decoder::Decoder;
use super::extension::RopeOverride;
use super::parts::{DecoderParts, Embedding};
use super::revision::Revision;
use crate::device::check_host_size;
use crate::error::{Result, ensure};
use crate::nn::{
    BatchPlan, LayerState, MAX_SNAPSHOTS, Mixer, MultiHeadAttention, SharedKeys, TokenLayout,
    TokenMixer,
};
use crate::ops::{self, CacheDtype, Compute, ComputeDtype, Host, Weight};
use crate::rope::{RotaryEncodingConfig, SelfExtend};

impl Decoder {
    /// Replaces the token mixer of block `index` with one of your own. The model then trains,
    /// scores and generates as before, through `TrainJob` and `Engine` too.
    ///
    /// The mixer keeps its own RoPE and compute dtype, and LoRA does not adapt it. No Hugging Face family
    /// describes the result, so save it as any other Burn module. To load it again, make the decoder, set
    /// the same mixers, and load the weights.
    ///
    /// The mixer is tried on a few tokens first, and is refused if it is not causal or loses its state.
    ///
    /// # Panics
    /// If the mixer does on those tokens, as when its own layers have another width than the model.
    pub fn set_mixer(&mut self, index: usize, mixer: impl TokenMixer) -> Result<()> {
        let layers = self.blocks.len();
        ensure!(
            index < layers,
            "the model has {layers} blocks, counted from 0, so it has no block {index}"
        );
        let device = self.device();
        ensure!(
            mixer.devices().iter().all(|own| *own == device),
            "the mixer is on another device than the model"
        );
        let mut mixer = Mixer::custom(mixer)?;
        let size = self.try_mixer(&mixer.valid())?;
        mixer = if device.is_autodiff() {
            mixer.train()
        } else {
            mixer.valid()
        };
        self.blocks[index].mixer = mixer;
        self.origin.custom_cache_sizes.insert(index, size);
        let custom = self.origin.custom_cache_sizes.keys().copied();
        self.config.custom_mixer_layers = Some(custom.collect());
        self.origin.edited = true;
        self.revision = Revision::new();
        Ok(())
    }

    /// Runs three tokens through `mixer`, at once and one by one. That checks the shape of its output and
    /// that it can decode, and measures its state.
    fn try_mixer(&self, mixer: &Mixer) -> Result<CacheSize> {
        let width = self.config.attention.width;
        let values = Vec::from_iter((0..3 * width).map(|i| ((i * i) as f32).sin()));
        let x = ops::upload(values, [3, width], &self.device().without_autodiff());
        let run = |x: Tensor<2>, state: &mut LayerState| {
            let shape = x.dims();
            let mut plan = BatchPlan::new(&TokenLayout::default(), [1, shape[0]], state.len())?;
            mixer.prepare(&mut plan, &[&mut *state])?;
            let mixed = mixer.mix(x, &plan, &mut [state], &mut SharedKeys::default());
            let found = mixed.dims();
            ensure!(
                found == shape,
                "a mixer must keep the shape of its input, but this one turns {shape:?} into {found:?}"
            );
            Ok(Host::take(ops::to_f32(mixed)).to_vec())
        };
        let at_once = run(x.clone(), &mut LayerState::default())?;
        let mut state = LayerState::default();
        let mut one_by_one = Vec::new();
        for token in 0..3 {
            one_by_one.extend(run(x.clone().narrow(0, token, 1), &mut state)?);
        }
        // This leaves room for rounding to 16 bits.
        let tolerance = 0.02 * at_once.iter().fold(0.0, |top, value| value.abs().max(top));
        ensure!(
            at_once
                .iter()
                .zip(&one_by_one)
                .all(|(a, b)| (a - b).abs() <= tolerance),
            "the mixer gives other results token by token than for a whole sequence, so it would decode wrongly; it \
             must be causal, and work across tokens only inside `BatchPlan::scan`, with all that it needs in the state"
        );
        Ok(CacheSize {
            per_token: state.kv.bytes_per_token() as u64,
            fixed: (state.recurrent_bytes() * (1 + MAX_SNAPSHOTS)) as u64,
        })
    }

    /// Takes the model apart. Nothing is copied, and frozen weights stay in their stored type.
    pub fn into_parts(self) -> DecoderParts {
        DecoderParts {
            embedding: Embedding {
                weight: self.embedding,
                head: self.head,
                rows: self.rows,
                embedding_scale: self.config.embedding_scale,
                logit_scale: self.config.logit_scale,
                logit_cap: self.config.logit_cap,
                files: self.origin.files,
            },
            blocks: self.blocks,
            norm: self.norm,
        }
    }

    /// The same weights under another rotation, meant for sequences of up to `max_length`.
    /// It changes the blocks that [`rope_layers`](crate::DecoderConfig::rope_layers) lists.
    pub fn with_rope(mut self, rope: RotaryEncodingConfig, max_length: usize) -> Result<Self> {
        self.set_rope(&RopeSettings {
            encoding: rope,
            max_length,
            ..self.config.rope_settings()
        })?;
        Ok(self)
    }

    /// The same weights under this [`SelfExtend`], or under none. It changes the blocks that
    /// [`rope_layers`](crate::DecoderConfig::rope_layers) lists.
    pub fn with_self_extend(mut self, self_extend: Option<SelfExtend>) -> Result<Self> {
        self.set_rope(&RopeSettings {
            self_extend,
            ..self.config.rope_settings()
        })?;
        Ok(self)
    }

    /// Changes RoPE's base or scaling, or turns self-extend on or off.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig};
    /// # let device = Backend::Auto.open()?.device;
    /// # let mut model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// use rotary_lm::{RopeOverride, ScalingKind};
    ///
    /// model.override_rope(&RopeOverride::default().with_scaling(ScalingKind::Yarn, 4.0))?;
    /// assert_eq!(model.config().max_length, 4 * 2048);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn override_rope(&mut self, changes: &RopeOverride) -> Result<()> {
        self.set_rope(&changes.apply(&self.config)?.rope_settings())
    }

    pub(crate) fn set_rope(&mut self, rope: &RopeSettings) -> Result<()> {
        let config = self.config.clone().with_rope_settings(rope);
        config.check()?;
        for (index, encoding) in config.encodings()?.into_iter().enumerate() {
            if let Some(attention) = self.blocks[index]
                .mixer
                .downcast_mut::<MultiHeadAttention>()
            {
                attention.rope = encoding;
                attention.config = config.block(index).attention;
            }
        }
        self.config = config;
        Ok(())
    }

    /// Adds token ids, up to `vocab_size`. Their rows in the embedding and the head start as the
    /// mean of the others, and are trainable if those are. `Pretrained::add_tokens` does this
    /// together with the tokenizer.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, TokenLayout};
    /// # let device = Backend::Auto.open()?.device;
    /// let mut model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// model.grow_vocabulary(102)?;
    /// assert_eq!(model.logits(&[[101]], &TokenLayout::default(), None)?.dims(), [1, 1, 102]);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn grow_vocabulary(&mut self, vocab_size: usize) -> Result<()> {
        let now = self.config.vocab_size;
        ensure!(
            vocab_size >= now,
            "the vocabulary has {now} tokens, so it cannot grow to {vocab_size}"
        );
        self.add_token_rows(now..vocab_size)
    }

    /// Starts the rows of `ids` as the mean of those before them. Some may exist already, as spare
    /// rows.
    pub(crate) fn add_token_rows(&mut self, ids: Range<usize>) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let mut config = self.config.clone();
        config.vocab_size = ids.end.max(config.vocab_size);
        config.check()?;
        let table_width = config.layers * config.layer_embedding_size.unwrap_or(0);
        let shape = [config.vocab_size, config.attention.width.max(table_width)];
        // The matrix is put together on the host.
        check_host_size(&shape, "the embeddings", "add fewer tokens")?;
        let grow = |weight: &Weight| with_mean_rows(weight, ids.clone());
        let embedding = grow(&self.embedding)?;
        let head = self.head.as_ref().map(grow).transpose()?;
        if let Some(own) = &mut self.layer_embeddings {
            own.table = grow(&own.table)?;
        }
        self.head = head;
        self.embedding = embedding;
        self.config = config;
        self.origin.edited = true;
        Ok(())
    }

    /// Sets the compute dtype of the model's matmuls, and returns the one that its device
    /// [uses for that](Compute::used_on). The weights stay as they are.
    ///
    /// ```
    /// # use rotary_lm::{Backend, Compute, DecoderConfig, MultiHeadAttentionConfig};
    /// # let device = Backend::Auto.open()?.device;
    /// let mut model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// println!("computing in {}", model.set_compute(Compute::Bf16));
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn set_compute(&mut self, compute: Compute) -> Compute {
        let device = self.device();
        self.set_compute_dtype(compute.compute_dtype(&device));
        compute.used_on(&device)
    }

    /// Sets the number type of the KV caches that the model fills from now on, and returns the one that its
    /// device [uses for that](CacheDtype::used_on).
    pub fn set_cache_dtype(&mut self, cache_dtype: CacheDtype) -> CacheDtype {
        let used = cache_dtype.used_on(&self.device());
        for block in &mut self.blocks {
            if let Some(attention) = block.mixer.downcast_mut::<MultiHeadAttention>() {
                attention.cache_dtype = used;
            }
        }
        used
    }

    fn set_compute_dtype(&mut self, compute_dtype: ComputeDtype) {
        self.embedding.set_compute_dtype(compute_dtype);
        if let Some(head) = &mut self.head {
            head.set_compute_dtype(compute_dtype);
        }
        for site in self.config.sites() {
            let linear = self.linear_mut(site.place);
            linear.weight.set_compute_dtype(compute_dtype);
        }
    }
}

/// `weight` with each of `rows` set to the mean of the rows before them. It grows if it must.
fn with_mean_rows(weight: &Weight, rows: Range<usize>) -> Result<Weight> {
    let [old_rows, cols] = weight.shape();
    let known = rows.start.min(old_rows);
    let mut values = weight.to_f32();
    let mut sums = vec![0.0; cols];
    for row in values.chunks_exact(cols).take(known) {
        for (sum, &value) in sums.iter_mut().zip(row) {
            *sum += f64::from(value);
        }
    }
    let mean = Vec::from_iter(sums.iter().map(|sum| (sum / known.max(1) as f64) as f32));
    values.resize(old_rows.max(rows.end) * cols, 0.0);
    for row in values[known * cols..rows.end * cols].chunks_exact_mut(cols) {
        row.copy_from_slice(&mean);
    }
    weight.with_values(values, weight.weight_type())
}

/// These force a compute dtype, so that they also run where only the model of its instruction does.
#[cfg(all(test, any(feature = "flex", feature = "ndarray")))]
mod tests {
    use burn::module::{ModuleVisitor, Param};
    use burn::tensor::Device;

    use super::*;
    use crate::kernels::cpu::simd::Level;
    use crate::ops::Host;
    use crate::{Backend, DecoderConfig, MultiHeadAttentionConfig};

    fn cpu() -> Device {
        let opened = Backend::Flex.open().or(Backend::NdArray.open());
        opened.unwrap().device
    }

    fn model(compute_dtype: ComputeDtype, device: &Device) -> Decoder {
        let attention = MultiHeadAttentionConfig::new(32, 2).with_key_heads(Some(1));
        let config = DecoderConfig::new(50, 2, 40, attention).with_init_std(0.1);
        let mut model = config.init(7, device).unwrap();
        model.set_compute_dtype(compute_dtype);
        model
    }

    fn rows() -> [Vec<u32>; 2] {
        [7, 11].map(|step| Vec::from_iter((0..40).map(|i| i * step % 50)))
    }

    #[track_caller]
    fn assert_rounded(found: &[f32], exact: &[f32]) {
        assert_eq!(found.len(), exact.len());
        let largest = exact.iter().fold(0.0, |top, value| value.abs().max(top));
        for (a, b) in found.iter().zip(exact) {
            assert!((a - b).abs() < 0.03 * largest, "{a} is not {b}");
        }
        assert_ne!(found, exact);
    }

    #[test]
    #[cfg(feature = "text")]
    fn a_cache_in_bf16_is_copied_grows_and_turns_into_f32() {
        let device = cpu();
        let layout = TokenLayout::default();
        let rows = rows();
        let exact = model(ComputeDtype::F32, &device);
        let mut rounded = exact.clone();
        rounded.set_compute_dtype(ComputeDtype::Bf16);
        let expected = exact.logits(&rows[1..], &layout, None).unwrap();
        let mut cache = crate::DecoderCache::default();
        rounded
            .logits(&[&rows[1][..25]], &layout, Some(&mut cache))
            .unwrap();
        let mut cache = cache.copy_prefix(19, 20);
        for (model, count) in [(&rounded, 1), (&rounded, 15), (&exact, 2), (&rounded, 3)] {
            let at = cache.len();
            let found = model.logits(&[&rows[1][at..at + count]], &layout, Some(&mut cache));
            let expected = expected.clone().narrow(1, at, count);
            assert_rounded(&Host::take(found.unwrap()), &Host::take(expected));
        }
    }

    #[test]
    fn every_gradient_in_bf16_and_int8_is_near_that_in_f32() {
        // Other tests switch the instruction set, and int8 must keep one from its quantizing to its matmul.
        Level::each(|_| assert_gradients_are_near_f32());
    }

    fn assert_gradients_are_near_f32() {
        struct Collect(burn::tensor::Gradients, Vec<Vec<f32>>);
        impl ModuleVisitor for Collect {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.1
                    .push(Host::take(param.val().grad(&self.0).unwrap()).to_vec());
            }
        }
        let device = cpu();
        let targets = rows().map(|row| Vec::from_iter(row.into_iter().rev().map(Some)));
        let [rounded, quantized, exact] =
            [ComputeDtype::Bf16, ComputeDtype::Int8, ComputeDtype::F32].map(|compute_dtype| {
                let model = model(compute_dtype, &device.clone().autodiff());
                let loss = model
                    .loss(&rows(), &targets, &TokenLayout::default())
                    .unwrap();
                let mut collect = Collect(loss.backward(), Vec::new());
                model.visit(&mut collect);
                collect.1
            });
        assert_eq!(rounded.len(), 20);
        for (rounded, exact) in rounded.iter().zip(&exact) {
            assert_rounded(rounded, exact);
        }
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        for (found, exact) in quantized.iter().zip(&exact) {
            let lengths = [found, exact].map(|own| dot(own, own).sqrt());
            let cosine = dot(found, exact) / (lengths[0] * lengths[1]);
            assert!(cosine > 0.995 && found != exact, "{cosine}");
            assert!((lengths[0] / lengths[1] - 1.0).abs() < 0.03, "{lengths:?}");
        }
    }
}
