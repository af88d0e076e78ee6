//! Each op on random inputs, run by the device's kernels or by the reference implementation.

use super::*;

/// Makes an input that is tracked, or one that is not.
pub(super) type Make = fn(&mut Inputs, [usize; 4]) -> Tensor<4>;

pub(super) const CAUSAL: Reach = Reach {
    causal: true,
    window: None,
};

impl Inputs {
    /// Layers of `widths` on one input. The first has LoRA unless `rank` is 0, and dropout if `rank`
    /// is odd.
    pub(super) fn projection(
        &mut self,
        [tokens, inputs, rank]: [usize; 3],
        widths: &[usize],
        weight_type: Option<WeightType>,
    ) -> Tensor<2> {
        let x = self.tensor([tokens, inputs]);
        let weights = Vec::from_iter(
            widths
                .iter()
                .map(|&width| self.weight([width, inputs], weight_type)),
        );
        let mut lora = (rank > 0).then(|| LowRank {
            down: self.tensor([rank, inputs]),
            up: self.tensor([widths[0], rank]),
            scale: 0.3,
            dropout: (rank % 2 == 1).then_some(Dropout {
                rate: 0.3,
                seed: 1,
                layer: 2,
                tokens: None,
            }),
        });
        let layers = weights.iter().map(|weight| Projection {
            weight,
            lora: lora.take(),
        });
        let project = self
            .pick::<fn(_, _) -> _>(|x, layers| project_each(x, layers, &[]), project::reference);
        Tensor::cat(project(x, layers.collect()), 1)
    }

    pub(super) fn norm(&self, x: Tensor<2>, norm: Norm) -> Tensor<2> {
        self.pick::<fn(_, _) -> _>(rms_norm, elementwise::rms_norm_reference)(x, norm)
    }

    pub(super) fn gated(
        &self,
        activation: Activation,
        gate: Tensor<2>,
        up: Tensor<2>,
    ) -> Tensor<2> {
        if self.uses_kernels {
            gated(activation, gate, up, self.compute_dtype)
        } else {
            elementwise::gated_reference(activation, gate, up)
        }
    }

    /// Two tensors of two rows, with `heads` heads and with one. `rest` values of a head stay.
    pub(super) fn rotation(
        &mut self,
        [seq, heads, pairs, rest]: [usize; 4],
        [interleaved, heads_first, per_row]: [bool; 3],
    ) -> Tensor<4> {
        let shape = [1 + usize::from(per_row), seq, pairs];
        let angles = Angles::new(shape, interleaved, |token, cos, sin| {
            for (pair, (cos, sin)) in cos.iter_mut().zip(sin).enumerate() {
                (*sin, *cos) = (token as f32 + pair as f32 * 0.37).sin_cos();
            }
        });
        let head_axis = if heads_first { 1 } else { 2 };
        let tensors = [heads, 1].map(|heads| {
            let mut shape = [2, seq, seq, 2 * pairs + rest];
            shape[head_axis] = heads;
            self.activations(shape)
        });
        let rotated = if self.uses_kernels {
            rotate_each(tensors, &angles, heads_first)
        } else {
            tensors.map(|x| rotate::reference(x, &angles, heads_first))
        };
        Tensor::cat(rotated.into(), head_axis)
    }

    /// The reference builds all the scores at once, and Burn differentiates it.
    pub(super) fn attend(&self, (queries, keys, visible): (Tensor<4>, Keys, Visible)) -> Tensor<4> {
        if self.uses_kernels {
            return attend(queries, keys, visible, self.compute_dtype);
        }
        let scores = attention_scores(queries, keys.clone(), visible.whole().keys.end, &visible);
        mix_values(attention_weights(scores, &ScoreTerms::default()), keys)
    }

    /// The queries come after `cached` keys. Row `i` starts a new segment at `i * cut`.
    pub(super) fn attention_inputs(
        &mut self,
        [batch, seq, key_heads, group, dim]: [usize; 5],
        [cached, cut]: [usize; 2],
        reach: Reach,
        make: Make,
    ) -> (Tensor<4>, Keys, Visible) {
        let mask = AttentionMask::segments((0..batch).map(|row| vec![row * cut]).collect());
        let (shape, layout) = match cached {
            0 => ([batch, seq, key_heads, dim], KeyLayout::Projected),
            _ => ([batch, key_heads, cached + seq + 3, dim], KeyLayout::Cache),
        };
        let queries = make(self, [batch, seq, key_heads * group, dim]);
        let [keys, values] = [shape; 2].map(|shape| make(self, shape));
        let keys = Keys {
            keys: self.rounded(keys),
            values: self.rounded(values),
            layout,
        };
        let visible = mask.visible(reach, batch, seq, cached + seq);
        (self.rounded(queries), keys, visible)
    }

    /// `seq` queries after 300 cached keys. The kernels take the keys in two parts.
    pub(super) fn attention_in_parts(&mut self, seq: usize, make: Make) -> Tensor<4> {
        let (queries, keys, whole) =
            self.attention_inputs([2, seq, 2, 2, 16], [300, 0], CAUSAL, make);
        if !self.uses_kernels {
            return self.attend((queries, keys, whole));
        }
        let part = |seen: fn(usize) -> std::ops::Range<usize>| {
            let visible = Visible::new((0..2 * seq).map(|i| seen(300 + i % seq)).collect(), seq);
            attend_part(queries.clone(), keys.clone(), &visible, self.compute_dtype)
        };
        merge(vec![part(|own| 0..own - 29), part(|own| own - 29..own + 1)])
    }

    /// Writes keys and values into caches. The last result is a second handle on the keys' cache.
    pub(super) fn append(&mut self, seq: usize, at: usize) -> Tensor<4> {
        let caches = [(); 2].map(|()| self.plain([2, 3, 8, 5]));
        let caches = caches.map(|cache| self.rounded(cache));
        let new = [(); 2].map(|()| self.plain([2, seq, 3, 5]));
        let kept = caches[0].clone();
        let [keys, values] = if self.uses_kernels {
            append(caches, new, at)
        } else {
            [0, 1].map(|i| keys::append_reference(caches[i].clone(), new[i].clone(), at))
        };
        Tensor::cat(vec![keys, values, kept], 0)
    }

    /// A weight that is both embedding and head. With `changed`, an adapter changes two of its rows.
    /// The logits have a cap if `step` is odd.
    pub(super) fn tied_head(
        &mut self,
        [tokens, vocab, width, step]: [usize; 4],
        weight_type: Option<WeightType>,
        changed: bool,
        scale: f32,
        scoring: Scoring,
    ) -> Tensor<1> {
        let weight = self.weight([vocab, width], weight_type);
        let [ids, targets] = [(); 2].map(|()| self.ids(tokens, vocab));
        let embed = self.pick::<fn(&_, &_) -> _>(embed, embed::reference);
        let x = (self.tensor([tokens, width]) + embed(&weight, &ids)) * scale;
        let changes = changed.then(|| RowChanges {
            ids: vec![vocab as u32 - 1, 0],
            deltas: self.tensor([2, width]),
        });
        let head = TokenMatrix {
            weight: &weight,
            changes,
            cap: (step % 2 == 1).then_some(2.5),
        };
        if self.uses_kernels {
            head::score(x, &head, &targets, step, scoring)
        } else {
            head::reference(x, &head, &targets, step + 1, scoring)
        }
    }

    /// A student with changed rows, whose logits have a cap if `step` is odd. Its teacher is wider, and has
    /// `step % 3` more logits.
    #[cfg(feature = "text")]
    pub(super) fn divergence(
        &mut self,
        [tokens, vocab, width, step]: [usize; 4],
        weight_type: Option<WeightType>,
        kind: Divergence,
    ) -> Tensor<1> {
        let weight = self.weight([vocab, width], weight_type);
        let x = self.tensor([tokens, width]) * 0.5;
        let head = TokenMatrix {
            weight: &weight,
            changes: Some(RowChanges {
                ids: vec![vocab as u32 - 1, 0],
                deltas: self.tensor([2, width]),
            }),
            cap: (step % 2 == 1).then_some(2.5),
        };
        let teacher_weight = self.weight([vocab + step % 3, width + 4], Some(WeightType::Auto));
        let teacher = Teacher {
            x: self.plain([tokens, width + 4]) * 0.5,
            head: TokenMatrix {
                weight: &teacher_weight,
                changes: None,
                cap: None,
            },
        };
        if self.uses_kernels {
            divergence::in_chunks(x, &head, &teacher, kind, step)
        } else {
            divergence::reference(x, &head, &teacher, kind)
        }
    }

    pub(super) fn conv(&mut self, [tokens, channels, taps]: [usize; 3], silu: bool) -> Tensor<2> {
        let [history, x, filter] =
            [taps - 1, tokens, taps].map(|rows| self.tensor([rows, channels]));
        let conv = Conv {
            filter,
            silu,
            compute_dtype: self.compute_dtype,
        };
        self.pick::<fn(_, _, _) -> _>(causal_conv, conv::reference)(history, x, conv)
    }

    /// The outputs and the last state, flat. A head forgets about `rate` of its state at each token.
    pub(super) fn delta_rule(
        &mut self,
        [tokens, key_heads, group, key_dim, value_dim]: [usize; 5],
        rate: f32,
    ) -> Tensor<1> {
        let heads = DeltaHeads {
            key_heads,
            value_heads: key_heads * group,
            key_dim,
            value_dim,
        };
        let gates = [tokens, heads.value_heads];
        let inputs = DeltaInputs {
            heads,
            // The offset makes the keys alike, where errors in the chunked form would grow.
            qkv: self.tensor([tokens, heads.qkv_width()]) + 1.0,
            beta_logits: self.tensor(gates) * 3.0,
            log_decays: self.tensor(gates).square() * -rate,
            state: (tokens % 2 == 1).then(|| self.tensor(heads.state_shape())),
        };
        let results = if self.uses_kernels {
            delta_rule(inputs, self.compute_dtype)
        } else {
            delta_rule::reference(inputs)
        };
        Tensor::cat(results.map(|own| own.flatten(0, 1)).into(), 0)
    }

    /// An AdamW step, after the gradient's mean square and two inputs that must stay as they were.
    pub(super) fn adamw(&mut self, len: usize, step_size: f32, epsilon: f32) -> Tensor<1> {
        let step = AdamStep {
            grad_scale: 0.7,
            beta1: 0.9,
            beta2: 0.99,
            epsilon,
            keep: 0.9,
            step_size,
            correction: 3.0,
        };
        let [weight, mean, variance, grad] = [(); 4].map(|()| self.plain([len]));
        let squares = self.pick::<fn(&_) -> _>(sum_of_squares, adamw::sum_of_squares_reference);
        let mean_square = Host::take(squares(&grad)).iter().sum::<f32>() / len as f32;
        let mean_square = upload(vec![mean_square], [1], &self.device);
        let mut results = vec![mean_square, weight.clone(), grad.clone()];
        let adamw = self.pick::<fn(_, _, _) -> _>(adamw, adamw::reference);
        results.extend(adamw([weight, mean, variance.abs()], grad, step));
        Tensor::cat(results, 0)
    }
}
