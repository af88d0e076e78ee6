//! Self-attention as a layer of any Burn model, on `[batch, seq, width]`.

use burn::tensor::Tensor;

use super::{KvCache, MultiHeadAttention, MultiHeadAttentionConfig};
use crate::error::Result;
use crate::nn::checks::check_input;
use crate::nn::layout::TokenLayout;
use crate::nn::linear::on_rows;
use crate::nn::plan::SequenceGroup;

impl MultiHeadAttention {
    /// Attends over `x` and over the tokens already in `cache`, which then holds those of `x` too.
    /// It computes in f32, unless the layer is part of a decoder with another
    /// [`Compute`](crate::Compute).
    ///
    /// # Shapes
    /// `x` and the result are `[batch, seq, width]`.
    ///
    /// # Panics
    /// If `x` is empty, or its shape disagrees with the layer, the layout or the cache.
    /// [`MultiHeadAttention::try_forward`] returns an error instead.
    ///
    /// ```
    /// use burn::tensor::{Distribution, Tensor};
    /// use rotary_lm::{Backend, KvCache, MultiHeadAttentionConfig, TokenLayout};
    ///
    /// let device = Backend::Auto.open()?.device;
    /// let attention = MultiHeadAttentionConfig::new(32, 4).with_key_heads(Some(2)).init(&device)?;
    /// let x = Tensor::<3>::random([1, 6, 32], Distribution::Default, &device);
    /// let layout = TokenLayout::default();
    /// let at_once = attention.forward(x.clone(), &layout, None);
    ///
    /// // Five tokens and then one, through a KV cache, give the same last row.
    /// let mut cache = KvCache::default();
    /// attention.forward(x.clone().narrow(1, 0, 5), &layout, Some(&mut cache));
    /// let last = attention.forward(x.narrow(1, 5, 1), &layout, Some(&mut cache));
    /// assert!((last - at_once.narrow(1, 5, 1)).abs().max().into_scalar::<f32>() < 1e-5);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn forward(
        &self,
        x: Tensor<3>,
        layout: &TokenLayout,
        cache: Option<&mut KvCache>,
    ) -> Tensor<3> {
        self.try_forward(x, layout, cache)
            .unwrap_or_else(|error| panic!("{error}"))
    }

    /// [`MultiHeadAttention::forward`], with an error in place of a panic. An error leaves the
    /// cache as it was.
    pub fn try_forward(
        &self,
        x: Tensor<3>,
        layout: &TokenLayout,
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor<3>> {
        let group = self.plan_alone(&x, layout, cache.as_deref())?;
        Ok(on_rows(x, |rows| {
            let (qkv, gate) = self.project(rows, &[]);
            let (mixed, _) = self.attend(qkv, &group, cache);
            self.project_back(mixed, gate, &[])
        }))
    }

    /// [`MultiHeadAttention::forward`], and the softmax weights before any dropout. Memory is
    /// quadratic in length.
    ///
    /// # Shapes
    /// The weights are `[batch, heads, seq, cached + seq]`.
    ///
    /// # Panics
    /// Where [`MultiHeadAttention::forward`] does.
    pub fn forward_with_weights(
        &self,
        x: Tensor<3>,
        layout: &TokenLayout,
        mut cache: Option<&mut KvCache>,
    ) -> (Tensor<3>, Tensor<4>) {
        let group = self.plan_alone(&x, layout, cache.as_deref());
        let group = group.unwrap_or_else(|error| panic!("{error}"));
        let plan = group.attention_plan(self, cache.as_deref());
        let mut kept = None;
        let out = on_rows(x, |rows| {
            let (qkv, gate) = self.project(rows, &[]);
            let (queries, keys) = self.rotate_and_cache(qkv, &plan, cache.as_deref_mut());
            let (mixed, keys, weights) = plan.attend_densely(queries, keys, self.dropout.as_ref());
            if let Some(cache) = cache {
                cache.take_back([keys.keys, keys.values]);
                cache.rerotated.clone_from(plan.rerotated_keys());
            }
            kept = Some(weights);
            let shape = [group.batch * group.seq, self.output.inputs()];
            self.project_back(mixed.reshape(shape), gate, &[])
        });
        (out, kept.expect("the closure has run"))
    }

    /// The settings that this layer was made from.
    pub fn config(&self) -> &MultiHeadAttentionConfig {
        &self.config
    }

    /// Checks everything that a caller passes, before the cache is touched.
    fn plan_alone(
        &self,
        x: &Tensor<3>,
        layout: &TokenLayout,
        cache: Option<&KvCache>,
    ) -> Result<SequenceGroup> {
        let shape = check_input(x, self.config.width, &self.device())?;
        let mut group = SequenceGroup::new(layout, shape, cache.map_or(0, KvCache::len))?;
        group.plan_attention(self, cache)?;
        Ok(group)
    }
}
