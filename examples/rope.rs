//! RoPE alone: a score depends on the distance between two positions, and a scaling slows the long
//! waves.

use std::f64::consts::TAU;

use burn::tensor::{Distribution, Tensor};
use rotary_lm::{Axes, Backend, RopeScaling, RotaryEncodingConfig, Yarn};

fn main() -> rotary_lm::Result<()> {
    let device = Backend::Auto.open()?.device;
    let config = RotaryEncodingConfig::new(64);
    let rope = config.init()?;

    let [query, key] = [(); 2]
        .map(|()| Tensor::<4>::random([1, 1, 1, 64], Distribution::Normal(0.0, 1.0), &device));
    for (m, n) in [(3, 0), (103, 100), (100_003, 100_000), (10, 0)] {
        let score = rope.forward(query.clone(), m, Axes::HeadsFirst)
            * rope.forward(key.clone(), n, Axes::HeadsFirst);
        println!(
            "query at {m:>6}, key at {n:>6}: score {:.4}",
            score.sum().into_scalar::<f32>()
        );
    }

    println!("\nWavelengths in tokens of the first, middle and last pair:");
    let factor = 4.0;
    let yarn = RopeScaling::Yarn(Yarn::new(factor, 2048));
    for scaling in [
        RopeScaling::None,
        RopeScaling::Linear { factor },
        RopeScaling::Ntk { factor },
        yarn,
    ] {
        let frequencies = config
            .clone()
            .with_scaling(scaling.clone())
            .init()?
            .frequencies(8192);
        println!(
            "{:>9.1?}  {scaling}",
            [0, 16, 31].map(|pair| TAU / frequencies[pair])
        );
    }
    Ok(())
}
