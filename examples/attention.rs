//! `MultiHeadAttention` inside a Burn model of your own, which learns to repeat the token before
//! last.

use burn::module::{Module, ModuleMapper, Param};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::tensor::activation::log_softmax;
use burn::tensor::{Distribution, Gradients, Int, Tensor};
use rotary_lm::{Backend, MultiHeadAttention, MultiHeadAttentionConfig, TokenLayout};

const VOCAB: usize = 10;
const SEQ: usize = 12;
const WIDTH: usize = 32;

#[derive(Module, Debug)]
struct Echo {
    embedding: Embedding,
    attention: MultiHeadAttention,
    head: Linear,
}

impl Echo {
    /// The model has no positions but those of RoPE.
    fn loss(&self, tokens: Tensor<2, Int>) -> Tensor<1> {
        let mixed = self.attention.forward(
            self.embedding.forward(tokens.clone()),
            &TokenLayout::default(),
            None,
        );
        let log_probs = log_softmax(self.head.forward(mixed), 2).narrow(1, 2, SEQ - 2);
        -log_probs
            .gather(2, tokens.narrow(1, 0, SEQ - 2).unsqueeze_dim(2))
            .mean()
    }
}

/// Plain gradient descent, in place of any of Burn's optimizers.
struct Descend(Gradients);

impl ModuleMapper for Descend {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(grad) = param.val().grad(&self.0) else {
            return param;
        };
        param.map(|value| {
            (value.without_autodiff() - grad * 0.5)
                .autodiff()
                .require_grad()
        })
    }
}

fn main() -> rotary_lm::Result<()> {
    let device = Backend::Auto.open()?.device.autodiff();
    let attention = MultiHeadAttentionConfig::new(WIDTH, 2)
        .with_key_heads(Some(1))
        .with_qkv_bias(true);
    let mut model = Echo {
        embedding: EmbeddingConfig::new(VOCAB, WIDTH).init(&device),
        attention: attention.init(&device)?,
        head: LinearConfig::new(WIDTH, VOCAB).init(&device),
    };
    for step in 0..=400 {
        let loss = model.loss(Tensor::random(
            [16, SEQ],
            Distribution::Uniform(0.0, VOCAB as f64),
            &device,
        ));
        model = model.map(&mut Descend(loss.backward()));
        if step % 50 == 0 {
            println!("step {step:>3}: loss {:.3}", loss.into_scalar::<f32>());
        }
    }
    Ok(())
}
