//! Self-attention with RoPE.

use burn::module::Module;
use burn::tensor::{DType, Tensor};

use super::MultiHeadAttentionConfig;
use super::cache::KvCache;
use super::layers::{Projection, RmsNorm, project_all};
use super::layout::{Pass, TokenLayout};
use crate::ops::{self, Keys, Reach};
use crate::rope::RotaryEncoding;

/// Multi-head, grouped-query or multi-query self-attention, with queries and keys rotated by RoPE.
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
/// // Five tokens and then one, through a cache, give the same last row.
/// let mut cache = KvCache::default();
/// attention.forward(x.clone().narrow(1, 0, 5), &layout, Some(&mut cache));
/// let last = attention.forward(x.narrow(1, 5, 1), &layout, Some(&mut cache));
/// assert!((last - at_once.narrow(1, 5, 1)).abs().max().into_scalar::<f32>() < 1e-5);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct MultiHeadAttention {
    /// Queries, keys and values, or one matrix for all three.
    pub(super) inputs: Vec<Projection>,
    pub(super) output: Projection,
    pub(super) query_norm: Option<RmsNorm>,
    pub(super) key_norm: Option<RmsNorm>,
    pub(super) rope: Option<RotaryEncoding>,
    #[module(skip)]
    pub(super) config: MultiHeadAttentionConfig,
}

impl MultiHeadAttention {
    /// Attends over `x`, and over the tokens already in `cache`, which then holds `x`'s too. The arithmetic is in f32.
    ///
    /// # Shapes
    /// `x` and the result are `[batch, seq, width]`.
    ///
    /// # Panics
    /// If `x` is empty, or its shape disagrees with the layer, the layout or the cache.
    pub fn forward(
        &self,
        x: Tensor<3>,
        layout: &TokenLayout,
        cache: Option<&mut KvCache>,
    ) -> Tensor<3> {
        self.run(x, layout, cache, false).0
    }

    /// [`MultiHeadAttention::forward`], and the softmax weights, whose memory is quadratic in length.
    ///
    /// # Shapes
    /// The weights are `[batch, heads, seq, cached + seq]`.
    pub fn forward_with_weights(
        &self,
        x: Tensor<3>,
        layout: &TokenLayout,
        cache: Option<&mut KvCache>,
    ) -> (Tensor<3>, Tensor<4>) {
        let (out, weights) = self.run(x, layout, cache, true);
        (out, weights.expect("they were asked for"))
    }

    fn run(
        &self,
        x: Tensor<3>,
        layout: &TokenLayout,
        cache: Option<&mut KvCache>,
        keep_weights: bool,
    ) -> (Tensor<3>, Option<Tensor<4>>) {
        let [batch, seq, width] = x.dims();
        let dtype = x.dtype();
        assert!(batch > 0 && seq > 0, "attention needs at least one token");
        let pass = layout.pass(
            self.rope.as_ref(),
            [batch, seq],
            cache.as_ref().map_or(0, |cache| cache.len()),
        );
        let (out, weights) = self.attend(
            x.cast(DType::F32).reshape([batch * seq, width]),
            &pass,
            cache,
            keep_weights,
        );
        (out.reshape([batch, seq, width]).cast(dtype), weights)
    }

    pub(super) fn attend(
        &self,
        x: Tensor<2>,
        pass: &Pass,
        cache: Option<&mut KvCache>,
        keep_weights: bool,
    ) -> (Tensor<2>, Option<Tensor<4>>) {
        let &Pass { batch, seq, .. } = pass;
        let config = &self.config;
        let heads = config.heads;
        let key_heads = config.key_head_count();
        let dim = config.head_size();

        let [queries, keys, values] = project_all(
            &self.inputs,
            x,
            [heads * dim, key_heads * dim, key_heads * dim],
        );
        let prepare = |x: Tensor<2>, heads: usize, norm: &Option<RmsNorm>| {
            let x = if let Some(norm) = norm {
                norm.forward(x.reshape([batch * seq * heads, dim]))
            } else {
                x
            };
            let x = x.reshape([batch, seq, heads, dim]);
            match &pass.angles {
                Some(angles) if config.rotary => ops::rotate(x, angles, false),
                _ => x,
            }
        };
        let queries = prepare(queries, heads, &self.query_norm);
        let keys = prepare(keys, key_heads, &self.key_norm);
        let values = values.reshape([batch, seq, key_heads, dim]);

        let (keys, count) = match cache {
            Some(cache) => (cache.extend(keys, values), cache.len()),
            None => (
                Keys {
                    keys,
                    values,
                    heads_first: false,
                },
                seq,
            ),
        };
        let visible = pass.mask.visible(
            Reach {
                causal: config.causal,
                window: config.window,
            },
            batch,
            seq,
            count,
        );
        let weights = keep_weights
            .then(|| ops::attention_weights(queries.clone(), keys.clone(), &visible, count));
        let mixed = ops::attend(queries, keys, visible);
        (
            self.output
                .forward(mixed.reshape([batch * seq, heads * dim])),
            weights,
        )
    }
}
