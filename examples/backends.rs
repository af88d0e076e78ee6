//! One function on every compiled backend:
//! `cargo run --example backends --features ndarray,wgpu,tch`

use burn::tensor::Device;
use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, Result};

/// Nothing here names a backend.
fn log_probs(device: &Device) -> Result<Vec<f32>> {
    let attention = MultiHeadAttentionConfig::new(64, 4).with_key_heads(Some(2));
    let model = DecoderConfig::new(100, 2, 160, attention)
        .with_init_std(0.2)
        .init(7, device)?;
    model.log_probs(&Vec::from_iter((0..50).map(|i| i * i % 100)))
}

fn main() -> Result<()> {
    let mut first = None;
    for backend in Backend::compiled() {
        let opened = backend.open()?;
        let found = log_probs(&opened.device)?;
        let (reference, expected) = first.get_or_insert_with(|| (backend, found.clone()));
        let difference = found
            .iter()
            .zip(expected)
            .map(|(a, b)| (a - *b).abs())
            .fold(0.0, f32::max);
        println!(
            "{backend:<8} differs from {reference} by at most {difference:.1e}  ({})",
            opened.name
        );
    }
    Ok(())
}
