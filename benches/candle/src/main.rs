//! Milliseconds for candle-nn's fused RoPE kernels on a `[1, 32, 2048, 128]` tensor, as JSON.

use std::hint::black_box;
use std::time::Instant;

use candle_core::{Device, Result, Tensor};
use candle_nn::rotary_emb::{rope, rope_i};

fn main() -> Result<()> {
    let x = Tensor::rand(0_f32, 1.0, (1, 32, 2048, 128), &Device::Cpu)?;
    let angles = Tensor::rand(0_f32, 6.0, (2048, 64), &Device::Cpu)?;
    let (cos, sin) = (angles.cos()?, angles.sin()?);
    let median_ms = |kernel: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>| -> Result<f64> {
        let mut times = Vec::new();
        for _ in 0..11 {
            let began = Instant::now();
            drop(black_box(kernel(&x, &cos, &sin)?));
            times.push(began.elapsed().as_secs_f64() * 1e3);
        }
        times.sort_by(f64::total_cmp);
        Ok(times[5])
    };
    println!(
        "{{\"interleaved\": {}, \"half_split\": {}}}",
        median_ms(rope_i)?,
        median_ms(rope)?
    );
    Ok(())
}
