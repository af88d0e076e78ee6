//! Milliseconds to rotate a `[1, 32, 2048, 128]` tensor into a new one, here and with Burn's own
//! layer, as JSON.

use std::hint::black_box;
use std::time::Instant;

use burn::tensor::{Distribution, Tensor};
use rotary_lm::{Axes, Backend, Pairing, RotaryEncodingConfig};

fn median_ms(work: impl Fn() -> Tensor<4>) -> f64 {
    let time = |_| {
        let began = Instant::now();
        drop(black_box(work()));
        began.elapsed().as_secs_f64() * 1e3
    };
    let mut times: Vec<f64> = (0..11).map(time).collect();
    times.sort_by(f64::total_cmp);
    times[5]
}

fn main() -> rotary_lm::Result<()> {
    let device = Backend::Flex.open()?.device;
    let x = Tensor::<4>::random([1, 32, 2048, 128], Distribution::Default, &device);
    let ours = |pairing| {
        let rope = RotaryEncodingConfig::new(128)
            .with_pairing(pairing)
            .init()?;
        rotary_lm::Result::Ok(median_ms(|| rope.forward(x.clone(), 0, Axes::HeadsFirst)))
    };
    let interleaved = ours(Pairing::Interleaved)?;
    let half_split = ours(Pairing::HalfSplit)?;
    let theirs = burn::nn::RotaryEncodingConfig::new(2048, 128).init(&device);
    let burn = median_ms(|| theirs.forward(x.clone()));
    println!(
        "{}",
        serde_json::json!({"interleaved": interleaved, "half_split": half_split, "burn": burn})
    );
    Ok(())
}
