//! The public layers, against transformers and against f64 maths.

use burn::module::Module;
use burn::tensor::{Bool, Device, Tensor, TensorData};
use rotary_lm::nn::{
    Activation, BlockConfig, FeedForwardConfig, Linear, LinearConfig, RmsNormConfig,
};
use rotary_lm::{AttentionTensors, KvCache, MultiHeadAttentionConfig, TokenLayout, WeightType};

use crate::support::*;

pub fn biased_layer(device: &Device) {
    let device = &device.clone().autodiff();
    let file = read_tensors(fixture("biased_layer.safetensors"));
    let data = |name: &str| TensorData::new(file[name].1.clone(), file[name].0.clone());
    let [q, k, v, o] = ["q", "k", "v", "o"]
        .map(|name| Tensor::from_data(data(&format!("{name}_proj.weight")), device));
    let layer = MultiHeadAttentionConfig::new(12, 6)
        .with_key_heads(Some(2))
        .with_head_dim(Some(8))
        .with_scale(Some(0.7))
        .init_with(AttentionTensors::new(q, k, v, o))
        .unwrap();
    let x = Tensor::<3>::from_data(data("x"), device).require_grad();
    let bias = Tensor::<4>::from_data(data("bias"), device).require_grad();
    let blocked = Tensor::<4>::from_data(data("blocked"), device).greater_elem(0.5);

    let layout = TokenLayout::default()
        .with_bias(bias.clone())
        .with_blocked(blocked.clone());
    let out = layer.forward(x.clone(), &layout, None);
    let grads = (out.clone() * out.clone()).sum().backward();
    assert_close(&values(out.clone()), &file["out"].1, PARITY, "output");
    assert_close(
        &values(x.grad(&grads).unwrap()),
        &file["x.grad"].1,
        2e-3,
        "x",
    );
    assert_close(
        &values(bias.grad(&grads).unwrap()),
        &file["bias.grad"].1,
        2e-3,
        "bias",
    );

    let mut cache = KvCache::default();
    for (first, count) in [(0, 4), (4, 3)] {
        let layout = TokenLayout::default()
            .with_bias(
                bias.clone()
                    .narrow(2, first, count)
                    .narrow(3, 0, first + count),
            )
            .with_blocked(
                blocked
                    .clone()
                    .narrow(2, first, count)
                    .narrow(3, 0, first + count),
            );
        let piece = layer.forward(x.clone().narrow(1, first, count), &layout, Some(&mut cache));
        assert_close(
            &values(piece),
            &values(out.clone().narrow(1, first, count)),
            PARITY,
            "cached",
        );
    }

    let everything = Tensor::<4, Bool>::full([1, 1, 1, 7], true, device);
    let out = layer.forward(
        x.clone(),
        &TokenLayout::default().with_blocked(everything),
        None,
    );
    let grad = x.grad(&out.clone().sum().backward()).unwrap();
    assert!(
        values(out)
            .iter()
            .chain(&values(grad))
            .all(|&value| value == 0.0)
    );
}

#[test]
fn dropout_drops_its_share_of_the_weights_and_only_in_training() {
    let device = device().autodiff();
    device.seed(1);
    // Every query spreads evenly over two keys, whose values are 1 and 0 in the first element.
    let zeros = Tensor::zeros([2, 2], &device);
    let identity = Tensor::eye(2, &device);
    let tensors = AttentionTensors::new(zeros.clone(), zeros, identity.clone(), identity.clone());
    let config = MultiHeadAttentionConfig::new(2, 1).with_causal(false);
    let layer = config.with_dropout(Some(0.2)).init_with(tensors).unwrap();
    let x = identity.unsqueeze::<3>().repeat_dim(0, 500);
    let layout = TokenLayout::default();

    let out = values(layer.forward(x.clone(), &layout, None));
    assert!(
        out.iter()
            .all(|&value| value == 0.0 || (value - 0.5 / 0.8).abs() < 1e-6)
    );
    let dropped = out.iter().filter(|&&value| value == 0.0).count() as f32 / 2000.0;
    assert!((dropped - 0.2).abs() < 0.04, "{dropped}");
    let out = layer.valid().forward(x.without_autodiff(), &layout, None);
    assert_close(&values(out), &[0.5; 2000], 1e-6, "after valid()");
}

#[test]
fn the_linear_layer_and_the_norm_equal_f64_maths() {
    let device = device();
    let x = noise([2, 3, 5], 1, &device);
    let weight = noise([4, 5], 2, &device);
    let bias = noise([4], 3, &device);
    let mut projected = Vec::new();
    let mut normed = Vec::new();
    for row in values(x.clone()).chunks(5) {
        let dot = |other: &[f32]| -> f64 {
            row.iter()
                .zip(other)
                .map(|(&a, &b)| f64::from(a) * f64::from(b))
                .sum()
        };
        for (weights, bias) in values(weight.clone()).chunks(5).zip(values(bias.clone())) {
            projected.push(dot(weights) as f32 + bias);
        }
        let rms = (dot(row) / 5.0 + 0.1).sqrt();
        normed.extend(row.iter().map(|&value| (f64::from(value) / rms) as f32));
    }
    let layer = Linear::from_tensors(weight, Some(bias)).unwrap();
    assert_close(
        &values(layer.forward(x.clone())),
        &projected,
        1e-5,
        "linear",
    );
    for offset in [0.0, 1.0] {
        let norm = RmsNormConfig::new(5)
            .with_epsilon(0.1)
            .with_offset(offset)
            .init(&device)
            .unwrap();
        assert_close(&values(norm.forward(x.clone())), &normed, 1e-5, "norm");
    }
}

#[test]
fn layers_made_from_configs_take_the_weights_of_a_loaded_block() {
    let device = device();
    let layout = TokenLayout::default();
    let states = read_tensors(fixture("hidden_states.safetensors"));
    for name in ["gemma3", "olmo2", "granite"] {
        let model = checkpoint(name).load(WeightType::Auto, &device).unwrap();
        let (shape, all) = &states[name];
        let all = Tensor::<3>::from_data(TensorData::new(all.clone(), shape.clone()), &device);
        let record = model.blocks()[0].clone().into_record();
        let block = model
            .config()
            .block(0)
            .init(&device)
            .unwrap()
            .load_record(record);
        let out = block
            .forward(all.clone().narrow(0, 0, 1), &layout, None)
            .unwrap();
        assert_close(&values(out), &values(all.narrow(0, 1, 1)), PARITY, name);
    }

    let gemma = checkpoint("gemma3")
        .load(WeightType::Auto, &device)
        .unwrap();
    let own = &gemma.blocks()[0].feed_forward;
    let config = FeedForwardConfig::new(18, 28).with_activation(Activation::GeluTanh);
    let copy = config
        .init(&device)
        .unwrap()
        .load_record(own.clone().into_record());
    let x = noise([3, 18], 0, &device);
    assert_close(
        &values(copy.forward(x.clone())),
        &values(own.forward(x)),
        1e-5,
        "feed-forward",
    );
}

#[test]
fn bad_settings_are_refused_by_name() {
    let device = device();
    let attention = || MultiHeadAttentionConfig::new(8, 2);
    assert_refused(
        attention().with_dropout(Some(1.0)).init(&device),
        &["dropout", "not 1"],
    );
    assert_refused(
        attention().with_scale(Some(f64::NAN)).init(&device),
        &["scale"],
    );
    assert_refused(LinearConfig::new(0, 3).init(&device), &["inputs"]);
    assert_refused(
        RmsNormConfig::new(4).with_epsilon(0.0).init(&device),
        &["epsilon"],
    );
    assert_refused(
        FeedForwardConfig::new(4, 0).init(&device),
        &["feed-forward width"],
    );
    let block = BlockConfig::new(attention(), 8);
    assert_refused(
        block.clone().with_residual_scale(-1.0).init(&device),
        &["residual scale"],
    );
    let wide = noise([1, 2, 9], 0, &device);
    let block = block.init(&device).unwrap();
    assert_refused(
        block.forward(wide, &TokenLayout::default(), None),
        &["width of 9"],
    );
}
