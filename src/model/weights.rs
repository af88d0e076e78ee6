//! Reading a decoder's weights, and growing its vocabulary.

use std::ops::Range;

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;

use super::decoder::Decoder;
use super::origin::{Base, SAMPLE};
use super::slot::Slot;
use super::token_rows::merged;
use crate::device::check_host_size;
use crate::error::{Result, ensure};
use crate::nn::{Kind, Spec};
use crate::ops::{self, Host, Weight};
use crate::quant::{FloatType, WeightType};

impl Decoder {
    /// Adds token ids, up to `vocab_size`. Their rows in the embedding and the head start as the
    /// mean of the others, and are trainable if those are. `Pretrained::add_tokens` does this
    /// together with the tokenizer.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, TokenLayout};
    /// # let device = Backend::Auto.open()?.device;
    /// let mut model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// model.grow_vocabulary(102)?;
    /// assert_eq!(model.forward(&[[101]], &TokenLayout::default(), None)?.dims(), [1, 1, 102]);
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
        let shape = [config.vocab_size, config.attention.width];
        // The matrix is put together on the host.
        check_host_size(&shape, "the embeddings", "add fewer tokens")?;
        let grow = |weight: &Weight| with_mean_rows(weight, ids.clone());
        let embedding = grow(&self.embedding)?;
        self.head = self.head.as_ref().map(grow).transpose()?;
        self.embedding = embedding;
        self.config = config;
        self.origin.edited = true;
        Ok(())
    }

    /// The values of one of the config's specs, with any LoRA added in.
    pub(crate) fn values(&self, spec: &Spec<Slot>) -> Vec<f32> {
        let vector = match (spec.place, spec.kind) {
            (Slot::Embedding, _) => return merged(&self.embedding()),
            (Slot::Head, _) => return merged(&self.head()),
            (Slot::Block(index, part), Kind::Matrix) => {
                return self.blocks[index].linear(part).merged();
            }
            (Slot::Block(index, part), Kind::Bias) => self.blocks[index].linear(part).bias.as_ref(),
            (Slot::Block(index, part), Kind::Gain) => {
                self.blocks[index].norm(part).map(|norm| &norm.gain)
            }
            (Slot::FinalNorm, _) => Some(&self.norm.gain),
        };
        Host::take(vector.expect("the specs list it").val()).to_vec()
    }

    /// The type that the weights were rounded to when they were loaded, while they are held in it.
    pub(crate) fn rounded_to(&self) -> Option<WeightType> {
        let widened = self.embedding.weight_type() == WeightType::Float(FloatType::F32);
        self.origin.rounded.filter(|_| !widened)
    }

    fn matrices(&self) -> Vec<&Weight> {
        let mut matrices = vec![&self.embedding];
        matrices.extend(&self.head);
        for site in self.config.sites() {
            matrices.push(&self.blocks[site.block].linear(site.part).weight);
        }
        matrices
    }

    /// The memory of the matrices.
    pub(crate) fn weight_bytes(&self) -> usize {
        self.matrices().into_iter().map(Weight::bytes).sum()
    }

    /// What tells this model from another of its shape. It reads one matrix:
    /// [`Decoder::is_unchanged`] reads them all.
    pub(crate) fn base(&self) -> Base {
        let loaded = &self.origin.base;
        let site = self.config.sample_site();
        let weight = &self.blocks[site.block].linear(site.part).weight;
        // The file's own values count, since loading may have rounded them.
        if !loaded.sample.is_empty() && !self.origin.edited && weight.is_unchanged() {
            return loaded.clone();
        }
        let sample = weight.to_f32()[..SAMPLE.min(site.inputs)].to_vec();
        Base {
            sample,
            ..Base::default()
        }
    }

    /// Whether the model's own weights, without any adapter, are all as they were loaded.
    pub(crate) fn is_unchanged(&self) -> bool {
        let mut vectors = Vec::new();
        for spec in self.config.specs() {
            if spec.kind != Kind::Matrix {
                vectors.extend(self.values(&spec));
            }
        }
        !self.origin.edited
            && ops::checksum(&vectors) == self.origin.vector_checksum
            && self.matrices().into_iter().all(Weight::is_unchanged)
    }

    pub(crate) fn has_trainable_parameters(&self) -> bool {
        struct Any(bool);
        impl ModuleVisitor for Any {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 |= ops::is_trainable(param);
            }
        }
        let mut any = Any(false);
        self.visit(&mut any);
        any.0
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
