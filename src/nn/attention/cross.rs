//! Cross-attention: the queries come from one sequence, and the keys and values from another.

use burn::tensor::Tensor;

use super::{AttentionPlan, MultiHeadAttention};
use crate::error::{Result, ensure};
use crate::nn::checks::{check_input, check_rows};
use crate::nn::layout::TokenLayout;
use crate::nn::linear::on_rows;
use crate::nn::norm::RmsNorm;
use crate::ops::{self, AttentionMask, KeyLayout, Keys, Visible};
use crate::rope::Positions;

/// The keys and values that one cross-attention layer has projected from another sequence, such as an
/// encoder's output. They are computed once, and serve every decoding step.
#[derive(Clone, Debug)]
pub struct Memory {
    /// Both are `[batch, memory_len, key_heads, dim]`.
    keys: Tensor<4>,
    values: Tensor<4>,
    /// How many tokens of each row are not padding.
    lengths: Vec<usize>,
}

impl Memory {
    /// Hides the padding on the right: only the first `lengths[row]` tokens of a row are attended to.
    pub fn with_lengths(self, lengths: &[usize]) -> Result<Self> {
        let [batch, len, ..] = self.keys.dims();
        ensure!(
            lengths.len() == batch && lengths.iter().all(|own| (1..=len).contains(own)),
            "the memory needs {batch} lengths from 1 to {len}, not {lengths:?}"
        );
        Ok(Self {
            lengths: lengths.to_vec(),
            ..self
        })
    }

    /// Makes row `i` a copy of row `rows[i]`, as [`KvCache::select_rows`](super::KvCache::select_rows) does.
    pub fn select_rows(&mut self, rows: &[usize]) -> Result<()> {
        check_rows(rows, self.lengths.len())?;
        let indices = ops::indices(rows.iter().copied(), &self.keys.device());
        self.keys = self.keys.clone().select(0, indices.clone());
        self.values = self.values.clone().select(0, indices);
        self.lengths = rows.iter().map(|&row| self.lengths[row]).collect();
        Ok(())
    }
}

impl MultiHeadAttention {
    /// Projects the sequence that [`forward_cross`](Self::forward_cross) attends to. If the layer has
    /// RoPE, the keys are rotated by `positions`, where a plain number is the first token's position.
    ///
    /// # Shapes
    /// `source` is `[batch, memory_len, memory_width]`.
    pub fn memory(&self, source: Tensor<3>, positions: impl Into<Positions>) -> Result<Memory> {
        self.config.check_own_keys()?;
        let width = self.config.memory_width.unwrap_or(self.config.width);
        let shape = check_input(&source, width, &self.device())?;
        let rows: Tensor<2> = ops::to_f32(source).flatten(0, 1);
        let [keys, values] = match &self.inputs[..] {
            [_, key, value] => [key, value].map(|linear| linear.forward_rows(rows.clone(), &[])),
            _ => {
                let ([_, keys, values], _) = self.project(rows, &[]);
                [keys, values]
            }
        };
        Ok(Memory {
            keys: self.rotated_heads(keys, shape, self.key_norm.as_ref(), &positions.into())?,
            values: self.value_heads(values, shape),
            lengths: vec![shape[1]; shape[0]],
        })
    }

    /// Lets every token of `x` attend to all of its row's `memory`. The layer must be made
    /// `with_causal(false)` and without a window.
    ///
    /// `layout` gives the positions of the queries, and any [bias](TokenLayout::with_bias) or
    /// [mask](TokenLayout::with_blocked) over the memory. It takes no `AttentionMask`: the tokens of
    /// `x` do not see each other, and [`Memory::with_lengths`] hides the memory's padding.
    ///
    /// # Shapes
    /// `x` and the result are `[batch, seq, width]`.
    ///
    /// ```
    /// use burn::tensor::{Distribution, Tensor};
    /// use rotary_lm::{Backend, MultiHeadAttentionConfig, TokenLayout};
    ///
    /// let device = Backend::Auto.open()?.device;
    /// let config = MultiHeadAttentionConfig::new(32, 4).with_causal(false).with_rotary(false);
    /// let attention = config.with_memory_width(Some(48)).init(&device)?;
    ///
    /// let encoded = Tensor::<3>::random([2, 9, 48], Distribution::Default, &device);
    /// let memory = attention.memory(encoded, 0)?.with_lengths(&[9, 6])?;
    /// let x = Tensor::<3>::random([2, 5, 32], Distribution::Default, &device);
    /// assert_eq!(attention.forward_cross(x, &TokenLayout::default(), &memory)?.dims(), [2, 5, 32]);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn forward_cross(
        &self,
        x: Tensor<3>,
        layout: &TokenLayout,
        memory: &Memory,
    ) -> Result<Tensor<3>> {
        let config = &self.config;
        ensure!(
            !config.causal && config.window.is_none(),
            "cross-attention has no causal mask and no window; make the layer `with_causal(false)` and without a `window`"
        );
        ensure!(
            config.query_scaling.is_none(),
            "cross-attention has no `query_scaling`"
        );
        ensure!(
            layout.mask == AttentionMask::default(),
            "cross-attention takes no `AttentionMask`; hide the memory's padding with `Memory::with_lengths` or \
             `TokenLayout::with_blocked`"
        );
        let [batch, seq] = check_input(&x, config.width, &self.device())?;
        let held = memory.keys.dims();
        let needed = [batch, held[1], config.key_head_count(), config.head_size()];
        ensure!(
            held == needed && memory.keys.device() == self.device(),
            "the memory is for another batch, layer or device: its keys are {held:?}, and {needed:?} would fit"
        );
        let shape = [batch, seq, held[1]];
        self.check_scores(shape, &layout.terms)?;
        let positions = layout.positions.clone().unwrap_or(Positions::offset(0));

        let rows: Tensor<2> = ops::to_f32(x.clone()).flatten(0, 1);
        let projected = self.inputs[0].forward_rows(rows, &[]);
        // A fused matrix gives keys and values too.
        let (queries, gate) = self.take_gate(projected.narrow(1, 0, config.query_outputs()));
        let norm = self.query_norm.as_ref();
        let queries = self.rotated_heads(queries, [batch, seq], norm, &positions)?;
        let queries = ops::scale(queries, config.query_scale());
        let keys = Keys {
            keys: memory.keys.clone(),
            values: memory.values.clone(),
            layout: KeyLayout::Projected,
        };
        let ranges = memory.lengths.iter().flat_map(|&len| vec![0..len; seq]);
        let plan = AttentionPlan::cross(shape, Visible::new(ranges.collect(), seq), &layout.terms);
        let (mixed, _) = plan.attend(queries, keys, self);
        let mixed = mixed.reshape([batch * seq, self.output.inputs()]);
        Ok(on_rows(x, |_| self.project_back(mixed, gate, &[])))
    }

    fn rotated_heads(
        &self,
        x: Tensor<2>,
        [batch, seq]: [usize; 2],
        norm: Option<&RmsNorm>,
        positions: &Positions,
    ) -> Result<Tensor<4>> {
        positions.check(batch, seq)?;
        let heads = self.split_heads(x, [batch, seq], norm);
        let Some(rope) = &self.rope else {
            return Ok(heads);
        };
        rope.check_axes(positions)?;
        Ok(ops::rotate(
            heads,
            &rope.angles(positions, batch, seq),
            false,
        ))
    }
}
