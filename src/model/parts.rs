//! A decoder taken apart, for a model of your own.

use burn::module::Module;
use burn::tensor::Tensor;

use super::input::Input;
use super::token_rows::AdaptedRows;
use crate::device::check_tensor_size;
use crate::error::Result;
use crate::files::MappedFiles;
use crate::nn::{Block, RmsNorm, check_input, on_rows};
use crate::ops::{self, Weight};

/// The layers of a [`Decoder`](crate::Decoder), with any adapter still on them. Run in order, they give its logits.
/// The exception is Gemma 4, whose blocks take more than the residual stream and refuse to run by themselves.
///
/// ```
/// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, TokenLayout};
/// # let device = Backend::Auto.open()?.device;
/// # let model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
/// let parts = model.into_parts();
/// let mut x = parts.embedding.forward(&[[5, 17, 42]])?;
/// for block in &parts.blocks {
///     x = block.forward(x, &TokenLayout::default(), None)?;
/// }
/// let logits = parts.embedding.logits(parts.norm.forward(x))?;
/// assert_eq!(logits.dims(), [1, 3, 100]);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct DecoderParts {
    /// The first and the last layer: from token ids to vectors, and from vectors to logits.
    pub embedding: Embedding,
    /// The blocks, in order.
    pub blocks: Vec<Block>,
    /// The final norm.
    pub norm: RmsNorm,
}

/// A decoder's token embedding together with its head. They are one module because many models tie them
/// to one matrix, which an optimizer must see only once.
#[derive(Module, Debug)]
pub struct Embedding {
    pub(super) weight: Weight,
    pub(super) head: Option<Weight>,
    pub(super) rows: AdaptedRows,
    #[module(skip)]
    pub(super) embedding_scale: Option<f64>,
    #[module(skip)]
    pub(super) logit_scale: Option<f64>,
    #[module(skip)]
    pub(super) logit_cap: Option<f64>,
    #[module(skip)]
    pub(super) files: MappedFiles,
}

impl Embedding {
    /// Embeds tokens, as [`Decoder::embed`](crate::Decoder::embed) does.
    ///
    /// # Shapes
    /// `input` is `[batch, seq]` and the result `[batch, seq, width]`.
    pub fn forward(&self, input: impl Into<Input>) -> Result<Tensor<3>> {
        self.files.check()?;
        let input = input.into();
        let [batch, seq] = input.shape()?;
        let embedding = self.rows.on_embedding(&self.weight);
        let (x, _) = input.embedded(&embedding, self.embedding_scale)?;
        Ok(x.reshape([batch, seq, self.weight.shape()[1]]))
    }

    /// Applies the head to the output of the final norm.
    ///
    /// # Shapes
    /// `hidden` is `[batch, seq, width]` and the result `[batch, seq, vocab]`.
    pub fn logits(&self, hidden: Tensor<3>) -> Result<Tensor<3>> {
        let [vocab_size, width] = self.weight.shape();
        let device = self.weight.device();
        let [batch, seq] = check_input(&hidden, width, &device)?;
        let shape = [batch, seq, vocab_size];
        check_tensor_size(&shape, &device, "the logits", "pass fewer tokens")?;
        let head = self
            .rows
            .on_head(self.head.as_ref(), &self.weight, self.logit_cap);
        let scale = self.logit_scale.unwrap_or(1.0) as f32;
        Ok(on_rows(hidden, |rows| {
            head.project(ops::scale(rows, scale))
        }))
    }
}
