//! A tiny model is trained at 64 tokens and breaks at 256. Self-extend mends it with no training,
//! and so does a raised base with a brief fine-tune.

use rotary_lm::eval::PerplexityConfig;
use rotary_lm::{Backend, LoadOptions, Pretrained, RopeOverride, Start, TrainConfig, TrainJob};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/harbour.txt");
const SHORT: usize = 64;
const LONG: usize = 4 * SHORT;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Backend::Auto.open()?.device;
    let scratch = tempfile::tempdir()?;
    let [train, held_out, short, long] =
        ["train.txt", "held.txt", "short", "long"].map(|name| scratch.path().join(name));
    let text = std::fs::read(DATA)?;
    let (first, last) = text.split_at(text.len() - 24 * LONG);
    std::fs::write(&train, first).and(std::fs::write(&held_out, last))?;

    let show = |label: &str, options: &LoadOptions| -> rotary_lm::Result<()> {
        let config = PerplexityConfig::new()
            .with_seq_len(Some(LONG))
            .with_per_token(true);
        let scores = Pretrained::load(options, &device, &())?
            .perplexity(&held_out, &config, &())?
            .logprobs;
        let mut bands = [(0.0, 0.0); 4];
        for (index, score) in scores.into_iter().flatten().enumerate() {
            let (sum, count) = &mut bands[(index % (LONG - 1) + 1) / SHORT];
            *sum -= score;
            *count += 1.0;
        }
        println!("{label:<24}{:>7.3?}", bands.map(|(sum, count)| sum / count));
        Ok(())
    };

    println!("Held-out loss in each quarter of {LONG} tokens:");
    let mut job = TrainJob::new(Start::Scratch, &train, &short);
    job.config = TrainConfig::open("tiny")?;
    job.config.training.steps = Some(600);
    job.config.training.seq_len = Some(SHORT);
    job.run(&device, &())?;
    show("trained at 64", &LoadOptions::new(&short))?;

    let remapped = RopeOverride::default().with_self_extend(None);
    show("self-extend", &LoadOptions::new(&short).with_rope(remapped))?;

    let raised = LoadOptions::new(&short).with_rope(RopeOverride::default().with_base(200_000.0));
    show("base raised to 200,000", &raised)?;

    let mut job = TrainJob::new(Start::Full(raised), &train, &long);
    let settings = &mut job.config.training;
    settings.steps = Some(60);
    settings.seq_len = Some(LONG);
    settings.batch_size = 4;
    settings.lr = Some(5e-4);
    job.run(&device, &())?;
    // The saved model records its new base and length, so it needs no options.
    show("then 60 steps at 256", &LoadOptions::new(&long))?;
    Ok(())
}
