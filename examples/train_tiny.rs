//! Trains the stock tiny model from scratch on a made-up harbour log, then lets it write an entry.

use rotary_lm::{
    Backend, GenerateConfig, LoadOptions, Pretrained, Start, TrainConfig, TrainJob, Watcher,
};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/harbour.txt");

struct Print;

impl Watcher for Print {
    fn note(&self, message: &str) {
        println!("{message}");
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Backend::Auto.open()?.device;
    let out = tempfile::tempdir()?;
    let mut job = TrainJob::new(Start::Scratch, DATA, out.path());
    job.config = TrainConfig::open("tiny")?;
    job.config.training.steps = Some(400);
    job.config.training.seq_len = Some(128);
    job.run(&device, &Print)?;

    let model = Pretrained::load(&LoadOptions::new(out.path()), &device, &())?;
    let config = GenerateConfig::new()
        .with_temperature(0.7)
        .with_max_tokens(120)
        .with_stop(vec!["\n".into()]);
    let answers = model.generate(
        &[model.prompt("Monday.", None)?],
        &config,
        &mut |_, _| {},
        &(),
    )?;
    println!("\nMonday.{}", answers[0].text);
    Ok(())
}
